"""Keeps one device's program clear of what XLA accepts, but then fails on."""

from __future__ import annotations

from autoshard import compat
from autoshard.hardware import Target
from autoshard.ir import Block, Builder, Op, Value
from autoshard.ir.queries import COLLECTIVES
from autoshard.ir.rewrite import Pattern, rewrite


def avoid_quirks(main: Block, target: Target) -> None:
    remedies = _EVERYWHERE | _BY_PLATFORM.get(target.platform, {})
    rewrite(main, lambda op, b: remedies[op.name](op, b), remedies)


def _wide_multiply(op: Op, b: Builder) -> list[Value] | None:
    """The high half of a product, from one of twice the width."""
    type, bits = op.result.type, int(op.result.type.itemsize * 8)
    if compat.COMPILES_MULHI or bits > 32:
        return None
    product = b.elementwise(
        "multiply", *(b.convert(v, type.dtype.replace(str(bits), str(2 * bits))) for v in op.operands)
    )
    return [b.convert(b.elementwise("shift_right_logical", product, b.full(bits, product.type)), type.dtype)]


def _whole_bytes(op: Op, b: Builder) -> list[Value] | None:
    """The CPU's collectives overrun their buffers on elements of fewer than four bits."""
    if op.regions or not 0 < op.operands[0].type.itemsize < 0.5:
        return None
    wide = b.add(
        op.name, [b.convert(v, "i8") for v in op.operands], [v.type.with_dtype("i8") for v in op.results], op.attrs
    )
    return [b.convert(v, result.type.dtype) for v, result in zip(wide, op.results)]


def _row_major_fft(op: Op, b: Builder) -> list[Value] | None:
    """The CPU's FFT needs row-major arrays, yet takes on the order in memory of any collective next to it."""
    if op.result.type.rank < 2:
        return None
    (result,) = b.add(op.name, [_row_major(b, op.operands[0])], [op.result.type], op.attrs)
    return [_row_major(b, result)]


def _row_major(b: Builder, x: Value) -> Value:
    flat = b.reshape(x, [x.type.size])
    return b.reshape(b.value("optimization_barrier", [flat], flat.type), x.shape)


_EVERYWHERE: dict[str, Pattern] = {"chlo.mulhi": _wide_multiply}
_BY_PLATFORM: dict[str, dict[str, Pattern]] = {
    "cpu": {"fft": _row_major_fft} | dict.fromkeys(COLLECTIVES, _whole_bytes)
}

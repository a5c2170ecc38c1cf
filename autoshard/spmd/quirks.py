"""Keeps one device's program clear of what XLA accepts, but then fails on."""

from __future__ import annotations

from autoshard import compat
from autoshard.errors import AutoshardError
from autoshard.hardware import Target
from autoshard.ir import Block, Builder, Op, Type, Value, attributes
from autoshard.ir.builder import combiner_name
from autoshard.ir.mlir import EXTENDED_DOT
from autoshard.ir.queries import COLLECTIVES
from autoshard.ir.rewrite import Pattern, rewrite
from autoshard.ops import record_of
from autoshard.ops.reduce import starts_from_identity

_MOVES = (
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad"),
    *("reshape", "reverse", "select", "slice", "transpose"),
)
#: The ops whose results may be data as it was given.
_STORES = ("bitcast_convert", "case", "optimization_barrier", "while")


def avoid_quirks(main: Block, target: Target) -> None:
    remedies = _EVERYWHERE | _BY_PLATFORM.get(target.platform, {})
    rewrite(main, lambda op, b: remedies[op.name](op, b), remedies)


def options_against_quirks(main: Block, platform: str, device_count: int) -> dict[str, str]:
    """The GPU's compiler makes a scaled dot an op of its own before it partitions, and then cannot partition that."""
    is_at_risk = platform in ("cuda", "rocm") and device_count > 1
    if is_at_risk and any(op.name == "composite" and op.attrs["name"] == '"xla.scaled_dot"' for op in main.walk()):
        return {"xla_disable_hlo_passes": "composite-rewriter"}
    return {}


def refuse_crashes(main: Block, device_count: int) -> None:
    """Raises where compiling would end the process, as it does under ``jax.jit``."""
    for op in main.walk() if device_count > 1 else ():
        if op.name == EXTENDED_DOT:
            raise AutoshardError(
                "XLA crashes when it compiles lax.dot_general_ext for several devices. Use lax.scaled_dot, or scale "
                "the operands and use lax.dot_general."
            )
        if not op.regions and (inside := record_of(op).inside(op)):
            refuse_crashes(inside, device_count)


def _wide_multiply(op: Op, b: Builder) -> list[Value] | None:
    """The high half of a product, from one of twice the width."""
    type, bits = op.result.type, int(op.result.type.itemsize * 8)
    if compat.COMPILES_MULHI or bits > 32:
        return None
    product = b.elementwise(
        "multiply", *(b.convert(v, type.dtype.replace(str(bits), str(2 * bits))) for v in op.operands)
    )
    return [b.convert(b.elementwise("shift_right_logical", product, b.full(bits, product.type)), type.dtype)]


def _hidden_operands(op: Op, b: Builder) -> list[Value] | None:
    """XLA reduces the parts of a concatenation apart, and an all-to-all may be one. It then applies the initial value
    to each part, or to none."""
    if starts_from_identity(op):
        return None
    count = len(op.results)
    operands = [_barrier(b, x) for x in op.operands[:count]] + op.operands[count:]
    return b.add(op.name, operands, [v.type for v in op.results], op.attrs, op.regions)


def _moved_as_bits(op: Op, b: Builder) -> list[Value] | None:
    """The CPU moves the floats that it has no arithmetic for as wider ones, which changes their NaNs.

    That is left to it for what has just been computed, since it then skips a rounding.
    """
    type = op.results[0].type
    if op.regions or len(op.results) > 1 or not type.is_float or type.dtype in ("f16", "f32", "f64"):
        return None
    if not any(v.type.is_float and (v.op is None or v.op.name in _STORES) for v in op.operands):
        return None
    operands = list(map(b.bits, op.operands))
    (bits,) = b.add(op.name, operands, [type.with_dtype(f"ui{type.itemsize * 8:.0f}")], op.attrs)
    return [b.bitcast(bits, type)]


def _cpu_collective(op: Op, b: Builder) -> list[Value] | None:
    return _moved_as_bits(op, b) or _whole_bytes(op, b)


def _whole_bytes(op: Op, b: Builder) -> list[Value] | None:
    """On elements of fewer than four bits, the CPU's collectives overrun their buffers and a TPU's compiler aborts."""
    return _as_bytes(op, b) if 0 < op.operands[0].type.itemsize < 0.5 else None


def _nccl_types(op: Op, b: Builder) -> list[Value] | None:
    """NCCL has no type narrower than a byte, and not every 8-bit float. XLA refuses some, and widens others."""
    type = op.operands[0].type
    return _as_bytes(op, b) if 0 < type.itemsize <= 1 and type.dtype not in ("i1", "i8", "ui8") else None


def _as_bytes(op: Op, b: Builder) -> list[Value] | None:
    """Sends the bits of each element in a byte, or of several where every shard's last dimension fills whole ones."""
    if op.regions or len(op.operands) > 1:
        return None
    x, type = op.operands[0], op.results[0].type
    bits, each = f"ui{type.itemsize * 8:.0f}", int(1 / type.itemsize)
    x = b.value("bitcast_convert", [x], x.type.with_dtype(bits))
    if each == 1:
        (x,) = b.add(op.name, [x], [type.with_dtype(bits)], op.attrs)
    elif each == 2 and type.rank and x.shape[-1] % each == type.shape[-1] % each == 0:
        pairs = [(*shape[:-1], shape[-1] // each) for shape in (x.shape, type.shape)]
        packed = b.value("bitcast_convert", [b.reshape(x, (*pairs[0], each))], Type(pairs[0], "ui8"))
        (sent,) = b.add(op.name, [packed], [Type(pairs[1], "ui8")], op.attrs)
        x = b.reshape(b.value("bitcast_convert", [sent], Type((*pairs[1], each), bits)), type.shape)
    else:
        # The barriers keep XLA from moving the conversions to the other side of the collective.
        (sent,) = b.add(op.name, [_barrier(b, b.convert(x, "ui8"))], [type.with_dtype("ui8")], op.attrs)
        x = b.convert(_barrier(b, sent), bits)
    return [b.value("bitcast_convert", [x], type)]


def _exchanged_terms(op: Op, b: Builder) -> list[Value] | None:
    """A TPU has no reduce-scatter of complex numbers or of float64. Each device is sent its terms, and adds them."""
    x, type = op.operands[0], op.results[0].type
    if len(op.operands) > 1 or not (type.is_complex or type.dtype == "f64") or combiner_name(op.regions[0]) != "add":
        return None
    dim = attributes.integer(op.attrs["scatter_dimension"])
    count = x.shape[dim] // max(type.shape[dim], 1)
    terms = b.reshape(x, (*type.shape[:dim], count, *type.shape[dim:]))
    attrs = {name: op.attrs[name] for name in ("replica_groups", "channel_handle")}
    attrs |= dict.fromkeys(("split_dimension", "concat_dimension"), attributes.i64(dim))
    terms = b.value("all_to_all", [terms], terms.type, split_count=attributes.i64(count), **attrs)
    nothing = b.full(-0.0, type.with_shape(()))
    return b.add("reduce", [terms, nothing], [type], {"dimensions": attributes.array([dim])}, op.regions)


def _row_major_fft(op: Op, b: Builder) -> list[Value] | None:
    """The CPU's FFT needs row-major arrays, yet takes on the order in memory of any collective next to it."""
    if op.result.type.rank < 2:
        return None
    (result,) = b.add(op.name, [_row_major(b, op.operands[0])], [op.result.type], op.attrs)
    return [_row_major(b, result)]


def _row_major(b: Builder, x: Value) -> Value:
    return b.reshape(_barrier(b, b.reshape(x, [x.type.size])), x.shape)


def _barrier(b: Builder, x: Value) -> Value:
    return b.value("optimization_barrier", [x], x.type)


_EVERYWHERE: dict[str, Pattern] = {
    "chlo.mulhi": _wide_multiply,
    "reduce": _hidden_operands,
    "reduce_window": _hidden_operands,
}
_BY_PLATFORM: dict[str, dict[str, Pattern]] = {
    "cpu": dict.fromkeys(COLLECTIVES, _cpu_collective)
    | dict.fromkeys(_MOVES, _moved_as_bits)
    | {"fft": _row_major_fft},
    "tpu": dict.fromkeys(COLLECTIVES, _whole_bytes) | {"reduce_scatter": _exchanged_terms},
    "cuda": dict.fromkeys(COLLECTIVES, _nccl_types),
    "rocm": dict.fromkeys(COLLECTIVES, _nccl_types),
}

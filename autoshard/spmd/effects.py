"""Runs callbacks, and other ops with effects, once: on the first device."""

from __future__ import annotations

from autoshard.ir import Block, Op, Type, Value
from autoshard.ir.nodes import TOKEN
from autoshard.ops import record_of
from autoshard.ops.device import INDEX, DeviceBuilder
from autoshard.ops.record import without_annotations
from autoshard.ops.structure import Hint


def runs_once(op: Op) -> bool:
    if op.regions or not (op.has_effects or "_python_" in op.target):
        return False
    record = record_of(op)
    return not record.is_elementwise and not isinstance(record, Hint)


def run_once(b: DeviceBuilder, op: Op, operands: list[Value]) -> list[Value]:
    """The other devices make zeros instead, and a sum then gives everyone the first device's results."""
    first, others = b.nested(), b.nested()
    results = first.add(op.name, operands, [v.type for v in op.results], without_annotations(op.attrs))
    tokens = [v for v in operands if v.type == TOKEN]
    blanks = [
        others.full(0, v.type) if v.type.is_tensor else tokens[0] if tokens else others.value("after_all", [], TOKEN)
        for v in op.results
    ]
    branches = [Block([], first.ops, results), Block([], others.ops, blanks)]
    index = b.elementwise("minimum", b.offset(b.grid.axes), b.full(1, INDEX))
    outputs = b.add("case", [index], [v.type for v in op.results], regions=branches)
    return [_share(b, v) if v.type.is_tensor and v.type.size else v for v in outputs]


def _share(b: DeviceBuilder, x: Value) -> Value:
    """Sums bits rather than numbers, which keeps signed zeros, NaNs and denormals as they are."""
    if x.type.is_complex:
        part = x.type.with_dtype(x.type.dtype[len("complex<") : -1])
        return b.value("complex", [_share(b, b.value(name, [x], part)) for name in ("real", "imag")], x.type)
    if x.type.dtype == "i1":
        return b.convert(b.all_reduce(b.convert(x, "ui8"), b.grid.axes), "i1")
    width = int(x.type.itemsize * 8)
    bits = b.value("bitcast_convert", [x], Type(x.shape, f"ui{width}"))
    total = b.all_reduce(b.convert(bits, f"ui{max(width, 8)}"), b.grid.axes)
    return b.value("bitcast_convert", [b.convert(total, bits.type.dtype)], x.type)

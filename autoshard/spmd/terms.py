"""Writes ops whose results are terms of a 16-bit sum, so that those terms are float32."""

from __future__ import annotations

from autoshard.ir import Op, Type, Value
from autoshard.ir.builder import combiner
from autoshard.ops import Strategy, record_of
from autoshard.ops.device import DeviceBuilder


def wide(type: Type) -> Type:
    return type.with_dtype("f32") if type.is_float and type.itemsize == 2 else type


def with_wide_terms(b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
    """A matmul only returns float32, and other ops compute in it. A kernel's results can only be converted."""
    record = record_of(op)
    if record.is_opaque or "accumulation_type = f16" in op.attrs.get("algorithm", ""):
        results = zip(record.on_device(b, op, strategy, operands), strategy.results)
        return [b.convert(x, wide(x.type).dtype) if layout.partial else x for x, layout in results]
    if not record.is_matmul:
        operands = [b.convert(x, wide(x.type).dtype) for x in operands]
    regions = [combiner("add", "f32") for _ in op.regions]
    widened = Op(op.name, op.operands, [wide(op.result.type)], op.attrs, regions, op.location)
    return record.on_device(b, widened, strategy, operands)

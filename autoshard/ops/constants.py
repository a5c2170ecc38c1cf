"""Constants, iotas and broadcast scalars, which are made again in each user's layout, and so couple nothing."""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.ir import Op, Type, Value, attributes
from autoshard.ir.queries import is_zero, splat_text
from autoshard.layout import Layout
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import Record

RECORDS = {"constant": Record(is_free=True), "iota": Record(is_free=True, is_fused=True)}


def is_remade(op: Op | None) -> bool:
    return op is not None and (op.name in RECORDS or (op.name == "broadcast_in_dim" and not op.operands[0].shape))


def remake(b: DeviceBuilder, op: Op, layout: Layout, scalar: Sequence[Value]) -> Value:
    """Makes a device's shard of a constant, an iota or a broadcast ``scalar``, and never the whole where it can."""
    type = b.grid.local(op.result.type, layout)
    if op.name == "broadcast_in_dim":
        shard = b.broadcast(scalar[0], type.shape)
    elif op.name == "iota":
        shard = _iota(b, type, attributes.integer(op.attrs["iota_dimension"]), layout)
    elif (text := splat_text(op.result)) is not None:
        shard = b.value("constant", [], type, value=f"dense<{text}> : {type}")
    else:
        shard = b.cut(b.value("constant", [], op.result.type, value=op.attrs["value"]), layout.dims)
    return b.mask(shard, layout.partial) if layout.partial and not is_zero(op.result) else shard


def _iota(b: DeviceBuilder, type: Type, dim: int, layout: Layout) -> Value:
    if not layout.dims[dim]:
        return b.iota(type, dim)
    offset = b.offset(layout.dims[dim], type.shape[dim])
    line = b.iota(offset.type.with_shape([type.shape[dim]]), 0)
    line = b.convert(b.elementwise("add", line, b.broadcast(offset, line.shape)), type.dtype)
    return b.broadcast(line, type.shape, [dim])

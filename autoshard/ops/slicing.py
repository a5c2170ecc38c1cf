"""Slices, pads and updates of a part. A dimension is split where equal blocks of it are treated alike and apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from autoshard.ir import Op, Type, Value, attributes
from autoshard.ir.queries import is_zero, splat
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import Mover, Work, resized
from autoshard.ops.rules import Rule, Strategy


class Slice(Mover):
    is_free = is_fused = True

    def rule(self, op: Op) -> Rule:
        starts, strides = (attributes.ints(op.attrs[name]) for name in ("start_indices", "strides"))
        dims = zip(op.operands[0].shape, op.result.shape, starts, strides)
        return Rule.by_dimension(op, [n if start < step and n * step == size else 1 for size, n, start, step in dims])

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        return [(0,)]

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        return resized(b, op, strategy, operands, limit_indices=within(op.attrs["limit_indices"], operands[0]))


class Pad(Mover):
    is_fused = True

    def rule(self, op: Op) -> Rule:
        names = ("edge_padding_low", "edge_padding_high", "interior_padding")
        dims = zip(op.operands[0].shape, *(attributes.ints(op.attrs[name]) for name in names))
        return Rule.by_dimension(op, [n if min(lo, hi) >= 0 and lo + hi == gap else 1 for n, lo, hi, gap in dims])

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        return [(0,)] if is_zero(op.operands[1]) else []


class DynamicSlice(Mover):
    asks_shardy = is_free = is_fused = True

    def whole_dims(self, op: Op) -> Iterable[int]:
        return [d for d, (size, taken) in enumerate(zip(op.operands[0].shape, op.result.shape)) if size != taken]

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        return [(0,)]

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        rooms = [whole - taken for whole, taken in zip(op.operands[0].shape, op.result.shape)]
        starts = [clamped(b, start, room) for start, room in zip(operands[1:], rooms)]
        sizes = within(op.attrs["slice_sizes"], operands[0])
        return resized(b, op, strategy, [operands[0], *starts], slice_sizes=sizes)


class DynamicUpdateSlice(Mover):
    asks_shardy = fuses_operands = updates_in_place = mixes = True

    def whole_dims(self, op: Op) -> Iterable[int]:
        return [d for d, (size, put) in enumerate(zip(op.operands[0].shape, op.operands[1].shape)) if size != put]

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        return [(0, 1)]

    def traffic(self, name: str, operands: Sequence[Type], results: Sequence[Type], flops: float) -> Work:
        return Work(name, operands[1].nbytes)


def within(sizes: str, shard: Value) -> str:
    """For an attribute with a size per dimension. A split dimension is taken whole, so its size shrinks."""
    return attributes.array(map(min, attributes.ints(sizes), shard.shape))


def clamped(b: DeviceBuilder, start: Value, last: int) -> Value:
    """A slice clamps its start anyway, but XLA forgets that when it merges the slice with a cut that follows."""
    bits = int(start.type.itemsize * 8) - (not start.type.dtype.startswith("ui"))
    if not b.grid.axes or ((known := splat(start)) is not None and 0 <= known <= last):
        return start
    return b.elementwise("clamp", b.full(0, start.type), start, b.full(min(last, 2**bits - 1), start.type))


RECORDS = {
    "slice": Slice(),
    "pad": Pad(),
    "dynamic_slice": DynamicSlice(),
    "dynamic_update_slice": DynamicUpdateSlice(),
}

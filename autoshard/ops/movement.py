"""Ops that rearrange whole tensors."""

from __future__ import annotations

from collections.abc import Iterable

from autoshard.ir import Op, attributes
from autoshard.ops.record import Mover, Record


class Move(Mover):
    asks_shardy = is_fused = True

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        return [tuple(range(len(op.operands)))]


class Broadcast(Move):
    def repeats(self, op: Op) -> bool:
        return True


class Reverse(Move):
    def whole_dims(self, op: Op) -> Iterable[int]:
        return attributes.ints(op.attrs["dimensions"])


class Concatenate(Move):
    def whole_dims(self, op: Op) -> Iterable[int]:
        return attributes.ints(op.attrs["dimension"])


RECORDS = {
    "reshape": Move(is_free=True, is_fused=False, is_alias=True),
    "transpose": Move(is_free=True),
    "broadcast_in_dim": Broadcast(is_free=True),
    "reverse": Reverse(),
    "concatenate": Concatenate(),
    "bitcast_convert": Record(asks_shardy=True, is_free=True, is_fused=True),
}

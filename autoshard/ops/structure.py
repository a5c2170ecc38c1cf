"""Ops that compute nothing: control flow, hints to the partitioner, and the collectives of a user's shard_map."""

from __future__ import annotations

from autoshard.ir import Op, Value
from autoshard.ir.queries import COLLECTIVES
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import Record, resized
from autoshard.ops.rules import Rule, Strategy


class Hint(Record):
    def changes_nothing(self, op: Op) -> bool:
        return not op.regions

    def rule(self, op: Op) -> Rule | None:
        is_identity = self.changes_nothing(op) and len(op.operands) == 1
        return Rule.by_dimension(op, op.operands[0].shape) if is_identity else None

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        return operands[: len(op.results)] if self.changes_nothing(op) else resized(b, op, strategy, operands)


class Collective(Hint):
    is_widened = True

    def changes_nothing(self, op: Op) -> bool:
        """Those that are left of a shard_map on one device do not."""
        groups = op.attrs.get("replica_groups") or op.attrs["source_target_pairs"]
        return groups.startswith("dense<0> : tensor<1x")


RECORDS = {
    **dict.fromkeys(("while", "case", "tuple", "get_tuple_element", "partition_id"), Record(is_free=True)),
    **{name: Collective(overwrites=name == "all_reduce") for name in COLLECTIVES},
    "optimization_barrier": Record(is_free=True, is_alias=True),
    "sdy.sharding_constraint": Hint(is_alias=True),
    "sdy.*": Hint(),
    "@InspectSharding": Hint(),
}

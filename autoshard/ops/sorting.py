"""Sorts, and searches for the largest elements."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from autoshard.hardware import Target
from autoshard.ir import Op, Type, Value, attributes
from autoshard.layout import Grid
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import Exchange, Record, Work, resized
from autoshard.ops.rules import Rule, Strategy


class Sort(Record):
    asks_shardy = is_heavy = True

    def whole_dims(self, op: Op) -> Iterable[int]:
        return attributes.ints(op.attrs.get("dimension", "-1 : i64"))

    def work(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> list[Work]:
        (dim,) = self.whole_dims(op)
        return [sorting(results, dim)]


def sorting(arrays: Sequence[Type], dim: int) -> Work:
    """Each round of merging doubles the length of the sorted runs, and writes every array once."""
    return Work("sort", sum(type.nbytes for type in arrays) * math.log2(max(arrays[0].shape[dim], 2)))


class TopK(Record):
    """Where the searched dimension is split, each shard offers k candidates, and a second round picks among them."""

    def rule(self, op: Op) -> Rule:
        dims = tuple((d,) for d in range(op.operands[0].type.rank))
        return Rule(tuple(n or 1 for n in op.operands[0].shape), (dims,), ((*dims[:-1], ()),) * 2)

    def settle(self, op: Op, strategy: Strategy, grid: Grid) -> Strategy | None:
        axes = strategy.operands[0].dims[-1]
        has_candidates = not axes or 0 < op.results[0].shape[-1] * grid.size(axes) < op.operands[0].shape[-1]
        return strategy if has_candidates else None

    def split_work(self, op: Op, strategy: Strategy, grid: Grid, target: Target) -> list[Work]:
        return super().split_work(op, strategy, grid, target) * (2 if strategy.operands[0].dims[-1] else 1)

    def exchanges(self, op: Op, strategy: Strategy, grid: Grid) -> list[Exchange]:
        axes, (_, results) = strategy.operands[0].dims[-1], strategy.shards(op, grid)
        return [Exchange("all_gather", axes, type.nbytes * grid.size(axes)) for type in results] if axes else []

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        """Candidates are gathered in the order of their shards, so ties still go to the lower index."""
        values, places = resized(b, op, strategy, operands)
        if not (axes := strategy.operands[0].dims[-1]):
            return [values, places]
        last = values.type.rank - 1
        offset = b.convert(b.offset(axes, operands[0].shape[-1]), places.type.dtype)
        places = b.all_gather(b.elementwise("add", places, b.broadcast(offset, places.shape)), axes, last)
        best, picks = resized(b, op, strategy, [b.all_gather(values, axes, last)])
        batch = list(range(last))
        numbers = (
            f"#stablehlo.gather<collapsed_slice_dims = [{last}], operand_batching_dims = {batch}, "
            f"start_indices_batching_dims = {batch}, start_index_map = [{last}], index_vector_dim = {last + 1}>"
        )
        sizes = attributes.array([min(n, 1) for n in places.shape])
        return [best, b.value("gather", [places, picks], picks.type, dimension_numbers=numbers, slice_sizes=sizes)]


class ApproximateTopK(Record):
    is_heavy = True

    def rule(self, op: Op) -> Rule | None:
        if not (found := re.search(r"reduction_dim = (\d+)", str(op.attrs))):
            return None
        return Rule.by_dimension(op, [1 if d == int(found[1]) else n for d, n in enumerate(op.operands[0].shape)])


RECORDS = {"sort": Sort(), "chlo.top_k": TopK(), "@ApproxTopK": ApproximateTopK()}

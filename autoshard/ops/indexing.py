"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Iterable

from autoshard.hardware import Target
from autoshard.ir import Op, Value, attributes
from autoshard.ir.builder import combiner_name
from autoshard.layout import Axes, Grid
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import Mover, Record, Work, resized
from autoshard.ops.rules import Strategy
from autoshard.ops.slicing import clamped, within


class Gather(Mover):
    asks_shardy = is_fused = is_costly = is_heavy = mixes = True

    def whole_dims(self, op: Op) -> Iterable[int]:
        numbers, taken = attributes.fields(op.attrs["dimension_numbers"]), attributes.ints(op.attrs["slice_sizes"])
        indexed = set(numbers["start_index_map"]) & set(numbers["collapsed_slice_dims"])
        free = indexed.union(numbers["operand_batching_dims"])
        return [d for d, size in enumerate(op.operands[0].shape) if d not in free and taken[d] != size]

    def sums(self, op: Op) -> bool:
        """As a sum of bits, which a complex number cannot be cast to."""
        return not op.result.type.is_complex

    def split_work(self, op: Op, strategy: Strategy, grid: Grid, target: Target) -> list[Work]:
        """Rows that another device holds are masked out."""
        return super().split_work(op, strategy, grid, target) * (2 if strategy.results[0].partial else 1)

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        """Where the rows are split, each device looks up those that it holds, and the result is a partial sum."""
        table, indices = operands
        numbers, taken = attributes.fields(op.attrs["dimension_numbers"]), op.attrs["slice_sizes"]
        (vector_dim,) = numbers["index_vector_dim"] or (0,)
        if indices.type.size == len(numbers["start_index_map"]) > 0:  # XLA makes this a dynamic slice
            rooms = [whole - size for whole, size in zip(op.operands[0].shape, attributes.ints(taken))]
            starts = zip(_columns(b, indices, vector_dim), numbers["start_index_map"])
            indices = b.concatenate([clamped(b, start, rooms[dim]) for start, dim in starts], vector_dim)
        if not strategy.results[0].partial:
            return resized(b, op, strategy, [table, indices], slice_sizes=within(taken, table))
        columns = _columns(b, indices, vector_dim)
        held = b.full(True, columns[0].type.with_dtype("i1"))
        for i, dim in enumerate(numbers["start_index_map"]):
            if (axes := strategy.operands[0].dims[dim]) and dim in numbers["collapsed_slice_dims"]:
                bounds = (0, op.operands[0].shape[dim] - 1, table.shape[dim])
                first, last, size = (b.full(n, columns[i].type) for n in bounds)
                column = b.elementwise("clamp", first, columns[i], last)
                columns[i] = _from_shard_start(b, column, axes, table.shape[dim])
                inside = b.elementwise("and", b.compare("GE", columns[i], first), b.compare("LT", columns[i], size))
                held = b.elementwise("and", held, inside)
        operands = [table, b.concatenate(columns, vector_dim)]
        (rows,) = resized(b, op, strategy, operands, indices_are_sorted="false", slice_sizes=within(taken, table))
        batch_dims = [d for d in range(rows.type.rank) if d not in numbers["offset_dims"]]
        held = b.broadcast(b.reshape(held, [rows.shape[d] for d in batch_dims]), rows.shape, batch_dims)
        return [b.only_where(held, rows)]


class Scatter(Record):
    asks_shardy = updates_in_place = is_heavy = mixes = True
    added_to = (0,)  # what is scattered into must count once

    def whole_dims(self, op: Op) -> Iterable[int]:
        numbers, shape = attributes.fields(op.attrs["scatter_dimension_numbers"]), op.operands[0].shape
        inserted = set(numbers["inserted_window_dims"])
        spanned = [d for d in range(len(shape)) if d not in inserted and d not in numbers["input_batching_dims"]]
        window = [op.operands[-1].shape[d] for d in numbers["update_window_dims"]]
        short = [d for d, size in zip(spanned, window) if size != shape[d]]
        return [*short, *inserted.difference(numbers["scatter_dims_to_operand_dims"])]

    def sums(self, op: Op) -> bool:
        return combiner_name(op.regions[0]) == "add"

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        return [(0, 2)] if self.sums(op) else []

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        """Where the rows are split, those of other devices fall out of bounds, and a scatter drops them."""
        numbers = attributes.fields(op.attrs["scatter_dimension_numbers"])
        layout, place = strategy.operands[0], len(op.results)
        indexed = enumerate(numbers["scatter_dims_to_operand_dims"])
        split = [(i, dim) for i, dim in indexed if layout.dims[dim] and dim in numbers["inserted_window_dims"]]
        if not split:
            return resized(b, op, strategy, operands)
        (vector_dim,) = numbers["index_vector_dim"] or (0,)
        columns = _columns(b, operands[place], vector_dim)
        for i, dim in split:
            columns[i] = _from_shard_start(b, columns[i], layout.dims[dim], operands[0].shape[dim])
        operands = [*operands[:place], b.concatenate(columns, vector_dim), *operands[place + 1 :]]
        return resized(b, op, strategy, operands, indices_are_sorted="false")


def _columns(b: DeviceBuilder, indices: Value, vector_dim: int) -> list[Value]:
    """The components of the index vectors, wide enough to have an offset taken from them."""
    if vector_dim == indices.type.rank:
        indices = b.reshape(indices, (*indices.shape, 1))
    if indices.type.itemsize < 4:
        indices = b.convert(indices, "i32")
    count = indices.shape[vector_dim]
    return [indices] if count == 1 else [b.slice_along(indices, vector_dim, i, i + 1) for i in range(count)]


def _from_shard_start(b: DeviceBuilder, column: Value, axes: Axes, shard: int) -> Value:
    offset = b.convert(b.offset(axes, shard), column.type.dtype)
    return b.elementwise("subtract", column, b.broadcast(offset, column.shape))


RECORDS = {"gather": Gather(), "scatter": Scatter()}

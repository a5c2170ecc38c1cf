"""``jax.lax.ragged_dot`` and its gradients: runs of rows, each multiplied by its own group's matrix.

The rows are the left operand's ragged dimension. In the product they are free, and the right operand has a dimension of
groups. In the gradient of the weights they are contracted, and the result has one.
"""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.hardware import Target
from autoshard.ir import Op, Type, Value, attributes
from autoshard.ir.builder import combiner
from autoshard.layout import Axes, Grid
from autoshard.ops.device import INDEX, DeviceBuilder
from autoshard.ops.dot import Dot
from autoshard.ops.record import Work, resized
from autoshard.ops.rules import Rule, Strategy, can_be_partial, factors_in

#: On the op of a device that has only some of the groups: among how many devices they are shared out.
_SHARERS = "autoshard.sharers"
_GROUPS = 0  # the first factor; factor 1 + d is dimension d of the left operand


class RaggedDot(Dot):
    asks_shardy = False
    numbers = "ragged_dot_dimension_numbers"

    def rule(self, op: Op) -> Rule:
        numbers, (lhs, rhs, counts) = attributes.fields(op.attrs[self.numbers]), op.operands
        (rows,) = numbers["lhs_ragged_dimensions"]
        batch, contracted = numbers["lhs_batching_dimensions"], numbers["lhs_contracting_dimensions"]
        paired = zip(numbers["rhs_batching_dimensions"] + numbers["rhs_contracting_dimensions"], batch + contracted)
        of_rhs = {d: 1 + shared for d, shared in paired} | dict.fromkeys(numbers["rhs_group_dimensions"], _GROUPS)
        own = {d: 1 + lhs.type.rank + i for i, d in enumerate(d for d in range(rhs.type.rank) if d not in of_rhs)}
        free = [d for d in range(lhs.type.rank) if d not in batch + contracted]
        result = [_GROUPS] * (rows in contracted) + [1 + d for d in (*batch, *free)] + list(own.values())
        # Sizes of a higher rank differ along the dimensions that come before the rows.
        kin = next(dims for dims in (batch, contracted, free) if rows in dims)
        before = [*(() if kin is batch else batch), *kin[: kin.index(rows)]][: counts.type.rank - 1]
        tensors = (
            [1 + d for d in range(lhs.type.rank)],
            [(of_rhs | own)[d] for d in range(rhs.type.rank)],
            [1 + d for d in before],
            result,
        )
        left, right, sizes, out = (tuple((factor,) for factor in factors) for factors in tensors)
        extents = (counts.shape[-1], *lhs.shape, *(rhs.shape[d] for d in own))
        summed = frozenset(factors_in([left, right]) - factors_in([out]))
        whole = set() if can_be_partial(op.result.type) else set(summed)
        if counts.type.rank > 1 or rows in batch:
            whole |= {_GROUPS, 1 + rows}
        return Rule(tuple(n or 1 for n in extents), (left, right, (*sizes, ())), (out,), summed).keeping_whole(whole)

    def flops(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> float:
        numbers = attributes.fields(op.attrs[self.numbers])
        groups = operands[2].shape[-1]
        dense = super().flops(op, operands, results, target) * (groups if numbers["rhs_group_dimensions"] else 1)
        if not target.groups_ragged_dots or numbers["lhs_ragged_dimensions"][0] in numbers["lhs_batching_dimensions"]:
            return dense
        return dense / max(groups, 1) / attributes.integer(op.attrs.get(_SHARERS, "1"))  # if they are of like sizes

    def split_work(self, op: Op, strategy: Strategy, grid: Grid, target: Target) -> list[Work]:
        (lhs, rhs, counts), (result,) = strategy.shards(op, grid)
        sharers = grid.size(strategy.spread[_GROUPS]) if strategy.spread else 1
        counts = counts.with_shape((*counts.shape[:-1], counts.shape[-1] // sharers))
        local = Op(op.name, [], [], op.attrs | {_SHARERS: attributes.i64(sharers)})
        shifted = [lhs, result if strategy.results[0].partial else rhs] if sharers > 1 else []
        return self.work(local, [lhs, rhs, counts], [result], target) + [Work("slice", x.nbytes) for x in shifted]

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        """A device works out which of its rows lie in which of its groups, and moves the first of those to the top."""
        numbers, (lhs, rhs, counts) = attributes.fields(op.attrs[self.numbers]), operands
        (rows,) = numbers["lhs_ragged_dimensions"]
        by_rows, by_groups = strategy.operands[0].dims[rows], strategy.spread[_GROUPS] if strategy.spread else ()
        if not by_rows and not by_groups:
            return resized(b, op, strategy, operands)
        starts, sizes = _own_rows(b, b.convert(counts, INDEX.dtype), by_rows, lhs.shape[rows])
        if not by_groups:
            return resized(b, op, strategy, [lhs, rhs, b.convert(sizes, counts.type.dtype)])
        starts, sizes = (b.cut(x, [by_groups]) for x in (starts, sizes))
        first = b.reshape(b.slice_along(starts, 0, 0, 1), ())
        contracted = dict(zip(numbers["lhs_contracting_dimensions"], numbers["rhs_contracting_dimensions"]))
        rhs = _rolled(b, rhs, contracted[rows], first) if rows in contracted else rhs
        operands = [_rolled(b, lhs, rows, first), rhs, b.convert(sizes, counts.type.dtype)]
        (result,) = resized(b, op, strategy, operands, **{_SHARERS: attributes.i64(b.grid.size(by_groups))})
        if rows in contracted:
            return [result]
        dim = self.rule(op).results[0].index((1 + rows,))
        total = b.broadcast(_sum(b, sizes, 0), result.shape)  # a TPU leaves rows that are in no group unwritten
        is_own = b.compare("LT", b.iota(total.type, dim), total)
        result = b.only_where(is_own, result)
        return [_rolled(b, result, dim, b.elementwise("subtract", b.full(result.shape[dim], INDEX), first))]


def _own_rows(b: DeviceBuilder, counts: Value, axes: Axes, length: int) -> tuple[Value, Value]:
    """Where each group starts among this device's ``length`` rows, and how many of them it has."""
    square = counts.type.with_shape(counts.shape * 2)
    is_earlier = b.compare("LE", b.iota(square, 1), b.iota(square, 0))
    ends = _sum(b, b.elementwise("select", is_earlier, b.broadcast(counts, square.shape, [1]), b.full(0, square)), 1)
    if axes:
        ends = b.elementwise("subtract", ends, b.broadcast(b.convert(b.offset(axes, length), INDEX.dtype), ends.shape))
    starts, ends = (
        b.elementwise("clamp", b.full(0, x.type), x, b.full(length, x.type))
        for x in (b.elementwise("subtract", ends, counts), ends)
    )
    return starts, b.elementwise("subtract", ends, starts)


def _sum(b: DeviceBuilder, x: Value, dim: int) -> Value:
    type, attrs = x.type.with_shape(x.shape[:dim] + x.shape[dim + 1 :]), {"dimensions": attributes.array([dim])}
    return b.add("reduce", [x, b.full(0, INDEX)], [type], attrs, [combiner("add", INDEX.dtype)])[0]


def _rolled(b: DeviceBuilder, x: Value, dim: int, start: Value) -> Value:
    starts = [start if d == dim else b.full(0, INDEX) for d in range(x.type.rank)]
    return b.dynamic_slice(b.concatenate([x, x], dim), starts, x.shape)


RECORDS = {"chlo.ragged_dot": RaggedDot()}

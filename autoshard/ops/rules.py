"""Factor rules: which dimensions of an op's operands and results can be split together.

A matmul is ``([i, k], [k, j]) -> ([i, j])``, and a strategy gives each mesh axis to one factor or to none.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir.dialects import sdy

from autoshard.ir import Op, Type
from autoshard.layout import Axes, Grid, Layout

#: The factors of each dimension of a tensor, major first.
Factors = tuple[tuple[int, ...], ...]
#: The axes on each factor.
Spread = tuple[Axes, ...]
#: The most that terms are scaled by before they are added. With more, they could overflow where their sum does not.
MOST_GAIN = 2.0**32


class Strategy(NamedTuple):
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    spread: Spread = ()

    @staticmethod
    def whole(op: Op) -> Strategy:
        operands, results = ([Layout.replicated(v.type.rank) for v in side] for side in (op.operands, op.results))
        return Strategy(tuple(operands), tuple(results))

    def shards(self, op: Op, grid: Grid) -> tuple[list[Type], list[Type]]:
        """The types of the operands and results on one device."""
        return (
            [grid.local(v.type, layout) for v, layout in zip(op.operands, self.operands)],
            [grid.local(v.type, layout) for v, layout in zip(op.results, self.results)],
        )


class Rule(NamedTuple):
    """``sizes`` holds what the axes on each factor must divide: 1 for a factor that stays whole.

    Splitting a factor in ``summed`` leaves a partial sum in each result that lacks it. Splitting any other that the
    results lack leaves values that the op's own region has to combine at once.
    """

    sizes: tuple[int, ...]
    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    summed: frozenset[int] = frozenset()

    @staticmethod
    def by_dimension(op: Op, sizes: Iterable[int]) -> Rule:
        """For an op whose tensors line up: dimension i of each is factor i."""
        same = [tuple((d,) for d in range(v.type.rank)) for v in op.operands + op.results]
        return Rule(tuple(n or 1 for n in sizes), tuple(same[: len(op.operands)]), tuple(same[len(op.operands) :]))

    @staticmethod
    def from_shardy(attribute: Any) -> Rule:
        """As it stands, which says where a sharding may propagate, and not yet where a device can work alone."""
        sides = (attribute.operand_mappings, attribute.result_mappings)
        operands, results = (tuple(map(_factors, mappings)) for mappings in sides)
        return Rule(tuple(attribute.factor_sizes), operands, results, frozenset(attribute.reduction_factors))

    def keeping_whole(self, factors: Iterable[int]) -> Rule:
        """A factor that stays whole also hides those after it in its dimension."""
        whole = set(factors)
        for dim in [dim for dims in self.operands + self.results for dim in dims] * 2:
            whole.update(dim[next((i for i, f in enumerate(dim) if f in whole and self.sizes[f] > 1), len(dim)) :])
        sizes = tuple(1 if f in whole else size for f, size in enumerate(self.sizes))
        return self._replace(sizes=sizes, summed=self.summed - whole)

    def is_contiguous(self, spread: Spread, grid: Grid) -> bool:
        """Within a dimension, a factor may be split only once those before it are split all the way."""
        for factors in {factors for dims in self.operands + self.results for factors in dims if len(factors) > 1}:
            last = max((i for i, factor in enumerate(factors) if spread[factor]), default=0)
            if any(grid.size(spread[factor]) != self.sizes[factor] for factor in factors[:last]):
                return False
        return True

    def strategy(self, spread: Spread) -> Strategy:
        def partial(dims: Factors) -> Axes:
            return tuple(sorted(axis for factor in self.summed - factors_in([dims]) for axis in spread[factor]))

        return Strategy(
            tuple([Layout(_place(dims, spread)) for dims in self.operands]),
            tuple([Layout(_place(dims, spread), partial(dims) if self.summed else ()) for dims in self.results]),
            spread,
        )


def factors_in(tensors: Sequence[Factors]) -> set[int]:
    return {factor for dims in tensors for factors in dims for factor in factors}


def can_be_partial(type: Type) -> bool:
    """Booleans do not add, and terms rounded to eight bits or fewer would lose too much."""
    return type.itemsize >= 2 or type.dtype in ("i8", "ui8")


def _place(dims: Factors, spread: Spread) -> tuple[Axes, ...]:
    return tuple([spread[fs[0]] if len(fs) == 1 else tuple(a for f in fs for a in spread[f]) for fs in dims])


def _factors(mapping: Any) -> Factors:
    return tuple(tuple(sdy.DimMappingAttr(dim).factor_indices) for dim in sdy.TensorMappingAttr(mapping).dim_mappings)

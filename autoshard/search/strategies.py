"""The ways to run one op, and what each costs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence

import numpy as np

from autoshard.ir import Op, Type, Value
from autoshard.layout import Axes, Grid, Layout, Offers
from autoshard.ops import Rule, Strategy, record_of
from autoshard.search.costs import CostModel


@dataclasses.dataclass(frozen=True, eq=False)
class Port:
    """One tensor of a node: its layout, and its bytes per device, under each of the node's strategies.

    If it ``is_wide``, its terms are twice the size of its own elements.
    """

    type: Type
    layouts: tuple[Layout, ...]
    is_wide: bool
    sizes: np.ndarray

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether every device always holds all of it, and so can cut any layout from it for free."""
        return not any(layout.partial or any(layout.dims) for layout in self.layouts)


@dataclasses.dataclass(frozen=True, eq=False)
class Choices:
    """The strategies of a node. Ops of one signature share this object."""

    strategies: list[Strategy]
    seconds: np.ndarray
    operands: list[Port]
    results: list[Port]


class Catalogue:
    """Makes the choices of nodes, sharing equal ports so that their reshard costs are worked out once."""

    def __init__(self, grid: Grid, costs: CostModel, wide: Container[Value]) -> None:
        self.grid = grid
        self.wide = wide
        self.costs = costs
        self._ports: dict[tuple[Type, tuple[Layout, ...], bool], Port] = {}
        self._spreads: dict[tuple[tuple[int, ...], Offers | None], list[tuple[Axes, ...]]] = {}

    def port(self, value: Value, layouts: Sequence[Layout]) -> Port:
        key = (value.type, tuple(layouts), value in self.wide and any(layout.partial for layout in layouts))
        if key not in self._ports:
            sizes = [self.grid.local(value.type, x).nbytes * (2 if x.partial and key[2] else 1) for x in layouts]
            self._ports[key] = Port(*key, np.array(sizes))
        return self._ports[key]

    def for_tensor(self, value: Value, layouts: Sequence[Layout]) -> Choices:
        """A node that does nothing but hold a tensor in one of ``layouts``."""
        port = self.port(value, layouts)
        return Choices([Strategy((x,), (x,)) for x in layouts], self.costs.nudge * port.sizes, [port], [port])

    def for_op(self, op: Op, rule: Rule | None, linear: tuple[int, ...], offers: Offers | None) -> Choices:
        """``linear`` holds the operands that may be partial sums along with the result."""
        if rule is None:
            return self.priced(op, [Strategy.whole(op)])
        return self.priced(op, list(self._strategies(op, rule, linear, offers)))

    def priced(self, op: Op, strategies: list[Strategy]) -> Choices:
        operands = [self.port(v, [s.operands[i] for s in strategies]) for i, v in enumerate(op.operands)]
        results = [self.port(v, [s.results[i] for s in strategies]) for i, v in enumerate(op.results)]
        seconds = np.array([self._seconds(op, strategy) for strategy in strategies])
        return Choices(strategies, seconds + self.costs.nudge * sum(p.sizes for p in results), operands, results)

    def _strategies(self, op: Op, rule: Rule, linear: tuple[int, ...], offers: Offers | None) -> Iterator[Strategy]:
        if (rule.sizes, offers) not in self._spreads:
            self._spreads[rule.sizes, offers] = list(self.grid.spreads(rule.sizes, offers=offers))
        record, seen = record_of(op), set()
        for spread in self._spreads[rule.sizes, offers]:
            if not rule.is_contiguous(spread, self.grid):
                continue
            strategy = record.settle(op, rule.strategy(spread), self.grid)
            if strategy is None or strategy[:2] in seen:
                continue
            seen.add(strategy[:2])
            for carried in self.grid.carriers(Layout(spread)) if linear else [()]:
                yield _carrying(strategy, carried, linear, record.added_to) if carried or record.added_to else strategy

    def _seconds(self, op: Op, strategy: Strategy) -> float:
        record = record_of(op)
        seconds = self.costs.seconds(record.split_work(op, strategy, self.grid, self.costs.target))
        for kind, axes, size in record.exchanges(op, strategy, self.grid):
            seconds += self.costs.over(kind, self.grid.mesh_axes(axes)).seconds(size)
        return seconds


def _carrying(strategy: Strategy, carried: Axes, linear: tuple[int, ...], added_to: tuple[int, ...]) -> Strategy:
    """The strategy with partial sums along the ``carried`` axes, passed from the ``linear`` operands to the result."""
    partial = tuple(sorted(strategy.results[0].partial + carried))
    pending = dict.fromkeys(linear, carried) | dict.fromkeys(added_to, partial)
    operands = tuple(Layout(layout.dims, pending.get(i, ())) for i, layout in enumerate(strategy.operands))
    return Strategy(operands, tuple(Layout(layout.dims, partial) for layout in strategy.results), strategy.spread)

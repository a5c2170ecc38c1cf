"""Where each axis may go, on a grid with too many axes to try each of them everywhere.

Such a grid comes from pins that tell its axes apart, and those also say what the axes are for. So each pinned dimension
is followed through the program, and an op offers an axis the factors that are nearest to its pins.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from autoshard.ir import Block, Op, Value
from autoshard.layout import Grid, Offers, Pin
from autoshard.ops import Rule, record_of
from autoshard.ops.constants import is_remade
from autoshard.search.graphs import Graph

#: About as many strategies as an op has on three axes.
_MOST_STRATEGIES = 112


class Reach:
    def __init__(self, grid: Grid, main: Block, rules: Mapping[Op, Rule | None], pins: Iterable[tuple[Value, Pin]]):
        self._grid = grid
        graph = Graph(edge for a, b in _links(main, rules) for edge in ((a, b), (b, a)))
        starts: list[set[Hashable]] = [set() for _ in grid.axes]
        for value, pin in pins:
            for dim, axes in enumerate(pin.dims):
                for axis in grid.from_mesh_axes(axes):
                    starts[axis].add((value, dim))
        self._distances = list(map(graph.distances, starts))
        self._shared: dict[Hashable, Offers] = {}

    def for_op(self, op: Op, rule: Rule) -> Offers:
        """Ops that have to be split alike get the offers of the first."""
        offers, pair = self._offers(op, rule.sizes), record_of(op).partners(op)
        return offers if pair is None else self._shared.setdefault((pair, rule.sizes), offers)

    def for_tensor(self, value: Value, pin: Pin | None) -> Offers:
        if pin is None:
            return self._offers(value, value.shape)
        homes = {axis: (dim,) for dim, axes in enumerate(pin.dims) for axis in self._grid.from_mesh_axes(axes)}
        free = self._offers(value, [size if dim in pin.open else 1 for dim, size in enumerate(value.shape)])
        return tuple(homes.get(axis, free[axis]) for axis in self._grid.axes)

    def _offers(self, owner: Op | Value, sizes: Sequence[int]) -> Offers:
        """For an op's factors or a tensor's dimensions."""
        wishes = []
        for axis, distances in enumerate(self._distances):
            fitting = [i for i, size in enumerate(sizes) if size and size % self._grid.sizes[axis] == 0]
            ranked = sorted((distances.get((owner, i), math.inf), -sizes[i], i) for i in fitting)
            for rank, (distance, _, i) in enumerate(ranked):
                # Nothing hints at the use of an axis that no pin names, so it needs more to choose from.
                turn = 0.4 * rank if not distances else rank + 2 * (rank > 0 and distance == math.inf)
                wishes.append((turn, distance, axis, i))
        offers: list[list[int]] = [[] for _ in self._grid.axes]
        for turn, _, axis, i in sorted(wishes):
            count = math.prod(1 + len(own) + (other == axis) for other, own in enumerate(offers))
            if not turn or count <= _MOST_STRATEGIES:
                offers[axis].append(i)
        return tuple(tuple(sorted(own)) for own in offers)


def _links(main: Block, rules: Mapping[Op, Rule | None]) -> Iterator[tuple[Hashable, Hashable]]:
    """Between the dimensions of tensors and the factors of ops, where one can be split as the other is."""
    for op in main.walk():
        if rule := rules.get(op):
            for value, dims in zip(op.operands + op.results, rule.operands + rule.results):
                for dim, factors in enumerate(dims if not is_remade(value.op) else ()):
                    yield from (((value, dim), (op, f)) for f in [f for f in factors if rule.sizes[f] > 1][:1])
            continue
        sides = [op.operands] if op.name != "case" else []
        if op.name in ("while", "case"):
            sides += [side for region in op.regions for side in (region.args, region.results)]
        for side in sides:
            for value, result in zip(side, op.results):
                if value.shape == result.shape and not is_remade(value.op):
                    yield from (((value, dim), (result, dim)) for dim in range(value.type.rank))

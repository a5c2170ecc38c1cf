"""Reshards, as shortest paths over single collectives."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autoshard.ir import Type
from autoshard.layout import Axes, Grid, Layout, subsets
from autoshard.search.costs import CostModel, Price

#: Every step costs at least as much as holding this many bytes, so that no route takes a needless one.
_STEP_BYTES = 16


class Step(NamedTuple):
    """One move: a collective, or a local "slice", "mask" (replicas become terms) or "embed" (shards become terms)."""

    kind: str
    axes: Axes
    before: Layout
    after: Layout


class Router:
    """Finds and prices the cheapest way between two layouts of a tensor."""

    def __init__(self, grid: Grid, costs: CostModel) -> None:
        self.grid = grid
        self.costs = costs
        self._price = functools.cache(self._price_of)
        self._share = functools.cache(self._share_of)
        self._map = functools.cache(self._draw_map)
        self._rows: dict[tuple[_Map, float], dict[Layout, np.ndarray]] = collections.defaultdict(dict)
        self.route = functools.cache(self._route)

    def seconds(
        self, type: Type, sources: Sequence[Layout], targets: Sequence[Layout], is_wide: bool = False
    ) -> np.ndarray:
        """The cost from each source to each target. If the tensor ``is_wide``, its terms are twice its size."""
        chart = self._chart(type, [*sources, *targets], is_wide)
        columns = [chart.index[layout] for layout in targets]
        return np.array(self._distances(chart, type.nbytes, sources))[:, columns]

    def _route(self, type: Type, source: Layout, target: Layout, is_wide: bool = False) -> tuple[Step, ...]:
        chart = self._chart(type, [source, target], is_wide)
        (distances,) = self._distances(chart, type.nbytes, [source])
        weights = chart.weights(type.nbytes)
        steps: list[Step] = []
        while target != source:
            arriving = np.flatnonzero(chart.ends == chart.index[target])
            steps.append(chart.steps[arriving[np.argmin(distances[chart.starts[arriving]] + weights[arriving])]])
            target = steps[-1].before
        return tuple(reversed(steps))

    def _chart(self, type: Type, layouts: Sequence[Layout], is_wide: bool) -> _Map:
        """Tensors whose dimensions the same axes divide share a map."""
        shape = tuple(math.gcd(size or 1, self.grid.device_count) for size in type.shape)
        partial = any(layout.partial for layout in layouts)
        return self._map(shape, partial, partial and is_wide)

    def _distances(self, chart: _Map, size: float, sources: Sequence[Layout]) -> list[np.ndarray]:
        rows = self._rows[chart, size]
        if missing := [layout for layout in dict.fromkeys(sources) if layout not in rows]:
            rows.update(zip(missing, chart.distances(missing, size)))
        return [rows[layout] for layout in sources]

    def _draw_map(self, shape: tuple[int, ...], partial: bool, is_wide: bool) -> _Map:
        layouts = self.grid.layouts(shape, partial, any_order=True)
        known = set(layouts)
        steps = [step for layout in layouts for step in self._moves(layout) if step.after in known]
        tilings = {layout: tuple(map(self.grid.size, layout.dims)) for layout in layouts}
        alike = collections.defaultdict(list)
        for layout in layouts:
            alike[tilings[layout], layout.partial].append(layout)
        for a, b in (pair for group in alike.values() for pair in itertools.permutations(group, 2)):
            steps.append(Step("collective_permute", self._moved_axes(a, b), a, b))
        fixed, per_byte = np.array([self._step_cost(step, is_wide) for step in steps]).reshape(-1, 2).T
        return _Map(layouts, steps, fixed, per_byte)

    def _step_cost(self, step: Step, is_wide: bool) -> tuple[float, float]:
        """The seconds that it always takes, and those for each byte of the whole tensor."""
        price = self._price(step.kind, step.axes)
        share = max(self._share(step.before, is_wide), self._share(step.after, is_wide))
        return price.latency + _STEP_BYTES * self.costs.nudge, price.seconds_per_byte * share

    def _share_of(self, layout: Layout, is_wide: bool) -> float:
        return (2 if is_wide and layout.partial else 1) / math.prod(map(self.grid.size, layout.dims))

    def _price_of(self, kind: str, axes: Axes) -> Price:
        if kind == "slice":
            return Price(0.0, 0.0, 0.0)
        if kind in ("mask", "embed"):
            return Price(0.0, 1 / self.costs.memory_bandwidth + self.costs.nudge, 0.0)
        return self.costs.over(kind, self.grid.mesh_axes(axes))

    def _moves(self, layout: Layout) -> Iterator[Step]:
        """Every step from ``layout`` but permutes. An axis joins or leaves a dimension at its minor end."""
        dims = list(enumerate(layout.dims))
        for axis in self.grid.unused(layout):
            yield Step("mask", (axis,), layout, Layout(layout.dims, tuple(sorted((*layout.partial, axis)))))
            for dim, held in dims:
                yield Step("slice", (axis,), layout, layout.with_dim(dim, (*held, axis)))
        for axes in subsets(layout.partial)[1:]:
            summed = Layout(layout.dims, tuple(axis for axis in layout.partial if axis not in axes))
            yield Step("all_reduce", axes, layout, summed)
            for order, (dim, held) in itertools.product(itertools.permutations(axes), dims):
                yield Step("reduce_scatter", order, layout, summed.with_dim(dim, held + order))
        for dim, held in dims:
            for keep in range(len(held)):
                axes, gathered = held[keep:], layout.with_dim(dim, held[:keep])
                yield Step("all_gather", axes, layout, gathered)
                yield Step("embed", axes, layout, Layout(gathered.dims, tuple(sorted(layout.partial + axes))))
                for other, there in dims:
                    if other != dim:
                        yield Step("all_to_all", axes, layout, gathered.with_dim(other, there + axes))

    def _moved_axes(self, a: Layout, b: Layout) -> Axes:
        def places(layout: Layout) -> dict[int, tuple[int, int]]:
            dims = enumerate(layout.dims)
            return {axis: (dim, self.grid.size(axes[:i])) for dim, axes in dims for i, axis in enumerate(axes)}

        before, after = places(a), places(b)
        return tuple(axis for axis in self.grid.axes if before.get(axis) != after.get(axis))


class _Map:
    """The layouts of one kind of tensor, and the steps between them, sorted by where they end."""

    def __init__(self, layouts: list[Layout], steps: list[Step], fixed: np.ndarray, per_byte: np.ndarray) -> None:
        self.index = {layout: i for i, layout in enumerate(layouts)}
        ends = np.array([self.index[step.after] for step in steps], int)
        order = np.argsort(ends, kind="stable")
        self.steps = [steps[i] for i in order]
        self.starts = np.array([self.index[step.before] for step in self.steps], int)
        self.ends = ends[order]
        self._fixed, self._per_byte = fixed[order], per_byte[order]

    def weights(self, size: float) -> np.ndarray:
        return self._fixed + size * self._per_byte

    def distances(self, sources: Sequence[Layout], size: float) -> np.ndarray:
        """Bellman-Ford from all sources at once. Routes are a few steps long, so it ends in a few rounds."""
        table = np.full((len(sources), len(self.index)), np.inf)
        table[range(len(sources)), [self.index[layout] for layout in sources]] = 0
        reached, first = np.unique(self.ends, return_index=True)
        weights = self.weights(size)
        while self.steps:
            best = np.minimum.reduceat(table.take(self.starts, axis=1) + weights, first, axis=1)
            if not (best < table[:, reached]).any():
                break
            table[:, reached] = np.minimum(table[:, reached], best)
        return table

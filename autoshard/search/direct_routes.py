"""Reshards on a grid with too many layouts to find shortest paths among. Each step is the most promising one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from autoshard.ir import Type
from autoshard.layout import Axes, Grid, Layout, subsets
from autoshard.search.costs import CostModel
from autoshard.search.routes import Router, Step


class DirectRouter(Router):
    """A route does not depend on the tensor's shape, so all tensors share the work of finding it."""

    def __init__(self, grid: Grid, costs: CostModel) -> None:
        super().__init__(grid, costs)
        self._totals: dict[tuple[Layout, bool], dict[Layout, tuple[float, float]]] = {}
        self._difference = functools.cache(_difference)
        self._unused = functools.cache(grid.unused)

    def seconds(
        self, type: Type, sources: Sequence[Layout], targets: Sequence[Layout], is_wide: bool = False
    ) -> np.ndarray:
        distinct = {source: i for i, source in enumerate(dict.fromkeys(sources))}
        columns = {}
        for target in dict.fromkeys(targets):
            known = self._totals.setdefault((target, is_wide), {target: (0.0, 0.0)})
            totals = [known.get(source) or self._total(source, target, is_wide, known) for source in distinct]
            columns[target] = np.array(totals) @ (1.0, type.nbytes)
        return np.array([columns[target] for target in targets]).T[[distinct[source] for source in sources]]

    def _route(self, type: Type, source: Layout, target: Layout, is_wide: bool = False) -> tuple[Step, ...]:
        if source == target:
            return ()
        step = self._next(source, target)
        return step, *self._route(type, step.after, target)

    def _total(
        self, source: Layout, target: Layout, is_wide: bool, known: dict[Layout, tuple[float, float]]
    ) -> tuple[float, float]:
        step = self._next(source, target)
        own, rest = self._step_cost(step, is_wide), known.get(step.after)
        rest = rest or self._total(step.after, target, is_wide, known)
        total = known[source] = own[0] + rest[0], own[1] + rest[1]
        return total

    def _next(self, now: Layout, target: Layout) -> Step:
        """What shrinks the tensor comes first, and what enlarges it last."""
        surplus, wanted = zip(*map(self._difference, now.dims, target.dims)) if now.dims else ((), ())
        ready = [(dim, axes) for dim, axes in enumerate(wanted) if axes and not surplus[dim]]
        for dim, axes in ready:
            if axes[0] in self._unused(now):
                return Step("slice", axes[:1], now, now.with_dim(dim, now.dims[dim] + axes[:1]))
        for dim, axes in ready:
            if run := tuple(itertools.takewhile(now.partial.__contains__, axes)):
                return Step("reduce_scatter", run, now, _summed(now, run).with_dim(dim, now.dims[dim] + run))
        placed = sum(wanted, ())
        if done := tuple(axis for axis in now.partial if axis not in target.partial and axis not in placed):
            return Step("all_reduce", done, now, _summed(now, done))
        for (dim, axes), (other, extra) in itertools.product(ready, enumerate(surplus)):
            if axes[0] in extra and (run := extra[extra.index(axes[0]) :]) == axes[: len(run)]:
                left = now.with_dim(other, now.dims[other][: -len(run)])
                return Step("all_to_all", run, now, left.with_dim(dim, now.dims[dim] + run))
        if not any(surplus):
            axis = next(axis for axis in target.partial if axis not in now.partial)
            return Step("mask", (axis,), now, Layout(now.dims, tuple(sorted((*now.partial, axis)))))
        if any(extra and axes for extra, axes in zip(surplus, wanted)) and (nearer := self._rearranged(now, target)):
            return Step("collective_permute", self._moved_axes(now, nearer), now, nearer)
        return _gather(now, target, surplus, placed)

    def _rearranged(self, now: Layout, target: Layout) -> Layout | None:
        """A layout with shards of the same shape, in which more axes are where they should be."""
        size, dims = self.grid.size, []
        for held, goal in zip(now.dims, target.dims):
            count = len(goal)
            while size(held) % size(goal[:count]) or any(axis in now.partial for axis in goal[:count]):
                count -= 1
            dims.append(goal[:count])
        if not any(self._difference(held, start)[1] for held, start in zip(now.dims, dims)):
            return None
        for dim, held in enumerate(now.dims):
            if (missing := size(held) // size(dims[dim])) > 1:
                taken = sum(dims, now.partial)
                spare = tuple(axis for axis in dict.fromkeys(held + self.grid.axes) if axis not in taken)
                if (filling := next((axes for axes in subsets(spare) if size(axes) == missing), None)) is None:
                    return None
                dims[dim] += filling
        return Layout(tuple(dims), now.partial)


def _difference(held: Axes, goal: Axes) -> tuple[Axes, Axes]:
    """What follows their common start, in each."""
    common = next((i for i, (a, b) in enumerate(zip(held, goal)) if a != b), min(len(held), len(goal)))
    return held[common:], goal[common:]


def _summed(layout: Layout, axes: Axes) -> Layout:
    return Layout(layout.dims, tuple(axis for axis in layout.partial if axis not in axes))


def _gather(now: Layout, target: Layout, surplus: Sequence[Axes], placed: Axes) -> Step:
    """Of axes that the target does not use, if any are at a minor end. Those that it wants partial stay local."""
    dim = min((d for d, extra in enumerate(surplus) if extra), key=lambda d: surplus[d][-1] in placed)
    is_local = surplus[dim][-1] in target.partial
    alike = itertools.takewhile(lambda a: a not in placed and (a in target.partial) == is_local, surplus[dim][::-1])
    axes = surplus[dim][-max(len(list(alike)), 1) :]
    gathered = now.with_dim(dim, now.dims[dim][: -len(axes)])
    if is_local:
        return Step("embed", axes, now, Layout(gathered.dims, tuple(sorted(now.partial + axes))))
    return Step("all_gather", axes, now, gathered)

"""Reshards on a grid with too many layouts to find shortest paths among. Each step is the most promising one."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from autoshard.ir import Type
from autoshard.layout import Axes, Grid, Layout
from autoshard.search.costs import CostModel
from autoshard.search.routes import Router, Step


class _Gap(NamedTuple):
    """How two layouts differ: in each dimension that does, the axes that follow their common start, and their terms.

    Dimensions are sorted, so that few gaps stand for very many pairs of layouts.
    """

    dims: tuple[tuple[Axes, Axes], ...]
    partial: Axes
    wanted_partial: Axes


class DirectRouter(Router):
    def __init__(self, grid: Grid, costs: CostModel) -> None:
        super().__init__(grid, costs)
        self._difference = functools.cache(_difference)
        self._total = functools.cache(self._total_of)
        self._numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
        self._priced: dict[bool, dict[bytes, tuple[float, float]]] = {False: {}, True: {}}

    def seconds(
        self, type: Type, sources: Sequence[Layout], targets: Sequence[Layout], is_wide: bool = False
    ) -> np.ndarray:
        """Numbers the differences of all pairs at once, and prices one pair of each gap."""
        numbers, priced = self._numbers, self._priced[is_wide]
        columns, shares = [], np.ones((len(sources), len(targets)))
        for dim in range(type.rank):
            (held, i), (goals, j) = (_distinct([x.dims[dim] for x in side]) for side in (sources, targets))
            table = [[self._difference(a, b) for b in goals] for a in held]
            columns.append(np.array([[numbers[pair] for pair in row] for row in table])[np.ix_(i, j)])
            kept = [[self.grid.size(a) / self.grid.size(extra) for extra, _ in row] for a, row in zip(held, table)]
            shares /= np.array(kept)[np.ix_(i, j)]
        terms = np.broadcast_arrays(*np.ix_(*([numbers[x.partial] for x in side] for side in (sources, targets))))
        table_of_keys = np.stack([*np.sort(columns, axis=0), *terms], axis=-1).astype(np.int32)
        keys = table_of_keys.view(f"V{table_of_keys[0, 0].nbytes}").ravel().tolist()
        for key, place in dict(zip(keys, itertools.count())).items():
            if key not in priced:
                row, column = divmod(place, len(targets))
                priced[key] = self._total(self._gap(sources[row], targets[column]), is_wide)
        totals = np.fromiter(itertools.chain.from_iterable(map(priced.__getitem__, keys)), float)
        fixed, per_byte = totals.reshape(-1, 2).T.reshape(2, *shares.shape)
        return fixed + per_byte * shares * type.nbytes

    def _route(self, type: Type, source: Layout, target: Layout, is_wide: bool = False) -> tuple[Step, ...]:
        if source == target:
            return ()
        gap, differences = self._gap(source, target), list(map(self._difference, source.dims, target.dims))
        kind, axes, _, nearer = self._next(gap)
        after = source._replace(partial=nearer.partial)
        for pair, ending in zip(gap.dims, nearer.dims):
            dim = differences.index(pair)
            after = after.with_dim(dim, source.dims[dim][: len(source.dims[dim]) - len(pair[0])] + ending)
        return Step(kind, axes, source, after), *self._route(type, after, target)

    def _gap(self, source: Layout, target: Layout) -> _Gap:
        differences = filter(any, map(self._difference, source.dims, target.dims))
        return _Gap(tuple(sorted(differences)), source.partial, target.partial)

    def _total_of(self, gap: _Gap, is_wide: bool) -> tuple[float, float]:
        """The seconds that closing a gap always takes, and those for each byte that the common axes leave."""
        if not gap.dims and gap.partial == gap.wanted_partial:
            return 0.0, 0.0
        step = self._next(gap)
        left = self._gap(step.after, Layout(tuple([wanted for _, wanted in gap.dims]), gap.wanted_partial))
        (fixed, per_byte), (later, later_per_byte) = self._step_cost(step, is_wide), self._total(left, is_wide)
        settled = self.grid.size(sum(step.after.dims, ())) / self.grid.size(sum([extra for extra, _ in left.dims], ()))
        return fixed + later, per_byte + later_per_byte / settled

    def _next(self, gap: _Gap) -> Step:
        """A step between layouts of the gap's own dimensions. What shrinks comes first, and what enlarges last."""
        surplus, wanted = zip(*gap.dims) if gap.dims else ((), ())
        now, held, placed = Layout(surplus, gap.partial), sum(surplus, gap.partial), sum(wanted, ())
        ready = [(dim, axes) for dim, axes in enumerate(wanted) if not surplus[dim]]
        for dim, axes in ready:
            if axes[0] not in held:
                return Step("slice", axes[:1], now, now.with_dim(dim, axes[:1]))
        for dim, axes in ready if gap.partial else ():
            if run := tuple(itertools.takewhile(gap.partial.__contains__, axes)):
                return Step("reduce_scatter", run, now, _summed(now, run).with_dim(dim, run))
        if done := tuple([axis for axis in gap.partial if axis not in gap.wanted_partial and axis not in placed]):
            return Step("all_reduce", done, now, _summed(now, done))
        for (dim, axes), (other, extra) in itertools.product(ready, enumerate(surplus)):
            if axes[0] in extra and (run := extra[extra.index(axes[0]) :]) == axes[: len(run)]:
                return Step("all_to_all", run, now, now.with_dim(other, extra[: -len(run)]).with_dim(dim, run))
        if not gap.dims:
            axis = next(axis for axis in gap.wanted_partial if axis not in gap.partial)
            return Step("mask", (axis,), now, Layout((), tuple(sorted((*gap.partial, axis)))))
        if any(map(all, gap.dims)) and (nearer := self._rearranged(now, wanted)):
            return Step("collective_permute", self._moved_axes(now, nearer), now, nearer)
        return _gather(now, gap.wanted_partial, placed)

    def _rearranged(self, now: Layout, wanted: Sequence[Axes]) -> Layout | None:
        """A layout with shards of the same shape, in which some of the wanted axes are in place."""
        size, dims = self.grid.size, []
        for held, goal in zip(now.dims, wanted):
            while size(held) % size(goal) or not set(goal).isdisjoint(now.partial):
                goal = goal[:-1]
            dims.append(goal)
        if not any(dims):
            return None
        for dim, held in enumerate(now.dims):
            if (missing := size(held) // size(dims[dim])) > 1:
                taken = sum(dims, ())
                spare = tuple([axis for axis in dict.fromkeys(sum(now.dims, held)) if axis not in taken])
                fillings = (axes for n in range(len(spare)) for axes in itertools.combinations(spare, n + 1))
                if (filling := next((axes for axes in fillings if size(axes) == missing), None)) is None:
                    return None
                dims[dim] += filling
        return Layout(tuple(dims), now.partial)


def _distinct(items: Sequence[Axes]) -> tuple[list[Axes], list[int]]:
    """And the place of each item among them."""
    places = {item: i for i, item in enumerate(dict.fromkeys(items))}
    return list(places), [places[item] for item in items]


def _difference(held: Axes, goal: Axes) -> tuple[Axes, Axes]:
    """What follows their common start, in each."""
    common = next((i for i, (a, b) in enumerate(zip(held, goal)) if a != b), min(len(held), len(goal)))
    return held[common:], goal[common:]


def _summed(layout: Layout, axes: Axes) -> Layout:
    return Layout(layout.dims, tuple(axis for axis in layout.partial if axis not in axes))


def _gather(now: Layout, wanted_partial: Axes, placed: Axes) -> Step:
    """Of axes that are wanted nowhere, if any are at a minor end. Those that are wanted partial stay local."""
    dim, held = min(((d, axes) for d, axes in enumerate(now.dims) if axes), key=lambda pair: pair[1][-1] in placed)
    is_local = held[-1] in wanted_partial
    alike = itertools.takewhile(lambda axis: axis not in placed and (axis in wanted_partial) == is_local, held[::-1])
    axes = held[-max(len(list(alike)), 1) :]
    gathered = now.with_dim(dim, held[: -len(axes)])
    if is_local:
        return Step("embed", axes, now, Layout(gathered.dims, tuple(sorted(now.partial + axes))))
    return Step("all_gather", axes, now, gathered)

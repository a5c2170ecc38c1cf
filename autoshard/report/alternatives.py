"""Prices the layouts that a tensor was not given.

Forcing one layout and leaving all else alone would only price a reshard back. So the ops around the tensor are planned
again, and the figures are read from the program that results, as the plan's own are.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoshard import fitting, ilp
from autoshard.fitting import Search
from autoshard.layout import Layout
from autoshard.recorder import Recorder
from autoshard.search.space import End
from autoshard.spmd.tally import Tally

#: The work for one answer: pairs of strategies in each solve, solves, and ops partitioned in all.
_PAIRS = 150_000
_PAIRS_WITH_MEMORY = 20_000
_SOLVES = 9
_OPS = 60_000


class Alternative(NamedTuple):
    layout: Layout
    size: float
    tally: Tally


class Comparison(NamedTuple):
    """``priced`` are among the ``possible`` other layouts. With ``is_local``, distant ops kept their strategies."""

    priced: list[Alternative]
    possible: int
    is_local: bool


def affordable(search: Search) -> int:
    """How many alternatives can be partitioned in a few seconds."""
    return max(3, _OPS // max(1, len(search.folded.space.node_of)))


def compare(search: Search, ends: Sequence[End], most: int) -> Comparison:
    """Gives all of ``ends``, which have one type and one layout, up to ``most`` other layouts in turn."""
    folded, present, port = search.folded, search.assignment.layout(ends[0]), ends[0].port
    allowed = set(port.layouts).intersection(*(end.port.layouts for end in ends))
    others = [layout for layout in port.layouts if layout in allowed and layout != present]
    if not others:
        return Comparison([], 0, False)
    problem = folded.problem
    if search.frugal:  # memory decided this plan, so the others get no more of it
        problem = dataclasses.replace(problem, usages=folded.usages)
        problem = dataclasses.replace(problem, limit=_solve(problem, dict(enumerate(search.choice))).peak)
    nodes = {int(folded.colours[end.node]): end for end in ends}
    near = _neighbourhood(problem, list(nodes), _PAIRS_WITH_MEMORY if search.frugal else _PAIRS)
    far = {node: int(choice) for node, choice in enumerate(search.choice) if node not in near}
    solutions = {}
    for layout in sorted(others, key=lambda layout: (any(layout.dims), _distance(layout, present)))[:_SOLVES]:
        forced = {node: end.port.layouts.index(layout) for node, end in nodes.items()}
        solutions[layout] = _solve(problem, far | forced)
    priced = []
    # The replicated layout is always shown, since it is what people expect when nothing is said.
    for layout in sorted(solutions, key=lambda layout: (any(layout.dims), solutions[layout].cost))[:most]:
        if np.isfinite(solutions[layout].cost):
            other = fitting.realise(folded, solutions[layout].choice, search.frugal, 0.0, Recorder(lambda *_: None))
            priced.append(Alternative(layout, float(port.sizes[port.layouts.index(layout)]), other.tally))
    return Comparison(sorted(priced, key=lambda other: other.tally.seconds), len(others), bool(far))


def _distance(a: Layout, b: Layout) -> int:
    """The number of axes that have to move."""
    return len({axis for ours, theirs in zip(a.dims, b.dims) for axis in set(ours) ^ set(theirs)})


def _neighbourhood(problem: ilp.Problem, seeds: list[int], pairs: int) -> set[int]:
    """The nodes nearest to ``seeds``, until their edges hold ``pairs`` pairs of strategies."""
    if sum(edge.costs.size for edge in problem.edges) <= pairs:
        return set(range(len(problem.costs)))
    edges = collections.defaultdict(list)
    for a, b, costs in problem.edges:
        if min(costs.shape) > 1:
            edges[a].append((b, costs.size))
            edges[b].append((a, costs.size))
    near: set[int] = set()
    queue = collections.deque(seeds)
    while queue and pairs > 0:
        if (node := queue.popleft()) not in near:
            near.add(node)
            pairs -= sum(size for other, size in edges[node] if other in near)
            queue.extend(other for other, _ in edges[node])
    return near.union(seeds)


def _solve(problem: ilp.Problem, fixed: dict[int, int]) -> ilp.Solution:
    """The best choice that agrees with ``fixed``, or else the leanest. Its cost is infinite if none is allowed."""
    keep = [slice(fixed[n], fixed[n] + 1) if n in fixed else slice(None) for n in range(len(problem.costs))]
    narrowed = ilp.Problem(
        [costs[part] for costs, part in zip(problem.costs, keep)],
        [ilp.Edge(a, b, costs[keep[a], keep[b]]) for a, b, costs in problem.edges],
        [usage._replace(amounts=usage.amounts[keep[usage.node]]) for usage in problem.usages],
        problem.limit,
    )
    try:
        solution = ilp.solve(narrowed)
    except ilp.InfeasibleError as error:
        solution = error.leanest or ilp.Solution(np.zeros(len(keep), int), np.inf, np.inf, np.inf)
    return dataclasses.replace(solution, choice=solution.choice + [part.start or 0 for part in keep])

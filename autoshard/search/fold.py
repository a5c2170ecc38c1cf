"""Folds repeated layers, and writes the search space as the solver's problem.

Nodes are coloured by their choices, and the colours are refined by those of their neighbours. Nodes of one colour
then take the same strategy. That only restricts the search, so any colouring gives a valid plan.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import itertools
import marshal
from collections.abc import Hashable, Iterable

import numpy as np

from autoshard.ilp import Edge, Problem, Usage
from autoshard.search.footprint import Footprint, find_footprint
from autoshard.search.space import Assignment, Space
from autoshard.search.strategies import Choices, Port

#: A space with fewer pairs of strategies than this, over all its edges, is solved as it is.
_PAIRS_WORTH_FOLDING = 1_000_000
_ROUNDS = 4


class Folded:
    """``colours[node]`` is the node of the folded problem that decides for a node of the space."""

    def __init__(self, space: Space) -> None:
        self.space = space
        pairs = sum([len(r.source.port.layouts) * len(r.target.port.layouts) + 100 for r in space.reshards])
        self.colours = _refine(space) if pairs > _PAIRS_WORTH_FOLDING else np.arange(len(space.nodes))
        self._matrix = functools.cache(self._price)

    @property
    def is_folded(self) -> bool:
        return len(self.examples) < len(self.colours)

    @functools.cached_property
    def examples(self) -> list[int]:
        """A node of the space for each colour."""
        return np.unique(self.colours, return_index=True)[1].tolist()

    @functools.cached_property
    def problem(self) -> Problem:
        """The problem without memory."""
        space, colours = self.space, self.colours.tolist()
        times = np.bincount(self.colours, space.times)
        costs = [space.nodes[node].seconds * count for node, count in zip(self.examples, times)]
        totals: dict[tuple[int, int, Port, Port, bool], float] = collections.defaultdict(float)
        for source, target, count, no_shrink in space.reshards:
            totals[colours[source.node], colours[target.node], source.port, target.port, no_shrink] += count
        edges = []
        for (a, b, out, into, no_shrink), count in totals.items():
            matrix = self._matrix(out, into) * count
            if no_shrink:
                matrix[out.sizes[:, None] > into.sizes] = np.inf
            if a == b:
                costs[a] = costs[a] + matrix.diagonal()
            else:
                edges.append(Edge(a, b, matrix))
        for first, *others in (dict.fromkeys(colours[node] for node in nodes) for nodes in space.partners.values()):
            spreads = [[s.spread for s in space.nodes[self.examples[colour]].strategies] for colour in (first, *others)]
            for other, theirs in zip(others, spreads[1:]):
                edges.append(Edge(first, other, np.where([[a == b for b in theirs] for a in spreads[0]], 0, np.inf)))
        return Problem(costs, edges)

    @functools.cached_property
    def usages(self) -> list[Usage]:
        colours = self.colours.tolist()
        return [usage._replace(node=colours[usage.node]) for usage in self._footprint.usages]

    @functools.cached_property
    def _footprint(self) -> Footprint:
        return find_footprint(self.space)

    @functools.cached_property
    def problem_with_memory(self) -> Problem:
        """The problem with its usages. Nodes that only account for memory follow those that decide something."""
        colours, gathers = self.colours.tolist(), self._footprint.gathers
        costs, edges = list(self.problem.costs), list(self.problem.edges)
        # Each gather before a loop gets an instant of its own, since their second copies never exist together.
        ticks = 1 + max((gather.turn for gather in gathers), default=0)
        usages = [Usage(node, amounts, start * ticks, end * ticks) for node, amounts, start, end in self.usages]
        joints: dict[tuple[int, int], tuple[int, np.ndarray, np.ndarray]] = {}
        for source, target, start, end, turn in gathers:
            a, b = colours[source.node], colours[target.node]
            if (a, b) not in joints:  # a node that picks both sizes, because a usage can depend on only one node
                sizes = itertools.product(np.unique(source.port.sizes), np.unique(target.port.sizes))
                before, after = np.array([pair for pair in sizes if pair[0] <= pair[1]]).T
                joints[a, b] = len(costs), before * (before < after), after * (before < after)
                for node, port, picked in ((a, source.port, before), (b, target.port, after)):
                    edges.append(Edge(node, len(costs), np.where(port.sizes[:, None] == picked, 0, np.inf)))
                costs.append(np.zeros(len(before)))
            node, shard, copy = joints[a, b]
            instant = start * ticks + turn
            usages += [Usage(node, shard, start * ticks, end * ticks), Usage(node, copy, instant, instant + 1)]
        return Problem(costs, edges, usages)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal where a choice of strategies by number means the same plan."""
        digest = hashlib.sha256(self.colours.astype("<i8").tobytes())
        numbers: dict[Choices, int] = {}
        for node in self.examples:
            choices = self.space.nodes[node]
            if choices not in numbers:
                digest.update(
                    marshal.dumps([[tuple(x) for x in s.operands + s.results] for s in choices.strategies], 2)
                )
            digest.update(b"%d," % numbers.setdefault(choices, len(numbers)))
        return digest.hexdigest()

    def unfold(self, choice: np.ndarray) -> Assignment:
        return Assignment(self.space, np.asarray(choice)[self.colours].tolist())

    def _price(self, source: Port, target: Port) -> np.ndarray:
        return self.space.router.seconds(source.type, source.layouts, target.layouts, source.is_wide)


def _number(keys: Iterable[Hashable]) -> np.ndarray:
    """Numbers keys in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _scramble(x: np.ndarray) -> np.ndarray:
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        x = x * np.uint64(multiplier)
        x ^= x >> np.uint64(31)
    return x


def _refine(space: Space) -> np.ndarray:
    start = _number(zip(space.nodes, space.times))
    sources = np.array([r.source.node for r in space.reshards], int)
    targets = np.array([r.target.node for r in space.reshards], int)
    kinds = _scramble(
        _number([(r.source.port, r.target.port) for r in space.reshards]).astype(np.uint64) + np.uint64(1)
    )
    colours = start.astype(np.uint64)
    for _ in range(_ROUNDS):
        refined = _scramble(colours + np.uint64(1))
        np.add.at(refined, targets, _scramble(colours[sources] + kinds))
        np.add.at(refined, sources, _scramble(colours[targets] - kinds))
        colours = refined
    return _number(zip(start.tolist(), colours.tolist()))

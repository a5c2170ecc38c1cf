"""Breadth-first search. Importing networkx for it would add to the start of every process."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


class Graph(Generic[Node]):
    def __init__(self, edges: Iterable[tuple[Node, Node]]) -> None:
        self._next: dict[Node, list[Node]] = collections.defaultdict(list)
        for source, target in edges:
            self._next[source].append(target)

    def distances(self, starts: Iterable[Node]) -> dict[Node, int]:
        """For each node that can be reached, the fewest edges from any of the starts."""
        found = dict.fromkeys(starts, 0)
        queue = list(found)
        for node in queue:
            for target in self._next.get(node, ()):
                if target not in found:
                    found[target] = found[node] + 1
                    queue.append(target)
        return found

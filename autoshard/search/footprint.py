"""The memory that each node's choice holds, and when.

The solver's memory is a sum over single nodes, which cannot say "nothing, if my layout is my source's". So a tensor
is counted once at a time: in the layout of whichever node holds it then. That misses short-lived copies, and the
peak of a plan is therefore always read from its partitioned program.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from autoshard.ilp import Usage
from autoshard.ir import Op, Value
from autoshard.ops import record_of
from autoshard.search.liveness import Liveness
from autoshard.search.space import End, Space

_Holder = tuple[int, int, End]


class Gather(NamedTuple):
    """A tensor that stays in memory at ``source``, and that a loop reads at ``target`` during ``[start, end)``.

    If the target is larger, the loop holds both, and gathering it takes a second copy. Those take turns.
    """

    source: End
    target: End
    start: int
    end: int
    turn: int


class Footprint(NamedTuple):
    usages: list[Usage]
    gathers: list[Gather]


def find_footprint(space: Space) -> Footprint:
    live = Liveness(space.module.main, space.boundary.donated, space.costs.target)
    return Footprint(
        _usages(space, live), [g for op in live.span if op.name == "while" for g in _gathers(space, live, op)]
    )


def _gathers(space: Space, live: Liveness, loop: Op) -> list[Gather]:
    body = loop.regions[1]
    ends = [
        (space.made[value], space.made[result])
        for value, before, after, result in zip(loop.operands, body.args, body.results, loop.results)
        if before is after and value.op is None
    ]
    growing = [(source, target) for source, target in ends if source.port.sizes.min() < target.port.sizes.max()]
    return [Gather(source, target, *live.span[loop], turn) for turn, (source, target) in enumerate(growing)]


def _usages(space: Space, live: Liveness) -> list[Usage]:
    """Tensors too small to matter are left out."""
    kept = [(end, 0, live.length) for i, end in enumerate(space.results) if i not in space.boundary.donated]
    for value, (start, stop) in live.buffers.items():
        if value in space.made and value.type.size > 1:
            kept += _in_turn([(start, stop, space.made[value]), *_takers(space, live, value, start, stop)])
    for op in live.span:
        for source, alias in zip(op.operands, op.results) if record_of(op).is_alias else ():
            if alias in space.rests and not _is_handed_on(space, source):  # perhaps a copy, beside its source
                kept.append((space.rests[alias], live.span[op][1], live.ends[alias]))
    for op, node in space.node_of.items():
        if record_of(op).multiplies(op):
            for value, port in zip(op.operands, space.nodes[node].operands):
                if value in space.rests or value.op is None:  # gathered for this op alone, perhaps
                    kept.append((End(node, port), *live.span[op]))
    usages = [Usage(end.node, end.port.sizes, start, stop) for end, start, stop in kept if start < stop]
    waiting = [(space.made[value], count, span) for value, count, span in live.waiting()]
    return usages + [Usage(end.node, end.port.sizes * count, *span) for end, count, span in waiting]


def _takers(space: Space, live: Liveness, value: Value, start: int, stop: int) -> Iterator[_Holder]:
    """The nodes that take a value over from the one that made it, each from those before it."""
    readers = [(op, index) for op, _, index in space.users[value] if op is not None]
    spans = [live.span[op] for op, _ in readers]
    if value in space.rests and value.op is not None:
        yield live.span[value.op][1], stop, space.rests[value]
    elif value in space.rests and spans:
        yield min(begin for begin, _ in spans), max(end for _, end in spans), space.rests[value]
    elif value.op is not None and len(readers) == 1 and readers[0][0] in space.node_of:
        ((op, index),) = readers
        node = space.node_of[op]
        at_once = any(layout.partial for layout in space.made[value].port.layouts)
        yield live.span[value.op][1] if at_once else spans[0][0], stop, End(node, space.nodes[node].operands[index])
    for (op, index), (begin, end) in zip(readers, spans):
        if op.name == "while" and op.regions[1].args[index] is op.regions[1].results[index]:
            yield begin, end, space.made[op.results[index]]
            yield from _takers(space, live, op.regions[1].args[index], begin, end)
        elif record_of(op).is_alias and _is_handed_on(space, value):
            yield end, stop, space.made[op.results[index]]
            yield from _takers(space, live, op.results[index], end, stop)


def _is_handed_on(space: Space, value: Value) -> bool:
    """Whether the value's memory passes to its only reader. An argument keeps its own."""
    return value.op is not None and len(space.users[value]) == 1


def _in_turn(holders: list[_Holder]) -> Iterator[tuple[End, int, int]]:
    """Cuts overlapping intervals so that, at each time, only the last holder that covers it counts."""
    cuts = sorted({time for start, stop, _ in holders for time in (start, stop)})
    for begin, end in itertools.pairwise(cuts):
        covering = [holder for start, stop, holder in holders if start <= begin < stop]
        if covering:
            yield covering[-1], begin, end

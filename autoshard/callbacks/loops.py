"""Lets the guard end a program's long loops."""

from __future__ import annotations

import functools

from autoshard import compat
from autoshard.ir import Block, Builder, Op, Type, Value
from autoshard.ir.queries import trip_count
from autoshard.spmd.effects import call_python, is_relay

#: A loop asks whether to go on once in this many trips.
_TRIPS = 64


def with_watched_loops(main: Block, host: compat.HostSide) -> compat.HostSide:
    """Zeros in place of a callback's results could keep a loop going for ever, so it keeps asking the guard."""
    if host.may_go_on is None:
        return host
    callbacks = list(host.callbacks)
    for loop, block in [(op, outer) for outer in _blocks(main) for op in outer.ops if op.name == "while"]:
        if not is_relay(loop) and ((trips := trip_count(loop)) is None or trips > _TRIPS):
            _watch(loop, block, len(callbacks))
            callbacks.append(functools.partial(host.may_go_on, object()))
    return host._replace(callbacks=tuple(callbacks))


def _blocks(main: Block) -> list[Block]:
    return [main, *(region for op in main.walk() for region in op.regions)]


def _watch(loop: Op, block: Block, callback: int) -> None:
    """Adds a count of the trips to a loop in ``block``, and the callback's answer to its condition."""
    (condition, body), count, flag = loop.regions, Type((), "ui32"), Type((), "i1")
    before, test, trip, asking, silent = (Builder(loop.location) for _ in range(5))
    loop.operands.append(before.full(0, count))
    block.ops.insert(block.ops.index(loop), *before.ops)
    loop.results.append(Value(count, loop))
    for region in loop.regions:
        region.args.append(Value(count))
    body.results.append(trip.elementwise("add", body.args[-1], trip.full(1, count)))
    body.ops += trip.ops
    answers = (
        [silent.full(True, flag)],
        call_python(asking, callback, [asking.value("partition_id", [], count)], [flag]),
    )
    is_due = test.compare(
        "EQ", test.elementwise("remainder", condition.args[-1], test.full(_TRIPS, count)), test.full(_TRIPS - 1, count)
    )
    branches = [Block([], b.ops, answer) for b, answer in zip((silent, asking), answers)]
    (allowed,) = test.add("case", [test.convert(is_due, "i32")], [flag], regions=branches)
    condition.results = [test.elementwise("and", condition.results[0], allowed)]
    condition.ops += test.ops

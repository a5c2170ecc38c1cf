"""Gives each stage its own accumulator for a weight that several stages use, such as a tied embedding.

Their gradients then meet once a step, after the microbatches, rather than once a microbatch.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping

from autoshard.ir import Builder, Op, Value
from autoshard.ir.queries import splat
from autoshard.ops import record_of
from autoshard.ops.rules import MOST_GAIN
from autoshard.spmd.terms import wide
from autoshard.stages.flow import Flow
from autoshard.stages.ops import reads
from autoshard.stages.outline import Carry, Outline


def find_sums(flow: Flow) -> dict[Op, tuple[int, ...]]:
    """The ops through which terms reach an accumulator and nothing else, with the operands that are such terms."""
    outline = flow.outline
    uses = collections.Counter([*(v for op in outline.body for v in reads(op)), *(c.after for c in outline.carries)])
    terms = set(_added(flow).values())
    sums = {}
    for op in reversed(outline.body[flow.turn :]):
        if len(op.results) == 1 and op.result in terms and uses[op.result] == 1 and (places := _linear_in(op)):
            sums[op] = places
            terms.update(op.operands[place] for place in places)
    return dict(reversed(sums.items()))


def split_accumulators(flow: Flow, stages: Mapping[Op, int]) -> Outline | None:
    """None if every accumulator's terms come from one stage already."""
    outline, sums = flow.outline, find_sums(flow)
    before, body, after = Builder(), Builder(), Builder()
    terms: dict[Value, dict[int | None, Value]] = {}

    def terms_of(value: Value) -> dict[int | None, Value]:
        source = flow.origin(value).op
        return terms.get(value) or {stages.get(source) if source else None: value}

    for op, places in sums.items():
        body.location = op.location
        parts = [terms_of(op.operands[place]) for place in places]
        keys = [key for key in dict.fromkeys(key for part in parts for key in part) if key is not None]
        if len(keys) < 2:
            terms[op.result] = {keys[0] if keys else None: op.result}
        elif op.name == "add":
            groups = collections.defaultdict(list)
            for key, term in (item for part in parts for item in part.items()):
                groups[min(keys) if key is None else key].append(term)
            add = functools.partial(body.elementwise, "add")
            terms[op.result] = {key: functools.reduce(add, group) for key, group in groups.items()}
        else:
            copies = {key: op.clone({op.operands[places[0]]: term}) for key, term in parts[0].items()}
            body.ops += copies.values()
            terms[op.result] = {key: copy.result for key, copy in copies.items()}
    split = {carry: terms[term] for carry, term in _added(flow).items() if len(terms.get(term, ())) > 1}
    if not split:
        return None
    carries = [carry for carry in outline.carries if carry not in split]
    same: dict[Value, Value] = {}
    for carry, pieces in split.items():
        type, finals = wide(carry.final.type), []  # the stages' totals may cancel
        after.location = body.location = flow.accumulating[carry][0].location
        for number, term in enumerate(pieces.values()):
            start = Value(type)
            initial = before.full(0, type) if number else before.convert(carry.initial, type.dtype)
            total = body.elementwise("add", start, body.convert(term, type.dtype))
            carries.append(Carry(initial, start, total, Value(type)))
            finals.append(carries[-1].final)
        total = functools.reduce(functools.partial(after.elementwise, "add"), finals)
        same[carry.final] = after.convert(total, carry.final.type.dtype)
    replaced = {op for op in sums if len(terms[op.result]) > 1} | {flow.accumulating[carry][0] for carry in split}
    after.ops += [op.clone(same) for op in outline.after]
    return dataclasses.replace(
        outline,
        before=outline.before + before.ops,
        body=[op for op in outline.body if op not in replaced] + body.ops,
        after=after.ops,
        results=[[same.get(v, v) for v in pieces] for pieces in outline.results],
        carries=carries,
    )


def _added(flow: Flow) -> dict[Carry, Value]:
    """The term of each carry that has nothing done to it but one addition."""
    return {
        carry: ops[0].operands[ops[0].operands[0] is carry.before]
        for carry, ops in flow.accumulating.items()
        if [op.name for op in ops] == ["add"] and ops[0].result is carry.after and carry.after.type.is_float
    }


def _linear_in(op: Op) -> tuple[int, ...]:
    """Terms are not scaled without bound, or rounded to a narrower type, before they meet."""
    type, record = op.result.type, record_of(op)
    if not type.is_float or (op.name == "convert" and type.itemsize < op.operands[0].type.itemsize):
        return ()
    if op.name == "add":
        return (0, 1)
    if op.name == "select":
        return (1,) if splat(op.operands[2]) == 0 else ()
    is_simple = op.name in ("multiply", "divide", "convert", "negate", "reshape", "transpose")
    most = 1.0 if type.dtype == "f16" else MOST_GAIN
    return (0,) if is_simple and (0,) in record.linear_in(op) and record.gain(op, (0,)) <= most else ()

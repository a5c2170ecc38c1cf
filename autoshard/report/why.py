"""Answers "why this layout?" with what the other layouts would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from autoshard.fitting import Search
from autoshard.ir.locations import source_line
from autoshard.ops import record_of
from autoshard.plan import Plan, Tensor
from autoshard.report import alternatives, facts
from autoshard.report.groups import Group, by_layer
from autoshard.report.patterns import select
from autoshard.report.text import paragraphs, table, tensor_table, wrapped
from autoshard.report.weights import find_weight_uses
from autoshard.search.space import End
from autoshard.spmd.tally import Tally
from autoshard.summary import type_text
from autoshard.units import format_bytes, format_seconds

_MOST_GROUPS = 3
_MOST_ALTERNATIVES = 8
#: Step times that differ by less than this share are a tie.
_TIE = 5e-4


def why(plan: Plan, pattern: str) -> str:
    tensors = select(plan, pattern)
    groups = by_layer(tensors)
    heading = f"{pattern!r} matches {facts.count(len(tensors), 'array')}, with these bytes per device:"
    listing = [heading, *tensor_table(plan, tensors, facts.ARGUMENT_ROWS)]
    if plan.search is None or plan.parts:
        return paragraphs([listing, wrapped(_without_search(plan))])
    search: Search = plan.search
    uses = find_weight_uses(search.folded.space)
    first_read = _first_reads(search)
    ends = _ends(plan)
    budget = alternatives.affordable(search)
    # Of equals, the one that is read first: a weight, and not its optimizer state.
    groups.sort(key=lambda group: (-group.elements, first_read.get(ends[id(group.example)], math.inf)))
    shown = groups[: min(_MOST_GROUPS, budget // 3)]
    most = min(_MOST_ALTERNATIVES if len(shown) == 1 else 4, budget // len(shown))
    answers = []
    for group in shown:
        own = [ends[id(tensor)] for tensor in group.tensors]
        readers = [use for use in uses if search.folded.space.arguments[use.argument] == own[0]]
        answer = list(_introduce(plan, group, own, ends))
        for use in readers[:1]:
            spec = facts.layout_text(search.folded.space, search.assignment.strategy(use.op).operands[use.side])
            read = use.op.operands[use.side].type
            operand = "it" if read.shape == group.example.shape else f"{type_text(read)} from it"
            kind = record_of(use.op).noun
            answer.append(f"  The {kind} at {facts.short_source(source_line(use.op))} reads {operand} as {spec}.")
        answers.append([*answer, *_compare(plan, group, own, most)])
    rest = len(groups) - len(shown)
    more = [f"A narrower pattern prices the alternatives for the other {facts.count(rest, 'group')}."] if rest else []
    return paragraphs([listing if len(groups) > 1 else [], *answers, more])


def _without_search(plan: Plan) -> str:
    if plan.schedule is not None:
        return (
            "Alternatives are not priced for a plan with stages. Pin a layout with in_shardings and compare the plans."
        )
    return (
        "A plan that was read from a file does not hold the program, so it cannot price alternatives. "
        "parallelize(fn, mesh, plan=plan).plan(*args) gives one that can."
    )


def _ends(plan: Plan) -> dict[int, End]:
    """By the identity of each tensor. Tokens come first in the space, so it is read backwards."""
    space = plan.search.folded.space
    sides = ((plan.arguments, space.arguments), (plan.results, space.results))
    return {id(tensor): end for tensors, ends in sides for tensor, end in zip(reversed(tensors), reversed(ends))}


def _first_reads(search: Search) -> dict[End, int]:
    """The place of the first op that reads each argument."""
    space = search.folded.space
    ends = dict(zip(space.module.main.args, space.arguments))
    ops = reversed(list(enumerate(space.module.main.walk())))
    return {ends[value]: place for place, op in ops for value in op.operands if value in ends}


def _introduce(plan: Plan, group: Group, own: Sequence[End], ends: dict[int, End]) -> Iterator[str]:
    example = group.example
    number = f"{len(own)} x " if len(own) > 1 else ""
    yield f"{group.tail} is {number}{facts.type_text(example)}, laid out as {facts.spec_text(example.axes)}."
    colours = plan.search.folded.colours
    nodes = {end.node for end in own}
    alike = set(np.flatnonzero(np.isin(colours, colours[list(nodes)])).tolist()) - nodes
    if others := sum(ends[id(tensor)].node in alike for tensor in plan.arguments):
        yield f"  Repeated layers were folded, so {facts.count(others, 'other array')} would change with it."


def _compare(plan: Plan, group: Group, ends: Sequence[End], most: int) -> Iterator[str]:
    search: Search = plan.search
    found = alternatives.compare(search, ends, most)
    if not found.priced:
        yield f"  {_no_choice(plan, group.example)}"
        return

    def row(spec: str, size: float, tally: Tally, remark: str) -> tuple[str, ...]:
        times = (tally.seconds, tally.compute_seconds, tally.seconds - tally.compute_seconds)
        return spec, format_bytes(size * len(ends)), *map(format_seconds, times), format_bytes(tally.peak), remark

    rows = [
        ("layout", "holds", "step time", "compute", "collectives", "peak memory", ""),
        row(facts.spec_text(group.example.axes), group.example.size, search.tally, "chosen"),
        *(
            row(facts.layout_text(search.folded.space, o.layout), o.size, o.tally, _verdict(plan, o.tally))
            for o in found.priced
        ),
    ]
    yield from table(rows, "<>>>>><")
    scope = "the ops near it" if found.is_local else "everything else"
    bound = ", so a pin may cost less" if found.is_local else ""
    share = f"{len(found.priced)} of {found.possible} alternatives" if found.possible > len(found.priced) else "each"
    yield f"  For {share}, {scope} {'were' if found.is_local else 'was'} planned again{bound}."


def _no_choice(plan: Plan, tensor: Tensor) -> str:
    if math.prod(tensor.shape) <= 1 or not facts.can_split(tensor, plan.mesh):
        return "It has no other layout: no mesh axis divides any of its dimensions."
    return "It is pinned, so no other layout was searched. Plan without the pin to see what it costs."


def _verdict(plan: Plan, other: Tally) -> str:
    change = other.seconds / plan.step_time - 1 if plan.step_time else math.inf if other.seconds else 0.0
    if abs(change) < _TIE:
        speed = "as fast"
    else:
        speed = f"{format_seconds(abs(other.seconds - plan.step_time))} {'slower' if change > 0 else 'faster'}"
        speed += f" ({change:+.1%})" if math.isfinite(change) else ""
    if other.peak > plan.memory_limit:
        return f"{speed}, over the memory limit"
    return f"{speed}: pin it to take it" if change < -_TIE else speed

"""Slices the step into a module per stage, in which every value that crosses is a send and a receive."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoshard.ir import Block, Op, Value
from autoshard.ops.constants import is_remade
from autoshard.search import handovers
from autoshard.search.space import Boundary
from autoshard.stages import schedules
from autoshard.stages.drafts import Draft
from autoshard.stages.flow import Flow
from autoshard.stages.ledger import Ledger
from autoshard.stages.marker import way_of
from autoshard.stages.ops import is_view, reads
from autoshard.stages.outline import Carry
from autoshard.stages.schedules import BACKWARD, FIRST, FORWARD, PER_MICROBATCH, PREPARE, SHARE, UPDATE, Turn

#: A result with no more elements than this, such as a loss, is copied to every stage, so every process can read it.
_COPIED_RESULT = 1024


class Slice(NamedTuple):
    """A stage's function, and the numbers of the step's arguments and results that it has, whole or a piece of."""

    main: Block
    arguments: list[int]
    results: list[int]


@dataclasses.dataclass(frozen=True)
class Sliced:
    slices: list[Slice]
    #: For each transfer, by its number, the turn that sends it and the turn that receives it.
    transfers: list[tuple[Turn, Turn]]
    schedule: str
    microbatches: int


def slice_step(
    flow: Flow, stages: Mapping[Op, int], count: int, boundary: Boundary, homes: Mapping[int, int], schedule: str
) -> Sliced:
    """``stages`` places the body's ops, and ``homes`` the arguments that are pinned to a stage."""
    outline = flow.outline
    schedule = schedule if flow.turn < len(outline.body) else "forward"
    slicer = _Slicer(flow, count, homes)
    slicer.write_passes(stages)
    slicer.write_update()
    results = [slicer.write_result(number, boundary) for number in range(len(outline.results))]
    arguments = [slicer.holders(pieces) for pieces in outline.arguments]
    slices = []
    for stage, draft in enumerate(slicer.drafts):
        taken = {n: draft.held[held[stage]] for n, held in enumerate(arguments) if stage in held}
        given = {n: held[stage] for n, held in enumerate(results) if stage in held}
        in_flight = schedules.in_flight(schedule, stage, count, outline.trips or 1)
        main = draft.finish(list(taken.values()), list(given.values()), outline.trips, in_flight)
        slices.append(Slice(main, list(taken), list(given)))
    return Sliced(slices, slicer.transfers, schedule, outline.trips or 1)


def _is_copied(argument: Value) -> bool:
    """Every stage has its own copy of scalars, counters and keys."""
    return not argument.shape or (argument.type.size <= 4 and not argument.type.is_float)


class _Slicer:
    def __init__(self, flow: Flow, count: int, homes: Mapping[int, int]) -> None:
        self.drafts = [Draft() for _ in range(count)]
        self.transfers: list[tuple[Turn, Turn]] = []
        self._flow, self._outline, self._ledger = flow, flow.outline, Ledger()
        self._last_pass = BACKWARD if flow.turn < len(flow.outline.body) else FORWARD
        self._prepared = set(flow.outline.before)
        self._carries = {v: c for c in flow.outline.carries if c not in flow.accumulating for v in (c.before, c.final)}
        for number, pieces in enumerate(self._outline.arguments):
            if len(pieces) > 1:
                for stage, piece in enumerate(pieces):
                    self._settle(piece, stage)
            elif _is_copied(pieces[0]):
                for draft in self.drafts:
                    draft.held[pieces[0]] = Value(pieces[0].type)
            elif number in homes:
                self._settle(pieces[0], homes[number])

    def write_passes(self, stages: Mapping[Op, int]) -> None:
        flow = self._flow
        for op in self._outline.before:
            self._write(op, Turn(0, FIRST) if op.has_effects else None)
        collecting = {op for ops in flow.accumulating.values() for op in ops}
        for op in self._outline.body:
            if op not in collecting:
                self._write(
                    op, Turn(stages[op], BACKWARD if flow.is_backward(op) else FORWARD) if op in stages else None
                )
        for carry, ops in flow.accumulating.items():
            sources = [flow.origin(v).op for v in [carry.after, *(v for op in ops for v in reads(op))]]
            fixed = [op for op in sources if op is not None and op in stages]
            backward = [stages[op] for op in fixed if flow.is_backward(op)]
            stage = min(backward) if backward else max([stages[op] for op in fixed], default=0)
            self._keep_carry(carry, stage, ops)
            self._ledger.made[carry.final] = Turn(stage, UPDATE)

    def write_update(self) -> None:
        for op in self._outline.after:
            self._write(op, self._ledger.choose_turn(op))

    def write_result(self, number: int, boundary: Boundary) -> dict[int, Value]:
        """The result in each stage that returns it. One that replaces an argument lies where that argument does."""
        pieces, everywhere = self._outline.results[number], range(len(self.drafts))
        holders: Sequence[int] = [self._ledger.nearest(pieces[0])]
        if len(pieces) > 1:
            holders = everywhere
        elif number in boundary.ties:
            holders = list(self.holders(self._outline.arguments[boundary.ties[number]], holders[0]))
        elif pieces[0].type.size <= _COPIED_RESULT:
            holders = everywhere
        wanted = {stage: pieces[stage % len(pieces)] for stage in holders}
        return {stage: self._fetch(v, Turn(stage, self._ledger.earliest([v], stage))) for stage, v in wanted.items()}

    def holders(self, pieces: list[Value], otherwise: int = 0) -> dict[int, Value]:
        """The stages that are given an argument, and which piece of it."""
        if len(pieces) > 1 or _is_copied(pieces[0]):
            return {stage: pieces[stage % len(pieces)] for stage in range(len(self.drafts))}
        if pieces[0] not in self._ledger.made:
            self._settle(pieces[0], otherwise)
        return {self._ledger.made[pieces[0]].stage: pieces[0]}

    def _settle(self, argument: Value, stage: int) -> None:
        self._ledger.made[argument] = Turn(stage, SHARE)
        self.drafts[stage].held[argument] = Value(argument.type)

    def _write(self, op: Op, turn: Turn | None) -> None:
        self._ledger.record(op, turn)
        if turn is not None:
            results = self._copy(op, {v: self._fetch(v, turn) for v in reads(op)}, turn)
            self.drafts[turn.stage].held.update(zip(op.results, results))

    def _copy(self, op: Op, inputs: dict[Value, Value], turn: Turn) -> list[Value]:
        if way_of(op):
            return [inputs[v] for v in op.operands]
        self.drafts[turn.stage].ops[turn.number].append(copy := op.clone(inputs))
        return copy.results

    def _keep_carry(self, carry: Carry, stage: int, ops: Sequence[Op] = ()) -> None:
        draft, last = self.drafts[stage], Turn(stage, self._last_pass)
        before, final = Value(carry.before.type), Value(carry.final.type)
        draft.held |= {carry.before: before, carry.final: final}
        for op in ops:
            self._write(op, last)
        initial = self._fetch(carry.initial, Turn(stage, PREPARE))
        draft.carries.append(Carry(initial, before, self._fetch(carry.after, last), final))

    def _fetch(self, value: Value, turn: Turn) -> Value:
        """The stage's copy of ``value``. What floats is copied, inputs first, and the rest is received."""
        draft = self.drafts[turn.stage]
        pending = [(value, turn.number)]
        while pending:
            wanted, number = pending[-1]
            if self._find(draft, wanted, number) is not None:
                pending.pop()
            elif wanted in self._ledger.made:
                self._receive(wanted, Turn(turn.stage, number))
            elif wanted in self._carries:
                self._keep_carry(self._carries[wanted], turn.stage)
            elif (op := wanted.op) is None:
                self._settle(wanted, turn.stage)
            else:
                number = PREPARE if number in PER_MICROBATCH and self._is_prepared(op) else number
                inputs = {v: self._find(draft, v, number) for v in reads(op)}
                pending += [(v, number) for v, found in inputs.items() if found is None]
                if len(ready := {v: found for v, found in inputs.items() if found}) == len(inputs):
                    results = self._copy(op, ready, Turn(turn.stage, number))
                    draft.copies.update(((v, number), copy) for v, copy in zip(op.results, results))
        found = self._find(draft, value, turn.number)
        assert found is not None
        return found

    def _is_prepared(self, op: Op) -> bool:
        return op in self._prepared and not is_remade(op)

    def _find(self, draft: Draft, value: Value, number: int) -> Value | None:
        """A copy from an earlier turn is used only if making another would take work."""
        found = draft.held.get(value) or draft.copies.get((value, number))
        if found or value.op is None:
            return found
        if number > PREPARE and self._is_prepared(value.op):
            return draft.copies.get((value, PREPARE))
        is_kept = number == BACKWARD and value in self._flow.varying and not is_view(value.op)
        return draft.copies.get((value, FORWARD)) if is_kept else None

    def _receive(self, value: Value, wanted: Turn) -> None:
        stage, made = self._ledger.made[value]
        if made < PREPARE:
            sent, received = made, made + 1
        elif wanted.number >= UPDATE:
            sent, received = max(made, UPDATE), max(made, UPDATE) + 1
        else:
            sent = received = FORWARD if stage < wanted.stage else BACKWARD
        source, target = self.drafts[stage], self.drafts[wanted.stage]
        attrs, location = {"number": str(len(self.transfers))}, value.op.location if value.op else ()
        source.ops[sent].append(Op(handovers.SEND, [source.held[value]], [value.type], attrs, (), location))
        target.ops[received].append(receive := Op(handovers.RECEIVE, [], [value.type], attrs, (), location))
        target.held[value] = receive.result
        self.transfers.append((Turn(stage, sent), Turn(wanted.stage, received)))

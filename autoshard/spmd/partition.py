"""Turns the whole program, and a strategy for each of its ops, into one device's program."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from autoshard.ir import Block, Module, Op, Type, Value
from autoshard.layout import Layout
from autoshard.ops import record_of
from autoshard.ops.constants import is_remade, remake
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import without_annotations
from autoshard.passes import eliminate_dead_code
from autoshard.search import constraints, handovers
from autoshard.search.space import Assignment
from autoshard.spmd.effects import run_once, runs_once
from autoshard.spmd.manual import inline_region
from autoshard.spmd.quirks import avoid_quirks
from autoshard.spmd.reshards import take_step, take_step_on_bits
from autoshard.spmd.terms import wide, with_wide_terms

#: When memory is tight, a gathered copy is kept for this many matrix multiplies, and gathered again after that.
_COPY_LIFE = 4


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """One device's program, and for each op that reshards, the value of the whole program that it moves."""

    module: Module
    moved: dict[Op, Value]


def partition(assignment: Assignment, frugal: bool) -> Partitioned:
    """With ``frugal``, copies that the plan did not choose to keep are made again rather than held."""
    space = assignment.space
    writer = _Writer(assignment, frugal)
    results = [assignment.layout(end) for end in space.results]
    main = writer.block(space.module.main, results, _Scope(DeviceBuilder(space.grid, target=space.costs.target), None))
    module = Module(main, space.module.functions)
    if writer.skipped:
        eliminate_dead_code(module)
    if space.grid.axes:
        avoid_quirks(main, space.costs.target)
    return Partitioned(module, writer.moved)


class _Copy(NamedTuple):
    shard: Value
    born: int


class _Scope:
    """A block being written, with the copies of values that it holds."""

    def __init__(self, builder: DeviceBuilder, outer: _Scope | None) -> None:
        self.builder, self.outer = builder, outer
        self.copies: dict[tuple[Value, Layout], _Copy] = {}

    def find(self, value: Value, layout: Layout) -> _Copy | None:
        return self.copies.get((value, layout)) or (self.outer.find(value, layout) if self.outer else None)


class _Writer:
    def __init__(self, assignment: Assignment, frugal: bool) -> None:
        self.plan, self.space, self.grid = assignment, assignment.space, assignment.space.grid
        self.frugal = frugal
        self.moved: dict[Op, Value] = {}
        self.matmuls = 0
        #: Whether some reshards may have been left unused.
        self.skipped = False

    def block(self, block: Block, results: Sequence[Layout], scope: _Scope) -> Block:
        args = [Value(self._shard_type(v)) for v in block.args]
        for value, shard in zip(block.args, args):
            scope.copies[value, self.plan.made(value)] = _Copy(shard, self.matmuls)
        for op in block.ops:
            if not is_remade(op):
                scope.builder.location = op.location
                shards = self._op(op, scope)
                if scope.outer and handovers.in_flight(op):  # no other copy waits for the backward pass
                    scope.copies = {key: copy for key, copy in scope.copies.items() if copy.shard in args}
                for value, shard in zip(op.results, shards):
                    self._define(value, shard, scope)
        returned = self._fetch_all(block.results, results, scope)
        return Block(args, scope.builder.ops, returned)

    def _shard_type(self, value: Value) -> Type:
        layout = self.plan.made(value)
        type = self.grid.local(value.type, layout)
        return wide(type) if layout.partial and value in self.space.partials.wide else type

    def _op(self, op: Op, scope: _Scope) -> list[Value]:
        b = scope.builder
        if op in self.space.node_of:
            strategy = self.plan.strategy(op)
            operands = self._fetch_all(op.operands, strategy.operands, scope)
            self.matmuls += record_of(op).is_matmul
            if op.name == constraints.MANUAL:
                return inline_region(b, op, operands, self.space.module, whole=op not in self.space.pins)
            if self.grid.axes and runs_once(op):
                return run_once(b, op, operands)
            if any(layout.partial and v in self.space.partials.wide for v, layout in zip(op.results, strategy.results)):
                return with_wide_terms(b, op, strategy, operands)
            return record_of(op).on_device(b, op, strategy, operands)
        layouts = [self.plan.made(v) for v in op.results]
        scalar = [Layout.replicated(0)]
        if op.name in constraints.CONSTRAINTS:
            return self._constrained(op, layouts, scope)
        operands = self._fetch_all(op.operands, scalar if op.name == "case" else layouts, scope)
        for value in (v for region in op.regions for v in region.captures() if v in self.space.rests):
            self._source(value, scope)  # a region reshards from where the value rests, so that has to exist by now
        regions = []
        for region in op.regions:
            is_condition = op.name == "while" and region is op.regions[0]
            regions.append(self.block(region, scalar if is_condition else layouts, _Scope(b.nested(), scope)))
        types = list(map(self._shard_type, op.results))
        if op.name == "while":  # a carry's terms may be wider than those that it is fed
            body, ending = regions[1], b.nested()
            operands = [b.convert(x, type.dtype) for x, type in zip(operands, types)]
            body.results = [ending.convert(x, type.dtype) for x, type in zip(body.results, types)]
            body.ops += ending.ops
        return b.add(op.name, operands, types, without_annotations(op.attrs), regions)

    def _constrained(self, op: Op, layouts: list[Layout], scope: _Scope) -> list[Value]:
        """Where constraints in a row lead back to a layout, the copy from before them is used, and nothing moves."""
        value = op.operands[0]
        while value.op is not None and value.op.name in constraints.CONSTRAINTS:
            value = value.op.operands[0]
            if copy := scope.find(value, layouts[0]):
                self.skipped = True
                return [copy.shard]
        return self._fetch_all(op.operands, layouts, scope)

    def _define(self, value: Value, shard: Value, scope: _Scope) -> None:
        """Records an op's result. A reshard that makes it smaller happens at once, and others when they are needed."""
        made = self.plan.made(value)
        scope.copies[value, made] = _Copy(shard, self.matmuls)
        users = self.space.users[value]
        if value in self.space.rests:
            wanted = self.plan.layout(self.space.rests[value])
        elif len(users) == 1 and users[0][0] in self.space.node_of and not self.space.made[value].port.is_whole:
            wanted = self.plan.strategy(users[0][0]).operands[users[0][2]]
        else:
            return
        if wanted != made and self.grid.local(value.type, wanted).size <= shard.type.size:
            self._reshard(value, shard, made, wanted, scope)

    def _fetch_all(self, values: Sequence[Value], layouts: Sequence[Layout], scope: _Scope) -> list[Value]:
        """The operands of an op. One that is gathered again waits for the others, or XLA would merge the gathers."""
        stale = (
            [i for i, pair in enumerate(zip(values, layouts)) if self._is_stale(*pair, scope)] if self.frugal else []
        )
        if not stale:
            return [self._fetch(value, layout, scope) for value, layout in zip(values, layouts)]
        pairs = enumerate(zip(values, layouts))
        sources = [self._source(v, scope) if i in stale else (self._fetch(v, x, scope), x) for i, (v, x) in pairs]
        shards = [shard for shard, _ in sources]
        # Nothing waits for a constant, and behind a barrier it would take memory, or hide a loop's length.
        waiting = [i for i, value in enumerate(values) if not is_remade(value.op)]
        types = [shards[i].type for i in waiting]
        for i, shard in zip(waiting, scope.builder.add("optimization_barrier", [shards[i] for i in waiting], types)):
            shards[i] = shard
        for i in stale:
            shards[i] = self._reshard(values[i], shards[i], sources[i][1], layouts[i], scope)
        return shards

    def _is_stale(self, value: Value, layout: Layout, scope: _Scope) -> bool:
        copy = scope.find(value, layout)
        if copy is None or value not in self.space.rests or self.matmuls - copy.born <= _COPY_LIFE:
            return False
        rest = self.plan.layout(self.space.rests[value])
        is_kept = value.op is None and layout == self.plan.made(value)
        return not is_kept and copy.shard.type.size > self.grid.local(value.type, rest).size

    def _fetch(self, value: Value, layout: Layout, scope: _Scope) -> Value:
        if copy := scope.find(value, layout):
            return copy.shard
        if value.op is not None and is_remade(value.op):
            scalar = [self._fetch(v, Layout.replicated(0), scope) for v in value.op.operands]
            shard = remake(scope.builder, value.op, layout, scalar)
            if value.type.size == 1 or (value.op.name == "constant" and len(value.op.attrs["value"]) > 200):
                scope.copies[value, layout] = _Copy(shard, self.matmuls)
            return shard
        return self._reshard(value, *self._source(value, scope), layout, scope)

    def _source(self, value: Value, scope: _Scope) -> tuple[Value, Layout]:
        """The copy that users reshard from."""
        made = self.plan.made(value)
        layout = self.plan.layout(self.space.rests[value]) if value in self.space.rests else made
        if copy := scope.find(value, layout):
            return copy.shard, layout
        original = scope.find(value, made)
        assert original is not None
        return self._reshard(value, original.shard, made, layout, scope), layout

    def _reshard(self, value: Value, shard: Value, source: Layout, target: Layout, scope: _Scope) -> Value:
        b, partials = scope.builder, self.space.partials
        for step in self.space.router.route(value.type, source, target, value in partials.wide):
            start, on_bits = len(b.ops), value in partials.moved and (step.before.partial or step.after.partial)
            shard = (take_step_on_bits if on_bits else take_step)(b, shard, step)
            self.moved.update(dict.fromkeys(b.ops[start:], value))
            shard = shard if step.after.partial else b.convert(shard, value.type.dtype)
        scope.copies[value, target] = _Copy(shard, self.matmuls)
        return shard

"""The search space: a graph whose nodes choose strategies, and whose edges are the reshards between them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from autoshard.ir import Block, Module, Op, Value
from autoshard.ir.queries import ELEMENTWISE, trip_count
from autoshard.layout import Grid, Layout, Pin
from autoshard.mesh import DeviceMesh, links
from autoshard.ops import Rule, Strategy, find_rules, record_of, rule_key
from autoshard.ops.constants import is_remade
from autoshard.search import constraints, handovers
from autoshard.search.costs import CostModel
from autoshard.search.direct_routes import DirectRouter
from autoshard.search.partials import Partials
from autoshard.search.reach import Reach
from autoshard.search.routes import Router
from autoshard.search.strategies import Catalogue, Choices, Port

#: How often the search takes a loop to run when that depends on data: enough to move what it can out of the loop.
UNKNOWN_TRIPS = 16


@dataclasses.dataclass(frozen=True)
class Boundary:
    """What is asked of the arguments and results, by position. ``ties`` and ``donated`` map results to arguments."""

    arguments: Sequence[Pin | None]
    results: Sequence[Pin | None]
    ties: Mapping[int, int]
    donated: Mapping[int, int]


class End(NamedTuple):
    node: int
    port: Port


class Reshard(NamedTuple):
    """An edge, paid ``times`` a step. With ``no_shrink``, the target may not be smaller than the source."""

    source: End
    target: End
    times: float
    no_shrink: bool = False


class Space:
    """Nodes are ops, and the tensors that have a layout of their own: arguments, results, carries and barriers.

    ``made[value]`` is where a value comes from. A value with several users also gets a node ``rests[value]`` for the
    layout in which it waits for them, so that a reshard which they share is paid once.
    """

    def __init__(self, module: Module, mesh: DeviceMesh, boundary: Boundary) -> None:
        self.module, self.mesh, self.boundary = module, mesh, boundary
        self.pins = constraints.find_pins(module, mesh)
        pins = [pin for found in [*self.pins.values(), boundary.arguments, boundary.results] for pin in found if pin]
        transfers = [op for op in module.main.walk() if op.name in handovers.TRANSFERS]
        pins += filter(None, map(handovers.transfer_pin, transfers))
        self.grid = Grid.for_search(mesh.shape, [rate for rate, _ in links(mesh)], pins)
        self.costs = CostModel(mesh)
        self.router = (DirectRouter if self.grid.is_large else Router)(self.grid, self.costs)
        self.nodes: list[Choices] = []
        self.times: list[float] = []
        self.reshards: list[Reshard] = []
        self.node_of: dict[Op, int] = {}
        self.made: dict[Value, End] = {}
        self.rests: dict[Value, End] = {}
        self.unruled: list[Op] = []
        #: The nodes that have to take the same strategy, by what pairs them.
        self.partners: dict[Hashable, list[int]] = collections.defaultdict(list)
        #: For each value, the ops that read it (None for a block's end), with the block and place of each.
        self.users: dict[Value, list[tuple[Op | None, Block, int]]] = collections.defaultdict(list)
        self._choices: dict[Any, Choices] = {}
        self._kinds: dict[Op, int] = {}
        self._rules = self._survey(module.main)
        uses = collections.Counter({value: len(users) for value, users in self.users.items()})
        self.partials = Partials(module.main, uses, self._makes_sum)
        self._catalogue = Catalogue(self.grid, self.costs, self.partials.wide)
        self._reach = self._follow_pins() if self.grid.is_large else None
        self.arguments, self.results = self._add_main(module.main)

    def _survey(self, main: Block) -> list[Rule | None]:
        """Finds each value's users, and the rule of each distinct kind of op."""
        kinds: dict[Any, int] = {}
        examples: list[Op] = []
        blocks = [main]
        for block in blocks:
            for op in block.ops:
                for index, value in enumerate(op.operands):
                    self.users[value].append((op, block, index))
                if op.name in ("while", "case"):
                    blocks += op.regions
                elif op.name not in ("optimization_barrier", *handovers.TRANSFERS) and not is_remade(op):
                    self._kinds[op] = kinds.setdefault(rule_key(op), len(kinds))
                    if len(kinds) > len(examples):
                        examples.append(op)
            for index, value in enumerate(block.results):
                self.users[value].append((None, block, index))
        return find_rules(examples, self.module) if self.grid.axes else [None] * len(examples)

    def _follow_pins(self) -> Reach:
        main, boundary = self.module.main, self.boundary
        pinned = [*zip(main.args, boundary.arguments), *zip(main.results, boundary.results)]
        pinned += [(main.results[result], boundary.arguments[argument]) for result, argument in boundary.ties.items()]
        pinned += [pair for op, pins in self.pins.items() for pair in zip(op.operands + op.results, pins)]
        rules = {op: self._rules[kind] for op, kind in self._kinds.items()}
        return Reach(self.grid, main, rules, [(value, pin) for value, pin in pinned if pin])

    def _makes_sum(self, op: Op) -> bool:
        rule = self._rules[self._kinds[op]] if op in self._kinds else None
        return rule is not None and any(rule.sizes[factor] > 1 for factor in rule.summed)

    def _add_main(self, main: Block) -> tuple[list[End], list[End]]:
        arguments = [self._tensor(v, 1, pin) for v, pin in zip(main.args, self.boundary.arguments)]
        for value, end in zip(main.args, arguments):
            self._define(value, end, main, 1, held=True)
        self._add_ops(main, 1)
        results = []
        for index, (value, pin) in enumerate(zip(main.results, self.boundary.results)):
            tie = self.boundary.ties.get(index)
            results.append(self._tensor(value, 1, pin) if tie is None else arguments[tie])
            self._feed(value, results[-1], 1)
        return arguments, results

    def _add_ops(self, block: Block, times: float) -> None:
        for op in block.ops:
            if is_remade(op):
                if op.operands:
                    self._feed(op.operands[0], self._tensor(op.operands[0], times), times)
                continue
            if op.name == "while":
                ends = self._add_loop(op, times)
            elif op.name == "case":
                ends = self._add_branches(op, times)
            elif op.name in handovers.TRANSFERS:
                ends = [self._add_transfer(op, times)]
            elif op.name == "optimization_barrier" or op.name in constraints.CONSTRAINTS:
                pin = self.pins[op][0] if op in self.pins else None
                ends = [self._tensor(v, times, pin) for v in op.operands]
                for value, end in zip(op.operands, ends):
                    self._feed(value, end, times)
            else:
                ends = self._add_op(op, times)
            for value, end in zip(op.results, ends):
                self._define(value, end, block, times)

    def _add_op(self, op: Op, times: float) -> list[End]:
        kind, linear = self._kinds[op], self.partials.linear.get(op, ())
        wide, rule = self.partials.wide, self._rules[kind]
        offers = self._reach.for_op(op, rule) if self._reach and rule else None
        key = (kind, linear, offers, *(i for i, v in enumerate(op.operands + op.results if wide else ()) if v in wide))
        if (choices := self._choices.get(key)) is None:
            if op in self.pins:
                layouts = tuple(Layout(tuple(map(self.grid.from_mesh_axes, pin.dims))) for pin in self.pins[op])
                count = len(op.operands)
                choices = self._catalogue.priced(op, [Strategy(layouts[:count], layouts[count:])])
            else:
                choices = self._catalogue.for_op(op, rule, linear, offers)
            self._choices[key] = choices
        is_opaque = record_of(op).is_opaque
        if op not in self.pins and (rule is None or (is_opaque and len(choices.strategies) == 1)):
            self.unruled.append(op)
        node = self.node_of[op] = self._node(choices, times)
        if (pair := record_of(op).partners(op)) is not None:
            self.partners[pair].append(node)
        for value, port in zip(op.operands, choices.operands):
            self._feed(value, End(node, port), times)
        return [End(node, port) for port in choices.results]

    def _add_loop(self, loop: Op, times: float) -> list[End]:
        """A carry has one layout, and the body is planned once and paid for every trip."""
        trips = trip_count(loop)
        inside = times * (UNKNOWN_TRIPS if trips is None else trips)
        condition, body = loop.regions
        carries = [self._tensor(v, times, partial=v in self.partials.accumulators) for v in loop.results]
        for index, carry in enumerate(carries):
            invariant = body.results[index] is body.args[index]
            if invariant:
                self.users[body.args[index]].remove((None, body, index))
            self._feed(loop.operands[index], carry, times, no_shrink=invariant and loop.operands[index].op is None)
            for region in (condition, body):
                self._define(region.args[index], carry, region, inside, held=invariant)
        for region in (condition, body):
            self._add_ops(region, inside)
        self._feed(condition.results[0], self._tensor(condition.results[0], inside), inside)
        for before, after, carry in zip(body.args, body.results, carries):
            if after is not before:
                self._feed(after, carry, inside)
        return carries

    def _add_branches(self, case: Op, times: float) -> list[End]:
        self._feed(case.operands[0], self._tensor(case.operands[0], times), times)
        results = [self._tensor(v, times) for v in case.results]
        for branch in case.regions:
            self._add_ops(branch, times / len(case.regions))
            for value, end in zip(branch.results, results):
                self._feed(value, end, times / len(case.regions))
        return results

    def _add_transfer(self, op: Op, times: float) -> End:
        """Each device sends its own shard, so the more a tensor is split, the sooner it arrives."""
        end = self._tensor(op.result, times, handovers.transfer_pin(op))
        free, bandwidth = self.nodes[end.node], handovers.transfer_bandwidth(op)
        priced = dataclasses.replace(free, seconds=free.seconds + end.port.sizes / bandwidth)
        self.nodes[end.node] = self._choices.setdefault((free, bandwidth), priced)
        for value in op.operands:
            self._feed(value, end, times)
        return end

    def _node(self, choices: Choices, times: float) -> int:
        self.nodes.append(choices)
        self.times.append(times)
        return len(self.nodes) - 1

    def _tensor(self, value: Value, times: float, pin: Pin | None = None, partial: bool = False) -> End:
        offers = self._reach.for_tensor(value, pin) if self._reach else None
        key = (value.type, pin, partial, offers, partial and value in self.partials.wide)
        if (choices := self._choices.get(key)) is None:
            layouts = self.grid.layouts(value.shape, partial, offers=offers)
            layouts = [x for x in layouts if pin is None or self.grid.obeys(x, pin)]
            choices = self._choices[key] = self._catalogue.for_tensor(value, layouts)
        return End(self._node(choices, times), choices.results[0])

    def _define(self, value: Value, end: End, block: Block, times: float, held: bool = False) -> None:
        """A ``held`` value keeps its memory anyway, so a smaller copy of it would save nothing."""
        self.made[value] = end
        users = self.users[value]
        if not users or end.port.is_whole:
            return
        first = users[0][0]
        one_reader = len(users) == 1 or (first and first.name in ELEMENTWISE and all(u[0] is first for u in users))
        if not one_reader or users[0][1] is not block:
            self.rests[value] = rest = self._tensor(value, times)
            self.reshards.append(Reshard(end, rest, times, held))

    def _feed(self, value: Value, target: End, times: float, no_shrink: bool = False) -> None:
        source = self.rests.get(value) or self.made.get(value)
        if source is not None and not source.port.is_whole:
            self.reshards.append(Reshard(source, target, times, no_shrink and value not in self.rests))
            if no_shrink and value in self.rests:  # the bound is the layout that is held, not the one it rests in
                self.reshards.append(Reshard(self.made[value], target, 0.0, True))


@dataclasses.dataclass(frozen=True)
class Assignment:
    """A strategy for every node of a space."""

    space: Space
    choice: Sequence[int]

    def strategy(self, op: Op) -> Strategy:
        node = self.space.node_of[op]
        return self.space.nodes[node].strategies[self.choice[node]]

    def layout(self, end: End) -> Layout:
        return end.port.layouts[self.choice[end.node]]

    def made(self, value: Value) -> Layout:
        return self.layout(self.space.made[value])

"""The step as a graph, annotated with layouts and costs.

Attributes are plain strings and numbers, so that any of NetworkX's writers can save the graph. A loop's body appears
once, between its carries and the loop's own node, which keeps the graph acyclic.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import networkx as nx

from autoshard.errors import AutoshardError
from autoshard.fitting import Search
from autoshard.ir import Block, Op, Value
from autoshard.ir.locations import source_line
from autoshard.ir.queries import trip_count
from autoshard.layout import Layout
from autoshard.ops import record_of
from autoshard.ops.constants import is_remade
from autoshard.plan import Plan
from autoshard.report import facts
from autoshard.spmd.tally import Transfer
from autoshard.summary import type_text


def to_networkx(plan: Plan) -> Any:
    if plan.search is not None and not plan.parts:
        return _Drawing(plan).graph
    if plan.parts and all(part.search is not None for part in plan.parts):
        graph = nx.DiGraph(name=plan.name)
        for number, part in enumerate(plan.parts):
            drawn = _Drawing(part).graph
            nx.set_node_attributes(drawn, part.name, "program")
            graph.update(nx.relabel_nodes(drawn, {node: f"{number}/{node}" for node in drawn}))
        graph.graph["name"] = plan.name
        return graph
    raise AutoshardError(
        "a plan that was read from a file does not hold the program, so it has no graph. "
        "parallelize(fn, mesh, plan=plan).plan(*args) gives one that has."
    )


class _Drawing:
    def __init__(self, plan: Plan) -> None:
        search: Search = plan.search
        self.assignment, self.space = search.assignment, search.folded.space
        self.graph = nx.DiGraph(name=plan.name)
        self.makers: dict[Value, str] = {}
        self.spec = functools.cache(functools.partial(facts.layout_text, self.space))
        self.transfers: dict[Value | None, list[Transfer]] = collections.defaultdict(list)
        for transfer in search.tally.transfers:
            self.transfers[search.partitioned.moved.get(transfer.op)].append(transfer)
        main = self.space.module.main
        for value, tensor in zip(main.args[len(main.args) - len(plan.arguments) :], plan.arguments):
            self._add(tensor.path, "argument", [value])
        self._add_block(main, 1)
        first = len(main.results) - len(plan.results)
        for value, end, tensor in zip(main.results[first:], self.space.results[first:], plan.results):
            name = f"{tensor.path} (returned)" if tensor.path in self.graph else tensor.path
            layout = self.assignment.layout(end)
            self._add(name, "result", [], type=type_text(value.type), spec=self.spec(layout), size=tensor.size)
            self._connect(value, name, layout)

    def _add(self, name: str, kind: str, values: list[Value], **more: Any) -> None:
        layouts = [self.assignment.made(value) for value in values]
        transfers = [transfer for value in values for transfer in self.transfers.get(value, ())]
        attributes = {
            "kind": kind,
            "type": "; ".join(type_text(value.type) for value in values),
            "spec": "; ".join(map(self.spec, layouts)),
            "size": float(sum(self.space.grid.local(v.type, layout).nbytes for v, layout in zip(values, layouts))),
            "compute_time": 0.0,
            "collective_time": float(sum(transfer.seconds for transfer in transfers)),
            "collectives": ", ".join(transfer.op.name.replace("_", "-") for transfer in transfers),
        }
        self.graph.add_node(name, **(attributes | more))
        self.makers.update(dict.fromkeys(values, name))

    def _add_block(self, block: Block, times: float) -> None:
        for op in block.ops:
            if not is_remade(op):
                self._add_op(op, times)
            elif op.operands and op.operands[0] in self.makers:
                self.makers[op.result] = self.makers[op.operands[0]]

    def _add_op(self, op: Op, times: float) -> None:
        seconds = 0.0
        if op in self.space.node_of:
            strategy = self.assignment.strategy(op)
            inputs = list(zip(op.operands, strategy.operands))
            costs = self.space.costs
            seconds = times * costs.seconds(record_of(op).split_work(op, strategy, self.space.grid, costs.target))
        else:
            inputs = self._add_regions(op, times)
        name = f"{op.name} {len(self.graph)}"
        self._add(name, "op", op.results, op=op.name, source=source_line(op), times=float(times), compute_time=seconds)
        for value, layout in inputs:
            self._connect(value, name, layout)

    def _add_regions(self, op: Op, times: float) -> list[tuple[Value, Layout]]:
        """Draws what is inside a loop or a conditional, and returns what the op's own node reads."""
        layouts = [self.assignment.made(value) for value in op.results]
        if op.name == "case":
            for branch in op.regions:
                self._add_block(branch, times / len(op.regions))
            ends = [pair for branch in op.regions for pair in zip(branch.results, layouts)]
            return [(op.operands[0], Layout.replicated(0)), *ends]
        if op.name != "while":
            return list(zip(op.operands, layouts))
        condition, body = op.regions
        for start, tested, carry, layout in zip(op.operands, condition.args, body.args, layouts):
            self._add(name := f"carry {len(self.graph)}", "carry", [carry])
            self.makers[tested] = name
            self._connect(start, name, layout)
        trips = trip_count(op)
        for region in op.regions:
            self._add_block(region, times * (1 if trips is None else trips))
        return [(condition.results[0], Layout.replicated(0)), *zip(body.results, layouts)]

    def _connect(self, value: Value, reader: str, layout: Layout) -> None:
        if value in self.makers:
            made = self.assignment.made(value) if value in self.space.made else layout
            specs = {"made_as": self.spec(made), "read_as": self.spec(layout)}
            self.graph.add_edge(
                self.makers[value], reader, type=type_text(value.type), resharded=made != layout, **specs
            )

"""Finds where a partial sum is worth leaving unreduced.

A sum that passes through linear ops can be reduced after them instead of before. That pays where several sums meet
and can share one reduction, and in an accumulator: a loop's carry that is only ever added to, and so can be reduced
once after the loop. This analysis only offers the choice. The solver makes it, knowing the memory that it costs, and
any op that needs the whole value gets a reduction in front of it, so no choice can be wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from autoshard.ir import Block, Op, Value
from autoshard.ops import record_of
from autoshard.ops.rules import can_be_partial


class Partials:
    """``linear[op]`` holds the operands that may be partial along with the op's result.

    ``accumulators`` holds the results of loops whose carries may be partial.
    """

    def __init__(self, main: Block, uses: Mapping[Value, int], makes_sum: Callable[[Op], bool]) -> None:
        self.linear: dict[Op, tuple[int, ...]] = {}
        self.accumulators: set[Value] = set()
        self._uses = uses
        self._makes_sum = makes_sum
        self._terms: set[Value] = set()
        self._candidates: dict[Op, tuple[int, ...]] = {}
        self._carried: set[Value] = set()
        self._accumulated: set[Value] = set()
        self._follow(main, in_loop=False)
        self._keep(main, set())

    def _is_term(self, value: Value) -> bool:
        return value in self._terms and self._uses[value] == 1

    def _follow(self, block: Block, in_loop: bool) -> None:
        """Marks the values that could be partial."""
        for op in block.ops:
            if op.name in ("while", "case"):
                for region in op.regions:
                    self._follow(region, in_loop or op.name == "while")
                if op.name == "while":
                    self._find_accumulators(op)
            elif len(op.results) == 1:
                if self._makes_sum(op):
                    self._terms.add(op.result)
                if not self._terms.isdisjoint(op.operands):
                    self._pass_through(op, self._is_term, in_loop)

    def _pass_through(self, op: Op, is_term: Callable[[Value], bool], in_loop: bool) -> bool:
        options = record_of(op).linear_in(op, in_loop) if can_be_partial(op.result.type) else []
        for operands in options:
            if any(is_term(op.operands[i]) for i in operands) and self._candidates.setdefault(op, operands) == operands:
                self._terms.add(op.result)
                return True
        return False

    def _find_accumulators(self, loop: Op) -> None:
        condition, body = loop.regions
        readers = {v: op for op in body.ops for v in op.operands}
        for index, (start, end) in enumerate(zip(body.args, body.results)):
            if end not in self._terms or self._uses[condition.args[index]]:
                continue
            value: Value | None = start
            while value is not None and value is not end and self._uses[value] == 1 and value in readers:
                value = self._next_in_chain(value, readers[value])
            if value is end and self._uses[end] == 1:
                self._terms.add(loop.results[index])
                self._carried.add(loop.results[index])

    def _next_in_chain(self, value: Value, reader: Op) -> Value | None:
        if reader.name == "while":
            result = reader.results[reader.operands.index(value)]
            return result if result in self._carried else None
        passes = len(reader.results) == 1 and self._pass_through(reader, lambda v: v is value, in_loop=True)
        return reader.result if passes else None

    def _keep(self, block: Block, wanted: set[Value]) -> None:
        """Walks backwards, keeping the candidates that lead to an accumulator, a meeting of sums or a smaller sum."""
        for op in reversed(block.ops):
            if op.name == "while":
                for start, end, result in zip(op.operands, op.regions[1].results, op.results):
                    if result in self._carried:
                        self.accumulators.add(result)
                        wanted.update((start, end))
                        self._accumulated.update((start, end))
            for region in op.regions if op.name in ("while", "case") else ():
                self._keep(region, wanted)
            if operands := self._candidates.get(op):
                terms = [op.operands[i] for i in operands if self._is_term(op.operands[i])]
                if op.result in self._accumulated:
                    self._accumulated.update(terms)
                elif op.name == "convert" and op.result.type.itemsize < op.operands[0].type.itemsize:
                    continue  # terms that cancel lose too much if each is rounded; an accumulator's are rounded anyway
                if op.result in wanted or len(terms) > 1 or op.name in ("reduce", "scatter"):
                    self.linear[op] = operands
                    wanted.update(terms)

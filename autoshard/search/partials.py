"""Finds where a partial sum is worth leaving unreduced, and how its terms have to be kept.

A sum that passes through linear ops can be reduced after them instead of before. That pays where several sums meet
and can share one reduction, and in an accumulator: a loop's carry that is only ever added to, and so can be reduced
once after the loop. This analysis only offers the choice. The solver makes it, knowing the memory that it costs, and
any op that needs the whole value gets a reduction in front of it.

What is offered only reorders a sum. Terms can be far larger than their total, so they are never scaled without bound,
nor added up for long in 16 bits. Data that the program only moves is never put through an addition.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from autoshard.ir import Block, Op, Value
from autoshard.ir.queries import is_zero
from autoshard.ops import record_of
from autoshard.ops.rules import MOST_GAIN, can_be_partial
from autoshard.search.graphs import Graph

#: A device adds up this many terms in bfloat16, as for attention's three projections, and any more in float32.
_NARROW_ADDENDS = 4


class Partials:
    """``linear[op]`` holds the operands that may be partial along with the op's result.

    ``accumulators`` holds the results of loops whose carries may be partial. Where they are partial, the 16-bit values
    in ``wide`` have float32 terms, and those in ``moved`` have each element on one device and zero bits on the others.
    """

    def __init__(self, main: Block, uses: Mapping[Value, int], makes_sum: Callable[[Op], bool]) -> None:
        refused: set[Op] = set()
        while True:
            offers = _Offers(main, uses, makes_sum, refused)
            flow = _Flow(offers)
            if not (harmful := flow.harmful()):
                break
            refused |= harmful
        self.linear, self.accumulators = offers.linear, offers.accumulators
        self.moved = flow.data - flow.sums
        self.wide = {value for value in flow.needing_width() if value.type.is_float and value.type.itemsize == 2}


class _Offers:
    """Where sums could stay partial, as a matter of algebra."""

    def __init__(
        self, main: Block, uses: Mapping[Value, int], makes_sum: Callable[[Op], bool], refused: set[Op]
    ) -> None:
        self.linear: dict[Op, tuple[int, ...]] = {}
        self.accumulators: set[Value] = set()
        self.makers: list[Op] = []
        #: The ops between the start and the end of an accumulator's trip.
        self.chained: set[Op] = set()
        #: The values that could be partial, and the most that their terms have been scaled by.
        self.gains: dict[Value, float] = {}
        self._uses, self._makes_sum, self._refused = uses, makes_sum, refused
        self._candidates: dict[Op, tuple[int, ...]] = {}
        self._carried: set[Value] = set()
        self._accumulated: set[Value] = set()
        self._follow(main)
        self._keep(main, set())

    def is_term(self, value: Value) -> bool:
        return value in self.gains and self._uses[value] == 1

    def _follow(self, block: Block) -> None:
        """Marks the values that could be partial."""
        for op in block.ops:
            if op.name in ("while", "case"):
                for region in op.regions:
                    self._follow(region)
                if op.name == "while":
                    self._find_accumulators(op)
                continue
            if self._makes_sum(op):
                self.makers.append(op)
                if len(op.results) == 1:
                    self.gains[op.result] = 1.0
            if len(op.results) == 1 and not self.gains.keys().isdisjoint(op.operands):
                self._pass_through(op, self.is_term)

    def _pass_through(self, op: Op, is_term: Callable[[Value], bool]) -> bool:
        record = record_of(op)
        for operands in record.linear_in(op) if can_be_partial(op.result.type) and op not in self._refused else []:
            gains = [self.gains.get(op.operands[i], 1.0) for i in operands if is_term(op.operands[i])]
            gain = max(gains) * record.gain(op, operands) if gains else float("inf")
            if gain <= MOST_GAIN and self._candidates.setdefault(op, operands) == operands:
                self.gains[op.result] = max(gain, self.gains.get(op.result, 0.0))
                return True
        return False

    def _find_accumulators(self, loop: Op) -> None:
        condition, body = loop.regions
        readers = {v: op for op in body.ops for v in op.operands}
        for index, (start, end) in enumerate(zip(body.args, body.results)):
            if end not in self.gains or self._uses[condition.args[index]]:
                continue
            chain: list[Op] = []
            value: Value | None = start
            while value is not None and value is not end and self._uses[value] == 1 and value in readers:
                chain.append(readers[value])
                value = self._next_in_chain(value, chain[-1])
            if value is end and self._uses[end] == 1:
                self.gains[loop.results[index]] = max(self.gains[end], self.gains.get(loop.operands[index], 0.0))
                self._carried.add(loop.results[index])
                self.chained.update(chain)

    def _next_in_chain(self, value: Value, reader: Op) -> Value | None:
        """Whatever enlarges an accumulator, or copies its elements, would enlarge its rounding errors in every trip."""
        if reader.name == "while":
            result = reader.results[reader.operands.index(value)]
            return result if result in self._carried else None
        if len(reader.results) > 1 or not self._pass_through(reader, lambda v: v is value):
            return None
        record = record_of(reader)
        copies = record.repeats(reader) and reader.result.type.size > value.type.size
        return None if copies or record.gain(reader, self._candidates[reader]) > 1 else reader.result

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
                terms = [op.operands[i] for i in operands if self.is_term(op.operands[i])]
                if op.result in self._accumulated:
                    self._accumulated.update(terms)
                elif _narrows(op):
                    continue  # its terms would have to stay wide, so nothing is gained
                if op.result in wanted or len(terms) > 1 or op.name in ("reduce", "scatter"):
                    self.linear[op] = operands
                    wanted.update(terms)


class _Flow:
    """What the values on offer hold: ``sums`` of terms that overlap, ``data`` that has only been moved, or both."""

    def __init__(self, offers: _Offers) -> None:
        edges = [edge for result in offers.accumulators for edge in _around_loop(result)]
        moves = list(edges)
        for op, operands in offers.linear.items():
            for own in (edges, moves) if record_of(op).only_moves(op) else (edges,):
                own += [(op.operands[i], op.result) for i in operands]
        self._offers, self._graph = offers, Graph(edges)
        adding = [op for op in (*offers.makers, *offers.linear) if not record_of(op).only_moves(op)]
        self.sums = set(self._graph.distances(v for op in adding for v in op.results))
        looked_up = [op.result for op in offers.makers if record_of(op).only_moves(op)]
        fed = self.sums.union(target for _, target in edges)
        outside = [source for source, _ in moves if source not in fed and not _is_blank(source)]
        self.data = set(Graph(moves).distances(looked_up + outside))

    def harmful(self) -> set[Op]:
        """The ops that would send data into a reduction which the program itself does not put it through."""

        def harms(op: Op, operands: list[Value]) -> bool:
            if record_of(op).only_moves(op):
                return len(operands) > 1 and op.result in self.sums and op.result in self.data
            return len(operands) == 1 and op.name != "reduce" and operands[0] not in self.sums

        linear = self._offers.linear.items()
        return {op for op, places in linear if _rounds(op.result) and harms(op, [op.operands[i] for i in places])}

    def needing_width(self) -> set[Value]:
        """A term can overflow float16 where its sum does not, and in either type long totals lose too much."""
        offers, addends = self._offers, dict[Value, float]()
        starts = [value for value in self.sums if value.type.dtype == "f16"]
        for op, operands in reversed(offers.linear.items()):
            moves = record_of(op).only_moves(op)
            counts = [addends.get(op.operands[i], 1) for i in operands if op.operands[i] in offers.gains]
            addends[op.result] = max(counts, default=1) if moves else sum(counts)
            is_long = (op in offers.chained and not moves) or addends[op.result] > _NARROW_ADDENDS
            if op.result in self.sums and (is_long or op.name in ("reduce", "multiply", "divide") or _narrows(op)):
                starts.append(op.result)
        return set(self._graph.distances(starts))


def _around_loop(result: Value) -> list[tuple[Value, Value]]:
    loop = result.op
    assert loop is not None
    index, (condition, body) = loop.results.index(result), loop.regions
    carry = (condition.args[index], body.args[index], result)
    return [(source, target) for source in (loop.operands[index], body.results[index]) for target in carry]


def _narrows(op: Op) -> bool:
    return op.name == "convert" and op.result.type.itemsize < op.operands[0].type.itemsize


def _rounds(value: Value) -> bool:
    return value.type.is_float or value.type.is_complex


def _is_blank(value: Value) -> bool:
    """Whether it is all zero bits, or memory that nothing has been written to yet."""
    return is_zero(value) or (value.op is not None and value.op.target == "AllocateBuffer")

"""When each tensor holds memory, once XLA has fused what it can."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection

from autoshard.hardware import Target
from autoshard.ir import Block, Op, Value
from autoshard.ir.queries import splat_text
from autoshard.ops import record_of
from autoshard.search import handovers
from autoshard.search.ordering import order_for


class Liveness:
    """``buffers[value]`` is the ``[start, end)`` of each value that needs memory of its own.

    Time counts ops in the order that they are likely to run, through regions. ``span[op]`` is an op's own
    ``[start, end)``, and ``ends[value]`` is when a value is last read. Arguments hold their memory throughout, and so
    do results, except those in ``donated``, which reuse an argument's.
    """

    def __init__(self, main: Block, donated: Collection[int], target: Target) -> None:
        self._target = target
        self._ops = functools.cache(order_for(target))
        self.span: dict[Op, tuple[int, int]] = {}
        self.buffers: dict[Value, tuple[int, int]] = {}
        self.ends: dict[Value, int] = collections.defaultdict(int)
        self._needed: set[Value] = set()
        self._in_place: set[Op] = set()
        self.readers: dict[Value, set[Op]] = collections.defaultdict(set)
        self.length = self._number(main, 0) + 1
        self._visit(main, self.length)
        self.buffers.update((arg, (0, self.length)) for arg in main.args)
        self.outputs = [v for i, v in enumerate(main.results) if i not in donated]

    def waiting(self) -> list[tuple[Value, int, tuple[int, int]]]:
        """In a pipeline stage: what each microbatch leaves for its backward pass, how many others do too, and when."""
        return [
            (value, handovers.in_flight(op) - 1, span)
            for loop, span in self.span.items()
            if loop.name == "while"
            for op in loop.regions[1].ops
            if handovers.in_flight(op) > 1
            for value in op.results
        ]

    def _number(self, block: Block, time: int) -> int:
        for op in self._ops(block):
            start, time = time, time + 1
            if op.name in ("while", "case"):
                for region in op.regions:
                    time = self._number(region, time)
            self.span[op] = (start, time)
        return time

    def _visit(self, block: Block, end: int) -> None:
        """Walks backwards, so that an op is seen after all that read it."""
        ends, needed = self.ends, self._needed
        placed = set(block.results)  # written straight into the carry or result that they become
        for value in block.results:
            needed.add(value)
            ends[value] = max(ends[value], end)
        for op in reversed(self._ops(block)):
            start, stop = self.span[op]
            record = record_of(op)
            if record.is_alias:
                for source, alias in zip(op.operands, op.results):
                    ends[source] = max(ends[source], ends[alias])
                    self.readers[source] |= self.readers[alias]
                    if alias in needed or op.name == "optimization_barrier":
                        needed.add(source)
                    if alias in placed:
                        placed.add(source)
            elif self._is_fused(op):
                for source in op.operands:
                    ends[source] = max(ends[source], ends[op.result])
                    self.readers[source] |= self.readers[op.result]
            else:
                self._read(op)
                if record.updates_in_place and op.results[0] in placed:
                    placed.add(op.operands[0])
                for value in op.results:
                    if value not in placed:
                        self.buffers[value] = (0 if op.name == "constant" else start, max(stop, self._last_read(value)))
                if op.name == "while":
                    self._alias_invariants(op)
                for region in op.regions if op.name in ("while", "case") else ():
                    self._visit(region, stop)

    def _last_read(self, value: Value) -> int:
        """An elementwise op or an all-reduce writes over one operand of its own size that nothing reads after it."""
        end = self.ends[value]
        for reader in self.readers[value]:
            is_last = record_of(reader).overwrites and self.span[reader][1] == end
            if is_last and reader not in self._in_place and reader.result.type == value.type:
                self._in_place.add(reader)
                return end - 1
        return end

    def _is_fused(self, op: Op) -> bool:
        record = record_of(op)
        if not record.is_fused:
            return op.name == "constant" and op.result not in self._needed and splat_text(op.result) is not None
        value = op.result
        return value not in self._needed and (not record.is_costly or len(self.readers[value]) <= 1)

    def _read(self, op: Op) -> None:
        start, stop = self.span[op]
        record = record_of(op)
        fuses = record.is_fused or record.fuses_operands or (record.is_matmul and self._target.fuses_into_matmuls)
        for index, value in enumerate(op.operands):
            in_place = op.name == "while" or (index == 0 and record.updates_in_place)
            self.ends[value] = max(self.ends[value], start if in_place else stop)
            self.readers[value].add(op)
            if in_place or not fuses:
                self._needed.add(value)

    def _alias_invariants(self, loop: Op) -> None:
        body = loop.regions[1]
        for source, before, after, result in zip(loop.operands, body.args, body.results, loop.results):
            if before is after:
                self.buffers.pop(result, None)
                self.ends[source] = max(self.ends[source], self.ends[result], self.span[loop][1])

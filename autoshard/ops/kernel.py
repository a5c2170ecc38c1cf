"""Kernels: calls that XLA cannot see into, and that have their sizes baked in.

Until the program is compiled, a kernel is a custom call that holds a ``Kernel``. That says how it can be split and what
it costs, and is asked last of all for a function on one device's shards. ``autoshard.kernels`` has the kinds.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from autoshard.hardware import Target
from autoshard.ir import Block, Module, Op, Type, Value, attributes
from autoshard.ir.queries import COLLECTIVES, runs
from autoshard.layout import Axes, Grid, Layout
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import Exchange, Record, Work, resized
from autoshard.ops.rules import Rule, Strategy

TARGET = "autoshard.kernel"
#: The attribute that numbers a module's kernels.
NUMBER = "autoshard.number"


class Split(NamedTuple):
    """How one call of a kernel is split. ``is_alone`` if the call that it is paired with is split otherwise."""

    grid: Grid
    strategy: Strategy
    is_alone: bool = False

    def axes(self, factor: int) -> Axes:
        return self.strategy.spread[factor] if self.strategy.spread else ()

    def count(self, factor: int) -> int:
        return self.grid.size(self.axes(factor))

    @property
    def parts(self) -> int:
        return math.prod(map(self.grid.size, self.strategy.spread))


class Kernel:
    """``operands`` and ``results`` are JAX's types of the whole call. Where a ``split`` is None, it is not split."""

    name: str
    operands: Sequence[Any]
    results: Sequence[Any]
    rule: Rule
    #: Why no factor can be split, if that is so.
    obstacle = "none of its dimensions can be split over this mesh"
    #: Whether ``run`` may use collectives when it is split.
    communicates = False
    #: Equal for a forward call and the backward calls that read what it leaves on each device.
    pair: Hashable | None = None
    is_backward = False
    #: How many of the last results are what it leaves there. They are no terms of a sum, whichever factors they lack.
    stored = 0

    def key(self, target: Target) -> Hashable:
        """Equal for kernels that have the same strategies at the same costs."""
        return self.rule, tuple(self.work(None, target))

    def settle(self, split: Split) -> Strategy | None:
        results, first = split.strategy.results, len(self.results) - self.stored
        return split.strategy._replace(results=results[:first] + tuple(Layout(x.dims) for x in results[first:]))

    def work(self, split: Split | None, target: Target) -> list[Work]:
        raise NotImplementedError

    def estimate(self, split: Split, target: Target) -> list[Work]:
        """The work of each of the many strategies that the search weighs."""
        return self.work(split, target)

    def exchanges(self, split: Split) -> list[Exchange]:
        return []

    def inside(self, split: Split | None) -> Block | None:
        """What one device runs, where that is a program of its own."""
        return None

    def run(self, split: Split | None, *shards: Any) -> Sequence[Any]:
        """A JAX function, which is traced inside a ``shard_map`` over the whole mesh."""
        raise NotImplementedError


class Call(str):
    """The text of a kernel's number, which brings the kernel along wherever the op's attributes are copied."""

    kernel: Kernel
    target: Target
    shard: Split | None

    @staticmethod
    def of(text: str, kernel: Kernel, target: Target, split: Split | None = None) -> Call:
        call = Call(text)
        call.kernel, call.target, call.shard = kernel, target, split
        return call


def call_of(op: Op) -> Call | None:
    return call if isinstance(call := op.attrs.get(NUMBER), Call) else None


def attach(module: Module, kernels: Sequence[Kernel], target: Target) -> None:
    """Gives each op that stands for a kernel its own."""
    for op in (op for block in (module.main, *module.functions.values()) for op in block.walk()) if kernels else ():
        if op.target == TARGET:
            text = op.attrs[NUMBER]
            op.attrs = op.attrs | {NUMBER: Call.of(text, kernels[attributes.integer(text)], target)}


def collectives_in(block: Block) -> list[tuple[Op, float]]:
    return [(op, times) for op, times in runs(block) if op.name in COLLECTIVES]


class KernelCall(Record):
    is_heavy = is_opaque = mixes = True

    def _call(self, op: Op) -> Call:
        call = call_of(op)
        assert call is not None
        return call

    def key(self, op: Op) -> Hashable:
        call = self._call(op)
        return TARGET, tuple(v.type for v in op.operands + op.results), call.kernel.key(call.target)

    def rule(self, op: Op) -> Rule:
        """A typed key has trailing dimensions that JAX hides, and never splits."""
        rule = self._call(op).kernel.rule
        operands, results = (
            tuple(dims + ((),) * (v.type.rank - len(dims)) for v, dims in zip(values, tensors))
            for values, tensors in ((op.operands, rule.operands), (op.results, rule.results))
        )
        return rule._replace(operands=operands, results=results)

    def settle(self, op: Op, strategy: Strategy, grid: Grid) -> Strategy | None:
        return self._call(op).kernel.settle(Split(grid, strategy)) if any(strategy.spread) else strategy

    def partners(self, op: Op) -> Hashable | None:
        return self._call(op).kernel.pair

    def why_whole(self, op: Op) -> str:
        kernel = self._call(op).kernel
        return f"{kernel.name} runs replicated: {kernel.obstacle}"

    def multiplies(self, op: Op) -> bool:
        call = self._call(op)
        return any(work.flops for work in call.kernel.work(None, call.target))

    def work(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> list[Work]:
        call = self._call(op)
        return call.kernel.work(call.shard, target)

    def split_work(self, op: Op, strategy: Strategy, grid: Grid, target: Target) -> list[Work]:
        kernel = self._call(op).kernel
        return kernel.estimate(Split(grid, strategy), target) if any(strategy.spread) else kernel.work(None, target)

    def exchanges(self, op: Op, strategy: Strategy, grid: Grid) -> list[Exchange]:
        return self._call(op).kernel.exchanges(Split(grid, strategy)) if any(strategy.spread) else []

    def inside(self, op: Op) -> Block | None:
        call = self._call(op)
        return call.kernel.inside(call.shard)

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        call, is_alone = self._call(op), False
        if call.kernel.is_backward:
            is_alone = b.spreads[call.kernel.pair] != {strategy.spread}
        elif call.kernel.pair is not None:
            b.spreads[call.kernel.pair].add(strategy.spread)
        split = Split(b.grid, strategy, is_alone) if is_alone or any(strategy.spread) else None
        return resized(b, op, strategy, operands, **{NUMBER: Call.of(call, call.kernel, call.target, split)})


RECORDS = {f"@{TARGET}": KernelCall()}

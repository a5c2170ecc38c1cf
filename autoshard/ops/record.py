"""What the compiler knows of an op. The defaults are right, if slow, for any op at all."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from autoshard.hardware import Target
from autoshard.ir import Block, Op, Type, Value
from autoshard.layout import Axes, Grid
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.rules import Rule, Strategy, can_be_partial, factors_in

_ANNOTATIONS = ("sdy.sharding", "sdy.sharding_rule", "mhlo.sharding")


class Work(NamedTuple):
    """What one device does: the bytes that it moves, its FLOPs at the rate of ``dtype``, and the bytes that it reduces.

    ``name`` is the op's, for measured corrections. Without one, work that ``is_free`` takes no time.
    """

    name: str
    moved: float
    flops: float = 0.0
    dtype: str = "f32"
    reduced: float = 0.0
    is_free: bool = False

    def times(self, factor: float) -> Work:
        if factor == 1:
            return self
        return self._replace(moved=self.moved * factor, flops=self.flops * factor, reduced=self.reduced * factor)


class Exchange(NamedTuple):
    """A collective that an op needs within itself, over these axes of the grid."""

    kind: str
    axes: Axes
    size: float


class Dims(NamedTuple):
    """The dimensions of a matmul's operand that the other operand shares, and those that only the result has."""

    batch: tuple[int, ...]
    free: tuple[int, ...]


class Record:
    """Subclasses override methods, and instances traits: ``Record(is_free=True)``."""

    #: Whether ``vet`` is given Shardy's rule, where that has one, instead of ``rule`` being asked.
    asks_shardy = False
    #: Whether the op takes no time, since XLA folds it into its neighbours.
    is_free = False
    #: Whether its readers compute it as they go, so that it holds no memory; if ``is_costly``, only a single reader.
    is_fused = False
    is_costly = False
    #: Whether it computes its own operands as it goes, though its result is stored.
    fuses_operands = False
    #: Whether its results are its operands' memory; its first result is its first operand's; any operand's may be.
    is_alias = False
    updates_in_place = False
    overwrites = False
    #: Whether each result element depends only on the operands' elements at the same place.
    is_elementwise = False
    #: Whether it is too much work to repeat in several pipeline stages.
    is_heavy = False
    #: Whether it stands for a whole computation, so that the plan says if no strategy splits it.
    is_opaque = False
    #: Whether it multiplies by weights; if so, what reports call it, and the splitting of its later free dimensions.
    is_matmul = False
    noun, later_role = "matmul", "sequence parallel"
    #: The operand that is the weight, if the op itself says so.
    weight_side: int | None = None
    #: Whether its result is new data, and no longer a form of its largest operand.
    mixes = False
    #: Whether a target that widens 16-bit floats does so for this op.
    is_widened = False
    #: The operands that have to be terms of whatever sum the result is a term of.
    added_to: tuple[int, ...] = ()

    def __init__(self, **traits: Any) -> None:
        assert all(hasattr(self, name) for name in traits), traits
        vars(self).update(traits)

    # Factors

    def key(self, op: Op) -> Hashable:
        return op.signature()

    def rule(self, op: Op) -> Rule | None:
        return None

    def vet(self, op: Op, shardy: Any) -> Rule:
        """Keeps whole each factor of Shardy's rule along which a device cannot work on its own shard."""
        rule = Rule.from_shardy(shardy)
        whole = {*shardy.need_replication_factors, *shardy.permutation_factors}
        for value, dims in zip(op.operands + op.results, rule.operands + rule.results):
            for size, factors in zip(value.shape, dims):
                if size != math.prod(rule.sizes[f] for f in factors) or size == 0:
                    whole.update(factors)
        for dim in self.whole_dims(op):
            whole.update(rule.operands[0][dim])
        read, written = factors_in(rule.operands), factors_in(rule.results)
        if not self.repeats(op):
            whole |= written - read
        dropped = read - written - whole
        reduced = dropped & rule.summed
        summed = reduced if self.sums(op) and can_be_partial(op.results[0].type) else set()
        combined = reduced if not summed and self.combines(op) else set()
        return rule._replace(summed=frozenset(summed)).keeping_whole(whole | (dropped - summed - combined))

    def whole_dims(self, op: Op) -> Iterable[int]:
        """The dimensions of the first operand along which the op mixes or moves elements."""
        return ()

    def repeats(self, op: Op) -> bool:
        """Whether the result is the same all along a factor that no operand has."""
        return False

    def sums(self, op: Op) -> bool:
        """Whether the op adds up along the factors that it reduces."""
        return False

    def combines(self, op: Op) -> bool:
        """Whether, if it does not, ``on_device`` combines the shards' results."""
        return False

    def settle(self, op: Op, strategy: Strategy, grid: Grid) -> Strategy | None:
        """The strategy that runs where the rule suggests this one, if any does."""
        return strategy

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        """The sets of operands that the op is jointly linear in."""
        return []

    def gain(self, op: Op, operands: tuple[int, ...]) -> float:
        """For one of those sets: the most that the op can scale it by."""
        return 1.0

    def only_moves(self, op: Op) -> bool:
        """For an op that is linear or sums: whether each element of its result is one of an operand, or zero."""
        return False

    def partners(self, op: Op) -> Hashable | None:
        """Equal for ops that have to be split alike."""
        return None

    def why_whole(self, op: Op) -> str:
        """For the plan's notes, where no strategy splits the op."""
        return f"{f'custom call {op.target}' if op.target else op.name} runs replicated: no rule says how to split it"

    def multiplies(self, op: Op) -> bool:
        """Whether the op is a matmul, or has one inside."""
        return self.is_matmul

    def dims(self, op: Op, side: int) -> Dims:
        """For a matmul's operand."""
        raise NotImplementedError

    # Cost

    def flops(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> float:
        """On tensors of these types, which may be shards of the op's own."""
        return 0.0

    def traffic(self, name: str, operands: Sequence[Type], results: Sequence[Type], flops: float) -> Work:
        """XLA fuses most reads into the op that produced the data, so only arithmetic pays for its operands."""
        moved = sum([type.nbytes for type in results])
        if not flops:
            return Work(name, moved, is_free=self.is_free)
        return Work(name, moved + sum(type.nbytes for type in operands), flops, operands[0].dtype)

    def work(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> list[Work]:
        return [self.traffic(op.name, operands, results, self.flops(op, operands, results, target))]

    def split_work(self, op: Op, strategy: Strategy, grid: Grid, target: Target) -> list[Work]:
        """The work of what ``on_device`` writes."""
        return self.work(op, *strategy.shards(op, grid), target)

    def exchanges(self, op: Op, strategy: Strategy, grid: Grid) -> list[Exchange]:
        """The collectives that ``on_device`` writes."""
        return []

    def inside(self, op: Op) -> Block | None:
        """The ops that one device runs for this one, whose collectives and temporaries count as the program's."""
        return None

    # Form on one device

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        """Most ops need only smaller types. Those that name sizes or positions override this."""
        return resized(b, op, strategy, operands)


class Mover(Record):
    """An op that does no arithmetic."""

    def only_moves(self, op: Op) -> bool:
        return True


def resized(b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value], **changed: str) -> list[Value]:
    """The op itself, on shards."""
    types = [b.grid.local(v.type, layout) for v, layout in zip(op.results, strategy.results)]
    attrs = without_annotations(op.attrs)
    return b.add(op.name, operands, types, attrs | changed if changed else attrs, [r.clone({}) for r in op.regions])


def without_annotations(attrs: dict[str, str]) -> dict[str, str]:
    if attrs.keys().isdisjoint(_ANNOTATIONS):
        return attrs
    return {name: text for name, text in attrs.items() if name not in _ANNOTATIONS}

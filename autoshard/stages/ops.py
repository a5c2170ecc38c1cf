"""What kind of work an op is, as far as slicing cares."""

from __future__ import annotations

import re
from collections.abc import Iterator

from autoshard.ir import Block, Op, Value
from autoshard.ops import record_of
from autoshard.ops.table import work_in
from autoshard.search.costs import CostModel
from autoshard.stages.marker import way_of

_DERIVATIVE = re.compile(r"\b(jvp|transpose)\(")


def reads(op: Op) -> list[Value]:
    return op.operands + [v for region in op.regions for v in region.captures()] if op.regions else op.operands


def nested(op: Op) -> Iterator[Op]:
    """The op, and those in its regions."""
    yield op
    for region in op.regions:
        yield from region.walk()


def multiplies(op: Op) -> bool:
    return any(record_of(inner).multiplies(inner) for inner in nested(op))


def is_heavy(op: Op) -> bool:
    """Whether the op has to run in one stage, rather than again in each that needs it."""
    costly = any(record_of(inner).is_heavy and inner.operands for inner in nested(op))
    return costly or op.has_effects or way_of(op) is not None


def is_view(op: Op) -> bool:
    """Whether the op is next to free, and its operand is at least as good to keep or to send as its result."""
    if op.name == "convert":
        return op.operands[0].type.itemsize <= op.result.type.itemsize
    return op.name in ("broadcast_in_dim", "reshape", "transpose")


def derivative_of(op: Op) -> str | None:
    """The outermost step of differentiation that made the op, "jvp" or "transpose". JAX names locations by them."""
    found = _DERIVATIVE.search("/".join([getattr(place, "name_str", "") for place in reversed(op.location)]))
    return found[1] if found else None


def is_backward(op: Op) -> bool:
    """A gradient that the loss itself takes, as of an energy for its forces, is part of the forward pass."""
    return way_of(op) == "backward" or derivative_of(op) == "transpose"


def seconds(op: Op, costs: CostModel) -> float:
    """The op's time on one device."""
    return costs.seconds(work_in(Block([], [op], []), costs.target))

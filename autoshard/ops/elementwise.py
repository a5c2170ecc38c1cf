"""Ops that work on each element alone."""

from __future__ import annotations

import math

from autoshard.ir import Op, Value
from autoshard.ir.queries import ELEMENTWISE, splat
from autoshard.ops.record import Record
from autoshard.ops.rules import Rule

_COSTLY = """atan2 cbrt cosine divide exponential exponential_minus_one log log_plus_one logistic power remainder rsqrt
    sine sqrt tan tanh""".split()  # noqa: SIM905


class Elementwise(Record):
    is_elementwise = is_fused = overwrites = True

    def rule(self, op: Op) -> Rule:
        return Rule.by_dimension(op, op.results[0].shape)

    def linear_in(self, op: Op, in_loop: bool) -> list[tuple[int, ...]]:
        type = op.results[0].type
        match op.name:
            case "negate":
                return [(0,)]
            case "add" | "subtract":
                return [(0, 1)]
            case "select":
                return [(1, 2)]
            case "convert" if op.operands[0].type.is_float and type.is_float and type.dtype != "f16":
                # A term can overflow float16 where the sum does not.
                return [(0,)]
            case "multiply":
                return [(i,) for i in (0, 1) if in_loop or _is_tame(op.operands[1 - i])]
            case "divide" if type.is_float and (in_loop or _is_tame(op.operands[1])):
                return [(0,)]
        return []


def _is_tame(scale: Value) -> bool:
    """Scaling terms of both signs by infinity gives NaN where scaling their sum does not; only loops may risk it."""
    number = splat(scale)
    return number is not None and math.isfinite(number) and number != 0


_CALLS = r"@annotate_device_placement|LayoutConstraint|(cpu|cu|hip)_(threefry2x32|lgamma|digamma)(_ffi)?"
RECORDS = {name: Elementwise(is_costly=name in _COSTLY, is_free=name == "convert") for name in ELEMENTWISE}
RECORDS[_CALLS] = Elementwise(is_fused=False, overwrites=False)

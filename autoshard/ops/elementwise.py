"""Ops that work on each element alone."""

from __future__ import annotations

from autoshard.ir import Op
from autoshard.ir.bounds import magnitudes
from autoshard.ir.queries import ELEMENTWISE
from autoshard.ops.record import Record
from autoshard.ops.rules import Rule

_COSTLY = """atan2 cbrt cosine divide exponential exponential_minus_one log log_plus_one logistic power remainder rsqrt
    sine sqrt tan tanh""".split()  # noqa: SIM905


class Elementwise(Record):
    is_elementwise = is_fused = overwrites = True

    def rule(self, op: Op) -> Rule:
        return Rule.by_dimension(op, op.results[0].shape)

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        type = op.results[0].type
        match op.name:
            case "negate":
                return [(0,)]
            case "add" | "subtract":
                return [(0, 1)]
            case "select":
                return [(1, 2)]
            case "convert" if op.operands[0].type.dtype in ("f16", "bf16", "f32") and type.dtype in (
                "bf16",
                "f32",
                "f64",
            ):
                # Terms are kept in float32, too few bits for float64's. Loss scaling looks for float16's overflow.
                return [(0,)]
            case "multiply":
                return [(0,), (1,)]
            case "divide" if type.is_float:
                return [(0,)]
        return []

    def gain(self, op: Op, operands: tuple[int, ...]) -> float:
        """Integers wrap round, and lose nothing by it."""
        type = op.results[0].type
        if op.name not in ("multiply", "divide") or not (type.is_float or type.is_complex):
            return 1.0
        scale = magnitudes(op.operands[1 - operands[0]])
        return scale.most if op.name == "multiply" else scale.inverse().most

    def only_moves(self, op: Op) -> bool:
        return op.name in ("select", "convert")


_CALLS = r"@annotate_device_placement|LayoutConstraint|(cpu|cu|hip)_(threefry2x32|lgamma|digamma)(_ffi)?"
RECORDS = {name: Elementwise(is_costly=name in _COSTLY, is_free=name == "convert") for name in ELEMENTWISE}
RECORDS[_CALLS] = Elementwise(is_fused=False, overwrites=False)

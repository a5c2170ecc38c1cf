"""What can be known of the size of a tensor's elements before the program runs."""

from __future__ import annotations

import math
from typing import NamedTuple

from autoshard.ir.nodes import Type, Value
from autoshard.ir.queries import splat

_SAME_ELEMENTS = ("broadcast_in_dim", "reshape", "transpose", "slice", "dynamic_slice", "negate", "abs")
_DEPTH = 8


class Magnitudes(NamedTuple):
    """Every element is NaN, or has an absolute value from ``least`` to ``most``."""

    least: float = 0.0
    most: float = math.inf

    def inverse(self) -> Magnitudes:
        return Magnitudes(*(1 / bound if bound else math.inf for bound in (self.most, self.least)))


def extremes(type: Type) -> tuple[float, float]:
    """The lowest and highest values of a type."""
    if type.is_float or type.is_complex:
        return -math.inf, math.inf
    count = 2 if type.dtype == "i1" else 2 ** int(8 * type.itemsize)
    return (0, count - 1) if type.dtype == "i1" or type.dtype.startswith("ui") else (-count // 2, count // 2 - 1)


def magnitudes(value: Value, depth: int = _DEPTH) -> Magnitudes:
    op, type = value.op, value.type
    if (number := splat(value)) is not None and not math.isnan(number):
        return Magnitudes(abs(number), abs(number))
    if not (type.is_float or type.is_complex):
        return Magnitudes(0.0, max(map(abs, extremes(type))))
    if op is None or not depth:
        return Magnitudes()

    def of(index: int) -> Magnitudes:
        return magnitudes(op.operands[index], depth - 1)

    match op.name:
        case name if name in _SAME_ELEMENTS or (name == "convert" and type.itemsize >= 4):
            return of(0)
        case "convert" if type.itemsize == 2:  # which may overflow, or round to zero
            least, most = of(0)
            return Magnitudes(least if least >= 2**-14 else 0.0, most if most <= 2**15 else math.inf)
        case "select":
            return Magnitudes(min(of(1).least, of(2).least), max(of(1).most, of(2).most))
        case "divide" if splat(op.operands[0]) == 1 and type.itemsize >= 4:
            return of(1).inverse()
        case "maximum" | "minimum" | "clamp":
            low, high = _limits(value, depth)
            return Magnitudes(max(low, -high, 0.0), max(-low, high))
    return Magnitudes()


def _limits(value: Value, depth: int) -> tuple[float, float]:
    """The lowest and highest that a clipped value can be."""
    op = value.op
    if (number := splat(value)) is not None and not math.isnan(number):
        return number, number
    if op is None or not depth or op.name not in ("maximum", "minimum", "clamp"):
        most = magnitudes(value, depth).most
        return -most, most
    lows, highs = zip(*(_limits(v, depth - 1) for v in op.operands))
    if op.name == "clamp":
        return min(max(lows[:2]), lows[2]), min(max(highs[:2]), highs[2])
    pick = max if op.name == "maximum" else min
    return pick(lows), pick(highs)

"""Matrix multiplies."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from autoshard.hardware import Target
from autoshard.ir import Op, Type, attributes
from autoshard.ir.mlir import EXTENDED_DOT
from autoshard.ops.record import Dims, Record, Work

#: The types that an algorithm may round operands to, and the type whose rate each has.
_ROUNDED = {"bf16": "bf16", "f16": "f16", "tf32": "f32"}


class Matmul(Record):
    """What dots, ragged dots and convolutions share."""

    is_matmul = is_heavy = mixes = True

    def work(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> list[Work]:
        (work,) = super().work(op, operands, results, target)
        dtype, passes = _precision(op, work.dtype, target)
        return [work._replace(flops=work.flops * passes, dtype=dtype)]


def _precision(op: Op, dtype: str, target: Target) -> tuple[str, float]:
    """The type whose rate the op runs at, and how many times over."""
    if found := re.search(r"lhs_precision_type = (\w+).*primitive_operations = (\d+)", op.attrs.get("algorithm", "")):
        if found[1] in _ROUNDED:
            return _ROUNDED[found[1]], int(found[2])
        return dtype, target.slowdown(found[1], "HIGHEST")
    asked = re.findall(r"HIGH\w*", op.attrs.get("precision_config", ""))
    return dtype, target.slowdown(dtype, max(asked)) if asked else 1.0


def is_rounded(matmul: Op) -> bool:
    """Whether the op leaves the compiler free to round its operands to bfloat16."""
    return "algorithm" not in matmul.attrs and "HIGH" not in matmul.attrs.get("precision_config", "")


class Dot(Matmul):
    asks_shardy = True
    numbers = "dot_dimension_numbers"

    def sums(self, op: Op) -> bool:
        return True

    def dims(self, op: Op, side: int) -> Dims:
        numbers = attributes.fields(op.attrs[self.numbers])
        shared, summed = (numbers[f"{'lr'[side]}hs_{kind}_dimensions"] for kind in ("batching", "contracting"))
        shared += numbers["rhs_group_dimensions"] if side else ()
        return Dims(shared, tuple(d for d in range(op.operands[side].type.rank) if d not in (*shared, *summed)))

    def flops(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> float:
        contracted = attributes.fields(op.attrs[self.numbers])["lhs_contracting_dimensions"]
        return 2.0 * results[0].size * math.prod([operands[0].shape[d] for d in contracted])


class ExtendedDot(Record):
    """``lax.dot_general_ext``, whose further operands hold block scales and the places of sparse elements."""

    is_heavy = mixes = True

    def why_whole(self, op: Op) -> str:
        return "dot_general_ext runs replicated: no rule says how to split its scales and indices"

    def multiplies(self, op: Op) -> bool:
        return True

    def flops(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> float:
        return Dot().flops(op, operands, results, target)


RECORDS = {"dot_general": Dot(), EXTENDED_DOT: ExtendedDot()}

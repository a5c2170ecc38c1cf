"""Custom calls that no other record knows. They run whole, and are priced at no less than what they read and write."""

from __future__ import annotations

import re
from collections.abc import Sequence

from autoshard.hardware import Target
from autoshard.ir import Op, Type
from autoshard.ops.record import Record, Work

#: The frontend attribute on the call of a kernel whose arithmetic is known. It lasts into the compiled program.
FLOPS = "autoshard_flops"
_STATED = re.compile(FLOPS + r' ?= ?"(\d+)"')


class CustomCall(Record):
    is_heavy = True

    def flops(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> float:
        return stated_flops(op.attrs.get("mhlo.frontend_attributes", ""))

    def multiplies(self, op: Op) -> bool:
        return FLOPS in op.attrs.get("mhlo.frontend_attributes", "")

    def traffic(self, name: str, operands: Sequence[Type], results: Sequence[Type], flops: float) -> Work:
        return Work(name, sum(type.nbytes for type in (*operands, *results)), flops, main_dtype(operands))


def stated_flops(attributes: str) -> float:
    return float(found[1]) if (found := _STATED.search(attributes)) else 0.0


def main_dtype(operands: Sequence[Type]) -> str:
    """What a kernel is taken to multiply in: the type of its first matrix of floats."""
    return next((type.dtype for type in operands if type.is_float and type.rank > 1), "f32")


RECORDS = {"custom_call": CustomCall()}

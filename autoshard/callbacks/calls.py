"""The ops that call Python, each of which names its function by its place among the host's callbacks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from autoshard.ir import Op, Value
from autoshard.ir.dtypes import dtype_named

_INDEX = re.compile(r"\bindex = (\d+)")


def by_index(ops: Iterable[Op]) -> dict[int, Op]:
    """An op that calls each callback."""
    return {int(index): op for op in ops if "_python_" in op.target for index in _INDEX.findall(str(op.attrs))}


def renumber(op: Op, index: int) -> None:
    op.attrs = {name: _INDEX.sub(f"index = {index}", text) for name, text in op.attrs.items()}


def types_of(values: Sequence[Value]) -> list[Any]:
    """None for a token."""
    return [jax.ShapeDtypeStruct(v.shape, dtype_named(v.type.dtype)) if v.type.is_tensor else None for v in values]


def zeros(types: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(None if x is None else np.zeros(x.shape, x.dtype) for x in types)

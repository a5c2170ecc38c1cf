"""Makes it safe to trace a function again, long after the call that it is traced for."""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoshard.kernels import scalars


def frozen(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of a function whose free variables keep their present values, as a loop's would not."""
    copies = {} if copies is None else copies
    if type(value) is functools.partial:
        keywords = {name: frozen(each, copies) for name, each in value.keywords.items()}
        return functools.partial(frozen(value.func, copies), *[frozen(each, copies) for each in value.args], **keywords)
    # A library's function may be a key of its caches, and has no loop of the user's around it.
    if not isinstance(value, types.FunctionType) or not value.__closure__ or str(value.__module__).startswith("jax."):
        return value
    if id(value) not in copies:
        cells = tuple(types.CellType() for _ in value.__closure__)
        copy = copies[id(value)] = types.FunctionType(
            value.__code__, value.__globals__, None, value.__defaults__, cells
        )
        copy.__kwdefaults__ = value.__kwdefaults__
        functools.update_wrapper(copy, value)
        for cell, original in zip(cells, value.__closure__):
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                cell.cell_contents = frozen(original.cell_contents, copies)
    return copies[id(value)]


def is_same(a: Any, b: Any) -> bool:
    """Whether two closed jaxprs compute the same, as far as can be seen: callbacks and derivative rules are opaque."""
    return list(_contents(a)) == list(_contents(b))


def _contents(jaxpr: Any) -> Iterator[Hashable]:
    """Its text leaves out constants, and the index maps of Pallas calls."""
    yield re.sub(r"0x[0-9a-f]+", "", str(jaxpr))
    yield from map(_bits, getattr(jaxpr, "consts", ()))
    for eqn in scalars.equations(jaxpr):
        yield from (_bits(x) for inner in scalars.inner_jaxprs(eqn.params) for x in getattr(inner, "consts", ()))
        for mapping in getattr(eqn.params.get("grid_mapping"), "block_mappings", ()):
            yield from _contents(mapping.index_map_jaxpr)


def _bits(x: Any) -> Hashable:
    if isinstance(x, jax.core.Tracer) or not hasattr(x, "dtype"):
        return type(x).__name__
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x).tobytes()

"""Follows the integers of a kernel's jaxpr over its grid, to see where each step reads and writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

#: A value that differs between more steps than this is not worked out.
_MOST_STEPS = 2**22
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1)),
    "rem": lambda a, b: np.fmod(a, np.where(b == 0, 1, b)),
    "neg": np.negative,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "convert_element_type": np.asarray,
    "multiple_of": np.asarray,
}


class Known(NamedTuple):
    """What is known of a variable: the dimensions of the grid that it ``varies`` along, and perhaps more.

    ``values`` has an axis for each dimension of the grid, of size 1 where it does not vary. ``ref`` numbers the
    kernel's argument that it is.
    """

    varies: frozenset[int] = frozenset()
    values: np.ndarray | None = None
    ref: int | None = None

    @staticmethod
    def of(values: np.ndarray) -> Known:
        for axis in range(values.ndim):
            first = values.take([0], axis)
            values = first if (values == first).all() else values
        return Known(frozenset(axis for axis, size in enumerate(values.shape) if size > 1), values)

    @staticmethod
    def along(dim: int, rank: int, steps: Sequence[int] | np.ndarray) -> Known:
        """The ids of these steps along one dimension of the grid."""
        return Known.of(np.reshape(steps, [-1 if axis == dim else 1 for axis in range(rank)]).astype(np.int32))

    @staticmethod
    def mixed(inputs: Sequence[Known]) -> Known:
        return Known(frozenset().union(*(each.varies for each in inputs)))

    def pace(self, dim: int) -> tuple[int, int] | None:
        """``(stride, repeats)``, if the value is ``id // repeats * stride`` along ``dim`` alone."""
        if self.values is None or self.varies != {dim}:
            return None
        line = self.values.ravel().astype(np.int64)
        repeats = int(np.argmax(line != 0))
        if not repeats or len(line) % repeats or (stride := int(line[repeats])) < 0:
            return None
        return (stride, repeats) if np.array_equal(line, np.arange(len(line)) // repeats * stride) else None


#: Is given an equation that is not arithmetic on scalars, with its inputs. Returns its outputs, if it knows them.
Visit = Callable[[Any, list[Known]], Sequence[Known] | None]


def follow(jaxpr: Any, arguments: Sequence[Known], visit: Visit = lambda eqn, inputs: None) -> list[Known]:
    """``arguments`` are for the jaxpr's last variables. Any before them are constants."""
    jaxpr = opened(jaxpr)
    known = dict(zip(reversed(variables(jaxpr)), reversed(arguments)))

    def read(atom: Any) -> Known:
        if not isinstance(atom, Literal):
            return known.get(atom, Known())
        return Known.of(np.asarray(atom.val, atom.aval.dtype)) if _is_integer(atom.aval) else Known()

    for eqn in jaxpr.eqns:
        inputs, name = [read(atom) for atom in eqn.invars], eqn.primitive.name
        outputs: Sequence[Known] | None
        if name in _FUNCTIONS and _is_integer(eqn.outvars[0].aval):
            outputs = [_apply(_FUNCTIONS[name], inputs, eqn.outvars[0].aval.dtype)]
        elif name == "jit" and all(each.ref is None for each in inputs):
            outputs = follow(eqn.params["jaxpr"], inputs, visit)
        else:
            outputs = visit(eqn, inputs)
        known.update(zip(eqn.outvars, [Known.mixed(inputs)] * len(eqn.outvars) if outputs is None else outputs))
    return [read(atom) for atom in jaxpr.outvars]


def _is_integer(aval: Any) -> bool:
    return getattr(aval, "shape", None) == () and getattr(aval.dtype, "kind", "") in ("i", "u", "b")


def _apply(function: Callable[..., Any], inputs: Sequence[Known], dtype: Any) -> Known:
    values = [each.values for each in inputs if each.values is not None]
    if len(values) < len(inputs) or math.prod(np.broadcast_shapes(*(x.shape for x in values))) > _MOST_STEPS:
        return Known.mixed(inputs)
    return Known.of(np.asarray(function(*values)).astype(dtype))


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def variables(jaxpr: Any) -> list[Any]:
    return [*opened(jaxpr).constvars, *opened(jaxpr).invars]


def is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def inner_jaxprs(params: Mapping[str, Any]) -> list[Any]:
    values = [item for value in params.values() for item in (value if isinstance(value, tuple) else [value])]
    return [value for value in values if is_jaxpr(value)]


def equations(jaxpr: Any) -> Iterator[Any]:
    """At every depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn.params):
            yield from equations(inner)


def variables_read(jaxpr: Any) -> set[Any]:
    """At every depth."""
    eqns = list(equations(jaxpr))
    atoms = [atom for eqn in eqns for atom in eqn.invars]
    atoms += [atom for eqn in eqns for inner in inner_jaxprs(eqn.params) for atom in opened(inner).outvars]
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def count_flops(jaxpr: Any, of_branches: Callable[[list[float]], float] = np.mean) -> float:
    """Of the matrix multiplies in one step. A loop of unknown length counts once."""
    total = 0.0
    for eqn in jaxpr.eqns:
        name, shapes = eqn.primitive.name, [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
        inner = [count_flops(each, of_branches) for each in inner_jaxprs(eqn.params)]
        if name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            total += 2.0 * eqn.outvars[0].aval.size * math.prod(shapes[0][dim] for dim in contracted)
        elif name in ("wgmma", "wgmma_ref", "tcgen05_mma"):  # an accumulator, and a left operand that ends in k
            total += 2.0 * math.prod(shapes[0][-2:]) * math.prod(shapes[1][-1:])
        elif inner:
            total += float(of_branches(inner)) if name == "cond" else sum(inner) * eqn.params.get("length", 1)
    return total

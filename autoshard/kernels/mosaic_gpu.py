"""``plgpu.kernel``, which has a grid but no block specs: the kernel indexes whole arrays by the ids of its steps.

A dimension of the grid is split where its id does nothing but pick equal blocks of some arrays, among them all that
are written. A device then runs the same kernel on a shorter grid and smaller arrays.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from autoshard import compat
from autoshard.kernels import scalars
from autoshard.kernels.base import Equation, shard_types
from autoshard.kernels.pallas import share_of
from autoshard.kernels.scalars import Known
from autoshard.ops import Rule
from autoshard.ops.kernel import Split

PRIMITIVE = "mpmd_map"
#: For each primitive that indexes refs: how many operands come before its indices, and each ref's tree of them.
_ACCESSES = {
    "get": (1, ("tree",)),
    "load": (1, ("tree",)),
    "swap": (2, ("tree",)),
    "copy_smem_to_gmem": (2, ("src_transforms_treedef", "dst_transforms_treedef")),
    "copy_gmem_to_smem": (3, ("src_transforms_treedef", "dst_transforms_treedef")),
}


class MosaicGpuKernel(Equation):
    """Factor d is dimension d of the grid. Arrays are numbered as the kernel's refs are: inputs, then outputs."""

    obstacle = "its grid has no dimension that only picks blocks and that this mesh divides"

    def __init__(self, *equation: Any) -> None:
        super().__init__(*equation)
        self._mesh, self._body = self.params["meshes"][0], self.params["jaxprs"][0]
        self._grid = tuple(getattr(self._mesh, "grid", ()))
        self.name = f"Pallas kernel {self.params['name']}"

    @functools.cached_property
    def _survey(self) -> _Survey:
        arrays = [x.shape for x in (*self.operands, *self.results)]
        survey = _Survey(self._grid, getattr(self._mesh, "grid_names", ()), arrays)
        is_plain = len(self.params["meshes"]) == 1 and [var.aval.shape for var in self._body.invars] == arrays
        if is_plain and self._grid and 0 not in self._grid and not self.params["input_output_aliases"]:
            survey.follow(self._body, [Known(ref=i) for i in range(len(arrays))])
        else:
            survey.whole.update(range(len(self._grid)))
        return survey

    @functools.cached_property
    def rule(self) -> Rule:  # type: ignore[override]
        survey, count = self._survey, len(self.operands)
        written = {
            *range(count, count + len(self.results)),
            *map(self._body.invars.index, compat.written_refs(self._body)),
        }
        factors: list[list[tuple[int, ...]]] = [[()] * len(x.shape) for x in (*self.operands, *self.results)]
        sizes = [1] * len(self._grid)
        for factor, size in enumerate(self._grid):
            picks = {array: found for (array, dim), found in survey.picks.items() if dim == factor and found != {None}}
            if factor in survey.whole or not written <= picks.keys() or any(len(found) > 1 for found in picks.values()):
                continue
            for array, ((dim, _),) in picks.items():
                factors[array][dim] = (factor,)
            sizes[factor] = size // math.lcm(*(repeats for ((_, repeats),) in picks.values()))
        tensors = tuple(map(tuple, factors))
        return Rule(tuple(sizes), tensors[:count], tensors[count:])

    def flops(self, split: Split | None) -> float:
        estimate, steps = self.params["cost_estimate"], math.prod(self._mesh.shape.values())
        whole = estimate.flops if estimate and estimate.flops else scalars.count_flops(self._body) * steps
        return whole / (split.parts if split else 1)

    def run(self, split: Split | None, *shards: Any) -> Sequence[Any]:
        if split is None:
            return super().run(split, *shards)
        operands, results = shard_types(self, split)
        grid = tuple(size // split.count(dim) for dim, size in enumerate(self._grid))
        changed = {
            "meshes": (dataclasses.replace(self._mesh, grid=grid),),
            "jaxprs": (_resized(self._body, [x.shape for x in operands + results]),),
            "out_avals": tuple(aval.update(shape=x.shape) for aval, x in zip(self.params["out_avals"], results)),
            "cost_estimate": share_of(self.params["cost_estimate"], split.parts),
        }
        return self.primitive.bind(*shards, **self.params | changed)


class _Survey:
    """``picks[array, factor]`` holds, for each access, the dimension that the id indexes and how many steps share a
    block, or None if it indexes none. The dimensions of the grid in ``whole`` have ids that are put to other uses.
    """

    def __init__(self, grid: Sequence[int], names: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> None:
        self._grid, self._names, self._shapes = grid, list(names), shapes
        self.picks: dict[tuple[int, int], set[Any]] = {}
        self.whole: set[int] = set()

    def follow(self, jaxpr: Any, arguments: Sequence[Known]) -> list[Known]:
        return scalars.follow(jaxpr, arguments, self._visit)

    def _visit(self, eqn: Any, inputs: list[Known]) -> Sequence[Known] | None:
        name = eqn.primitive.name
        if name == "axis_index" and eqn.params["axis_name"] in self._names:
            dim = self._names.index(eqn.params["axis_name"])
            return [Known.along(dim, len(self._grid), range(self._grid[dim]))]
        if name in _ACCESSES:
            self._access(eqn, inputs)
        elif name in ("scan", "while"):
            return self._loop(eqn, inputs)
        elif calls := _calls(eqn, inputs, Known()):
            self._use(inputs[:1] if name == "cond" else [])
            outputs = [self.follow(jaxpr, arguments) for jaxpr, arguments in calls]
            return outputs[0] if name == "jit" else [Known.mixed(each) for each in zip(*outputs)] or None
        else:
            self._use(inputs)
            if scalars.inner_jaxprs(eqn.params) or name in ("axis_index", "program_id", "num_programs"):
                self._use_ids_within(eqn)
        return [Known()] * len(eqn.outvars)

    def _use(self, inputs: Sequence[Known]) -> None:
        """For anything but indexing."""
        self.whole.update(Known.mixed(inputs).varies)
        if any(each.ref is not None for each in inputs):
            self.whole.update(range(len(self._grid)))

    def _use_ids_within(self, eqn: Any) -> None:
        for each in [eqn, *(e for jaxpr in scalars.inner_jaxprs(eqn.params) for e in scalars.equations(jaxpr))]:
            asked = each.params.get("axis_name", ())
            asked = asked if isinstance(asked, tuple) else (asked,)
            is_numbered = each.primitive.name in ("program_id", "num_programs")
            self.whole.update(dim for dim, name in enumerate(self._names) if is_numbered or name in asked)

    def _loop(self, eqn: Any, inputs: list[Known]) -> list[Known]:
        """Follows the first trip, and then any later one: a carry stays known only if each trip leaves it the same."""
        params, first = eqn.params, None
        if eqn.primitive.name == "scan":
            start, count = compat.scan_carries(params)
        else:
            start, count = params["cond_nconsts"] + params["body_nconsts"], len(eqn.outvars)
        ends = inputs[start : start + count]
        carries, sliced = ends, inputs[start + count :]
        self._use(sliced)
        for _ in range(count + 2):
            *tests, (body, arguments) = _calls(eqn, [*inputs[:start], *carries, *[Known()] * len(sliced)], Known())
            for test, tested in tests:
                self._use(self.follow(test, tested))
            outputs = self.follow(body, arguments)
            self._use(outputs[count:])
            later = outputs[:count] if first is None else list(map(_either, carries, outputs))
            if first is not None and all(map(_is_same, later, carries)):
                break
            first = carries = later
        else:
            self.whole.update(range(len(self._grid)))
        return [*map(_either, ends, carries), *[Known()] * (len(eqn.outvars) - count)]

    def _access(self, eqn: Any, inputs: list[Known]) -> None:
        others = dict(enumerate(inputs))
        for place, _, transforms in _indexed(eqn):
            if (array := inputs[place].ref) is None:
                continue
            del others[place]
            found: dict[int, tuple[int, int]] = {}
            for dim, index in enumerate(getattr(transforms[0], "indices", ()) if transforms else ()):
                start, size = (index.start, index.size) if hasattr(index, "stride") else (index, 1)
                is_run = getattr(index, "stride", 1) == 1 and not isinstance(size, _Place)
                at = inputs[start.number] if isinstance(start, _Place) and is_run else Known()
                for factor in at.varies.difference(found):
                    stride, repeats = at.pace(factor) or (0, 1)
                    if size <= stride and self._grid[factor] // repeats * stride == self._shapes[array][dim]:
                        found[factor] = dim, repeats
                        del others[start.number]
            for factor in range(len(self._grid)):
                self.picks.setdefault((array, factor), set()).add(found.get(factor))
        self._use(list(others.values()))


@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands, in a ref's transforms, for an operand of the equation."""

    number: int


def _indexed(eqn: Any) -> Iterator[tuple[int, str, Sequence[Any]]]:
    """The place of each ref that an access indexes, the name of its tree, and its transforms."""
    start, trees = _ACCESSES[eqn.primitive.name]
    start -= not eqn.params.get("has_barrier", True)
    for place, name in enumerate(trees):
        tree = eqn.params[name]
        yield place, name, tree.unflatten(map(_Place, range(start, start + tree.num_leaves)))
        start += tree.num_leaves


def _calls(eqn: Any, inputs: Sequence[Any], blank: Any) -> list[tuple[Any, list[Any]]]:
    """Each jaxpr that a known kind of equation runs, in the order of its params, with what its variables are given."""
    params = eqn.params
    match eqn.primitive.name:
        case "jit" | "scan":
            return [(params["jaxpr"], list(inputs))]
        case "cond":
            return [(branch, list(inputs[1:])) for branch in params["branches"]]
        case "run_scoped":
            return [(params["jaxpr"], [*inputs, *[blank] * (len(scalars.variables(params["jaxpr"])) - len(inputs))])]
        case "while":
            tested, both = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            return [
                (params["cond_jaxpr"], [*inputs[:tested], *inputs[both:]]),
                (params["body_jaxpr"], [*inputs[tested:]]),
            ]
    return []


def _is_same(a: Known, b: Known) -> bool:
    if a.values is None or b.values is None:
        return a.values is b.values and (a.varies, a.ref) == (b.varies, b.ref)
    return np.array_equal(a.values, b.values)


def _either(a: Known, b: Known) -> Known:
    return a if _is_same(a, b) else Known.mixed([a, b])


def _resized(jaxpr: Any, shapes: Sequence[tuple[int, ...] | None]) -> Any:
    """The jaxpr with refs of these shapes as its last variables. None leaves a variable as it is."""
    given = zip(reversed(scalars.variables(jaxpr)), reversed(shapes))
    renamed = {var: compat.resized_ref(var, shape) for var, shape in given if shape not in (None, var.aval.shape)}
    if not renamed:
        return jaxpr
    eqns = []
    for eqn in jaxpr.eqns:
        atoms = [atom if isinstance(atom, jax.extend.core.Literal) else renamed.get(atom, atom) for atom in eqn.invars]
        inner, params = (
            [None if new is old else new.aval.shape for new, old in zip(atoms, eqn.invars)],
            dict(eqn.params),
        )
        for place, name, transforms in _indexed(eqn) if eqn.primitive.name in _ACCESSES else ():
            if inner[place]:
                first = dataclasses.replace(transforms[0], shape=inner[place])
                params[name] = jax.tree.structure(type(transforms)([first, *transforms[1:]]))  # type: ignore[call-arg]
        bodies = [_resized(body, arguments) for body, arguments in _calls(eqn, inner, None)]
        if eqn.primitive.name == "cond":
            params["branches"] = tuple(bodies)
        else:
            params.update(zip(("cond_jaxpr", "body_jaxpr") if len(bodies) > 1 else ("jaxpr",), bodies))
        eqns.append(eqn.replace(invars=atoms, params=params, effects=compat.renamed_effects(eqn.effects, renamed)))
    return compat.rebuilt_jaxpr(jaxpr, eqns, renamed)

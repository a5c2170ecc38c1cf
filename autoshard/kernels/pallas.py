"""``pallas_call``, which is split along the dimensions of its grid that only pick blocks.

A device runs a run of the grid's steps, on the blocks that those steps pick. Its kernel and index maps still see the
ids that the steps have in the whole grid.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autoshard import compat
from autoshard.kernels import scalars
from autoshard.kernels.base import Equation, shard_types
from autoshard.kernels.scalars import Known
from autoshard.ops import Rule
from autoshard.ops.kernel import Split

PRIMITIVE = "pallas_call"


@dataclasses.dataclass
class _Cut:
    """How a dimension of the grid can be cut: every ``step`` steps, and with it one dimension of some of the arrays."""

    step: int = 1
    dims: dict[int, int] = dataclasses.field(default_factory=dict)
    #: Whether an index map reads the id for anything else, and whether the kernel reads it.
    is_mapped: bool = False
    is_read: bool = False


class PallasCall(Equation):
    """Factor d is dimension d of the grid. Arrays are numbered as block mappings are: inputs, then outputs."""

    obstacle = "its grid has no dimension that only picks blocks and that this mesh divides"

    def __init__(self, *equation: Any) -> None:
        super().__init__(*equation)
        self._mapping, self._body = self.params["grid_mapping"], self.params["jaxpr"]
        self._grid = [size if isinstance(size, int) else None for size in self._mapping.grid]
        #: The dimension that ``program_id`` means by each number.
        self._visible = [dim for dim in range(len(self._grid)) if dim not in self._mapping.vmapped_dims]
        self._unblocked = self._mapping.num_dynamic_grid_bounds + self._mapping.num_index_operands
        self.name = f"Pallas kernel {self.params.get('name') or self._body.debug_info.func_name}"

    @property
    def prefetches(self) -> bool:
        """Only TPUs, and the interpreter, have scalar operands that index maps can read."""
        return self.platform == "tpu" or bool(self.params["interpret"])

    # What can be split

    @functools.cached_property
    def rule(self) -> Rule:  # type: ignore[override]
        cuts, arrays = self._cuts, [*self.operands, *self.results]
        factors: list[list[tuple[int, ...]]] = [[()] * len(x.shape) for x in arrays]
        for factor, cut in cuts.items():
            for array, dim in cut.dims.items():
                factors[self._unblocked + array][dim] = (factor,)
        sizes = tuple((size or 1) // cuts[dim].step if dim in cuts else 1 for dim, size in enumerate(self._grid))
        tensors = tuple(map(tuple, factors))
        return Rule(sizes, tensors[: len(self.operands)], tensors[len(self.operands) :])

    @functools.cached_property
    def _cuts(self) -> dict[int, _Cut]:
        mappings = self._mapping.block_mappings
        kinds = {type(size).__name__ for mapping in mappings for size in mapping.block_shape}
        is_plain = len(self.operands) == self._unblocked + self._mapping.num_inputs and 0 not in self._grid
        if not is_plain or not kinds <= {"Blocked", "Squeezed", "Element"}:
            return {}
        ids = self._ids([None if size is None else range(size) for size in self._grid])
        tables = [Known()] * self._mapping.num_index_operands
        indices = [scalars.follow(mapping.index_map_jaxpr, ids + tables) for mapping in mappings]
        cuts = {dim: self._cut(dim, indices) for dim, size in enumerate(self._grid) if (size or 1) > 1}
        return {dim: cut for dim, cut in cuts.items() if self._is_safe(dim, cut)}

    def _ids(self, steps: Sequence[range | None]) -> list[Known]:
        rank = len(steps)
        return [Known(frozenset([d])) if ids is None else Known.along(d, rank, ids) for d, ids in enumerate(steps)]

    def _cut(self, factor: int, indices: list[list[Known]]) -> _Cut:
        cut = _Cut(is_read=any(self._reads(eqn) == factor for eqn in self._body.eqns))
        for array, (mapping, index) in enumerate(zip(self._mapping.block_mappings, indices)):
            for dim, (size, block, at) in enumerate(zip(mapping.array_aval.shape, mapping.block_shape, index)):
                stride, repeats = at.pace(factor) or (0, 1)
                covered = (self._grid[factor] or 0) // repeats * getattr(block, "block_size", 1)
                if stride == 1 and covered == size and array not in cut.dims and type(block).__name__ != "Element":
                    cut.dims[array], cut.step = dim, math.lcm(cut.step, repeats)
                else:
                    cut.is_mapped |= factor in at.varies
        return cut

    def _reads(self, eqn: Any) -> int | None:
        """The dimension whose id the equation gives."""
        if eqn.primitive.name == "program_id":
            return self._visible[eqn.params["axis"]]
        names = self._mapping.grid_names or ()
        return names.index(name) if (name := eqn.params.get("axis_name", ())) in names else None

    def _is_safe(self, factor: int, cut: _Cut) -> bool:
        """Whether steps on either side of a cut write apart, and hand nothing on."""
        mapping, body = self._mapping, self._body
        first, refs = mapping.num_index_operands, body.invars
        written = {refs.index(ref) - first for ref in compat.written_refs(body)}
        blocked = range(len(mapping.block_mappings))
        if min(written, default=0) < 0 or not {*blocked[mapping.num_inputs :], *(written & {*blocked})} <= {*cut.dims}:
            return False
        for source, result in self.params["input_output_aliases"]:
            if cut.dims.get(source - first) != cut.dims[mapping.num_inputs + result]:
                return False
        inner = [jaxpr for eqn in body.eqns for jaxpr in scalars.inner_jaxprs(eqn.params)]
        nested = [eqn for jaxpr in inner for eqn in scalars.equations(jaxpr)]
        is_named = any(eqn.primitive.name == "axis_index" and self._reads(eqn) == factor for eqn in body.eqns)
        if is_named or any(self._reads(eqn) == factor for eqn in nested) or (cut.is_mapped and not self.prefetches):
            return False
        if any(eqn.primitive.name.startswith("prng_") for eqn in scalars.equations(body)):
            return False  # a TPU's generator keeps its state from step to step
        return self._is_declared_parallel(factor) or self._starts_afresh(factor, cut.step)

    def _is_declared_parallel(self, factor: int) -> bool:
        declared = getattr(self.params["compiler_params"], "dimension_semantics", None)
        if factor not in self._visible or not declared:
            return factor not in self._visible
        return "parallel" in str(declared[self._visible.index(factor) - len(self._visible)]).lower()

    def _starts_afresh(self, factor: int, step: int) -> bool:
        """Whether the first step after any cut overwrites all of the scratch memory before it reads any."""
        stale = set(range(len(self._body.invars))[self._mapping.slice_scratch_ops])
        steps = [None if size is None else range(size) for size in self._grid[:factor]]
        steps += [range(0, self._grid[factor] or 0, step), *[range(1)] * (len(self._grid) - factor - 1)]
        misread: list[int] = []
        read = scalars.variables_read(self._body)

        def visit(eqn: Any, inputs: list[Known]) -> list[Known] | None:
            name, touched = eqn.primitive.name, stale.intersection(each.ref for each in inputs)
            if touched and name == "cond" and inputs[0].values is not None and not inputs[0].varies:
                return scalars.follow(eqn.params["branches"][int(inputs[0].values.item())], inputs[1:], visit)
            if touched and name == "jit":
                return scalars.follow(eqn.params["jaxpr"], inputs, visit)
            if touched and name == "swap" and compat.fills_ref(eqn) and eqn.outvars[0] not in read:
                stale.difference_update(touched)
            else:
                misread.extend(touched)
            return None

        self._follow(self._ids(steps), visit)
        return not stale and not misread

    def _follow(self, ids: Sequence[Known], visit: scalars.Visit) -> None:
        def with_ids(eqn: Any, inputs: list[Known]) -> Sequence[Known] | None:
            return visit(eqn, inputs) if (dim := self._reads(eqn)) is None else [ids[dim]]

        scalars.follow(self._body, [Known(ref=i) for i in range(len(self._body.invars))], with_ids)

    # What it costs

    def flops(self, split: Split | None) -> float:
        """Where steps skip their work by their ids, as causal ones do, the device that skips least sets the pace."""
        mean, most, uneven = self._arithmetic
        estimate = self.params["cost_estimate"]
        whole = estimate.flops if estimate and estimate.flops else mean * math.prod(size or 1 for size in self._grid)
        if split is None:
            return float(whole)
        apart = math.prod(split.count(dim) for dim in uneven)
        return whole / split.parts * (1 + (most / mean - 1) * (1 - 1 / apart) if mean else 1)

    @functools.cached_property
    def _arithmetic(self) -> tuple[float, float, set[int]]:
        """The FLOPs of a mean step and of the longest, and the dimensions that decide which a step is."""
        uneven: set[int] = set()

        def visit(eqn: Any, inputs: list[Known]) -> None:
            if eqn.primitive.name == "cond" and any(map(scalars.count_flops, eqn.params["branches"])):
                uneven.update(inputs[0].varies)

        self._follow([Known(frozenset([dim])) for dim in range(len(self._grid))], visit)
        return scalars.count_flops(self._body), scalars.count_flops(self._body, max), uneven

    # The call on one device

    def run(self, split: Split | None, *shards: Any) -> Sequence[Any]:
        if split is None:
            return super().run(split, *shards)
        cuts = {dim: cut for dim, cut in self._cuts.items() if split.count(dim) > 1}
        grid = tuple(size // split.count(dim) if dim in cuts else size for dim, size in enumerate(self._mapping.grid))
        operands, results = shard_types(self, split)
        mappings = [
            mapping.replace(array_aval=mapping.array_aval.update(shape=x.shape))
            for mapping, x in zip(self._mapping.block_mappings, [*operands[self._unblocked :], *results])
        ]
        params = self.params | {
            "grid_mapping": self._mapping.replace(grid=grid, block_mappings=tuple(mappings)),
            "out_avals": tuple(aval.update(shape=x.shape) for aval, x in zip(self.params["out_avals"], results)),
            "cost_estimate": share_of(self.params["cost_estimate"], split.parts),
        }
        if not any(cut.is_read or cut.is_mapped for cut in cuts.values()):
            return self.primitive.bind(*shards, **params)
        names = {dim: tuple(self.axis_names[axis] for axis in split.grid.mesh_axes(split.axes(dim))) for dim in cuts}
        places = {dim: jax.lax.axis_index(names[dim]) for dim in cuts}
        starts = jnp.stack([jnp.int32(places[dim] * grid[dim] if dim in cuts else 0) for dim in range(len(grid))])
        # As the last scalar operand, or else as the first blocked one: the same place, either way.
        shards = (*shards[: self._unblocked], starts, *shards[self._unblocked :])
        return self.primitive.bind(*shards, **self._with_starts(params, cuts))

    def _with_starts(self, params: dict[str, Any], cuts: dict[int, _Cut]) -> dict[str, Any]:
        """The call with one more operand: the id, in the whole grid, of this device's first step."""
        mapping, place, rank = params["grid_mapping"], self._mapping.num_index_operands, len(self._grid)
        on_tpu = self.prefetches and not params["interpret"]
        if self.prefetches:
            ref = compat.scalars_ref(rank, on_tpu)
            avals = (*mapping.index_map_avals, ref)
            args, kwargs = mapping.index_map_tree.unflatten(mapping.index_map_avals)
            with mapping.trace_env():
                mappings = [
                    each.replace(index_map_jaxpr=compat.trace_refs(self._index_map(array, cuts), avals, closed=True))
                    for array, each in enumerate(mapping.block_mappings)
                ]
            mapping = mapping.replace(
                block_mappings=tuple(mappings),
                index_map_avals=avals,
                index_map_tree=jax.tree.structure(((*args, ref), kwargs)),
                num_index_operands=place + 1,
            )
        else:
            whole = compat.whole_block(mapping, rank)
            ref, mappings = compat.block_ref(whole), [whole, *mapping.block_mappings]
            mapping = mapping.replace(block_mappings=tuple(mappings), num_inputs=mapping.num_inputs + 1)

        def kernel(*refs: Any) -> Sequence[Any]:
            starts, others = refs[place], refs[:place] + refs[place + 1 :]
            shifts = {self._visible.index(dim): starts[dim] for dim in cuts if dim in self._visible}
            with compat.shifted_ids([self._mapping.grid[dim] for dim in self._visible], shifts):
                return jax.core.eval_jaxpr(self._body, (), *others)

        types = [var.aval for var in self._body.invars]
        with mapping.trace_env():
            body = compat.trace_refs(kernel, [*types[:place], ref, *types[place:]], self._body.debug_info)
        aliases = tuple((source + (source >= place), result) for source, result in params["input_output_aliases"])
        return params | {"jaxpr": body, "grid_mapping": mapping, "input_output_aliases": aliases}

    def _index_map(self, array: int, cuts: dict[int, _Cut]) -> Callable[..., list[Any]]:
        """A dimension that is split counts blocks from the start of the shard, and any other from the array's."""
        original = jax.extend.core.jaxpr_as_fun(self._mapping.block_mappings[array].index_map_jaxpr)
        split = {cut.dims[array] for cut in cuts.values() if array in cut.dims}

        def index_map(*args: Any) -> list[Any]:
            *own, starts = args
            whole = [x + starts[dim] if dim in cuts and cuts[dim].is_mapped else x for dim, x in enumerate(own)]
            return [pair[dim not in split] for dim, pair in enumerate(zip(original(*own), original(*whole)))]

        return index_map


def share_of(estimate: Any, parts: int) -> Any:
    """One device's share of a ``CostEstimate``, which XLA's scheduler goes by."""
    return estimate and dataclasses.replace(estimate, **{name: n // parts for name, n in vars(estimate).items()})

"""Functions with ``custom_partitioning``.

Their sharding rule says only where shardings may go. So each layout that it allows is put to their ``partition``
callback, as XLA would put it, and what that answers is a strategy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from autoshard.hardware import Target
from autoshard.ir import Block, Op, Value, attributes
from autoshard.ir.queries import COLLECTIVES
from autoshard.kernels.base import Lower, shard_types, struct
from autoshard.layout import Axes, Grid, Layout
from autoshard.ops import Exchange, Rule, Strategy, Work
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.kernel import Kernel, Split, collectives_in
from autoshard.ops.table import work_in
from autoshard.search.constraints import MANUAL
from autoshard.spmd.manual import inline_region

PRIMITIVE = "custom_partitioning"


class _Answer(NamedTuple):
    strategy: Strategy
    on_shards: Callable[..., Any]
    body: Block


class Partitioned(Kernel):
    communicates = True

    def __init__(self, params: dict[str, Any], shardy: Any, axis_names: Sequence[str], lower: Lower) -> None:
        self._params, self._names, self._lower = params, tuple(axis_names), lower
        self.operands, self.results = params["call"].in_avals, params["call"].out_avals
        self.name = params["call"].jaxpr.debug_info.func_name
        rule = Rule.from_shardy(shardy)._replace(summed=frozenset())  # the callback's function finishes its own sums
        whole = set(shardy.need_replication_factors)
        for x, dims in zip([*self.operands, *self.results], rule.operands + rule.results):
            for size, factors in zip(x.shape, dims):
                whole.update(factors if not size or size % math.prod(rule.sizes[f] for f in factors) else ())
        self.rule = rule.keeping_whole(whole)
        self._answers: dict[Hashable, _Answer | None] = {}

    def can_split(self, grid: Grid) -> bool:
        spreads = [s for s in grid.spreads(self.rule.sizes) if any(s) and self.rule.is_contiguous(s, grid)]
        answers = (self.settle(Split(grid, self.rule.strategy(spread))) for spread in spreads)
        return any(any(at.dims) for found in answers if found for at in found.operands + found.results)

    def key(self, target: Target) -> Hashable:
        return super().key(target), self._params["partition"], self._params["static_args"]

    def settle(self, split: Split) -> Strategy | None:
        return answer.strategy if (answer := self._answer(split)) else None

    def _answer(self, split: Split) -> _Answer | None:
        key = (split.grid.shape, split.grid.members, split.strategy.spread)
        if key not in self._answers:
            try:
                self._answers[key] = self._ask(split.grid, self.rule.strategy(split.strategy.spread))
            except Exception:  # raising is how a callback refuses a sharding
                self._answers[key] = None
        return self._answers[key]

    def _ask(self, grid: Grid, asked: Strategy) -> _Answer | None:
        params, mesh = self._params, AbstractMesh(grid.shape, self._names, (AxisType.Auto,) * len(self._names))

        def spec(layout: Layout) -> Any:
            dims = [tuple(self._names[axis] for axis in grid.mesh_axes(axes)) for axes in layout.dims]
            return jax.P(*[names[0] if len(names) == 1 else names or None for names in dims])

        def sharded(tree: Any, types: Sequence[Any], layouts: Sequence[Layout]) -> Any:
            shardings = [NamedSharding(mesh, spec(layout)) for layout in layouts]
            return tree.unflatten(
                [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in zip(types, shardings)]
            )

        in_tree, out_tree = params["in_tree"], params["out_tree"]
        shapes = sharded(in_tree, self.operands, asked.operands), sharded(out_tree, self.results, asked.results)
        _, function, outs, ins = params["partition"](*params["static_args"], mesh, *shapes)
        operands = tuple(self._layout(s, x, grid) for s, x in zip(in_tree.flatten_up_to(ins), self.operands))
        results = tuple(self._layout(s, x, grid) for s, x in zip(out_tree.flatten_up_to(outs), self.results))
        strategy = Strategy(operands, results, asked.spread)

        def on_shards(*shards: Any) -> list[Any]:
            return jax.tree.leaves(function(*in_tree.unflatten(shards)))

        specs = {"in_specs": tuple(map(spec, operands)), "out_specs": list(map(spec, results))}
        module = self._lower(jax.shard_map(on_shards, mesh=mesh, check_vma=False, **specs), self.operands)
        (region,) = [op for op in module.main.ops if op.name == MANUAL]
        builder, args = DeviceBuilder(grid), [Value(v.type) for v in region.regions[0].args]
        body = Block(args, builder.ops, inline_region(builder, region, args, module, whole=False))
        if [v.shape for v in body.results] != [x.shape for x in shard_types(self, Split(grid, strategy))[1]]:
            return None
        # A result that lacks an axis of the operands is the same on every device only if they have talked.
        spanned = {axis for op, _ in collectives_in(body) for axis in _axes_of(op, grid)}
        needed = set().union(*map(_axes_in, operands)) - spanned
        return _Answer(strategy, on_shards, body) if all(needed <= _axes_in(at) for at in results) else None

    def _layout(self, sharding: Any, like: Any, grid: Grid) -> Layout:
        """Raises for a sharding that is no layout on this grid."""
        if dict(sharding.mesh.shape) != dict(zip(self._names, grid.shape)):
            raise ValueError("another mesh")
        dims = []
        for names in [*sharding.spec, *[None] * len(like.shape)][: len(like.shape)]:
            numbers = map(self._names.index, (names,) if isinstance(names, str) else names or ())
            mesh_axes = tuple(axis for axis in numbers if grid.shape[axis] > 1)
            dims.append(grid.from_mesh_axes(mesh_axes))
            if grid.mesh_axes(dims[-1]) != mesh_axes:
                raise ValueError("it parts axes that are searched as one")
        return Layout(tuple(dims))

    @functools.cached_property
    def _whole(self) -> Block:
        return self._lower(jaxpr_as_fun(self._params["call"]), list(map(struct, self.operands))).main

    def inside(self, split: Split | None) -> Block:
        return answer.body if split and (answer := self._answer(split)) else self._whole

    def work(self, split: Split | None, target: Target) -> list[Work]:
        return [work for work in work_in(self.inside(split), target) if work.name not in COLLECTIVES]

    def exchanges(self, split: Split) -> list[Exchange]:
        return [
            Exchange(op.name, _axes_of(op, split.grid), times * max(v.type.nbytes for v in op.operands + op.results))
            for op, times in collectives_in(self.inside(split))
        ]

    def run(self, split: Split | None, *shards: Any) -> Sequence[Any]:
        answer = split and self._answer(split)
        return answer.on_shards(*shards) if answer else jaxpr_as_fun(self._params["call"])(*shards)


def _axes_in(layout: Layout) -> set[int]:
    return {axis for axes in layout.dims for axis in axes}


def _axes_of(collective: Op, grid: Grid) -> Axes:
    rows = attributes.rows(collective.attrs.get("replica_groups") or collective.attrs["source_target_pairs"])
    return tuple(axis for axis, places in enumerate(np.unravel_index(rows, grid.sizes)) if np.diff(places).any())

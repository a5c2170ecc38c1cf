"""Places a user's shard_map region, which is already one device's program, in ours."""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.ir import Block, Builder, Module, Op, Value, attributes
from autoshard.ir.rewrite import rewrite
from autoshard.layout import Axes, Grid
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import without_annotations
from autoshard.search import constraints


def inline_region(b: DeviceBuilder, op: Op, operands: Sequence[Value], module: Module, whole: bool) -> list[Value]:
    """With ``whole``, operands and results are replicated, and are cut and gathered here on the region's own mesh."""
    shardings = constraints.manual_shardings(op, module)
    theirs = next((s.mesh for s in shardings if s.mesh), {})
    own = DeviceBuilder(_grid(theirs), b)
    own.ops, own.location = b.ops, op.location
    splits = [[_axes(theirs, names) if whole else () for names in s.dims] for s in shardings]
    body = op.regions[0].clone({})
    _make_plain(body, b, module)
    shards = [
        own.full(0, arg.type) if 0 in v.shape else own.cut(v, dims) for v, arg, dims in zip(operands, body.args, splits)
    ]
    results = own.inline(body, shards)
    for index, dims in enumerate(splits[len(operands) :]):
        if 0 in results[index].shape:
            results[index] = own.full(0, op.results[index].type)
            continue
        for dim, axes in enumerate(dims):
            results[index] = own.all_gather(results[index], axes, dim) if axes else results[index]
    return results


def _grid(mesh: dict[str, int]) -> Grid:
    return Grid(list(mesh.values()), [(axis,) for axis in range(len(mesh))])


def _axes(mesh: dict[str, int], names: Sequence[str]) -> Axes:
    return tuple(list(mesh).index(name) for name in names)


def _make_plain(body: Block, outer: DeviceBuilder, module: Module) -> None:
    """Removes whatever names a mesh. Along axes that the region leaves automatic, its work is replicated."""

    def pattern(op: Op, builder: Builder) -> Sequence[Value] | None:
        if op.name == constraints.MANUAL:
            inner = outer.nested()
            inner.ops = builder.ops
            return inline_region(inner, op, op.operands, module, whole=True)
        if op.name.startswith("sdy."):
            return op.operands[: len(op.results)]
        op.attrs = without_annotations(op.attrs)
        if "mesh_axes" in (groups := op.attrs.get("replica_groups", "")):
            mesh = constraints.mesh_sizes(module, groups)
            axes = _axes(mesh, constraints.axis_names(groups.partition("axes = ")[2]))
            op.attrs = op.attrs | {"replica_groups": attributes.matrix(_grid(mesh).groups(axes))}
        if "channel_handle" in op.attrs and "is_host_transfer" not in op.attrs:
            op.attrs = op.attrs | {"channel_handle": outer.channel()}
        return None

    rewrite(body, pattern)

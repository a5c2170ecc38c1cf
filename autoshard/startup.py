"""Builds or moves an argument into its planned layout, so that no device ever holds all of it."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autoshard import compat, placement
from autoshard.errors import AutoshardError
from autoshard.mesh import require_devices
from autoshard.plan import Plan, Tensor


class _Target(NamedTuple):
    tensor: Tensor
    sharding: NamedSharding


def init(plan: Plan, init_fn: Callable[..., Any], args: Sequence[Any], argnum: int | str) -> Any:
    """Arrays among ``args`` are traced. Everything else, such as a seed, a size or a config, is passed as it is."""
    require_devices(plan.mesh, "initialise arrays")
    if not callable(init_fn):
        raise AutoshardError(
            f"plan.init takes a function, but got a {type(init_fn).__name__}. For arrays that exist, use plan.place."
        )
    targets = _targets(plan, argnum)
    if not jax.config.jax_threefry_partitionable:
        warnings.warn(
            "jax_threefry_partitionable is off, so every device draws whole tensors of random numbers. Turn it on "
            "for a model that does not fit on one device.",
            stacklevel=3,
        )
    inputs, outline = jax.tree.flatten(tuple(args))
    arrays = {i: x for i, x in enumerate(inputs) if isinstance(x, (jax.Array, np.ndarray))}

    @jax.jit
    def build(arrays: dict[int, Any]) -> Any:
        return init_fn(*jax.tree.unflatten(outline, [arrays.get(i, x) for i, x in enumerate(inputs)]))

    def born_on(mesh: Mesh, wanted: list[int]) -> tuple[Any, list[Any]]:
        placed = {i: _onto(mesh, x) for i, x in arrays.items()}
        with jax.set_mesh(mesh):
            leaves, tree = _matched(build.eval_shape(placed), targets, "init_fn's result", argnum)
            for leaf, target in zip(leaves, targets):
                _check_shape(leaf.shape, target.tensor, "init_fn")

            def select(arrays: dict[int, Any]) -> list[Any]:
                leaves = jax.tree.leaves(build(arrays))
                return [leaves[i] for i in wanted]

            return tree, jax.jit(select, out_shardings=[targets[i].sharding for i in wanted])(placed)

    by_mesh = collections.defaultdict(list)  # the stages of a plan have meshes of their own
    for index, target in enumerate(targets):
        by_mesh[target.sharding.mesh].append(index)
    born: dict[int, Any] = {}
    for mesh, wanted in (by_mesh or {plan.mesh.jax_mesh: []}).items():
        tree, leaves = born_on(mesh, wanted)
        born.update(zip(wanted, leaves))
    return jax.tree.unflatten(tree, [born[i] for i in range(len(targets))])


def place(plan: Plan, tree: Any, argnum: int | str, local: bool) -> Any:
    require_devices(plan.mesh, "place arrays")
    targets = _targets(plan, argnum)
    leaves, outline = _matched(tree, targets, "the tree", argnum)
    placed = []
    for leaf, target in zip(leaves, targets):
        if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, int, float, complex)):
            raise AutoshardError(f"plan.place got a {type(leaf).__name__} for {target.tensor.path}. Pass an array.")
        if local and np.shape(leaf) != target.tensor.shape and jax.process_count() > 1:
            placed.append(_from_parts(leaf, target))
        else:
            _check_shape(np.shape(leaf), target.tensor, "the tree")
            placed.append(placement.move(leaf, target.sharding, plan.mesh))
    return jax.tree.unflatten(outline, placed)


def _targets(plan: Plan, argnum: int | str) -> list[_Target]:
    """The leaves of one argument, which goes by its position or its name."""
    everything = list(map(_Target, plan.arguments, jax.tree.leaves((plan.in_shardings, plan.kwarg_shardings))))
    args, kwargs = jax.tree.unflatten(plan.trees.arguments, range(len(everything)))
    paths = [(plan.arguments[leaves[0]].path, tree) for tree in args if (leaves := jax.tree.leaves(tree))]
    named = {re.split(r"[.\[]", path)[0]: tree for path, tree in paths if not path.startswith("args[")} | kwargs
    if isinstance(argnum, str) and argnum in named:
        return [everything[i] for i in jax.tree.leaves(named[argnum])]
    if isinstance(argnum, (int, np.integer)) and -len(args) <= argnum < len(args):
        return [everything[i] for i in jax.tree.leaves(args[argnum])]
    raise AutoshardError(
        f"argnum={argnum!r} is not an argument of {plan.name}, which was planned with {len(args)} positional "
        f"arguments. Give a position, or one of the names {list(named)}."
    )


def _matched(tree: Any, targets: list[_Target], what: str, argnum: int | str) -> tuple[list[Any], Any]:
    """Leaves are matched by path rather than by node, since a loaded plan knows none of the user's classes."""
    found, outline = jax.tree.flatten_with_path(tree)
    remedy = "Pass the argnum of the argument that it is for."
    if len(found) != len(targets):
        planned = f"{len(targets)}, starting with {targets[0].tensor.path}" if targets else "none (it may be static)"
        raise AutoshardError(f"{what} has {len(found)} arrays, but argument {argnum!r} has {planned}. {remedy}")
    for (path, _), (tensor, _) in zip(found, targets):
        if not tensor.path.endswith(name := jax.tree_util.keystr(path)):
            raise AutoshardError(f"{what} has {name} where argument {argnum!r} has {tensor.path}. {remedy}")
    return [leaf for _, leaf in found], outline


def _check_shape(shape: tuple[int, ...], tensor: Tensor, what: str) -> None:
    if shape != tensor.shape:
        hint = ", or pass local=True if each process gives its part" if jax.process_count() > 1 else ""
        raise AutoshardError(
            f"{what} gives {tensor.path} the shape {shape}, but it was planned with {tensor.shape}. Plan for that "
            f"shape{hint if what == 'the tree' else ''}."
        )


def _onto(mesh: Mesh, array: Any) -> Any:
    """An input that lives on another mesh keeps its layout if this mesh has its axes, and else is replicated."""
    if not isinstance(array, jax.Array) or not array.committed or getattr(array.sharding, "mesh", None) == mesh:
        return array
    theirs = array.sharding
    is_alike = isinstance(theirs, NamedSharding) and theirs.mesh.shape == mesh.shape
    return placement.move(array, NamedSharding(mesh, theirs.spec if is_alike else PartitionSpec()))


def _from_parts(part: Any, target: _Target) -> jax.Array:
    """The array whose rows the processes hold in equal shares and in order, however the plan lays it out."""
    if isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(part)
        tensor = Tensor(target.tensor.path, (*target.tensor.shape, *data.shape[part.ndim :]), "", (), 0)
        return jax.random.wrap_key_data(
            _from_parts(data, target._replace(tensor=tensor)), impl=jax.random.key_impl(part)
        )
    (tensor, sharding), count = target, jax.process_count()
    part = np.asarray(part, jax.typeof(part).dtype)
    if not part.ndim or (count * len(part), *part.shape[1:]) != tensor.shape:
        try:
            return jax.make_array_from_process_local_data(sharding, part, tensor.shape)
        except (ValueError, IndexError):
            raise AutoshardError(
                f"this process gives {tensor.path} the shape {part.shape}, but with {count} processes its part of "
                f"{tensor.shape} is 1/{count} of the first dimension. Give that, or the whole array."
            ) from None
    devices = sorted(sharding.mesh.devices.flat, key=lambda device: device.process_index)
    shares = collections.Counter(device.process_index for device in devices)
    if len(shares) < count or len(set(shares.values())) > 1:  # the mesh has no axis for the processes
        return placement.move(compat.process_allgather(part, tiled=True), sharding)
    by_process = Mesh(np.array(devices, object).reshape(count, -1), ("process", "device"))
    rows = jax.make_array_from_process_local_data(NamedSharding(by_process, PartitionSpec("process")), part)
    return placement.move(rows, sharding)

"""Moves arrays into their planned layouts."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from autoshard import compat
from autoshard.errors import AutoshardError
from autoshard.mesh import DeviceMesh, processes_of
from autoshard.stages.meshes import stage_of


def is_in_place(leaf: Any, sharding: Any) -> bool:
    """Whether an executable takes ``leaf`` as it is. It moves host values itself, within one process."""
    if isinstance(leaf, jax.Array):
        return leaf.sharding == sharding
    return sharding.is_fully_addressable


def move(leaf: Any, sharding: Any, mesh: DeviceMesh | None = None) -> jax.Array:
    """With several processes, a value that one process holds entirely is taken to be the same in each.

    The exception is an array on a stage of ``mesh``, which the other processes know of without holding it.
    """
    is_global = isinstance(leaf, jax.Array) and (not leaf.is_fully_addressable or _is_on_a_stage(leaf, mesh))
    if leaf.sharding.device_set == sharding.device_set if is_global else sharding.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = move(jax.random.key_data(leaf), sharding, mesh)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    whole = _on_every_host(leaf, mesh) if is_global else np.asarray(leaf, jax.typeof(leaf).dtype)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__, whole.dtype)


def _is_on_a_stage(array: jax.Array, mesh: DeviceMesh | None) -> bool:
    if mesh is None or jax.process_count() == 1 or not isinstance(array.sharding, jax.NamedSharding):
        return False
    return len(processes_of(mesh)) > 1 and stage_of(array.sharding.mesh, mesh) is not None


def _on_every_host(array: jax.Array, mesh: DeviceMesh | None) -> np.ndarray:
    """JAX cannot reshard an array between processes and change its devices at once, so it goes by way of the hosts."""
    holders = {device.process_index for device in array.sharding.device_set}
    needed = set(processes_of(mesh) if mesh else range(jax.process_count()))
    whole = np.zeros(array.shape, array.dtype)
    if jax.process_index() in holders:
        if not array.is_fully_replicated:
            array = jax.device_put(array, jax.NamedSharding(array.sharding.mesh, jax.P()))
        whole = np.asarray(array.addressable_data(0))
    if holders >= needed:
        return whole
    if len(needed) < jax.process_count():
        raise AutoshardError(
            f"a {array.dtype}{list(array.shape)} array lies in processes {sorted(holders)}, and can be moved to others "
            "only if the mesh has devices in every process of the job. Pass it as a NumPy array."
        )
    source = compat.process_allgather(jax.process_index() in holders).argmax()
    data = compat.broadcast_one_to_all(whole.reshape(-1).view(np.uint8), source == jax.process_index())
    return np.asarray(data, np.uint8).view(whole.dtype).reshape(whole.shape)

"""How stages divide a mesh."""

from __future__ import annotations

from typing import Any

import numpy as np

from autoshard.mesh import DeviceMesh, changed, links


def slowest_axis(mesh: DeviceMesh) -> int:
    """Of the axes with several devices, the first with the least bandwidth."""
    rates = [rate for rate, _ in links(mesh)]
    return min(range(len(rates)), key=lambda axis: (mesh.shape[axis] == 1, rates[axis]))


def stage_axis_name(mesh: DeviceMesh) -> str:
    name = "stage"
    while name in mesh.axis_names:
        name += "_"
    return name


def places_by_stage(mesh: DeviceMesh, count: int) -> np.ndarray:
    """The places of each stage's devices in the mesh's order, laid out as the stage's own mesh is."""
    return np.stack(np.split(np.arange(mesh.size).reshape(mesh.shape), count, slowest_axis(mesh)))


def stage_meshes(mesh: DeviceMesh, count: int) -> list[DeviceMesh]:
    """The mesh of each stage. It has the whole mesh's axes, with the slowest one shortened."""
    return [_select(mesh, places, mesh.axis_names) for places in places_by_stage(mesh, count)]


def mesh_of_stages(mesh: DeviceMesh, count: int) -> DeviceMesh:
    """The stages' meshes stacked along a new first axis, for arrays that lie on all of them. It is never priced."""
    return _select(mesh, places_by_stage(mesh, count), (stage_axis_name(mesh), *mesh.axis_names))


def stage_of(candidate: Any, mesh: DeviceMesh) -> tuple[int, int] | None:
    """If a JAX mesh is that of a stage, the stage's number and the number of stages."""
    count, rest = divmod(mesh.size, candidate.size)
    if rest or count == 1 or mesh.shape[slowest_axis(mesh)] % count:
        return None
    meshes = [own.jax_mesh for own in stage_meshes(mesh, count)]
    return (meshes.index(candidate), count) if candidate in meshes else None


def _select(mesh: DeviceMesh, places: np.ndarray, names: tuple[str, ...]) -> DeviceMesh:
    devices = mesh.devices and tuple(mesh.devices[place] for place in places.flat)
    return changed(mesh, shape=places.shape, axis_names=names, devices=devices, _axis_types=None)

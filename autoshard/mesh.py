"""A grid of devices with named axes, and the links along them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
import math
import numbers
import operator
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from autoshard.errors import AutoshardError, shown
from autoshard.hardware import Hardware, Target, absent, presets
from autoshard.hardware.target import UNNAMED, platform_of, target_named

MAX_DEVICES = 2**32
_DEFAULT_NAMES = "xyzwvutsrqponmlkjihgfedcba"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class DeviceMesh:
    """Devices laid out in order on a grid, slowest axis first.

    Args:
        shape: The number of devices along each axis.
        axis_names: A name for each axis; "x", "y", "z" and so on by default.
        devices: The devices to use; by default the first of ``jax.devices()``. With "absent", none: the mesh is a
            cluster elsewhere, however many devices this machine has.
        hardware: A ``Hardware``, a preset's name or a profile's path; detected from the devices by default. When it is
            given, the mesh may be larger than the machine: it then has no devices, and cannot run.

    Example:
        >>> DeviceMesh((2, 4), ("node", "gpu"))
        >>> DeviceMesh((32, 8), hardware="h100")
    """

    shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    devices: tuple[Any, ...] | None
    hardware: Hardware
    #: Those of the JAX mesh that this one was made from, if any.
    _axis_types: tuple[AxisType, ...] | None = dataclasses.field(default=None, compare=False)

    def __init__(
        self,
        shape: int | Sequence[int],
        axis_names: str | Sequence[str] | None = None,
        *,
        devices: Sequence[Any] | np.ndarray | str | None = None,
        hardware: Hardware | str | os.PathLike[str] | None = None,
    ) -> None:
        sizes = _checked_shape(shape)
        names = _checked_names(axis_names, len(sizes))
        chosen = _checked_devices(devices, sizes, required=hardware is None)
        fields = (sizes, names, chosen, _checked_hardware(hardware, chosen, sizes))
        for field, value in zip(dataclasses.fields(self), fields):
            object.__setattr__(self, field.name, value)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def jax_mesh(self) -> Any:
        """JAX's view of the mesh, with ``Auto`` axes: a ``Mesh``, or an ``AbstractMesh`` when there are no devices."""
        types = (AxisType.Auto,) * len(self.shape)
        if self.devices is None:
            return AbstractMesh(self.shape, self.axis_names, types)
        return Mesh(np.array(self.devices, object).reshape(self.shape), self.axis_names, axis_types=types)

    def __repr__(self) -> str:
        remark = ", no devices" if self.devices is None else ""
        return f"DeviceMesh({self.shape}, {self.axis_names}, hardware={self.hardware.name!r}{remark})"

    def _repr_html_(self) -> str:
        from autoshard import report  # which is built on meshes

        return report.mesh_fragment(self)


def links(mesh: DeviceMesh) -> list[tuple[float, float]]:
    """The bandwidth and latency of each axis."""
    columns = (np.broadcast_to(v, len(mesh.shape)).tolist() for v in (mesh.hardware.bandwidth, mesh.hardware.latency))
    return list(zip(*columns))


def target_of(mesh: DeviceMesh) -> Target:
    """What plans for the mesh are made for: the hardware's platform, or else that of the devices."""
    platform = mesh.hardware.platform or (platform_of(mesh.devices[0]) if mesh.devices else None)
    return target_named(platform) if platform else UNNAMED


def stands_in(mesh: DeviceMesh) -> bool:
    """Whether the devices are of another platform than the hardware, as simulated ones under a preset are."""
    return mesh.devices is not None and platform_of(mesh.devices[0]) != target_of(mesh).platform


def for_own_devices(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh with the same figures, whose plans are for its devices, or for this machine if it has none."""
    platform = presets.platform_for((mesh.devices or jax.local_devices())[0])
    return changed(mesh, hardware=dataclasses.replace(mesh.hardware, platform=platform))


def with_compiler(mesh: DeviceMesh, action: str) -> DeviceMesh:
    """The mesh itself if it has devices, and else one of compile-only devices."""
    if mesh.devices is not None:
        return mesh
    try:
        return changed(mesh, devices=absent.devices_for(mesh.hardware, mesh.shape))
    except AutoshardError as error:
        raise AutoshardError(f"cannot {action} on {mesh}: {error}. {_without_devices(mesh)}") from error.__cause__


def changed(mesh: DeviceMesh, **fields: Any) -> DeviceMesh:
    """A copy, unchecked. The constructor would look for devices where there are to be none."""
    other = copy.copy(mesh)
    vars(other).update(fields)
    return other


def array_mesh(mesh: DeviceMesh) -> Any:
    """The JAX mesh of arguments and results. If the user gave one, it is theirs, as ``jax.set_mesh`` requires."""
    return mesh.jax_mesh.update(axis_types=mesh._axis_types) if mesh._axis_types else mesh.jax_mesh


def processes_of(mesh: DeviceMesh) -> list[int]:
    """The processes that run the mesh's programs. Compile-only devices belong to none."""
    return sorted({device.process_index for device in mesh.devices or () if not absent.is_compile_only(device)})


def as_device_mesh(mesh: Any) -> DeviceMesh:
    """``mesh`` itself, the ``DeviceMesh`` of a JAX mesh, or for None all devices as hosts x devices per host."""
    if isinstance(mesh, DeviceMesh):
        return mesh
    if isinstance(mesh, Mesh):
        ours = DeviceMesh(mesh.devices.shape, mesh.axis_names, devices=mesh.devices)
        object.__setattr__(ours, "_axis_types", mesh.axis_types)
        return ours
    if mesh is not None:
        raise AutoshardError(f"mesh must be an autoshard.DeviceMesh, a jax.sharding.Mesh or None, but got {mesh!r}.")
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    per_host = collections.Counter(device.process_index for device in devices)
    is_grid = len(per_host) > 1 and len(set(per_host.values())) == 1
    return DeviceMesh((len(per_host), len(devices) // len(per_host)) if is_grid else len(devices), devices=devices)


def require_devices(mesh: DeviceMesh, action: str) -> None:
    if mesh.devices is None:
        raise AutoshardError(f"cannot {action} on {mesh}: it needs {mesh.size} devices. {_without_devices(mesh)}")
    if absent.is_compile_only(mesh.devices[0]):
        raise AutoshardError(f"cannot {action} on {mesh}: its devices only compile. Use step.lower() or step.audit().")


def _without_devices(mesh: DeviceMesh) -> str:
    return (
        "step.plan() works without devices. To simulate them, leave out devices= and call "
        f'jax.config.update("jax_num_cpu_devices", {mesh.size}) before JAX is first used.'
    )


def _checked_shape(shape: Any) -> tuple[int, ...]:
    given = shape.tolist() if isinstance(shape, np.ndarray) else shape
    sizes = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if not sizes or not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) > 0 for n in sizes):
        raise AutoshardError(f"DeviceMesh: shape must be positive whole numbers, as in (2, 4), but got {shown(shape)}.")
    if any(count > MAX_DEVICES for count in itertools.accumulate(map(int, sizes), operator.mul)):
        raise AutoshardError(f"DeviceMesh: shape is too large: a mesh may have up to {MAX_DEVICES:,} devices.")
    return tuple(int(n) for n in sizes)


def _checked_names(axis_names: Any, count: int) -> tuple[str, ...]:
    if axis_names is None:
        return tuple(_DEFAULT_NAMES[:count])
    names = tuple(axis_names) if isinstance(axis_names, (tuple, list)) else (axis_names,)
    if len(names) != count or not all(isinstance(name, str) and name for name in names):
        raise AutoshardError(f"DeviceMesh: axis_names must be {count} strings, one per axis, but got {axis_names!r}.")
    if len(set(names)) < count:
        raise AutoshardError(f"DeviceMesh: axis_names {names} repeats a name. Give each axis its own.")
    return names


def _checked_devices(devices: Any, shape: tuple[int, ...], required: bool) -> tuple[Any, ...] | None:
    count = math.prod(shape)
    if isinstance(devices, str) and devices == "absent":
        if required:
            raise AutoshardError('DeviceMesh: absent devices cannot be detected. Pass hardware=, such as "h100".')
        return None
    if devices is None:
        if count <= jax.device_count():
            return tuple(sorted(jax.devices(), key=lambda device: device.process_index)[:count])
        if not required:
            return None
        raise AutoshardError(
            f"DeviceMesh: shape {shape} needs {count} devices, but JAX has {jax.device_count()}. Use a smaller shape, "
            'pass hardware= (such as "h100") to plan without devices, or simulate them with '
            f'jax.config.update("jax_num_cpu_devices", {count}).'
        )
    flat = tuple(np.array(devices, object).ravel())
    if not all(isinstance(device, jax.Device) for device in flat):
        raise AutoshardError(f"DeviceMesh: devices must come from jax.devices() or be 'absent', but got {devices!r}.")
    if len(flat) != count:
        raise AutoshardError(f"DeviceMesh: shape {shape} needs {count} devices, but devices holds {len(flat)}.")
    if repeated := [device for device, times in collections.Counter(flat).items() if times > 1]:
        raise AutoshardError(f"DeviceMesh: devices repeats {repeated[0]!r}. List each device once.")
    if len({device.platform for device in flat}) > 1:
        raise AutoshardError("DeviceMesh: devices mixes platforms. Use devices of one kind.")
    return flat


def _checked_hardware(hardware: Any, devices: tuple[Any, ...] | None, shape: tuple[int, ...]) -> Hardware:
    if hardware is None:
        assert devices is not None
        return presets.detect(devices, shape)
    if isinstance(hardware, str) and not _is_path(hardware):
        return presets.preset(hardware, shape)
    if isinstance(hardware, (str, os.PathLike)):
        hardware = Hardware.load(hardware)
    if not isinstance(hardware, Hardware):
        raise AutoshardError(
            f"DeviceMesh: hardware must be a Hardware, a preset's name or a profile's path, but got {shown(hardware)}."
        )
    for name, values in (("bandwidth", hardware.bandwidth), ("latency", hardware.latency)):
        if isinstance(values, tuple) and len(values) != len(shape):
            raise AutoshardError(
                f"DeviceMesh: the hardware's {name} has {len(values)} entries, but shape {shape} has {len(shape)} "
                "axes. Give one per axis, or a single number."
            )
    for key in hardware.collective_factors:
        if any(int(axis) >= len(shape) for axis in key.split()[1:]):
            raise AutoshardError(
                f"DeviceMesh: the hardware's collective_factors has the key {key!r}, but shape {shape} has "
                f"{len(shape)} axes, numbered from 0. Remove it, or measure the hardware on this mesh."
            )
    return hardware


def _is_path(text: str) -> bool:
    """A preset's name wins over a file of that name."""
    return not presets.is_preset(text) and (os.path.isfile(text) or any(mark in text for mark in "./\\"))

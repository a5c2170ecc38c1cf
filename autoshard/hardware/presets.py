"""Figures for known devices, and their detection. docs/hardware.md gives the sources."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from autoshard.errors import AutoshardError
from autoshard.hardware.absent import is_compile_only
from autoshard.hardware.figures import Hardware
from autoshard.hardware.target import TARGETS, platform_of


@dataclasses.dataclass(frozen=True)
class _Preset:
    """A node is the set of devices that the fast link joins: a server of GPUs, or a TPU pod."""

    platform: str
    kinds: str  # a pattern for JAX's device_kind
    flops: dict[str, float]
    memory_bandwidth: float
    memory: float
    devices_per_node: int
    inside: tuple[float, float]  # bytes/s and seconds
    across: tuple[float, float]


def _tpu(kinds: str, flops: float, bandwidth: float, memory: float, pod: int, link: float, per_host: int) -> _Preset:
    return _Preset("tpu", kinds, {"bfloat16": flops}, bandwidth, memory, pod, (link, 5e-6), (2.5e10 / per_host, 5e-5))


def _gpu(
    kinds: str, flops: tuple[float, ...], bandwidth: float, memory: float, inside: float, across: float
) -> _Preset:
    rates = dict(zip(("int8", "bfloat16", "float32", "float64"), flops))
    return _Preset("cuda", kinds, rates, bandwidth, memory, 8, (inside, 5e-6), (across, 2e-5))


PRESETS = {
    "cpu": _Preset("cpu", "cpu", {"float32": 2e10}, 4e9, 16e9, 2**30, (1e9, 5e-5), (1e8, 5e-4)),
    "a100-40gb": _gpu(r".*A100\b.*40GB.*", (624e12, 312e12, 156e12, 19.5e12), 1.555e12, 40e9, 3e11, 2.5e10),
    "a100": _gpu(r".*A100\b.*", (624e12, 312e12, 156e12, 19.5e12), 2.039e12, 80e9, 3e11, 2.5e10),
    "h100": _gpu(r".*H100\b.*", (1979e12, 989e12, 494e12, 67e12), 3.35e12, 80e9, 4.5e11, 5e10),
    "tpu-v4": _tpu("TPU v4", 2.75e14, 1.23e12, 34.4e9, 4096, 9e10, 4),
    "tpu-v5e": _tpu("TPU v5(e| lite)", 1.97e14, 8.2e11, 17.2e9, 256, 1e11, 8),
    "tpu-v5p": _tpu("TPU v5p?", 4.59e14, 2.46e12, 103e9, 8960, 2e11, 4),
    "tpu-v6e": _tpu("TPU v6(e| lite)", 9.2e14, 1.64e12, 34.4e9, 256, 2e11, 8),
    "tpu-7x": _tpu("TPU7x?", 1.155e15, 3.7e12, 103e9, 18432, 1e11, 8),
    "tpu-8i": _tpu("TPU8i", 5.5e14, 4.3e12, 154e9, 2048, 1e11, 8),
    "tpu-8t": _tpu("TPU8t", 9.96e14, 6.4e12, 231e9, 8960, 2e11, 4),
}
_STAND_INS = {"tpu": "tpu-v5e", "cpu": "cpu"}


def is_preset(name: str) -> bool:
    return _key(name) in PRESETS


def preset(name: str, shape: tuple[int, ...], nodes: np.ndarray | None = None) -> Hardware:
    """The named hardware for a mesh. ``nodes`` holds each device's node; by default nodes are filled in order."""
    key = _key(name)
    if key not in PRESETS:
        raise AutoshardError(
            f"hardware={name!r} is not a preset. Choose from {', '.join(PRESETS)}, or pass an autoshard.Hardware "
            "or the path of a profile."
        )
    figures = PRESETS[key]

    def crosses(axis: int) -> bool:
        if nodes is not None:
            return bool(np.diff(nodes, axis=axis).any())
        node = figures.devices_per_node
        return shape[axis] > 1 and math.prod(shape) > node and node % math.prod(shape[axis:]) != 0

    links = [figures.across if crosses(axis) else figures.inside for axis in range(len(shape))]
    return Hardware(
        flops=figures.flops,
        memory_bandwidth=figures.memory_bandwidth,
        memory=figures.memory,
        bandwidth=[bandwidth for bandwidth, _ in links],
        latency=[latency for _, latency in links],
        name=key,
        platform=figures.platform,
    )


def detect(devices: Sequence[Any], shape: tuple[int, ...]) -> Hardware:
    """The preset for these devices, with the links that join them and the memory that they really have."""
    first = devices[0]
    name = next((name for name, p in PRESETS.items() if re.fullmatch(p.kinds, first.device_kind)), None)
    if name is None:
        name = _STAND_INS.get(first.platform, "a100")
        warnings.warn(
            f"autoshard has no figures for {first.device_kind!r}, so it plans as for {name!r}. Results are the same, "
            "but plans may be slower: pass hardware=autoshard.Hardware.measure(mesh) to DeviceMesh.",
            stacklevel=4,
        )
    hardware = preset(name, shape, np.reshape([_node(device) for device in devices], shape))
    return dataclasses.replace(hardware, memory=device_memory(devices) or hardware.memory, platform=platform_for(first))


def platform_for(device: Any) -> str | None:
    """A device's platform, if ``Hardware`` can name it."""
    return platform if (platform := platform_of(device)) in TARGETS else None


def _key(name: str) -> str:
    return re.sub(r"[\s_]+", "-", name.strip().lower())


def _node(device: Any) -> int:
    """JAX gives accelerators that share a fast link one slice index."""
    index = None if device.platform == "cpu" else getattr(device, "slice_index", None)
    return index if index is not None else 0 if device.platform == "tpu" else device.process_index


def device_memory(devices: Sequence[Any]) -> float | None:
    if devices[0].platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None
    if is_compile_only(devices[0]):
        return getattr(devices[0], "device_memory_bytes_limit", None)
    local = [device for device in devices if device.process_index == device.client.process_index()]
    return (local[0].memory_stats() or {}).get("bytes_limit") if local else None

"""Devices that compile but do not run, for clusters that are not here."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.extend.mlir import ir

from autoshard import compat
from autoshard.errors import AutoshardError
from autoshard.hardware.figures import Hardware


class _Tpu(NamedTuple):
    """``kind`` and ``cores`` are what a device reports, and ``slices`` the chips along each side, smallest first."""

    name: str
    kind: str
    cores: int
    slices: tuple[tuple[int, ...], ...]
    options: Mapping[str, Any] = {}


class _Gpu(NamedTuple):
    kind: str
    capability: int
    cores: int
    units: int
    gigahertz: float
    shared_memory: int
    cache: int
    memory: int


_FLAT = ((2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_CUBES = sorted(((a, b, c) for c in range(4, 33, 4) for b in range(4, c + 1, 4) for a in range(4, b + 1, 4)), key=max)
_SOLID = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), *sorted(_CUBES, key=math.prod))
_TPUS = {
    "tpu-v4": _Tpu("v4", "TPU v4", 2, _SOLID, {"chip_config_name": "megacore"}),
    "tpu-v5e": _Tpu("v5e", "TPU v5 lite", 1, _FLAT),
    "tpu-v5p": _Tpu("v5p", "TPU v5", 2, _SOLID),
    "tpu-v6e": _Tpu("v6e", "TPU v6 lite", 1, _FLAT),
    "tpu-7x": _Tpu("tpu7x", "TPU7x", 1, _SOLID),
}
_GPUS = {
    "a100-40gb": _Gpu("NVIDIA A100-SXM4-40GB", 8, 108, 64, 1.41, 164 * 2**10, 40 * 2**20, 42_400_000_000),
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164 * 2**10, 40 * 2**20, 85_100_000_000),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228 * 2**10, 50 * 2**20, 84_900_000_000),
}
_PLUGINS = {"tpu": "libtpu", "cuda": "jax_plugins"}
#: Without the first, libtpu waits for a cloud's metadata server to say where it is.
_LIBTPU_SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
#: Autotuning, and sizing the scratch memory of libraries' kernels, would need a GPU.
_WITHOUT_A_GPU = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_mock_custom_calls": True,
    "xla_gpu_deviceless_cub_mode": "DEVICELESS_CUB_WITH_FALLBACK",
}


def is_compile_only(device: Any) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


def tpu_of(hardware: Hardware) -> tuple[str, int] | None:
    """The kind and the number of cores of a preset's TPU, which kernels ask for while they are traced."""
    return _TPUS[hardware.name][1:3] if hardware.name in _TPUS else None


def compiler_options(device: Any) -> dict[str, Any]:
    return dict(_WITHOUT_A_GPU) if device.platform == "gpu" and is_compile_only(device) else {}


def lowering_for(device: Any) -> Any:
    """The context in which to lower for a device."""
    is_absent_tpu = device.platform == "tpu" and is_compile_only(device)
    return compat.for_installed_libtpu() if is_absent_tpu else contextlib.nullcontext()


def hide_from_cudnn(module: Any) -> None:
    """cuDNN builds no attention kernel without a driver, so this gives its calls names that XLA leaves alone."""

    def rename(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            target = op.attributes["call_target_name"].value.replace("__cudnn$fmha", "unbuilt_fmha")
            op.attributes["call_target_name"] = ir.StringAttr.get(target, op.context)
        return ir.WalkResult.ADVANCE

    module.operation.walk(rename)


def devices_for(hardware: Hardware, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Compile-only devices of a preset's kind, in the order of a mesh of this shape."""
    platform = "tpu" if hardware.name in _TPUS else "cuda" if hardware.name in _GPUS else None
    if platform is None:
        raise AutoshardError(f"only the presets {', '.join([*_GPUS, *_TPUS])} can be compiled for without devices")
    if importlib.util.find_spec(_PLUGINS[platform]) is None:
        raise AutoshardError(f'compiling for {hardware.name} without devices needs pip install "autoshard[{platform}]"')
    try:
        return _tpus(_TPUS[hardware.name], shape) if platform == "tpu" else _gpus(hardware, math.prod(shape))
    except (RuntimeError, ValueError) as error:
        raise AutoshardError(
            f'the plugin that "autoshard[{platform}]" installs cannot describe {math.prod(shape)} of {hardware.name} '
            f"({error})"
        ) from error


def _tpus(chip: _Tpu, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """From the smallest slice that has enough."""
    count, per_chip = math.prod(shape), 2 if chip.name == "tpu7x" else 1
    sides = next((sides for sides in chip.slices if math.prod(sides) * per_chip >= count), None)
    if sides is None:
        raise ValueError(f"its largest slice has {math.prod(chip.slices[-1]) * per_chip}")
    with mock.patch.dict(os.environ, _LIBTPU_SETTINGS | dict(os.environ)):
        found = compat.get_topology_desc(f"{chip.name}:{'x'.join(map(str, sides))}", "tpu", **chip.options).devices
    if len(found) > count:
        return tuple(found[:count])
    return tuple(np.ravel(compat.create_device_mesh(shape, found, allow_split_physical_axes=True)))


def _gpus(hardware: Hardware, count: int) -> tuple[Any, ...]:
    """In nodes of eight."""
    compat.load_plugins()
    layout = f"{math.ceil(count / 8)}x1x{min(count, 8)}"
    config = _target_config(_GPUS[hardware.name], hardware.memory_bandwidth)
    try:
        found = compat.get_topology_desc(hardware.name, "cuda", target_config=config, topology=layout)
    except jax.errors.JaxRuntimeError as error:
        raise RuntimeError(str(error).partition("\n")[0]) from error
    return tuple(found.devices[:count])


def _target_config(gpu: _Gpu, bandwidth: float) -> str:
    """XLA's ``GpuTargetConfigProto``, as text."""
    extension = "ACCELERATED_FEATURES" if gpu.capability >= 9 else "NONE"
    fields = {
        "name": f'"{gpu.kind}"',
        "cuda_compute_capability": f"{{ major: {gpu.capability} feature_extension: {extension} }}",
        "core_count": gpu.cores,
        "fpus_per_core": gpu.units,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": gpu.memory,
        "memory_bandwidth": int(bandwidth),
        "l2_cache_size": gpu.cache,
        "shared_memory_per_core": gpu.shared_memory,
        "shared_memory_per_block_optin": gpu.shared_memory - 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 2**10,
        "threads_per_core_limit": 2**11,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "dnn_version": '"9.23.0"',
    }
    for axis, threads, blocks in zip("xyz", (2**10, 2**10, 2**6), (2**31 - 1, 2**16 - 1, 2**16 - 1)):
        fields |= {f"thread_dim_limit_{axis}": threads, f"block_dim_limit_{axis}": blocks}
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return f'platform_name: "CUDA" device_description_str: "{gpu.kind}" gpu_device_info {{ {device} }}'

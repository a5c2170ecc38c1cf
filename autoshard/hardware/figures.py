"""What one device and its links can do."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from autoshard.errors import AutoshardError, shown
from autoshard.hardware.target import TARGETS
from autoshard.units import parse_bytes, to_float

_IR_NAMES = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}
#: The collectives and ops whose times a factor can correct.
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
OPS = ("convolution", "gather", "scatter", "sort", "transpose")
#: Seconds, per byte or FLOP or collective, beyond which sums of costs could overflow.
_SLOWEST = 1e100
#: Names whose width NumPy and JAX disagree on, or that depends on the machine.
_WITHOUT_WIDTH = re.compile(r"(float(ing)?|u?int(eger|p)?|complex(floating)?|u?long|c?longdouble|None)_?")
#: NumPy counts these in bytes, and compilers in bits.
_SHORT_CODE = re.compile(r"[fiu]\d+")


@dataclasses.dataclass(frozen=True, kw_only=True, init=False, repr=False)
class Hardware:
    """The figures that plans are priced with. They are used as given.

    Args:
        flops: FLOP/s of one device's matrix multiplies, or a mapping from dtype to that rate. A dtype that is not
            listed gets the rate of the narrowest listed one that is at least as wide, or else of the widest.
        memory_bandwidth: Bytes/s between a device and its memory.
        memory: Bytes per device, or a text such as "80 GB". It is the default memory limit.
        bandwidth: Bytes/s that a device can send along each mesh axis, or one rate for all axes.
        latency: Seconds that a collective takes to start along each mesh axis, or one time for all axes.
        name: What reports call this hardware.
        platform: What plans are made for: "cpu", "cuda", "rocm" or "tpu". By default that of the mesh's devices.

    ``Hardware.measure`` also fits the terms below. Each is left out of the cost model unless it is given.

    Args:
        read_bandwidth: Bytes/s at which a reduction reads its operands.
        matmul_bandwidth: Bytes/s at which a matrix multiply moves its tensors, on top of its arithmetic.
        op_factors: What to multiply the time of an op by, as in ``{"convolution": 2.5}``.
        collective_factors: What to multiply a collective's latency and its time per byte by. A key is a kind, alone
            or with the numbers of the mesh axes that it spans: ``{"all-to-all": (1, 2), "all-reduce 0 1": (0.5, 1)}``.

    Example:
        >>> Hardware(flops=4e14, memory_bandwidth=3e12, memory="80 GB", bandwidth=(2.5e10, 3e11), latency=5e-6)
    """

    flops: float | Mapping[str, float]
    memory_bandwidth: float
    memory: float
    bandwidth: float | tuple[float, ...]
    latency: float | tuple[float, ...]
    name: str
    platform: str | None
    read_bandwidth: float | None
    matmul_bandwidth: float | None
    op_factors: Mapping[str, float]
    collective_factors: Mapping[str, tuple[float, float]]

    def __init__(
        self,
        *,
        flops: float | Mapping[Any, float],
        memory_bandwidth: float,
        memory: float | str,
        bandwidth: float | Sequence[float],
        latency: float | Sequence[float] = 0.0,
        name: str = "custom",
        platform: str | None = None,
        read_bandwidth: float | None = None,
        matmul_bandwidth: float | None = None,
        op_factors: Mapping[str, float] | None = None,
        collective_factors: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise AutoshardError(f"Hardware: name must be a text, but got {shown(name)}.")
        if platform not in (None, *TARGETS):
            raise AutoshardError(f"Hardware: platform must be one of {', '.join(TARGETS)}, but got {shown(platform)}.")
        fields = {
            "flops": _rates(flops) if isinstance(flops, Mapping) else _number(flops, "flops"),
            "memory_bandwidth": _number(memory_bandwidth, "memory_bandwidth"),
            "memory": parse_bytes(memory, "memory"),
            "bandwidth": _per_axis(bandwidth, "bandwidth"),
            "latency": _per_axis(latency, "latency"),
            "name": name,
            "platform": platform,
            "read_bandwidth": None if read_bandwidth is None else _number(read_bandwidth, "read_bandwidth"),
            "matmul_bandwidth": None if matmul_bandwidth is None else _number(matmul_bandwidth, "matmul_bandwidth"),
            "op_factors": _table(op_factors, "op_factors", _op_factor),
            "collective_factors": _table(collective_factors, "collective_factors", _collective_factors),
        }
        for field, value in fields.items():
            object.__setattr__(self, field, value)

    @staticmethod
    def measure(mesh: Any = None) -> Hardware:
        """Times matrix multiplies, memory traffic and collectives on ``mesh``'s devices, and fits the cost model.

        The figures hold for meshes of that shape. With several processes, call it in each: all get the same result.
        """
        from autoshard.calibration import measure  # which is built on meshes

        return measure(mesh)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a profile that a person can edit, for ``Hardware.load`` and ``DeviceMesh(..., hardware=path)``."""
        from autoshard.storage import profile

        profile.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Hardware:
        """Reads a profile."""
        from autoshard.storage import profile

        return profile.load(path)

    def __repr__(self) -> str:
        given = ((name, value) for name, value in vars(self).items() if value not in (None, {}))
        return f"Hardware({', '.join(f'{name}={value!r}' for name, value in given)})"

    def __hash__(self) -> int:
        return hash((self.memory_bandwidth, self.memory, self.bandwidth, self.latency))

    def _flops_of(self, ir_dtype: str) -> float:
        """The rate for an element type as StableHLO spells it."""
        if not isinstance(self.flops, Mapping):
            return self.flops
        kind = ir_dtype.rstrip("0123456789")
        if kind in _IR_NAMES and (rate := self.flops.get(_IR_NAMES[kind] + ir_dtype[len(kind) :])):
            return rate
        bits = next((b for b in (64, 32, 16) if str(b) in ir_dtype), 8)
        by_width = sorted((jnp.dtype(name).itemsize * 8, rate) for name, rate in self.flops.items())
        return next((rate for width, rate in by_width if width >= bits), by_width[-1][1])


def _number(value: Any, name: str) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = to_float(value, f"Hardware: {name}")
        if (0 <= number < math.inf) if name == "latency" else number > 0:
            return _priceable(number, name, slowness=number if name == "latency" else 1 / number)
    wanted = "a number of seconds, zero or more" if name == "latency" else "a positive number"
    raise AutoshardError(f"Hardware: {name} must be {wanted}, but got {shown(value)}.")


def _priceable(number: float, name: str, slowness: float) -> float:
    if slowness > _SLOWEST:
        size = "large" if number > 1 else "small"
        raise AutoshardError(f"Hardware: {name} is {number:g}, too {size} a number to price. Check its unit.")
    return number


def _per_axis(value: Any, name: str) -> float | tuple[float, ...]:
    if (isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim)) and len(value):
        return tuple(_number(item, name) for item in value)
    return _number(value, name)


def _rates(rates: Mapping[Any, float]) -> dict[str, float]:
    if not rates:
        raise AutoshardError("Hardware: flops is empty. Give a rate, or a rate for at least one dtype.")
    return dict(sorted((_dtype_name(key), _number(rate, "flops")) for key, rate in rates.items()))


def _dtype_name(key: Any) -> str:
    try:
        dtype = jnp.dtype(key)
    except (TypeError, ValueError, SyntaxError, OverflowError, RecursionError):
        dtype = np.dtype(object)
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise AutoshardError(f'Hardware: a key of flops is not a dtype such as "bfloat16": {shown(key)}.')
    word = key if isinstance(key, str) or key is None else getattr(key, "__name__", "")
    if _WITHOUT_WIDTH.fullmatch(str(word)) or _SHORT_CODE.fullmatch(str(word)):
        raise AutoshardError(
            f"Hardware: the key {word!r} of flops is ambiguous: it does not give a width in bits, and NumPy reads it "
            f'as {dtype.name}. Name the dtype in full, as in "float32", "bfloat16" or "int8".'
        )
    return dtype.name


def _table(entries: Any, name: str, check: Callable[[Any, Any], tuple[str, Any]]) -> dict[str, Any]:
    if entries is not None and not isinstance(entries, Mapping):
        raise AutoshardError(f"Hardware: {name} must be a mapping, but got {shown(entries)}.")
    return dict(sorted(check(key, value) for key, value in (entries or {}).items()))


def _factor(value: Any, name: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and 0 <= to_float(value, f"Hardware: {name}") < math.inf:
        return _priceable(float(value), name, slowness=float(value))
    raise AutoshardError(f"Hardware: {name} must be a finite number, zero or more, but got {shown(value)}.")


def _op_factor(key: Any, value: Any) -> tuple[str, float]:
    if key not in OPS:
        raise AutoshardError(f"Hardware: op_factors has the key {shown(key)}. Choose from {', '.join(OPS)}.")
    return key, _factor(value, f"op_factors[{key!r}]")


def _collective_factors(key: Any, value: Any) -> tuple[str, tuple[float, ...]]:
    kind, *axes = (key.split() if isinstance(key, str) else []) or [""]
    if kind not in COLLECTIVES or not all(axis.isdecimal() and len(axis) < 10 for axis in axes):
        raise AutoshardError(
            f"Hardware: collective_factors has the key {shown(key)}. A key is one of {', '.join(COLLECTIVES)}, alone "
            'or with the numbers of mesh axes, as in "all-reduce 0 1".'
        )
    name = f"collective_factors[{key!r}]"
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise AutoshardError(f"Hardware: {name} must be two numbers, for latency and bytes, but got {shown(value)}.")
    return collective_key(kind, sorted({int(axis) for axis in axes})), tuple(_factor(item, name) for item in value)


def collective_key(kind: str, mesh_axes: Sequence[int] = ()) -> str:
    return " ".join([kind.replace("_", "-"), *map(str, mesh_axes)])

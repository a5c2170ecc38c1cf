"""Gives callbacks operands that need no thread but the callback's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autoshard import compat

_ALIGNMENT = 64


def with_aligned_operands(host: compat.HostSide) -> compat.HostSide:
    """JAX shares an aligned array's memory with the callback, but would hand the copying of another to a thread."""

    def run(callback: Callable[..., Any], *args: Any) -> Any:
        return callback(
            *(_aligned_copy(x) if isinstance(x, np.ndarray) and x.ctypes.data % _ALIGNMENT else x for x in args)
        )

    def adopt(callback: Callable[..., Any], results: Sequence[Any]) -> Callable[..., Any]:
        return functools.partial(run, host.adopt(callback, results) if host.adopt else callback)

    return host._replace(callbacks=tuple(functools.partial(run, callback) for callback in host.callbacks), adopt=adopt)


def _aligned_copy(x: np.ndarray) -> np.ndarray:
    memory = np.empty(x.nbytes + _ALIGNMENT, np.uint8)
    aligned = np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    aligned[...] = x
    return aligned

"""Keeps host callbacks from aborting a process that simulates several devices.

While one device runs a callback, the others wait for it in their next collective, and XLA's CPU runtime ends a long
wait by aborting. That would follow from an exception, so a failed callback returns zeros, no later one runs, and the
error is raised once the step is over. It would also follow from a callback that needs one of the waiting threads.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autoshard import compat
from autoshard.errors import AutoshardError
from autoshard.ir import Block, Module, Op
from autoshard.ir.dtypes import dtype_named
from autoshard.ir.locations import source_line
from autoshard.mesh import DeviceMesh
from autoshard.ops import record_of
from autoshard.program import Program

_ALIGNMENT = 64


class Guard:
    """Compile ``guard.program`` in place of the program, and call ``guard.around(executable)``."""

    def __init__(self, program: Program, module: Module, mesh: DeviceMesh) -> None:
        self.program = program
        self._failures: list[Exception] = []
        self._lock = threading.Lock()
        self._wide = jax.config.jax_enable_x64
        here = set(jax.local_devices())
        is_at_risk = mesh.size > 1 and all(d.platform == "cpu" and d in here for d in mesh.devices or ())
        self._is_needed = is_at_risk and (
            bool(program.host.callbacks) or (bool(program.kernels) and _calls_host(module.main))
        )
        if self._is_needed:
            callbacks = list(program.host.callbacks)
            for index, op in _callback_ops(module).items():
                _check_types(op)
                types = [
                    jax.ShapeDtypeStruct(v.shape, dtype_named(v.type.dtype)) if v.type.is_tensor else None
                    for v in op.results
                ]
                callbacks[index] = self._adopt(callbacks[index], types)
            host = program.host._replace(callbacks=tuple(callbacks), adopt=self._adopt)
            self.program = dataclasses.replace(program, host=host)

    def _adopt(self, callback: Callable[..., Any], results: Sequence[Any]) -> Callable[..., Any]:
        return functools.partial(self._run_callback, callback, results)

    def around(self, executable: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._run_step, executable) if self._is_needed else executable

    def _run_step(self, executable: Callable[..., Any], *leaves: Any) -> Any:
        with self._lock:
            self._failures.clear()
            results = jax.block_until_ready(executable(*leaves))
            if not results:
                jax.effects_barrier()
            if self._failures:
                error = self._failures[0]
                raise jax.errors.JaxRuntimeError(f"a host callback raised {type(error).__name__}: {error}") from error
        return results

    def _run_callback(self, callback: Callable[..., Any], results: Sequence[Any], *args: Any) -> Any:
        if not self._failures:
            try:
                with jax.enable_x64(self._wide):  # this runs in one of XLA's threads, and the setting is per thread
                    return callback(*args)
            except Exception as error:
                self._failures.append(error)
        return tuple(None if x is None else np.zeros(x.shape, x.dtype) for x in results)


def with_aligned_operands(host: compat.HostSide, mesh: DeviceMesh) -> compat.HostSide:
    """The same callbacks, which then need no thread but their own."""

    def run(callback: Callable[..., Any], *args: Any) -> Any:
        return callback(*map(_ready_to_share, args))

    if mesh.size == 1 or any(device.platform != "cpu" for device in mesh.devices or ()):
        return host

    def adopt(callback: Callable[..., Any], results: Sequence[Any]) -> Callable[..., Any]:
        return functools.partial(run, host.adopt(callback, results) if host.adopt else callback)

    return host._replace(callbacks=tuple(functools.partial(run, callback) for callback in host.callbacks), adopt=adopt)


def _calls_host(block: Block) -> bool:
    inner = (record_of(op).inside(op) for op in block.walk())
    return any("_python_" in op.target for op in block.walk()) or any(map(_calls_host, filter(None, inner)))


def _check_types(op: Op) -> None:
    if compat.PACKS_IN_A_THREAD and any(0 < v.type.itemsize < 1 for v in op.operands):
        raise AutoshardError(
            f"{source_line(op)}: a callback takes elements narrower than a byte, on which jax {jax.__version__} can "
            "deadlock with several CPU devices. Convert them to a wider type first."
        )


def _ready_to_share(x: Any) -> Any:
    """JAX shares an aligned array's memory with the callback, but would hand the copying of another to a thread."""
    if not isinstance(x, np.ndarray) or x.ctypes.data % _ALIGNMENT == 0:
        return x
    memory = np.empty(x.nbytes + _ALIGNMENT, np.uint8)
    aligned = np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    aligned[...] = x
    return aligned


def _callback_ops(module: Module) -> dict[int, Op]:
    """An op that calls each callback, by the callback's number."""
    ops = [op for op in module.main.walk() if "_python_" in op.target]
    return {int(index): op for op in ops for index in re.findall(r"\bindex = (\d+)", str(op.attrs))}

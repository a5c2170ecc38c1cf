"""Raises a callback's exception from the call, and copes with callbacks that each device runs for itself.

Those lie in a ``shard_map`` or a kernel, where devices cannot agree to stop. So one that fails returns zeros, long
loops end early, and the error is raised once the step is over. Callbacks with results still run until there is a
failure for each device, since one that got other answers than its neighbours could wait for them in a collective of its
own.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autoshard import compat
from autoshard.callbacks import calls
from autoshard.errors import AutoshardError
from autoshard.ir import Block, Module, Op
from autoshard.ir.locations import source_line
from autoshard.mesh import DeviceMesh
from autoshard.ops import record_of
from autoshard.program import Program
from autoshard.search.constraints import MANUAL


class Guard:
    """Compile ``guard.program`` in place of the program, and call ``guard.around(executable)``."""

    def __init__(self, program: Program, module: Module, mesh: DeviceMesh) -> None:
        self.program = program
        self._failures: list[BaseException] = []
        self._lock, self._counting = threading.Lock(), threading.Lock()
        self._trips: collections.Counter[tuple[object, int]] = collections.Counter()
        self._last_trips: collections.Counter[object] = collections.Counter()
        self._wide, self._devices = jax.config.jax_enable_x64, mesh.size
        here = set(jax.local_devices())
        is_at_risk = mesh.size > 1 and all(d.platform == "cpu" and d in here for d in mesh.devices or ())
        in_kernels = is_at_risk and bool(program.kernels) and _calls_host_in_a_kernel(module.main)
        self._is_needed = in_kernels or (is_at_risk and bool(program.host.callbacks))
        if self._is_needed:
            callbacks = list(program.host.callbacks)
            regions = [op.regions[0] for op in module.main.walk() if op.name == MANUAL]
            everywhere = calls.by_index(op for region in regions for op in region.walk())
            for index, op in calls.by_index(module.main.walk()).items():
                _check_types(op)
                if index in everywhere:
                    callbacks[index] = self._adopt(callbacks[index], calls.types_of(op.results))
                else:
                    callbacks[index] = functools.partial(self._run_once, callbacks[index])
            may_go_on = self._may_go_on if everywhere or in_kernels else None
            host = program.host._replace(callbacks=tuple(callbacks), adopt=self._adopt, may_go_on=may_go_on)
            self.program = dataclasses.replace(program, host=host)

    def around(self, executable: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._run_step, executable) if self._is_needed else executable

    def _adopt(self, callback: Callable[..., Any], results: Sequence[Any]) -> Callable[..., Any]:
        return functools.partial(self._run_on_each, callback, results)

    def _run_step(self, executable: Callable[..., Any], *leaves: Any) -> Any:
        with self._lock:
            for record in (self._failures, self._trips, self._last_trips):
                record.clear()
            try:
                results = jax.block_until_ready(executable(*leaves))
                if not results:
                    jax.effects_barrier()
            except jax.errors.JaxRuntimeError:
                if not self._failures:
                    raise
            if self._failures:
                error = self._failures[0]
                raise jax.errors.JaxRuntimeError(f"a host callback raised {type(error).__name__}: {error}") from error
        return results

    def _run_once(self, callback: Callable[..., Any], *args: Any) -> Any:
        if self._failures:
            raise self._failures[0]
        return self._run(callback, *args)

    def _run(self, callback: Callable[..., Any], *args: Any) -> Any:
        try:
            with jax.enable_x64(self._wide):  # this runs in another thread, and the setting is per thread
                return callback(*args)
        except BaseException as error:
            self._failures.append(error)
            raise

    def _run_on_each(self, callback: Callable[..., Any], results: Sequence[Any], *args: Any) -> Any:
        try:
            is_skipped = len(self._failures) >= (self._devices if any(x is not None for x in results) else 1)
            return calls.zeros(results) if is_skipped else self._run(callback, *args)
        except BaseException:
            return calls.zeros(results)

    def _may_go_on(self, loop: object, device: Any) -> tuple[np.ndarray]:
        """A trip that one device has begun is allowed to all, since they may have to meet in it."""
        with self._counting:
            self._trips[loop, int(device)] += 1
            trip = self._trips[loop, int(device)]
            if not self._failures:
                self._last_trips[loop] = max(trip, self._last_trips[loop])
            return (np.array(trip <= self._last_trips[loop]),)


def _calls_host_in_a_kernel(block: Block) -> bool:
    inner = filter(None, (record_of(op).inside(op) for op in block.walk()))
    return any(any("_python_" in op.target for op in own.walk()) or _calls_host_in_a_kernel(own) for own in inner)


def _check_types(op: Op) -> None:
    if compat.PACKS_IN_A_THREAD and any(0 < v.type.itemsize < 1 for v in op.operands):
        raise AutoshardError(
            f"{source_line(op)}: a callback takes elements narrower than a byte, on which jax {jax.__version__} can "
            "deadlock with several CPU devices. Convert them to a wider type first."
        )

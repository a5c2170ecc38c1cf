"""The host's side of a callback that runs once. ``spmd/effects.py`` writes the devices' side."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autoshard import compat
from autoshard.callbacks import calls
from autoshard.ir import Block
from autoshard.spmd.effects import Status, relays_in

_LONG_SECONDS = 30
_STILL_RUNNING = (
    f"a host callback has run for {_LONG_SECONDS} seconds. If it computes on an array that spans CPU devices, or "
    "calls a sharded function, it will never return: those devices are waiting for it. Give it NumPy arrays instead."
)


class Relay:
    """The first device runs the callback, and the others of its process wait here, where there is no time limit."""

    def __init__(self, callback: Callable[..., Any], results: Sequence[Any], devices: int) -> None:
        self._callback, self._results = callback, results
        self._finished = threading.Barrier(devices)
        self._error: BaseException | None = None

    def run(self, *operands: Any) -> tuple[Any, ...]:
        """The callback's results or zeros, and a ``Status``."""
        reminder = threading.Timer(_LONG_SECONDS, warnings.warn, [_STILL_RUNNING])
        reminder.daemon = True
        reminder.start()
        try:
            return *self._callback(*operands), np.array(Status.DONE, np.int32)
        except BaseException as error:
            self._error = error
            return *calls.zeros(self._results), np.array(Status.FAILED, np.int32)
        finally:
            reminder.cancel()
            self._finished.wait()

    def wait(self) -> tuple[np.ndarray]:
        self._finished.wait()
        return (np.array(Status.DONE, np.int32),)

    def fail(self) -> None:
        """Every device calls this at the same point, so none is left in a collective."""
        if self._error is None:
            raise RuntimeError("a host callback raised an exception in another process")
        raise RuntimeError(f"a host callback raised {type(self._error).__name__}: {self._error}") from self._error


def with_relays(main: Block, host: compat.HostSide, devices: Sequence[Any]) -> compat.HostSide:
    """Points the program's ops at a relay each."""
    callbacks, here = list(host.callbacks), jax.process_index()
    count = sum(device.process_index == here for device in devices) if devices[0].process_index == here else 1
    for ops in relays_in(main):
        (index,) = calls.by_index(ops[:1])
        relay = Relay(callbacks[index], calls.types_of(ops[0].results[:-1]), count)
        for op, function in zip(ops, (relay.run, relay.wait, relay.fail), strict=True):
            calls.renumber(op, len(callbacks))
            callbacks.append(function)
    return host._replace(callbacks=tuple(callbacks))

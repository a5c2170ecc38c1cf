"""Notes that processes leave each other in ``jax.distributed``'s key-value store, and waiting for them.

No time is too long for a solve or a compile. So a process at work keeps changing a key, its pulse, and a wait ends only
when the pulse has stood still for the timeout.
"""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax

from autoshard import compat
from autoshard.errors import AutoshardError

T = TypeVar("T")

TIMEOUT_VARIABLE = "AUTOSHARD_PEER_TIMEOUT"
_DEFAULT_TIMEOUT = 1800
#: Reads block for at most this many seconds, and are repeated, so that Ctrl-C is heard.
_LONGEST_READ = 0.5
_LONGEST_BEAT = 5.0


def timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise AutoshardError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, or inf, but is {text!r}.")


def put(key: str, value: bytes) -> None:
    compat.coordinator().key_value_set_bytes(key, value, allow_overwrite=True)


def claim(key: str, value: bytes = b"taken") -> bool:
    """True for the one caller that sets ``key`` first."""
    return _unless("ALREADY_EXISTS", lambda: compat.coordinator().key_value_set_bytes(key, value) or True) is not None


def peek(key: str) -> bytes | None:
    return _unless("NOT_FOUND", lambda: compat.coordinator().key_value_try_get_bytes(key))


@contextlib.contextmanager
def beating(pulse: str) -> Iterator[None]:
    """Keeps changing the key ``pulse`` while the block runs."""
    interval, stop = _interval(), threading.Event()

    def beat() -> None:
        while not stop.wait(interval):
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # the block's own calls report a lost coordinator
                put(pulse, secrets.token_bytes(8))

    put(pulse, secrets.token_bytes(8))
    threading.Thread(target=beat, name="autoshard-pulse", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def wait_for(key: str, pulses: Sequence[str]) -> bytes | None:
    """The value of ``key``, once it has one. None if all of ``pulses`` have stood still for the timeout."""
    read, patience, interval = compat.coordinator().blocking_key_value_get_bytes, timeout(), _interval()
    milliseconds = math.ceil(1000 * min(interval, _LONGEST_READ))
    last, changed, looked = None, -math.inf, -math.inf
    while (value := _unless("DEADLINE_EXCEEDED", lambda: read(key, milliseconds))) is None:
        if (now := time.monotonic()) - looked >= interval:
            looked, beats = now, [peek(pulse) for pulse in pulses]
            if beats != last:
                last, changed = beats, now
            elif now - changed >= patience:
                return None
    return value


def _interval() -> float:
    return min(timeout() / 10, _LONGEST_BEAT)


def _unless(status: str, call: Callable[[], T]) -> T | None:
    try:
        return call()
    except jax.errors.JaxRuntimeError as error:
        if status not in str(error):
            raise
        return None

"""The process-wide cache of planned and compiled programs.

The cache holds the only lasting reference to an entry, and a call in flight holds its own. So dropping an entry frees
its executable as soon as the calls that use it have returned, and never before.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

MAX_ENTRIES = 128


class CacheInfo(NamedTuple):
    """``hits`` and ``misses`` count programs looked up after tracing; a warm call looks nothing up."""

    hits: int
    misses: int
    size: int
    max_size: int
    seconds: dict[str, float]


class Cache:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._lock = threading.RLock()
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._making: dict[Hashable, threading.Event] = {}
        self._hits = self._misses = 0
        self._seconds: dict[str, float] = collections.defaultdict(float)

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The entry for ``key``. One thread makes it while the others wait; if that one fails, the next one tries."""
        mine = threading.Event()
        try:
            while True:
                with self._lock:
                    if key in self._entries:
                        self._hits += 1
                        return self.peek(key)
                    turn = self._making.setdefault(key, mine)
                    if turn is mine:
                        self._misses += 1
                        break
                turn.wait()
            entry = make()
            with self._lock:
                self._entries[key] = entry
                while len(self._entries) > self._max_size:
                    self._entries.popitem(last=False)
            return entry
        finally:
            with self._lock:
                if self._making.get(key) is mine:
                    del self._making[key]
            mine.set()

    def peek(self, key: Hashable) -> Any:
        """The entry for ``key``, now the most recently used, or None."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def __contains__(self, key: Hashable) -> bool:
        with self._lock:
            return key in self._entries

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def count(self, step: str, seconds: float) -> None:
        with self._lock:
            self._seconds[step] += seconds

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._seconds.clear()
            self._hits = self._misses = 0

    def info(self) -> CacheInfo:
        with self._lock:
            return CacheInfo(self._hits, self._misses, len(self._entries), self._max_size, dict(self._seconds))


CACHE = Cache(MAX_ENTRIES)


def clear_cache() -> None:
    """Frees every plan and executable that this process holds, and resets ``cache_info()``. Files are left alone."""
    CACHE.clear()


def cache_info() -> CacheInfo:
    """The cache's ``hits``, ``misses``, ``size`` and ``max_size``, and the ``seconds`` spent in each compiler step."""
    return CACHE.info()

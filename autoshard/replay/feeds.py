"""Binds a stored program's host callbacks, whose Python is gone, to fake feeds."""

from __future__ import annotations

import dataclasses
import re
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir

from autoshard import compat
from autoshard.errors import AutoshardError
from autoshard.program import Leaf
from autoshard.replay import modules, tensors

_CALLBACK = re.compile(r"(xla_ffi(?:_partitioned)?_python_)(?:cpu|gpu)(_callback)")
#: Ops that name something in the process that made them: a Python object by its address, or a TPU's host channel.
_UNBOUND = re.compile(r"python|^InspectSharding$|^CustomSPMDPartitioning$|^stablehlo\.(send|recv|infeed|outfeed)$")


@dataclasses.dataclass(frozen=True)
class Callback:
    """One that has ``results`` is a feed. What any of them is given is discarded."""

    results: tuple[Leaf, ...]
    has_token: bool


def find_callbacks(module: Any, platform: str) -> list[Callback]:
    """Also numbers them from zero and points them at ``platform``, whatever the file said."""
    numbers: dict[tuple[str, Callback], int] = {}
    for op in modules.operations(module):
        target = modules.call_target(op)
        if match := _CALLBACK.fullmatch(target):
            types = [result.type for result in op.results if str(result.type) != tensors.TOKEN]
            callback = Callback(tuple(tensors.leaf_of(t, "a feed") for t in types), len(types) < len(op.results))
            config = "mhlo.backend_config" if "mhlo.backend_config" in op.attributes else "backend_config"
            number = numbers.setdefault((str(op.attributes[config]), callback), len(numbers))
            with module.context:
                op.attributes[config] = ir.Attribute.parse(f"{{index = {number} : ui64}}")
                op.attributes["call_target_name"] = ir.StringAttr.get(match[1] + platform + match[2])
        elif target == "InspectSharding" and not op.results:
            op.erase()
        elif _UNBOUND.search(target or op.name):
            raise AutoshardError(
                f"the program reaches its host through {target or op.name}, which cannot be bound to a fake feed. "
                "Only the callbacks of programs that JAX lowered for CPUs or GPUs can."
            )
    return [callback for _, callback in numbers]


def check_request(callbacks: list[Callback], generate: bool, stated: str | None) -> None:
    feeds = [tensors.describe(*callback.results) for callback in callbacks if callback.results]
    if stated is None:
        if feeds and not generate:
            raise AutoshardError(f"the program pulls {', '.join(feeds)} from its host. Pass --generate-fake-infeed.")
        return
    shape = tensors.describe(*tensors.parse(stated))
    if len(feeds) != 1:
        remedy = f" ({', '.join(feeds)}). Use --generate-fake-infeed." if feeds else ". Drop the flag."
        raise AutoshardError(f"--fake-infeed-shape needs exactly one feed, but the program has {len(feeds)}{remedy}")
    if shape != feeds[0]:
        raise AutoshardError(f"--fake-infeed-shape is {shape}, but the program's feed is {feeds[0]}. State that shape.")


class Feeds:
    """Makes each item when it is asked for, from the seed, the feed and the item's place in the run.

    ``on_exhausted`` must not return: a loop that waits for certain data would never end.
    """

    def __init__(
        self, callbacks: list[Callback], limit: int, bound: int, seed: int, on_exhausted: Callable[[str], Any]
    ) -> None:
        self._callbacks, self._limit, self._bound, self._seed = callbacks, limit, bound, seed
        self._on_exhausted = on_exhausted
        self._lock = threading.Lock()
        self.taken = [0] * len(callbacks)

    def rewind(self) -> None:
        self.taken = [0] * len(self._callbacks)

    def host_side(self, tokens: int) -> compat.HostSide:
        """JAX's effects are not public, so they are borrowed from a function that has as many tokens."""
        if tokens > 2:
            raise AutoshardError(f"the program has {tokens} ordered effects, and at most two can be replayed.")

        def borrow() -> None:
            if self._callbacks:
                compat.io_callback(lambda: None, None)
            if tokens > 0:
                compat.io_callback(lambda: None, None, ordered=True)
            if tokens > 1:
                jax.debug.callback(lambda _: None, jnp.zeros(()), ordered=True)

        _, host = compat.lower(jax.jit(borrow).trace(), "cpu")
        return compat.HostSide(host.effects, host.ordered, tuple(map(self._bind, range(len(self._callbacks)))))

    def _bind(self, number: int) -> Callable[..., tuple[Any, ...]]:
        callback = self._callbacks[number]

        def call(*operands: Any) -> tuple[Any, ...]:
            return (*operands[: callback.has_token], *(self._next(number) if callback.results else ()))

        return call

    def _next(self, number: int) -> list[Any]:
        results = self._callbacks[number].results
        with self._lock:
            self.taken[number] += 1
            item = self.taken[number]
        if item > self._limit:
            self._on_exhausted(
                f"the feed of {tensors.describe(*results)} ran out after {self._limit} items in one run. Raise "
                "--num-infeeds."
            )
        return [tensors.fake(leaf, self._bound, self._seed, number + 1, item, i) for i, leaf in enumerate(results)]

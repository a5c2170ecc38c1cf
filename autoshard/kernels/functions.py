"""A function that ``splittable`` was given, and the one that ``vmap`` makes of it.

Each takes and returns flat lists of arrays, which may be the whole ones or any shards that its rule allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from autoshard import compat
from autoshard.errors import AutoshardError
from autoshard.kernels.base import divisors, struct
from autoshard.kernels.retracing import is_same
from autoshard.ops import Rule
from autoshard.ops.rules import Factors


class Function:
    """In its rule, a result is a sum over each factor that it lacks."""

    name: str
    rule: Rule
    operands: Sequence[Any]
    results: Sequence[Any]
    obstacle: str | None = None

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        raise NotImplementedError

    def flops(self, counts: Sequence[int]) -> float | None:
        """As the user states them, where each factor is cut into this many parts."""
        raise NotImplementedError

    def derived(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """JAX may transform one call several times, and its traces are then shared."""
        made = vars(self).setdefault("_derived", {})
        return made[key] if key in made else made.setdefault(key, make())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


def cut(types: Sequence[Any], tensors: Sequence[Factors], factor: int, count: int) -> list[Any]:
    """The types of shards, where one factor is cut into ``count`` parts."""
    return [
        struct(x, [n // count if factor in factors else n for n, factors in zip(x.shape, dims)])
        for x, dims in zip(types, tensors)
    ]


class Given(Function):
    """The user's own. It is traced again long after it was called, and under the settings of that call."""

    def __init__(self, name: str, flat: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> None:
        self.name, self.operands = name, operands
        self._flat, self._settings = flat, compat.current_settings()
        self.whole = self._trace(operands)
        self.results = list(map(struct, self.whole.out_avals))
        self._traced = {tuple(x.shape for x in operands): self.whole}

    def follow(self, rule: Rule, stated: Callable[[Sequence[int]], float | None], device_count: int) -> None:
        """Takes on the rule, as far along each factor as the function turns out to take such shards."""
        self.rule, self._stated, sizes = rule, stated, list(rule.sizes)
        for factor, size in enumerate(rule.sizes):
            counts = divisors(math.gcd(size, device_count))[:-1]
            sizes[factor] = next((count for count in counts if self._takes(factor, count)), 1)
            if counts and sizes[factor] == counts[0]:
                sizes[factor] = size
        stuck = [factor for factor, size in enumerate(sizes) if size != rule.sizes[factor]]
        # Within a dimension, what follows a factor can be split only once that is split all the way.
        dims = [dim for tensor in rule.operands + rule.results for dim in tensor]
        hidden = {later for dim in dims for i, factor in enumerate(dim) if factor in stuck for later in dim[i + 1 :]}
        self.rule = rule._replace(sizes=tuple(sizes)).keeping_whole(hidden)

    def _takes(self, factor: int, count: int) -> bool:
        shards = cut(self.operands, self.rule.operands, factor, count)
        try:
            traced = self._traced[tuple(x.shape for x in shards)] = self._trace(shards)
        except Exception as error:
            self.obstacle = self._failure(shards, error)
            return False
        self._check(shards, traced, cut(self.results, self.rule.results, factor, count))
        return True

    def _trace(self, types: Sequence[Any]) -> Any:
        with self._settings():
            return jax.make_jaxpr(lambda *arrays: self._flat(*arrays))(*types)  # JAX would cache a function it has seen

    def _failure(self, shards: Sequence[Any], error: Exception) -> str:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"on shards of shapes {[x.shape for x in shards]} it raises {type(error).__name__} ({cause})"

    def _check(self, shards: Sequence[Any], traced: Any, expected: Sequence[Any]) -> None:
        found, wanted = ([f"{x.dtype}{list(x.shape)}" for x in side] for side in (traced.out_avals, expected))
        if found != wanted:
            raise AutoshardError(
                f"splittable: on shards of shapes {[x.shape for x in shards]}, {self.name} returns {', '.join(found)}, "
                f"but by its rule it would return {', '.join(wanted)}. Take sizes from the arguments, correct the "
                "rule, or name that dimension in whole."
            )

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        shapes = tuple(x.shape for x in arrays)
        if shapes not in self._traced:
            self._traced[shapes] = self._trace_again([struct(x, shape) for x, shape in zip(self.operands, shapes)])
        return list(map(jnp.asarray, jaxpr_as_fun(self._traced[shapes])(*arrays)))

    def _trace_again(self, shards: Sequence[Any]) -> Any:
        try:
            is_unchanged, traced = is_same(self.whole, self._trace(self.operands)), self._trace(shards)
        except Exception as error:
            raise AutoshardError(
                f"splittable: {self.name} cannot be split as planned: {self._failure(shards, error)}. Name the "
                "dimensions that it needs in whole."
            ) from error
        if not is_unchanged:
            raise AutoshardError(
                f"splittable: {self.name} no longer computes what it did when it was called, so it cannot be traced "
                "again on shards. It may read a list, an attribute or a global that has changed since: pass that "
                "value by keyword."
            )
        return traced

    def flops(self, counts: Sequence[int]) -> float | None:
        return self._stated(counts)


class Batched(Function):
    """Over a new first dimension of all results, and of the operands that are ``mapped``. It is the last factor."""

    def __init__(self, function: Function, mapped: Sequence[bool], size: int) -> None:
        self.name, self.obstacle = function.name, function.obstacle
        self._function, self._mapped, self._size = function, mapped, size
        rule, new = function.rule, ((len(function.rule.sizes),),)
        self.operands = [struct(x, (size, *x.shape)) if has else x for x, has in zip(function.operands, mapped)]
        self.results = [struct(x, (size, *x.shape)) for x in function.results]
        operands = tuple(new + dims if has else dims for dims, has in zip(rule.operands, mapped))
        self.rule = Rule((*rule.sizes, size or 1), operands, tuple(new + dims for dims in rule.results), rule.summed)

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        return jax.vmap(self._function, [0 if has else None for has in self._mapped])(*arrays)

    def flops(self, counts: Sequence[int]) -> float | None:
        each = self._function.flops(counts[:-1])
        return each and each * self._size / counts[-1]

"""What the kinds of kernel share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autoshard.hardware import Target
from autoshard.ir import Module
from autoshard.ops import Work
from autoshard.ops.kernel import Kernel, Split

#: Lowers a JAX function on arguments of these types, for the target, and inlines its calls.
Lower = Callable[[Callable[..., Any], Sequence[Any]], Module]


class Equation(Kernel):
    """A kernel that is one primitive, which is bound again on shards."""

    def __init__(self, ctx: Any, params: dict[str, Any], axis_names: Sequence[str] = ()) -> None:
        """``ctx`` is that of the equation's lowering rule."""
        self.primitive, self.operands, self.results, self.params = ctx.primitive, ctx.avals_in, ctx.avals_out, params
        self.platform, self.axis_names = ctx.module_context.platforms[0], axis_names

    def flops(self, split: Split | None) -> float:
        """Of the busiest device."""
        raise NotImplementedError

    def work(self, split: Split | None, target: Target) -> list[Work]:
        return [kernel_work(self, split, self.flops(split))]

    def run(self, split: Split | None, *shards: Any) -> Sequence[Any]:
        return self.primitive.bind(*shards, **self.params)


def shard_types(kernel: Kernel, split: Split | None) -> tuple[list[Any], list[Any]]:
    """The types of the kernel's operands and results on one device."""
    if split is None:
        return list(map(struct, kernel.operands)), list(map(struct, kernel.results))
    operands, results = (
        [struct(x, [n // split.grid.size(axes) for n, axes in zip(x.shape, at.dims)]) for x, at in zip(types, layouts)]
        for types, layouts in zip((kernel.operands, kernel.results), split.strategy[:2])
    )
    return operands, results


def kernel_work(kernel: Kernel, split: Split | None, flops: float) -> Work:
    """A kernel reads and writes each array at least once, and multiplies in the type of its first matrix of floats."""
    operands, results = shard_types(kernel, split)
    moved = sum(x.size * x.dtype.itemsize for x in operands + results)
    dtype = next((x.dtype for x in operands if x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating)), None)
    name = "f32" if dtype is None else "bf16" if dtype == jnp.bfloat16 else f"f{dtype.itemsize * 8}"
    return Work("custom_call", float(moved), float(flops), name)


def struct(like: Any, shape: Iterable[int] | None = None) -> Any:
    """A type that belongs to no mesh."""
    shape = like.shape if shape is None else tuple(shape)
    return jax.ShapeDtypeStruct(shape, like.dtype, weak_type=getattr(like, "weak_type", False))


def divisors(number: int) -> list[int]:
    """Largest first."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)}, reverse=True)

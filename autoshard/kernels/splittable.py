"""``splittable``, and the primitive that stands for its calls while ``parallelize`` traces."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from autoshard.errors import AutoshardError
from autoshard.hardware import Target
from autoshard.ir import Block
from autoshard.kernels.base import Lower, kernel_work, shard_types, struct
from autoshard.kernels.derivatives import Backward, Forward, Tangent
from autoshard.kernels.functions import Batched, Function, Given
from autoshard.kernels.retracing import frozen
from autoshard.kernels.signature import Signature
from autoshard.ops import Work
from autoshard.ops.kernel import Kernel, Split
from autoshard.ops.table import work_in

#: The number of devices that the function being traced is for, or 0. It is part of the keys of JAX's caches.
device_count = jax.make_user_context(0)


def splittable(
    fn: Callable[..., Any], rule: str, *, whole: str | Iterable[str] = "", flops: Callable[..., float] | None = None
) -> Callable[..., Any]:
    """Makes ``fn`` a kernel that ``parallelize`` may split, whatever is inside it. Elsewhere it is just ``fn``.

    It is traced again on each device's shapes, with its derivative.

    Args:
        fn: A function of arrays. Keyword arguments are passed on as they are.
        rule: A name for each dimension of each argument and result. A name that no result has is summed over.
        whole: The names that are never split.
        flops: The forward call's FLOPs, given the size of each name. By default the traced ops are priced.

    Example:
        >>> attend = splittable(flash_attention, "b s h d, b s h d, b s h d -> b s h d", whole="s d")
    """
    if not callable(fn) or not (flops is None or callable(flops)):
        option, value = ("flops", flops) if callable(fn) else ("fn", fn)
        raise AutoshardError(f"splittable: {option} must be a function, but got {value!r}.")
    signature, name = Signature(rule, whole), getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)

    @functools.wraps(fn, updated=())
    def kernel(*args: Any, **kwargs: Any) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        if not device_count.value or mesh.manual_axes or mesh.explicit_axes:
            return fn(*args, **kwargs)
        arrays, tree = jax.tree.flatten(args)
        now = functools.partial(fn, **kwargs)
        types, later = [_type_of(x, name) for x in arrays], frozen(now)
        trees: list[Any] = []

        def flat(*values: Any) -> list[Any]:
            with device_count(0):
                results, result_tree = jax.tree.flatten((later if trees else now)(*tree.unflatten(values)))
            trees.append(result_tree)
            return results

        function = Given(name, flat, types)
        if function.whole.effects:
            return trees[0].unflatten(function(*arrays))
        if any(isinstance(x, jax.core.Tracer) for x in function.whole.consts):
            raise AutoshardError(
                f"splittable: {name} reads a traced array that is not among its positional arguments. Pass it as one, "
                "and give it a place in the rule."
            )
        factors, sizes = signature.match([x.shape for x in types], [x.shape for x in function.results])
        if not all(x.dtype.itemsize > 1 and jnp.issubdtype(x.dtype, jnp.number) for x in function.results):
            factors = factors.keeping_whole(factors.summed)
        stated = functools.partial(_stated_flops, flops, sizes)
        stated([1] * len(sizes))
        function.follow(factors, stated, device_count.value)
        return trees[0].unflatten(call_p.bind(*arrays, function=function))

    return kernel


def _type_of(x: Any, name: str) -> Any:
    try:
        return struct(jax.typeof(x))
    except TypeError:
        raise AutoshardError(f"splittable: {name} got {x!r}, which is not an array. Pass it by keyword.") from None


def _stated_flops(flops: Callable[..., float] | None, whole: dict[str, int], counts: Sequence[int]) -> float | None:
    """``flops`` takes the sizes that it names, or else one mapping of them all."""
    if flops is None:
        return None
    sizes = {name: size // count for (name, size), count in zip(whole.items(), counts)}
    try:
        wanted = inspect.signature(flops).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
            count = flops(**sizes)
        elif len(wanted) == 1 and wanted.keys().isdisjoint(sizes):
            count = flops(sizes)
        else:
            count = flops(**{name: sizes[name] for name in wanted if name in sizes})
    except (TypeError, KeyError) as error:
        raise AutoshardError(f"splittable: flops cannot be called with the sizes {sizes}: {error!r}.") from error
    if not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
        raise AutoshardError(f"splittable: flops must return a number, zero or more, but gave {count!r} for {sizes}.")
    return float(count)


class SplittableCall(Kernel):
    def __init__(self, function: Function, lower: Lower) -> None:
        self._function, self._lower = function, lower
        self._bodies: dict[Any, Block] = {}
        self.name, self.rule = function.name, function.rule
        self.operands, self.results = function.operands, function.results
        self.obstacle = function.obstacle or self.obstacle
        if isinstance(function, Forward):
            self.pair = function
            self.stored = len(function.stored)
        elif isinstance(function, Backward):
            self.pair, self.is_backward = function.forward, True

    def _stated(self, split: Split | None) -> float | None:
        return self._function.flops([split.count(f) if split else 1 for f in range(len(self.rule.sizes))])

    def work(self, split: Split | None, target: Target) -> list[Work]:
        stated = self._stated(split)
        return work_in(self.inside(split), target) if stated is None else [kernel_work(self, split, stated)]

    def estimate(self, split: Split, target: Target) -> list[Work]:
        """Tracing it on the shards of every strategy would take too long."""
        if self._stated(split) is not None:
            return self.work(split, target)
        return [work.times(1 / split.parts) for work in self.work(None, target)]

    def inside(self, split: Split | None) -> Block:
        operands, _ = shard_types(self, split)
        if (key := (tuple(operands), bool(split and split.is_alone))) not in self._bodies:
            self._bodies[key] = self._lower(functools.partial(self.run, split), operands).main
        return self._bodies[key]

    def run(self, split: Split | None, *shards: Any) -> Sequence[Any]:
        function, expected = self._function, shard_types(self, split)[1]
        if isinstance(function, Forward):
            results: Sequence[Any] = function.on_shards(shards, expected[len(function.function.results) :])
        elif isinstance(function, Backward) and not (split and split.is_alone):
            results = function.after_forward(*shards)
        else:
            results = function(*shards)
        if [x.shape for x in results] != [x.shape for x in expected]:
            raise AutoshardError(
                f"splittable: on shards of shapes {[x.shape for x in shards]}, the results of {self.name} do not have "
                "the shapes that its rule gives them. Correct the rule, or name more dimensions in whole."
            )
        return results


def _unpaired(function: Function) -> tuple[Function, list[Any]]:
    """What to transform, and zeros for the residuals that it lacks: a transformed backward call reads none."""
    if not isinstance(function, Forward):
        return function, []
    return function.function, [jnp.zeros(kept.type.shape, kept.type.dtype) for kept in function.stored]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Function) -> tuple[list[Any], list[Any]]:
    function, blanks = _unpaired(function)
    perturbed = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero and t.dtype != jax.dtypes.float0]
    tangent = function.derived(("jvp", *perturbed), lambda: Tangent(Forward(function, perturbed, device_count.value)))
    results = call_p.bind(*primals, function=tangent.forward)
    operands = [*primals, *(results[i] for i in tangent.kept), *(tangents[i] for i in perturbed)]
    moved = dict(zip(tangent.forward.inexact, call_p.bind(*operands, function=tangent) if perturbed else ()))
    results = [*results[: len(function.results)], *blanks]
    return results, [
        moved[i] if i in moved else ad.Zero(jax.typeof(x).to_tangent_aval()) for i, x in enumerate(results)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, function: Function) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if isinstance(function, Tangent):
        places, backward = range(len(operands))[-len(function.forward.perturbed) :], function.transposed
        known = list(operands[: places[0]])
    else:  # the derivative of a linear function is the same everywhere
        places, backward = linear, Backward(Forward(function, linear, 0))  # type: ignore[assignment]
        known = [jnp.zeros(x.aval.shape, x.aval.dtype) if i in linear else x for i, x in enumerate(operands)]
        cotangents = [cotangents[i] for i in backward.forward.inexact]
    gradients = dict(zip(places, call_p.bind(*known, *map(ad.instantiate_zeros, cotangents), function=backward)))
    return [gradients[i] if i in linear else None for i in range(len(operands))]


def _batch(_: Any, operands: Sequence[Any], dims: Sequence[int | None], *, function: Function) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return call_p.bind(*operands, function=function), [None] * len(function.results)
    function, blanks = _unpaired(function)
    mapped, size = [dim is not None for dim in dims], next(x.shape[d] for x, d in zip(operands, dims) if d is not None)
    batched = function.derived(("vmap", size, *mapped), lambda: Batched(function, mapped, size))
    results = call_p.bind(
        *[x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims)], function=batched
    )
    return [*results, *blanks], [0] * len(results) + [None] * len(blanks)


def _whole(*operands: Any, function: Function) -> Sequence[Any]:
    return function(*operands)


call_p = Primitive("splittable")
call_p.multiple_results = True
call_p.def_impl(_whole)
call_p.def_abstract_eval(
    lambda *_, function: [jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in function.results]
)
mlir.register_lowering(call_p, mlir.lower_fun(_whole, multiple_results=True))
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
batching.fancy_primitive_batchers[call_p] = _batch

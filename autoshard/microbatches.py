"""Gradients accumulated over microbatches."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autoshard.errors import AutoshardError
from autoshard.ops.rules import MOST_GAIN

_AUX_MODES = ("stack", "concat", "mean", "sum")


def value_and_grad(
    loss: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] = 1,
    key_argnums: int | Sequence[int] = (),
    aux: Any = "stack",
    weight: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """``jax.value_and_grad``, averaged over slices of the batch's leading dimension.

    Microbatch ``i`` of ``k`` holds rows ``i, i + k, ...``, so a batch that is split over devices stays where it is.
    Sums are kept in at least float32. Under ``parallelize`` the gradients are reduced across devices once per step.

    Args:
        loss, argnums, has_aux: As in ``jax.value_and_grad``. The loss should be a mean over its batch.
        microbatches: The number of slices. It must divide the leading dimension of every leaf of the batch.
        batch_argnums: The arguments to slice.
        key_argnums: Arguments that hold random keys. Microbatch ``i`` gets ``jax.random.fold_in(key, i)``.
        aux: How to join the auxiliary outputs: "stack" on a new leading dimension, "concat" in the batch's order,
            "mean" or "sum". A tree prefix of these treats parts differently.
        weight: Maps a microbatch (the batch arguments, in order) to its weight in the mean: for a loss that is a mean
            over unmasked tokens, their count. A microbatch of weight zero is left out.

    Example:
        >>> loss, grads = autoshard.value_and_grad(loss_fn, microbatches=8)(params, batch)
    """
    if not isinstance(microbatches, numbers.Integral) or isinstance(microbatches, bool) or microbatches < 1:
        raise AutoshardError(f"microbatches must be a positive whole number, but got {microbatches!r}.")
    for mode in jax.tree.leaves(aux, is_leaf=lambda x: x is None):
        if not isinstance(mode, str) or mode not in _AUX_MODES:
            raise AutoshardError(f"aux must be one of {_AUX_MODES}, or a tree of them, but got {mode!r}.")
    if weight is not None and not callable(weight):
        raise AutoshardError(f"weight must be a function from a microbatch to a number, but got {weight!r}.")
    count = int(microbatches)

    @functools.wraps(loss)
    def accumulate(*args: Any, **kwargs: Any) -> Any:
        wanted = _positions("argnums", argnums, len(args))
        batches = _positions("batch_argnums", batch_argnums, len(args))
        keys = _positions("key_argnums", key_argnums, len(args))
        if not batches or set(batches) & set(keys):
            raise AutoshardError("batch_argnums must name at least one argument, and none that key_argnums names.")
        slices = dict(zip(batches, _deal(args, batches, count)))

        @jax.jit  # traced once, for its shapes and for the loop
        def one(index: Any, microbatch: dict[int, Any]) -> tuple[Any, Any, Any, Any]:
            inputs = [microbatch.get(i, x) for i, x in enumerate(args)]
            for i in keys:
                inputs[i] = jax.tree.map_with_path(functools.partial(_fold_in, index, i), args[i])
            share = None if weight is None else _checked_weight(weight(*(microbatch[i] for i in batches)))
            value, grads = _differentiated(loss, wanted, has_aux, share)(*inputs, **kwargs)
            return share, *(value if has_aux else (value, None)), grads

        steps = (jnp.arange(count, dtype=jnp.int32), slices)
        _, *shapes = _first(lambda step: one(*step), steps)
        per_row = ["rows" if i in batches else "mean" for i in wanted]
        modes = ("mean", _spread(aux, shapes[1]), tuple(map(_spread, per_row, shapes[2])))
        value, extra, grads = _loop(one, steps, tuple(shapes), modes)
        return (value, extra) if has_aux else value, grads[0] if isinstance(argnums, numbers.Integral) else grads

    return accumulate


def grad(
    loss: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] = 1,
    key_argnums: int | Sequence[int] = (),
    aux: Any = "stack",
    weight: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """``jax.grad``, averaged over microbatches. The arguments are those of ``value_and_grad``."""
    options = {"batch_argnums": batch_argnums, "key_argnums": key_argnums, "aux": aux, "weight": weight}
    both = value_and_grad(loss, argnums, has_aux, microbatches=microbatches, **options)

    @functools.wraps(loss)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def _bounded(share: Any) -> Any:
    """The part of a weight that scales gradients. Their reduction is only put off past a factor with a known bound."""
    return jax.lax.clamp(*(jnp.asarray(x, share.dtype) for x in (-MOST_GAIN, share, MOST_GAIN)))


def _differentiated(loss: Callable[..., Any], wanted: Sequence[int], has_aux: bool, share: Any) -> Callable[..., Any]:
    """The rest of the weight, which is 1 for all but a huge one, goes into the gradients at their source."""
    if share is None:
        return jax.value_and_grad(loss, wanted, has_aux)

    def scaled(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        outputs = loss(*args, **kwargs)
        value = jnp.asarray(outputs[0] if has_aux else outputs)
        return value * jnp.maximum(abs(share) / MOST_GAIN, 1).astype(value.dtype), outputs

    return lambda *args, **kwargs: jax.grad(scaled, wanted, has_aux=True)(*args, **kwargs)[::-1]


def _loop(one: Callable[..., Any], steps: Any, shapes: Any, modes: Any) -> Any:
    """Runs ``one`` on each row of ``steps``, and joins each leaf of its outputs as ``modes`` says.

    The mode "rows" is for the gradient of the batch itself: scaled as a mean is, and joined as "concat" is.
    """
    structs, tree = jax.tree.flatten(shapes)
    kinds = tree.flatten_up_to(modes)
    summed = [i for i, kind in enumerate(kinds) if kind in ("mean", "sum")]
    listed = [i for i, kind in enumerate(kinds) if kind not in ("mean", "sum")]
    first_gradient = len(jax.tree.leaves(shapes[:-1]))

    def terms_of(step: Any) -> Any:
        share, *outputs = one(*step)
        terms = jax.tree.leaves(outputs)
        for i, kind in enumerate(kinds):
            if kind in ("mean", "sum", "rows"):
                terms[i] = terms[i].astype(_sum_type(structs[i].dtype, kind))
            if kind in ("mean", "rows") and share is not None:  # a mean over nothing is NaN, and zero times NaN too
                factor = share if i < first_gradient else _bounded(share)
                terms[i] = jnp.where(share != 0, terms[i] * factor.astype(terms[i].dtype), 0)
        share = jnp.ones((), _sum_type(float, "mean")) if share is None else share
        return [share, *(terms[i] for i in summed)], [terms[i] for i in listed]

    def body(sums: Any, step: Any) -> Any:
        terms, rows = terms_of(step)
        return list(map(jax.lax.add, sums, terms)), rows

    # Zeros of the terms' own types, which hold their explicit shardings and the shard_map axes that they vary on.
    zeros = list(map(jnp.zeros_like, _first(terms_of, steps)[0]))
    (total, *sums), lists = jax.lax.scan(body, zeros, steps)
    joined = dict(zip(summed + listed, sums + lists))
    return jax.tree.unflatten(tree, [_finish(joined[i], kinds[i], structs[i].dtype, total) for i in range(len(kinds))])


def _first(fn: Callable[[Any], Any], steps: Any) -> Any:
    """The shapes of ``fn``'s result on one row of ``steps``."""
    return jax.eval_shape(lambda: fn(jax.tree.map(lambda x: x[0], steps)))


def _fold_in(index: Any, position: int, path: Any, key: Any) -> Any:
    try:
        return jax.random.fold_in(key, index)
    except (TypeError, ValueError) as error:
        raise AutoshardError(
            f"args[{position}]{jax.tree_util.keystr(path)} is not one random key ({error}). key_argnums should name "
            "only arguments whose leaves come from jax.random.key."
        ) from None


def _finish(x: Any, kind: str, dtype: Any, total: Any) -> Any:
    if kind in ("concat", "rows"):
        if x.ndim < 2:
            raise AutoshardError('aux="concat" needs outputs with a leading batch dimension. Use "stack" for a scalar.')
        x = jnp.swapaxes(x, 0, 1).reshape(x.shape[0] * x.shape[1], *x.shape[2:])
    if kind in ("mean", "rows"):
        x = x / total.astype(x.dtype)
    return x.astype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else x


def _sum_type(dtype: Any, kind: str) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype if dtype.itemsize >= 4 else jnp.float32
    return jnp.float32 if kind != "sum" else dtype if dtype.itemsize >= 4 else jnp.int32


def _deal(args: Sequence[Any], batches: Sequence[int], count: int) -> list[Any]:
    """Each batch argument with a new leading dimension for the microbatch."""

    def deal(position: int, path: Any, x: Any) -> Any:
        shape = jnp.shape(x)
        if not shape or shape[0] % count:
            found = f"has {shape[0]} rows, which microbatches={count} does not divide" if shape else "is a scalar"
            raise AutoshardError(
                f"the batch's leaf args[{position}]{jax.tree_util.keystr(path)} {found}. Every leaf of batch_argnums "
                f"needs a leading dimension that is a multiple of {count}."
            )
        return jnp.swapaxes(jnp.reshape(x, (shape[0] // count, count, *shape[1:])), 0, 1)

    return [jax.tree.map_with_path(functools.partial(deal, i), args[i]) for i in batches]


def _positions(option: str, value: Any, count: int) -> tuple[int, ...]:
    positions = tuple(value) if isinstance(value, (tuple, list, range)) else (value,)
    if not all(isinstance(i, numbers.Integral) and -count <= int(i) < count for i in positions):
        raise AutoshardError(f"{option}={value!r}, but the loss was called with {count} positional arguments.")
    return tuple(int(i) % count for i in positions)


def _spread(prefix: Any, tree: Any) -> Any:
    try:
        return jax.tree.map(lambda mode, part: jax.tree.map(lambda _: mode, part), prefix, tree)
    except ValueError as error:
        raise AutoshardError(f"aux is not a tree prefix of the loss's auxiliary output: {error}") from None


def _checked_weight(share: Any) -> Any:
    if jnp.ndim(share) != 0:
        raise AutoshardError(f"weight must return one number per microbatch, but returned shape {jnp.shape(share)}.")
    return jnp.asarray(share).astype(_sum_type(float, "mean"))

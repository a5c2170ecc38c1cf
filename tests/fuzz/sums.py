"""Accumulators whose terms cancel across devices, in any float type, judged against float64.

A device's term is a small whole number, times a power of two, and so exact in 16 bits. Its total over the trips is not.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROWS = 24
_TERMS = {
    "dot": lambda x, w, at: x.T @ w,
    "sum": lambda x, w, at: lax.reduce_sum(x, (0,))[:, None] * jnp.ones(w.shape[1], x.dtype),
    "scatter": lambda x, w, at: jnp.zeros((w.shape[1], x.shape[1]), x.dtype).at[at].add(x).T,
    "convolution": lambda x, w, at: lax.conv(x.T[:, :, None], w.T[:, :, None], (1,), "VALID")[:, :, 0],
    "gradient": lambda x, w, at: jax.grad(lambda k: (x @ k * w).sum())(jnp.ones((x.shape[1], w.shape[1]), x.dtype)),
}


def random_sums(seed, dtype):
    """Returns ``(fn, args)``. ``fn`` computes in the type of its arguments."""
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    form = rng.choice(["scan", "scan", "while", "nested", "unrolled", "stacked", "once"])
    trips = {"unrolled": 6, "once": 1}.get(form, rng.choice([24, 60]))
    shape = (rng.choice([1, 3, 4, 6]), rng.choice([1, 2, 5, 8]))
    unit = 2.0**13 if dtype == jnp.float16 and form == "once" else 1.0  # a device's term then overflows
    signs = np.repeat([1, -1], ROWS // 2)[:, None]
    xs = signs * (2 + (generator.random((trips, ROWS, shape[0])) < 0.03)) * unit
    odd = rng.choice([1.0, 1.0, 0.0, np.inf])
    scales = np.where(np.arange(trips) == trips // 2, odd, generator.choice([0.5, 1, 2], trips))
    terms = rng.choices(list(_TERMS), k=rng.randint(1, 2))
    if unit > 1:  # which one device's own scatter or reduction would do too
        terms = [rng.choice(["dot", "convolution"])]
    scaling = rng.choice(["none"] * 3 + ["times", "over", "clipped", 0.125, -0.1, 3.0])
    decay, in_float32 = rng.choice([1, 1, 1, 1, 0.5, 1.25, -1]), rng.random() < 0.3

    def fn(xs, w, at, scales, start):
        kept = jnp.promote_types(xs.dtype, "float32") if in_float32 else xs.dtype

        def term(x, scale):
            total = functools.reduce(lax.add, [_TERMS[name](x, w, at) for name in terms]).astype(kept)
            if not isinstance(scaling, str):
                return total * np.array(scaling, dtype).astype(kept)
            scale = scale.astype(kept)
            factors = {"none": 1, "times": scale, "clipped": jnp.clip(scale, -2, 2)}
            return total / scale if scaling == "over" else total * factors[scaling]

        def add(total, step):
            return total * decay + term(*step), None

        start, steps = start.astype(kept), (xs, scales)
        match form:
            case "scan":
                return lax.scan(add, start, steps)[0]
            case "while":
                return lax.fori_loop(0, trips + 0 * at[0], lambda i, a: add(a, (xs[i], scales[i]))[0], start)
            case "nested":
                steps = jax.tree.map(lambda x: x.reshape(3, -1, *x.shape[1:]), steps)
                return lax.scan(lambda total, inner: (lax.scan(add, total, inner)[0], None), start, steps)[0]
            case "stacked":
                return start + lax.map(lambda step: term(*step), steps).sum(0)
        return functools.reduce(lambda total, i: add(total, (xs[i], scales[i]))[0], range(trips), start)

    at = np.tile(generator.integers(0, shape[1], ROWS // 2, np.int32), 2)
    start = generator.integers(-2, 3, shape) * rng.randint(0, 1)
    args = [xs, np.ones((ROWS, shape[1])), at, scales, start]
    return fn, [x if x is at else x.astype(dtype) for x in args]


def check_accuracy(got, fn, args):
    """As near to float64 as ``jax.jit`` is, give or take a last bit, and the rounding of a reordered float32 sum."""
    with jax.enable_x64():
        truth = np.asarray(jax.jit(fn)(*(x if x.dtype == np.int32 else x.astype(float) for x in args)))
    ours, theirs = np.asarray(got, float), np.asarray(jax.jit(fn)(*args), float)
    overflows = ~np.isfinite(truth) | ~np.isfinite(theirs)
    is_like_either = [(ours == other) | (np.isnan(ours) & np.isnan(other)) for other in (truth, theirs)]
    assert (is_like_either[0] | is_like_either[1] | np.isclose(ours, truth, 0.02))[overflows].all(), (ours, theirs)
    ours, theirs, truth = (x[~overflows] for x in (ours, theirs, truth))
    reordering = float(jnp.finfo(jnp.promote_types(got.dtype, "float32")).eps) * np.abs(args[0].astype(float)).sum()
    slack = 2 * float(jnp.finfo(args[0].dtype).eps) * np.abs(truth).max(initial=0) + reordering
    assert np.abs(ours - truth).max(initial=0) <= 2 * np.abs(theirs - truth).max(initial=0) + slack, (ours, truth)

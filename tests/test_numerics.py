"""What splitting may not change: the right value for each way in which it could."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import autoshard
from tests.fuzz.moves import bits_of
from tests.harness import assert_same, check, check_random_plans, counts, eager_mesh

ALL, BACKWARDS = ("x", "y"), ("y", "x")


def run(fn, *args, pins, out=None, mesh=None):
    step = autoshard.parallelize(fn, mesh or eager_mesh(2, 4), in_shardings=pins, out_shardings=out)
    return step(*args), step.plan(*args)


def cancelling(trips, dtype, size=31):
    """Devices' terms are about ``size`` and its negative, and each trip's sum is 1. Zeros make it dear to move."""
    xs = np.zeros((trips, 8 * 32, 64))
    xs[:, ::32] = np.repeat([size, -size], 4)[:, None]
    xs[:, 0] += 1
    return xs.astype(dtype)


def deferring_mesh():
    return eager_mesh(2, 4, bandwidth=1e7, latency=1e-5)


def total_of(x):
    return lax.reduce_sum(x, (0,))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_accumulator_is_reduced_once_and_in_float32(dtype):
    def fn(xs):
        return lax.scan(lambda a, x: (a + total_of(x), None), jnp.zeros(64, dtype), xs)[0]

    got, plan = run(
        fn,
        cancelling(200, dtype, 400 if dtype == jnp.float16 else 31),
        pins=P(None, ALL),
        mesh=deferring_mesh(),
    )
    assert_same(got, np.full(64, 200, dtype), rtol=0, atol=0)
    assert sum(counts(plan).values()) <= 2 and "all-to-all" not in counts(plan)


def test_so_is_an_unrolled_one():
    def fn(xs):
        return functools.reduce(lax.add, map(total_of, xs))

    got, plan = run(fn, cancelling(21, jnp.bfloat16), pins=P(None, ALL), mesh=deferring_mesh())
    assert_same(got, np.full(64, 21, jnp.bfloat16), rtol=0, atol=0)
    assert sum(counts(plan).values()) <= 2 and "all-to-all" not in counts(plan)


@pytest.mark.parametrize("grow", [lambda a: a * 1.1, lambda a: a / 0.9, lambda a: jnp.tile(a, (2, 1)).sum(0) * 0.55])
def test_an_accumulator_that_grows_is_not_deferred(grow):
    xs = cancelling(200, np.float32, size=1)
    xs[:, 0] -= 1

    def fn(xs):
        return lax.scan(lambda a, x: (grow(a) + total_of(x), None), jnp.full(64, 1e-6), xs)[0]

    assert_same(run(fn, xs, pins=P(None, ALL), mesh=deferring_mesh())[0], jax.jit(fn)(xs))


@pytest.mark.parametrize(
    ("scale", "odd", "want", "is_deferred"),
    [
        (lambda t, s: t / s, 0, np.inf, False),
        (lambda t, s: t * s, np.inf, np.inf, False),
        (lambda t, s: t * 1e37, 1, 3e37, False),
        (lambda t, s: t / jnp.maximum(s, 1), 0, 3, True),
        (lambda t, s: t * jnp.clip(s, 0, 8), np.inf, 10, True),
        (lambda t, s: t * s.astype(int), 5, 7, True),
    ],
)
def test_terms_are_scaled_only_by_what_has_a_bound(scale, odd, want, is_deferred):
    def fn(xs, scales):
        return lax.scan(lambda a, x: (a + scale(total_of(x[0]), x[1]), None), jnp.zeros(64), (xs, scales))[0]

    args = cancelling(3, np.float32), np.float32([1, odd, 1])
    got, plan = run(fn, *args, pins=(P(None, ALL), P()), mesh=deferring_mesh())
    assert_same(got, np.full(64, want, np.float32))
    assert ("deferred" in str(plan.explain())) == is_deferred


def test_float64_terms_are_not_narrowed():
    def fn(xs):
        return lax.scan(lambda a, x: (a + total_of(x).astype(a.dtype), None), jnp.zeros(64, np.float32), xs)[0]

    with jax.enable_x64():
        got, _ = run(fn, cancelling(20, np.float64, size=1e12), pins=P(None, ALL), mesh=deferring_mesh())
    assert got.tolist() == [20] * 64


def test_a_huge_microbatch_weight_still_counts():
    batch = np.float32([1, 1e12])
    both = autoshard.value_and_grad(lambda w, x: (w * jnp.log10(x)).mean(), microbatches=2, weight=jnp.sum)
    assert_same(jax.jit(both)(2.0, batch * np.float32([1e12, 3])), (jnp.float32(24.7157), jnp.float32(12.3578)))


@pytest.mark.parametrize(
    "contract", [lambda x, w: x.T @ w, lambda x, w: lax.conv(x.T[..., None], w.T[..., None], [1], "VALID")[..., 0]]
)
def test_float16_terms_do_not_overflow(contract):
    x, w = cancelling(1, np.float16, size=1024)[0], np.full((256, 64), 128, np.float16)
    got, _ = run(contract, x, w, pins=P(ALL), out=P(), mesh=eager_mesh(2, 4, flops=1e4))
    assert_same(got, np.full((64, 64), 128, np.float16))
    check_random_plans(contract, x, w)


def first_max(x):
    def pick(a, b):
        return tuple(lax.select(a[0] >= b[0], *pair) for pair in zip(a, b))

    places = np.arange(x.size, dtype=np.int32).reshape(x.shape)
    return lax.reduce((x, places), (np.float32(-np.inf), 0), pick, range(x.ndim))[1]


@pytest.mark.parametrize(("fn", "mark"), [(jnp.argmax, np.nan), (jnp.argmin, np.nan), (first_max, 1)])
def test_the_first_of_equals_is_found_whatever_the_order_of_the_axes(fn, mark):
    x = np.zeros(1024, np.float32)
    x[[128, 256]] = mark
    assert run(lambda x: fn(x), x, pins=P(BACKWARDS))[0] == 128


def test_so_it_is_over_several_dimensions():
    x = np.zeros((64, 64), np.float32)
    x[0, 63] = x[1, 0] = 1
    assert run(first_max, x, pins=P(None, ALL))[0] == 63


@pytest.mark.parametrize(
    ("how", "start", "want"), [(lax.min, 1, 1), (lax.max, 5, 5), (lax.add, 2, 8), (lax.mul, 2, 18)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_initial_value_counts_once(how, start, want, dtype):
    def fn(x):
        return lax.reduce(x, dtype(start), how, (1,))

    for out in (P("x"), P()):
        got, _ = run(fn, np.full((2, 2), 3, dtype), pins=P(None, "x"), out=out, mesh=eager_mesh(2))
        assert got.tolist() == [want] * 2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_split_lookup_changes_no_bit(dtype):
    unsigned, sign = f"u{np.dtype(dtype).itemsize}", 1 << 8 * np.dtype(dtype).itemsize - 1
    table = np.resize(np.array([sign, 1, sign - 3, 2 * sign - 2, 0], unsigned), (512, 7))
    rows = np.array([0, 511, 100, 300])
    got, plan = run(lambda t, i: t.at[i].get(mode="clip"), table.view(dtype), rows, pins=(P(ALL), P()), out=P())
    np.testing.assert_array_equal(bits_of(got), table[rows])
    assert "all-reduce" in counts(plan) or "reduce-scatter" in counts(plan)


def test_nor_does_one_in_a_composite():
    look_up = lax.composite(lambda table, rows: table.at[rows].get(mode="clip"), "test.look_up")
    got, _ = run(look_up, np.full((512, 7), -0.0, np.float32), np.array([0, 511]), pins=(P(ALL), P()), out=P())
    assert np.signbit(got).all()


def test_data_beside_a_sum_is_not_added_to():
    def fn(buffer, xs):
        return lax.fori_loop(0, 3, lambda i, b: lax.dynamic_update_index_in_dim(b, total_of(xs[i]), i, 0), buffer)

    buffer, mesh = np.full((4, 64), -0.0, np.float32), deferring_mesh()
    got, _ = run(fn, buffer, cancelling(3, np.float32), pins=(P(), P(None, ALL)), mesh=mesh)
    assert (got[:3] == 1).all() and np.signbit(got[3]).all()


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(("dilation", "padding"), [(1, (1, 1)), (2, (2, 1))])
def test_an_infinite_weight_meets_padding_as_on_one_device(in_loop, dilation, padding):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, [1], [padding], [dilation])

    def fn(xs, w):
        return lax.map(lambda x: convolve(x, w), xs) if in_loop else convolve(xs[0], w)

    args = np.ones((2, 1, 1, 64), np.float32), np.float32([[[np.inf, 1, np.inf]]])
    assert "collective-permute" in counts(
        check(fn, *args, mesh=eager_mesh(4), in_shardings=(P(None, None, None, "x"), P()))
    )


def test_arguments_may_all_be_empty():
    empties = np.zeros((8, 0), np.float32), np.zeros((0, 8), np.float32)
    check(jnp.matmul, *empties)
    check(lambda a, b, unused, keys: (a @ b, a, keys), *empties, 1.0, jax.random.split(jax.random.key(0), 0))

"""Every kind of op gives one device's numbers under whichever strategies are drawn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoshard
from autoshard.ir import mlir
from autoshard.spmd import quirks
from tests.harness import assert_collectives_as_planned, assert_same, check, eager_mesh, normal, random_plans


def conv(strides=(1, 1), padding="SAME", **options):
    def apply(x, k):
        return lax.conv_general_dilated(x, k, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)

    return with_gradients(apply)


def with_gradients(fn):
    def both(*args):
        out, pull = jax.vjp(fn, *args)
        return out, pull(jnp.cos(out))

    return both


def ids(high, *shape, low=0, dtype=np.int32):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def lookup(mode):
    return lambda table, i: with_gradients(lambda t: t.at[i].get(mode=mode))(table)


def spd(*shape):
    m = normal(*shape, scale=0.3)
    return m @ m.swapaxes(-1, -2) + np.eye(shape[-1], dtype=np.float32)


def with_nan(x):
    x[3, 5] = np.nan
    return x


IMAGE, KERNEL = normal(2, 24, 12, 4), normal(3, 3, 4, 6, scale=0.2)
CUBE = normal(12, 24, 6)
CASES = {
    "dot": (lambda a, b: jnp.einsum("bik,bkj->bij", a, b), normal(6, 12, 24), normal(6, 24, 8)),
    "integer dot": (jnp.dot, ids(9, 12, 24), ids(9, 24, 8)),
    "boolean dot": (jnp.dot, ids(9, 12, 24) > 7, ids(9, 24, 8) > 7),
    "complex dot": (lambda a, b: (a + 1j) @ (b * 1j), normal(12, 24), normal(24, 8)),
    "conv": (conv(), IMAGE, KERNEL),
    "strided conv": (conv((2, 2)), IMAGE, KERNEL),
    "dilated conv": (conv(rhs_dilation=(2, 3)), IMAGE, KERNEL),
    "causal conv": (conv(padding=((2, 0), (-1, 3))), IMAGE, KERNEL),
    "valid conv": (conv(padding="VALID"), IMAGE, KERNEL),
    "patch conv": (conv((3, 3), "VALID"), IMAGE, KERNEL),
    "transposed conv": (conv(padding=((2, 1), (1, 2)), lhs_dilation=(2, 2)), IMAGE, KERNEL),
    "grouped conv": (conv(feature_group_count=2), IMAGE, normal(3, 3, 2, 12, scale=0.2)),
    "depthwise conv": (conv(feature_group_count=4), IMAGE, normal(3, 3, 1, 8, scale=0.2)),
    "pooling": (
        with_gradients(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME")),
        CUBE,
    ),
    "reshape": (lambda x: (x.reshape(24, 72), x.reshape(2, 6, 144), x.reshape(-1), x.reshape(8, 27, 8)), CUBE),
    "reductions": (lambda x: (x.sum((0, 2)), x.max(1), x.min(), (x > 0).any(0), (1 + x / 99).prod(1)), CUBE),
    "sum from one": (lambda x: lax.reduce(x, 0.0, lax.add, (0,)) + jnp.sum(x, 0, initial=1.0), CUBE),
    "maximum with nan": (lambda x: (x.max(0), x.min(1), jnp.argmax(x, 0)), with_nan(normal(24, 24))),
    "argmax with ties": (lambda x: (jnp.argmax(x, 0), jnp.argmin(x, 1), x.max(0)), ids(3, 24, 24)),
    "cumulative": (lambda x: (jnp.cumsum(x, 1), lax.cummax(x, 0)), CUBE),
    "lookup": (lookup("clip"), normal(24, 12), ids(30, 6, 8, low=-30)),
    "lookup with fill": (lambda t, i: t.at[i].get(mode="fill", fill_value=7), normal(24, 12), ids(30, 24, low=-30)),
    "narrow indices": (lookup("clip"), normal(240, 12), ids(250, 24, dtype=np.uint8)),
    "two indices": (lambda x, i, j: with_gradients(lambda x: x[i, j])(x), CUBE, ids(12, 24), ids(24, 24)),
    "take along": (lambda x, i: with_gradients(lambda x: jnp.take_along_axis(x, i, 1))(x), CUBE, ids(24, 12, 8, 6)),
    "windows": (lambda x, i: jax.vmap(lambda k: lax.dynamic_slice(x, (k, 0, 1), (3, 24, 2)))(i), CUBE, ids(14, 24)),
    "scatters": (
        lambda x, i, u: (x.at[i].add(u, mode="drop"), x.at[i].max(u), x.at[jnp.arange(24)[::-2]].set(u)),
        normal(24, 8),
        ids(30, 12),
        normal(12, 8),
    ),
    "slices": (
        lambda x, i: (
            x[2:8, :, ::2],
            lax.dynamic_slice_in_dim(x, i, 6, 1),
            lax.dynamic_update_slice(x, x[:6] * 2, (i, i, 0)),
        ),
        CUBE,
        np.int32(3),
    ),
    "shifts": (
        lambda x: (lax.pad(x, 1.0, ((1, -1, 0), (0, 0, 0), (0, 1, 1))), x[:, ::-1], jnp.concatenate([x, -x], 1)),
        CUBE,
    ),
    "sort": (lambda x: (jnp.sort(x, 1), jnp.argsort(x, 0), lax.top_k(x, 2), lax.approx_max_k(x, 2)), CUBE),
    "fft": (lambda x: (jnp.fft.rfft(x), jnp.fft.ifft2(x), jnp.fft.irfft(x)), CUBE),
    "linear algebra": (
        lambda a, b: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a), True), b),
        spd(6, 4, 4, 4),
        normal(6, 4, 4, 8),
    ),
    "iota": (lambda x: (x + jnp.arange(6), x * jnp.tri(24, 6), lax.broadcasted_iota(jnp.int8, x.shape, 1)), CUBE),
    "constants": (lambda x: x + normal(24, 6, seed=1) + normal(12, 24, 6, seed=2), CUBE),
    "bitcasts": (lambda x: (lax.bitcast_convert_type(x, jnp.uint8), x.view(jnp.int32)), CUBE),
    "narrow types": (
        lambda x: [x.astype(t).T for t in (jnp.int2, jnp.int4, jnp.float8_e4m3fn, jnp.bfloat16, bool)],
        CUBE,
    ),
    "rbg": (lambda key: jax.random.uniform(key, (24, 12)), jax.random.key(0, impl="rbg")),
    "linear chain": (
        lambda a, b: jnp.pad((a @ b).T * 2 - (b.T @ a.T)[::-1], 2).reshape(-1, 4)[3:].sum(1),
        normal(12, 24),
        normal(24, 8),
    ),
    "branches": (
        lambda a, b, i: lax.switch(i, [lambda: a @ b, lambda: jnp.tanh(a) @ b + b[0], lambda: a[:, :8]]),
        normal(12, 24),
        normal(24, 8),
        np.int32(1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_any_strategy_gives_the_same_numbers(name, thorough):
    """Each copy of the case draws strategies of its own, and all are compiled together."""
    fn, *args = CASES[name]
    want = jax.jit(fn)(*args)
    seed = list(CASES).index(name)
    meshes = [(2, 3), (2, 2, 2), (4, 2)]
    for shape in meshes if thorough else [meshes[seed % 3]]:
        with random_plans(seed):
            step = autoshard.parallelize(lambda copies: [fn(*copy) for copy in copies], eager_mesh(*shape))
            for got in step([args] * (12 if thorough else 2)):
                assert_same(got, want, atol=1e-3)


@pytest.mark.parametrize("strides", [(1, 1), (2, 2)])
def test_a_lone_image_is_split_with_halos(strides):
    args = normal(1, 64, 64, 1), normal(3, 3, 1, 1)
    step = autoshard.parallelize(conv(strides), eager_mesh(2, 4))
    assert_same(step(*args), jax.jit(conv(strides))(*args), atol=1e-3)
    audit = assert_collectives_as_planned(step, *args)
    assert audit.compiled.counts["collective-permute"] >= 2
    assert "all-gather" not in audit.compiled.counts


@pytest.mark.parametrize(
    ("dtype", "width"), [("int2", 24), ("int4", 24), ("int4", 32), ("float4_e2m1fn", 32), ("float8_e3m4", 24)]
)
def test_narrow_elements_survive_each_collective_as_a_gpu_sends_them(dtype, width, monkeypatch):
    if dtype != "int2":
        monkeypatch.setitem(quirks._BY_PLATFORM, "cpu", quirks._BY_PLATFORM["cuda"])
    x, specs = ids(2, 24, width, low=-2).astype(dtype), [jax.P(), jax.P(None, ("x", "y")), jax.P(("y", "x"))]
    step = autoshard.parallelize(
        lambda x: [x] * 3, eager_mesh(2, 4), in_shardings=jax.P(("x", "y")), out_shardings=specs
    )
    assert_same(step(x), [x] * 3)


@pytest.mark.parametrize("shape", [(3, 240), (240,)])
def test_top_k_along_a_split_dimension_sends_only_candidates(shape):
    x, spec = ids(40, *shape).astype(np.float32), jax.P(*[None] * (len(shape) - 1), ("y", "x"))
    x[..., 77] = np.nan
    plan = check(lambda x: lax.top_k(x, 9), x, mesh=eager_mesh(2, 4, memory_bandwidth=1e15), in_shardings=spec)
    assert plan.bytes_sent <= 2 * 7 * x[..., :9].nbytes < 7 / 8 * x.nbytes


def test_cumulative_ops_as_lowered_for_gpus_are_split():
    step = autoshard.parallelize(
        lambda x: jnp.cumsum(x, 1), eager_mesh(2, 3, platform="cuda"), in_shardings=jax.P("x", None, "y")
    )
    plan = step.plan(CUBE)
    assert (plan.notes, plan.bytes_sent) == ((), 0)
    assert mlir.parse(mlir.write(plan.search.partitioned.module)).operation.verify()


def test_less_common_elementwise_functions_are_split():
    names = "exp2 log2 expm1 log1p cbrt tan arcsinh arctan square rint".split()  # noqa: SIM905
    assert not check(lambda x: [getattr(jnp, name)(x) for name in names], 0.1 + abs(CUBE) / 9).notes


def test_a_start_out_of_range_is_clamped_before_the_slice_is_cut():
    def window(x, start):
        return lax.dynamic_slice_in_dim(x, start, 8)

    def fn(x, start, starts):
        return window(x, start), jax.vmap(window, (None, 0))(x, starts)

    ins, outs = (jax.P(), jax.P(), jax.P("x")), (jax.P("y"), jax.P("x", "y"))
    check(fn, normal(24, 3), 20, np.array([30, 18]), in_shardings=ins, out_shardings=outs)


def test_complex_sums_are_scattered_as_a_tpu_can(monkeypatch):
    monkeypatch.setitem(quirks._BY_PLATFORM, "cpu", quirks._BY_PLATFORM["tpu"])
    x, axes = normal(64, 3, 16) * (1 + 2j), ("y", "x")
    mesh = eager_mesh(2, 4, memory_bandwidth=1e15)
    plan = check(lambda x: x.sum(0), x, mesh=mesh, in_shardings=jax.P(axes), out_shardings=jax.P(None, axes))
    assert {c.kind for c in plan.collectives} == {"all-to-all"} and plan.bytes_sent < 2 * x[0].nbytes

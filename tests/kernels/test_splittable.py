import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoshard
from autoshard import AutoshardError, splittable
from tests.harness import assert_same, check, check_random_plans, device_ops, eager_mesh, kernel_shapes, normal, struct

pytestmark = pytest.mark.filterwarnings("ignore:.*runs replicated")
RULE = "b s h d, b s h d, b s h d -> b s h d"
Q, X, W = normal(2, 8, 4, 4), normal(8, 16), normal(16, 24, scale=0.3)
attend = splittable(functools.partial(jax.nn.dot_product_attention, is_causal=True), RULE, whole="s d")
layer = splittable(lambda x, w: jnp.tanh(jnp.sin(x) @ w), "b i, i j -> b j", whole="i")
product = splittable(lambda x, w: jnp.sin(x) @ jnp.cos(w), "b i, i j -> b j")


def loss(x, w, kernel=layer):
    return jnp.sum(kernel(x, w) ** 2)


def on_host(fn, like, *args):
    return jax.pure_callback(fn, jax.ShapeDtypeStruct(like.shape, like.dtype), *args)


def opaque_square(log):
    """Neither pass can be seen into, and the residual is a flat array that only its maker can read."""

    def forward(x):
        log.append(x.shape)
        return on_host(np.square, x, x), on_host(lambda x: 2 * np.asarray(x).T.ravel(), x.ravel(), x)

    square = jax.custom_vjp(lambda x: forward(x)[0])
    square.defvjp(forward, lambda kept, g: (g * kept.reshape(g.shape[::-1]).T,))
    return splittable(square, "a b -> a b")


def test_outside_parallelize_it_is_the_function():
    plain = jax.make_jaxpr(jax.grad(loss))(X, W)
    assert "splittable" not in str(plain)
    assert_same(layer(X, W), jnp.tanh(jnp.sin(X) @ W))


def test_a_jit_that_was_traced_outside_still_has_its_kernel():
    inner = jax.jit(layer)
    inner(X, W)
    assert kernel_shapes(check(inner, X, W))


def test_attention_and_its_gradient_are_split_alike():
    plan = check(jax.grad(lambda q: jnp.sum(attend(q, 2 * q, q + 1) ** 2)), Q)
    assert kernel_shapes(plan) == [(1, 8, 1, 4)] * 2


def scanned(x, w):
    body = jax.checkpoint(lambda x, w: (layer(x, w) + layer(x, 2 * w), None))
    return jnp.sum(jax.lax.scan(lambda x, w: (layer(body(x, w)[0], w), None), x, jnp.stack([w[:, :16]] * 3))[0] ** 2)


grouped = splittable(jax.nn.dot_product_attention, "b s (k g) d, b s k d, b s k d -> b s (k g) d", whole="s d")
stabilised = splittable(lambda x: (e := jnp.exp(x - x.max())) / e.sum(-1, keepdims=True), "... v -> ... v", whole="v")
ranked = splittable(lambda d: {"top": d["x"].max(1) * d["y"], "at": d["x"].argmax(1)}, "b v, b -> b, b", whole="v")
CASES = {
    "gradient": (jax.grad(loss, (0, 1)), X, W),
    "a summed name": (jax.value_and_grad(functools.partial(loss, kernel=product), (0, 1)), X, W),
    "scan and checkpoint": (jax.grad(scanned, (0, 1)), X, W),
    "forward mode": (lambda x, w: jax.jvp(product, (x, w), (x, w)), X, W),
    "gradient of vmap": (jax.grad(lambda x, w: jax.vmap(loss, (1, None))(x, w).sum(), (0, 1)), normal(8, 4, 16), W),
    "vmap of gradient": (jax.vmap(jax.grad(loss, (0, 1)), (0, None)), normal(4, 8, 16), W),
    "second derivative": (jax.grad(lambda x, w: jnp.sum(jax.grad(loss)(x, w) ** 2), (0, 1)), X, W),
    "hessian": (jax.hessian(loss), X[:2, :4], W[:4]),
    "transpose": (lambda x: jax.linear_transpose(splittable(jnp.cumsum, "a -> a", whole="a"), x)(x), X[0]),
    "grouped heads": (jax.grad(lambda q, k: jnp.sum(grouped(q, k, k) ** 2), (0, 1)), normal(1, 4, 8, 4), Q[:1, :4, :2]),
    "a residual that differs between shards": (jax.grad(lambda x: jnp.sum(stabilised(x) ** 2)), Q),
    "trees and integers": (jax.grad(lambda x: (r := ranked({"x": x, "y": x[:, 0]}))["top"] @ (1.0 * r["at"])), X),
    "opaque": (jax.grad(lambda x: jnp.sum(opaque_square([])(x) * x)), X),
    "nested": (jax.grad(lambda x, w: loss(x, w, splittable(layer, "b i, i j -> b j", whole="i"))), X, W),
}


@pytest.mark.parametrize("name", CASES)
def test_any_plan_gives_the_numbers_of_one_device(name, thorough):
    plan = check(*CASES[name])
    assert kernel_shapes(plan)
    check_random_plans(*CASES[name], seeds=range(20 if thorough else 2), rtol=1e-3, atol=1e-3)


def test_what_the_derivative_keeps_is_not_computed_again():
    step = autoshard.parallelize(jax.grad(lambda x: jnp.sum(opaque_square([])(x) * x)), eager_mesh(2, 4))
    assert step.lower(X).as_text().count("python_cpu_callback") == 2
    assert step.plan(X).bytes_sent == 0


def test_an_ffi_call_is_split():
    def factor(x):
        call = jax.ffi.ffi_call("lapack_spotrf_ffi", (x, struct(len(x), dtype="int32")), input_output_aliases={0: 0})
        return call(x, uplo=np.uint8(ord("L")))[0]

    jnp.linalg.cholesky(np.eye(2))  # loads LAPACK
    x = (m := normal(8, 4, 4)) @ m.swapaxes(1, 2) + np.eye(4, dtype=np.float32)
    assert kernel_shapes(check(splittable(factor, "b m n -> b m n", whole="m n"), x)) == [(1, 4, 4)]


def test_a_callback_that_raises_inside_a_kernel_is_an_exception():
    kernel = splittable(lambda x: on_host(lambda x: 1 / 0, x, x), "a b -> a b")
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        autoshard.parallelize(lambda x: kernel(x).sum(), eager_mesh(2, 4))(X)


@pytest.mark.parametrize(
    "flops", [lambda b, i, j: 1e4 * b * i * j, lambda **n: 1e4 * n["b"] * n["i"] * n["j"], lambda b: 384e4 * b]
)
def test_stated_flops_price_the_call_and_twice_that_its_gradient(flops):
    kernel = splittable(jnp.dot, "b i, i j -> b j", whole="i j", flops=flops)
    seconds = [
        autoshard.parallelize(f, eager_mesh(8)).plan(X, W).step_time
        for f in (kernel, jax.grad(functools.partial(loss, kernel=kernel)))
    ]
    assert seconds == pytest.approx([384e4 / 1e8, 3 * 384e4 / 1e8], rel=0.01)


def test_by_default_it_costs_what_its_ops_cost():
    args = struct(8, 256, 4, 8), struct(8, 256, 4, 8), struct(8, 256, 4, 8)
    kernel, plain = (autoshard.parallelize(f, eager_mesh(8)).plan(*args) for f in (attend, attend.__wrapped__))
    assert kernel.step_time == pytest.approx(plain.step_time, rel=0.2)
    assert kernel.peak_memory == pytest.approx(plain.peak_memory, rel=0.3)


def test_it_is_traced_again_under_the_settings_of_its_call():
    def fn(x, w):
        with jax.default_matmul_precision("highest"):
            return layer(x, w)

    assert "HIGHEST" in autoshard.parallelize(fn, eager_mesh(2, 4)).lower(X, W).as_text()


def test_it_is_split_only_as_far_as_it_takes():
    def in_fours(x, *, width):
        return x.reshape(-1, width, x.shape[1]).cumsum(1).reshape(x.shape)

    kernel = splittable(in_fours, "a b -> a b", whole="b")
    assert kernel_shapes(check(functools.partial(kernel, width=4), X)) == [(4, 16)]
    with pytest.warns(UserWarning, match="in_fours runs replicated: on shards .* it raises TypeError"):
        check(functools.partial(kernel, width=8), X)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def clipped(x, bound):
    return x


clipped.defvjp(lambda x, bound: (x, None), lambda bound, _, g: (jnp.clip(g, -bound, bound),))


def test_each_call_keeps_its_keywords_and_its_loops_variable_though_only_its_gradient_shows_them():
    kernel = splittable(clipped, "a b -> a b")

    def fn(x):
        terms = []
        for bound in (0.1, 1.0):
            terms += [kernel(x, bound=bound), splittable(lambda x: clipped(x, bound), "a b -> a b")(x)]  # noqa: B023
        return 5 * sum(terms).sum()

    check(jax.grad(fn), X, in_shardings=jax.P("x", "y"))


def test_state_that_changes_after_the_call_is_an_error_and_no_wrong_number():
    state = {}

    def fn(x):
        for state["scale"] in (X[0, :1], X[1, :1]):
            x = splittable(lambda x: jax.jit(lambda x: x * state["scale"])(x), "a b -> a b")(x)
        return x

    with pytest.raises(AutoshardError, match="has changed since"):
        autoshard.parallelize(fn, eager_mesh(2, 4), in_shardings=jax.P("x", "y"))(X)


def test_constraints_inside_are_dropped_and_results_may_be_python_numbers():
    mesh = eager_mesh(2, 4)
    for layout in (jax.P(("x", "y")), jax.NamedSharding(mesh.jax_mesh, jax.P(("x", "y")))):
        kernel = splittable(lambda x, layout=layout: jax.lax.with_sharding_constraint(jnp.sin(x), layout), "a b -> a b")
        assert_same(autoshard.parallelize(jax.grad(lambda x, kernel=kernel: kernel(x).sum()), mesh)(X), np.cos(X))
    check(splittable(lambda x: (2 * x, 1.0), "a b -> a b, "), X)


def test_kernels_that_look_alike_are_not_taken_for_each_other():
    for scale in (2, 3):
        kernels = [splittable(functools.partial(jnp.multiply, n), "a b -> a b") for n in (scale, 5)]
        check(lambda x: [kernel(x) for kernel in kernels], X)  # noqa: B023


def test_inside_a_shard_map_it_is_the_function():
    mesh = eager_mesh(8)
    fn = jax.shard_map(layer, mesh=mesh.jax_mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    assert not kernel_shapes(check(fn, X, W, mesh=mesh))


def test_a_plan_is_followed_and_a_snapshot_holds_the_kernel_whole(tmp_path):
    fn = jax.grad(loss)
    check(fn, X, W).save(tmp_path / "plan.json")
    autoshard.clear_cache()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert kernel_shapes(check(fn, X, W, plan=tmp_path / "plan.json"))
        autoshard.parallelize(fn, eager_mesh(2, 4)).snapshot(tmp_path / "step.zip", (X, W))
    assert b"autoshard.kernel" not in (tmp_path / "step.zip").read_bytes()


def test_in_pipeline_stages():
    def deep(weights, x):
        return jnp.mean(functools.reduce(layer, weights, x) ** 2)

    weights = [normal(16, 16, seed=i, scale=0.3) for i in range(4)]
    plan = check(autoshard.grad(deep, microbatches=2), weights, normal(16, 16), stages=2)
    assert [len(device_ops(part, "autoshard.kernel")) for part in plan.parts] == [4, 4]


@pytest.mark.parametrize(
    ("fn", "rule", "options", "message"),
    [
        (jnp.dot, "b i, i j", {}, "must be a text such as"),
        (jnp.dot, "b i, i+j -> b j", {}, "cannot be read at 'i\\+j'"),
        (jnp.dot, "b i, i j -> b j", {"whole": "k"}, "no dimension 'k'"),
        (jnp.dot, "b i, i j -> b j", {"whole": 3}, "whole must be names"),
        (jnp.dot, "b i -> b j", {}, "has 1 arguments, but the call has 2"),
        (jnp.dot, "b i, i j -> b j, b", {}, "has 2 results, but the call has 1"),
        (jnp.dot, "bi, ij -> bj", {}, r"gives argument 0 1 dimensions, but its shape is \(8, 16\)"),
        (jnp.dot, "b i, j i -> b j", {}, r"does not match argument 1, whose shape \(16, 24\) has 24 where .* i = 16"),
        (jnp.dot, "(a b) i, i j -> (a b) j", {}, "leaves the size of a open"),
        (lambda x, w: jnp.ones((8, 24)), "b i, i j -> b j", {}, r"returns float32\[8, 24\], but by its rule"),
        (jnp.dot, "b i, i j -> b j", {"flops": 3}, "flops must be a function"),
        (jnp.dot, "b i, i j -> b j", {"flops": lambda b, k: 1}, "flops cannot be called"),
        (jnp.dot, "b i, i j -> b j", {"flops": lambda b: -b}, "flops must return a number"),
        (None, "a -> a", {}, "fn must be a function"),
    ],
)
def test_bad_input(fn, rule, options, message):
    with pytest.raises(AutoshardError, match=message):
        autoshard.parallelize(splittable(fn, rule, **options), eager_mesh(2, 4)).plan(X, W)


def test_a_traced_array_has_to_be_an_argument():
    with pytest.raises(AutoshardError, match="not among its positional arguments"):
        autoshard.parallelize(lambda x, w: splittable(lambda x: x @ w, "b i -> b j")(x), eager_mesh(8)).plan(X, W)

"""Sums that a loop only adds to are reduced once, after it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard
from autoshard.executable import peak_memory
from tests.harness import (
    assert_collectives_as_planned,
    assert_same,
    eager_mesh,
    mlp_inputs,
    mlp_loss,
    normal,
    random_plans,
    struct,
)

K = 4
ROWS = P(None, "x")


def mesh_of(*shape, **figures):
    """Arithmetic is so slow that it is always split, and after that only the bytes sent count."""
    return eager_mesh(*shape, **{"flops": 1e6, "memory_bandwidth": 1e13, "bandwidth": 1e8, "latency": 1e-9} | figures)


def all_reduce_bytes(tree, devices=8):
    return 2 * (devices - 1) / devices * sum(4 * x.size for x in jax.tree.leaves(tree))


def verified(fn, *args, mesh=None, **options):
    """The plan, once its numbers are ``jax.jit``'s and its collectives are XLA's."""
    step = autoshard.parallelize(fn, mesh or mesh_of(8), **options)
    assert_same(step(*args), jax.jit(fn)(*args))
    assert_collectives_as_planned(step, *args)
    return step.plan(*args)


def assert_reduces_once(plan, params):
    assert 0.95 < plan.bytes_sent / all_reduce_bytes(params) < 1.05
    assert any(c.deferred for c in plan.collectives)


def by_scan(loss, add=jnp.add):
    def accumulate(params, batches):
        def body(total, batch):
            return jax.tree.map(add, total, jax.grad(loss)(params, batch)), None

        return lax.scan(body, jax.tree.map(jnp.zeros_like, params), batches)[0]

    return accumulate


def stacked_inputs():
    params, batch = mlp_inputs(batch=K * 256)
    return params, {name: x.reshape(K, 256, -1) for name, x in batch.items()}


def by_fori_loop(params, batches):
    def body(i, total):
        grads = jax.grad(mlp_loss)(params, jax.tree.map(lambda x: x[i], batches))
        return jax.tree.map(lambda t, g: t + g / K, total, grads)

    return lax.fori_loop(0, K, body, params)  # from a start that is not zero, which must count once


def stack_then_sum(params, batches):
    return [g.sum(0) for g in lax.map(functools.partial(jax.grad(mlp_loss), params), batches)]


def nested_loops(params, batches):
    def inner(total, batch):
        return jax.tree.map(jnp.add, total, jax.grad(mlp_loss)(params, batch)), None

    pairs = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batches)
    return lax.scan(lambda total, pair: lax.scan(inner, total, pair), jax.tree.map(jnp.zeros_like, params), pairs)[0]


LINEAR = {
    "scan": by_scan(mlp_loss),
    "fori_loop": by_fori_loop,
    "stack then sum": stack_then_sum,
    "nested loops": nested_loops,
    "moving average": by_scan(mlp_loss, lambda t, g: 0.9 * t - g.T.reshape(-1).reshape(g.shape) * 0.1),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_users_loop_reduces_once(name):
    params, batches = stacked_inputs()
    assert_reduces_once(verified(LINEAR[name], params, batches), params)


def test_a_loop_of_unknown_length_reduces_once():
    def accumulate(x, count):
        return lax.fori_loop(0, count, lambda i, total: total + x[i].T @ x[i], jnp.zeros((16, 16)))

    plan = verified(accumulate, normal(K, 256, 16, scale=0.1), 3, in_shardings=(ROWS, None), out_shardings=P())
    assert_reduces_once(plan, np.zeros((16, 16)))


def reads_total(params, batches):
    def body(total, batch):
        grads = jax.grad(mlp_loss)(jax.tree.map(jnp.subtract, params, total), batch)
        return jax.tree.map(jnp.add, total, grads), None

    return lax.scan(body, jax.tree.map(jnp.zeros_like, params), batches)[0]


def stops_on_total(params, batches):
    def body(carry):
        i, total = carry
        return i + 1, total + jax.grad(mlp_loss)(params, jax.tree.map(lambda x: x[i], batches))[0]

    return lax.while_loop(lambda c: (c[0] < K) & (jnp.abs(c[1]).max() < 0.1), body, (0, jnp.zeros_like(params[0])))


NOT_LINEAR = {
    "clipping": by_scan(mlp_loss, lambda t, g: t + g * jnp.minimum(1, 0.01 / jnp.linalg.norm(g))),
    "max": by_scan(mlp_loss, jnp.maximum),
    "square": by_scan(mlp_loss, lambda t, g: t + g * g),
    "product": by_scan(mlp_loss, lambda t, g: (t + 1) * g),
    "read in the body": reads_total,
    "read in the condition": stops_on_total,
}


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_other_loops_are_left_alone(name):
    plan = verified(NOT_LINEAR[name], *stacked_inputs(), in_shardings=(P(), ROWS))
    assert plan.bytes_sent > 0 and not any(c.deferred for c in plan.collectives)


@pytest.mark.parametrize("name", ["fori_loop", "moving average", "nested loops"])
def test_any_choice_of_strategies_gives_the_right_sum(name):
    args = stacked_inputs()
    with random_plans(len(name)):
        assert_same(autoshard.parallelize(LINEAR[name], mesh_of(2, 4))(*args), jax.jit(LINEAR[name])(*args))


def convolutional():
    def loss(params, batch):
        x = batch["images"]
        for kernel, bias in params:
            x = lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jnp.tanh(x + bias)
        return jnp.mean((x.mean((1, 2)) - batch["labels"]) ** 2)

    params = [(normal(3, 3, n, 6, scale=0.2), normal(6, seed=n)) for n in (3, 6)]
    return loss, params, {"images": normal(K * 64, 8, 8, 3), "labels": normal(K * 64, 6)}


def tied_embedding():
    """One gradient is a scatter-add plus a dot."""

    def loss(table, tokens):
        return jnp.mean(jax.nn.logsumexp(jnp.tanh(table[tokens]) @ table.T, -1))

    return loss, normal(30, 12), np.random.default_rng(0).integers(30, size=(K * 64, 8), dtype=np.int32)


def scanned_layers():
    def loss(params, x):
        layer = jax.checkpoint(lambda x, p: (jnp.tanh(x @ p["w"] + p["b"]) @ params["shared"], None))
        return jnp.mean(lax.scan(layer, x, params["layers"])[0] ** 2)

    layers = {"w": normal(3, 16, 16, scale=0.25), "b": normal(3, 16)}
    return loss, {"layers": layers, "shared": normal(16, 16, scale=0.25)}, normal(K * 256, 16)


@pytest.mark.parametrize("model", [convolutional, tied_embedding, scanned_layers])
def test_value_and_grad_reduces_once_and_gives_the_full_batchs_gradient(model):
    loss, params, batch = model()
    accumulate = autoshard.value_and_grad(loss, microbatches=K)
    assert_reduces_once(verified(accumulate, params, batch), params)
    assert_same(jax.jit(accumulate)(params, batch), jax.jit(jax.value_and_grad(loss))(params, batch))


def test_weighted_bfloat16_gradients_are_reduced_once_in_float32():
    params, batch = mlp_inputs(batch=K * 256, width=32, make=functools.partial(struct, dtype=jnp.bfloat16))
    accumulate = autoshard.grad(mlp_loss, microbatches=K, weight=lambda batch: (batch["y"] > 0).sum())
    plan = autoshard.parallelize(accumulate, mesh_of(8)).plan(params, batch)
    assert plan.bytes_sent < 1.05 * all_reduce_bytes(params)
    assert {c.tensor for c in plan.collectives if c.deferred} == {"f32[32,32]"}


def test_with_tensor_parallelism_each_shard_is_reduced_once():
    params, batch = mlp_inputs(batch=K * 256, width=32)
    pins = [P(None, "y"), P("y", None)]
    accumulate = autoshard.grad(mlp_loss, microbatches=K)
    mesh = mesh_of(2, 4, bandwidth=(1e7, 1e10))
    plan = verified(accumulate, params, batch, mesh=mesh, in_shardings=(pins, P("x")), out_shardings=pins)
    across = [c for c in plan.collectives if "x" in c.axes]
    assert all(c.deferred for c in across)
    assert 0.95 < sum(c.bytes_sent for c in across) / (all_reduce_bytes(params, 2) / 4) < 1.05


def test_no_data_moves_to_slice_the_batch_or_to_join_its_rows_again():
    def loss(params, batch):
        return mlp_loss(params, batch), batch["x"] @ params[0]

    params, batch = mlp_inputs(batch=K * 256)
    accumulate = autoshard.grad(loss, has_aux=True, microbatches=K, aux="concat")
    plan = verified(accumulate, params, batch, in_shardings=(P(), P("x")), out_shardings=(P(), P("x")))
    assert {(c.kind, c.tensor, c.deferred) for c in plan.collectives} == {("all-reduce", "f32[16,16]", True)}
    assert plan.bytes_sent == all_reduce_bytes(params)


def test_explain_names_the_deferred_reductions():
    def plan(fn):
        return autoshard.parallelize(fn, mesh_of(8), in_shardings=(P(), ROWS)).plan(*stacked_inputs())

    _, heading, rest = plan(LINEAR["scan"]).explain().partition("Reductions deferred until after their loop")
    assert heading and "f32[16,16]" in rest and "test_accumulation.py" in rest
    assert "deferred" not in plan(NOT_LINEAR["max"]).explain()


def test_sums_that_meet_outside_a_loop_share_one_reduction():
    def sums(a, b, c):
        return a.T @ a - 2 * (b.T @ c).T + (c * c).sum(0)

    args = [normal(256, 16, seed=seed, scale=0.1) for seed in range(3)]
    plan = verified(sums, *args, in_shardings=(P("x"),) * 3, out_shardings=P())
    assert [(c.kind, c.times) for c in plan.collectives] == [("all-reduce", 1)]


def test_a_tight_limit_trades_the_accumulator_and_the_gathered_weights_for_traffic():
    params, batch = mlp_inputs(batch=K * 1024, width=512, layers=24, make=struct)
    weights = all_reduce_bytes(params) / 1.75

    def plan(limit):
        loss = jax.checkpoint(mlp_loss)
        options = {"in_shardings": (P("x"), P("x")), "out_shardings": P("x"), "memory_limit": limit}
        step = autoshard.parallelize(autoshard.grad(loss, microbatches=K), mesh_of(8), **options)
        found = step.plan(params, batch)
        assert peak_memory(step.lower(params, batch).compile()) <= limit
        return found

    def times(plan, kind):
        return sum(c.times for c in plan.collectives if c.kind == kind and c.tensor == "f32[512,512]") / len(params)

    roomy = plan(4 * weights)
    assert (times(roomy, "all-gather"), times(roomy, "reduce-scatter")) == (1, 1)
    assert roomy.peak_memory > 2 * weights
    tight = plan(1.2 * weights)
    assert times(tight, "reduce-scatter") > K / 2 and times(tight, "all-gather") > K / 2


def test_compiled_memory_falls_as_microbatches_rise():
    args = mlp_inputs(batch=8192, layers=6, make=struct)
    steps = [autoshard.parallelize(autoshard.grad(mlp_loss, microbatches=k), mesh_of(8)) for k in (1, 2, 8)]
    one, two, eight = (peak_memory(step.lower(*args).compile()) for step in steps)
    assert one > two > eight and eight < 0.6 * one

"""Plans stay within the memory limit, and say why when they cannot."""

import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard
from autoshard import executable, ilp
from autoshard.bench import models
from autoshard.units import parse_bytes
from tests.harness import (
    assert_collectives_as_planned,
    assert_same,
    counts,
    eager_mesh,
    gpu_mesh,
    mlp_inputs,
    mlp_loss,
    normal,
    sgd_step,
    struct,
)

LAYERS, WIDTH = 24, 1024
WEIGHTS = LAYERS * WIDTH * WIDTH * 4


def momentum_step(state, batch):
    loss, grads = jax.value_and_grad(mlp_loss)(state["params"], batch)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state["momentum"], grads)
    return {"params": jax.tree.map(lambda w, m: w - 0.1 * m, state["params"], momentum), "momentum": momentum}, loss


def momentum_inputs(batch=2048, width=WIDTH, make=struct):
    params, data = mlp_inputs(batch, width, LAYERS, make)
    return {"params": params, "momentum": [make(width, width) for _ in params]}, data


def limited(fn, limit, mesh=None, **options):
    return autoshard.parallelize(fn, mesh or gpu_mesh(8), donate_argnums=0, memory_limit=limit, **options)


def compiled_peak(step, *args):
    return executable.peak_memory(step.lower(*args).compile())


def split_share(shardings):
    return sum(not sharding.is_fully_replicated for sharding in shardings) / len(shardings)


def test_a_falling_limit_shards_the_state_and_then_frees_gathered_weights_one_by_one():
    """Memory traffic is free here, so only the limit is a reason to shard the state."""
    args, mesh = momentum_inputs(batch=16384), gpu_mesh(8, memory_bandwidth=1e18)
    free = limited(momentum_step, None, mesh).plan(*args)
    limits = [free.peak_memory - share * WEIGHTS for share in (0.3, 1.0, 1.7)]
    plans = [free, *(limited(momentum_step, limit, mesh).plan(*args) for limit in limits)]
    assert all(plan.peak_memory <= limit for plan, limit in zip(plans[1:], limits))
    assert all(a.step_time <= 1.002 * b.step_time for a, b in itertools.pairwise(plans))
    first, last = free.in_shardings[0], plans[-1].in_shardings[0]
    assert split_share(first["params"]) == split_share(first["momentum"]) == 0
    assert split_share(last["params"]) == split_share(last["momentum"]) == 1
    assert any(0 < split_share(jax.tree.leaves(plan.in_shardings[0])) < 1 for plan in plans)
    assert plans[-1].bytes_sent > free.bytes_sent


def test_gathered_weights_are_freed_between_the_forward_and_backward_passes():
    pins = {"in_shardings": (P("x"), P("x"))}

    def data_parallel(state, batch):
        def loss(params):
            x = batch["x"]
            for w in params:
                x = lax.with_sharding_constraint(jnp.tanh(x @ w), rows)
            return jnp.mean(x * x)

        return jax.tree.map(jnp.subtract, state, jax.grad(loss)(state))

    mesh = gpu_mesh(8, bandwidth=1e10)
    rows = jax.NamedSharding(mesh.jax_mesh, P("x"))
    args = mlp_inputs(512, 256, LAYERS, struct)
    roomy = limited(data_parallel, None, mesh, **pins)
    limit = roomy.plan(*args).peak_memory - 0.5 * LAYERS * 256 * 256 * 4
    tight = limited(data_parallel, limit, mesh, **pins)
    assert counts(roomy.plan(*args))["all-gather"] == LAYERS
    assert counts(tight.plan(*args))["all-gather"] > 1.4 * LAYERS
    assert compiled_peak(tight, *args) <= limit < compiled_peak(roomy, *args)
    assert_collectives_as_planned(tight, *args)


@pytest.mark.parametrize("shape", [(8,), (2, 4)])
def test_the_prediction_is_a_little_above_xlas(shape):
    """With the layers in a loop, XLA has little freedom in the order of ops."""

    def scanned_step(weights, x):
        def loss(weights):
            return jnp.mean(lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0] ** 2)

        return weights - 0.1 * jax.grad(loss)(weights)

    args, step = (struct(LAYERS, WIDTH, WIDTH), struct(16384, WIDTH)), limited(scanned_step, None, gpu_mesh(*shape))
    assert 1 <= step.plan(*args).peak_memory / compiled_peak(step, *args) <= 1.15


@pytest.mark.parametrize("scan", [False, True])
def test_the_prediction_for_a_transformer_is_in_the_documented_range(scan):
    model = models.build("llama-1b", layers=2, batch=8, sequence=512, dtype="float32", scan=scan, remat=scan)
    step = limited(model.step, None, gpu_mesh(2, 4))
    assert 0.9 <= step.plan(*model.args).peak_memory / compiled_peak(step, *model.args) <= 1.35


def test_weights_gathered_before_a_loop_are_counted_with_their_copies():
    model = models.decoder(width=2048, layers=16, heads=16, batch=8, sequence=1024, scan=True, remat=True)
    limit = 0.7 * limited(model.step, None, gpu_mesh(2, 4)).plan(*model.args).peak_memory
    assert compiled_peak(limited(model.step, limit, gpu_mesh(2, 4)), *model.args) <= limit


def test_gathering_again_for_a_loop_does_not_hide_its_length():
    def recurrent(weights, x):
        def loss(weights):
            h = x
            for w in weights:
                h, _ = lax.scan(lambda h, _, w=w: (jnp.tanh(h @ w), None), h, length=5)
            return jnp.mean(h * h)

        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights))

    args = [normal(64, 64, seed=i, scale=0.1) for i in range(8)], normal(256, 64)
    mesh, pins = eager_mesh(8, bandwidth=1e7), {"in_shardings": (P("x"), P("x"))}
    free = limited(recurrent, None, mesh, **pins).plan(*args)
    step = limited(recurrent, 0.9 * free.peak_memory, mesh, **pins)
    plan = step.plan(*args)
    assert counts(plan)["all-gather"] > counts(free)["all-gather"]
    assert plan.compute_time == pytest.approx(free.compute_time, rel=0.1)
    assert_collectives_as_planned(step, *args)


def test_a_limit_that_the_fastest_plan_meets_changes_nothing():
    args = momentum_inputs()
    free = limited(momentum_step, None).plan(*args)
    assert limited(momentum_step, free.peak_memory).plan(*args).decision == free.decision


def test_the_limit_defaults_to_the_hardwares_and_donation_counts():
    args, mesh = momentum_inputs(batch=8), gpu_mesh(8, memory=0.45 * WEIGHTS)
    assert autoshard.parallelize(momentum_step, mesh, donate_argnums=0).plan(*args).peak_memory <= 0.45 * WEIGHTS
    with pytest.raises(autoshard.MemoryLimitError, match="donate the state"):
        autoshard.parallelize(momentum_step, mesh).plan(*args)


def test_when_nothing_fits_the_error_says_what_is_large_and_what_would_help():
    args = momentum_inputs()
    with mock.patch.object(ilp, "solve", wraps=ilp.solve) as solve, pytest.raises(autoshard.MemoryLimitError) as caught:
        limited(momentum_step, "1 MB").plan(*args)
    assert solve.call_count == 2  # one without the limit, and one that gives up with the leanest plan
    text = str(caught.value)
    assert "fits in 1 MB" in text and "The least found is" in text and "batch['x']" in text
    assert "jax.checkpoint" in text and "more devices" in text and "donate" not in text
    enough = re.search(r"raise memory_limit to (.*)", text)[1]
    assert limited(momentum_step, enough).plan(*args).peak_memory <= parse_bytes(enough, "limit")


@pytest.fixture
def roomy_case():
    """The arguments, mesh and fastest plan of a step that has room to shrink."""
    args, mesh = momentum_inputs(256, 32, normal), eager_mesh(8, flops=1e6, memory_bandwidth=1e18, latency=1e-6)
    plan = limited(momentum_step, None, mesh).plan(*args)
    yield args, mesh, plan
    autoshard.clear_cache()


def test_a_program_that_compiles_over_the_limit_is_planned_again(roomy_case):
    args, mesh, first = roomy_case
    step = limited(momentum_step, 1.1 * first.peak_memory, mesh)
    assert step.plan(*args).peak_memory == first.peak_memory
    reports = mock.patch.object(executable, "peak_memory", side_effect=[1.25 * first.peak_memory, first.peak_memory])
    with reports, pytest.warns(UserWarning, match="over the limit.*Planning again"):
        result = step(*args)
    assert_same(result, jax.jit(momentum_step)(*args))
    second = step.plan(*args)
    assert second.peak_memory * 1.25 <= second.memory_limit
    assert jax.tree.map(lambda x: x.sharding, result[0]) == second.in_shardings[0]


def test_a_supplied_plan_that_compiles_over_the_limit_raises_before_donating(roomy_case):
    args, mesh, plan = roomy_case
    state = plan.place(args[0], argnum=0)
    step = limited(momentum_step, 1.1 * plan.peak_memory, mesh, plan=plan)
    reports = mock.patch.object(executable, "peak_memory", return_value=1.25 * plan.peak_memory)
    with reports, pytest.raises(autoshard.MemoryLimitError, match="supplied plan"):
        step(state, args[1])
    assert not any(x.is_deleted() for x in jax.tree.leaves(state))


def test_a_supplied_plan_that_is_predicted_over_the_limit_raises(roomy_case):
    args, mesh, plan = roomy_case
    with pytest.raises(autoshard.MemoryLimitError, match="supplied plan needs"):
        limited(momentum_step, 0.9 * plan.peak_memory, mesh, plan=plan).plan(*args)


def test_replanning_ends_when_nothing_leaner_helps():
    step = limited(sgd_step, 1e6, eager_mesh(8))
    with (
        mock.patch.object(executable, "peak_memory", return_value=1e9),
        pytest.warns(UserWarning, match="Planning again"),
        pytest.raises(autoshard.MemoryLimitError, match="no leaner plan fits"),
    ):
        step(*mlp_inputs())

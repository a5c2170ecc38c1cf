import functools
import importlib

import jax
import numpy as np
import pytest

import autoshard
from examples import demo
from tests.harness import assert_same, eager_mesh, import_nnx


def test_the_demo_prints_a_plan_and_a_falling_loss_that_match_one_device(capsys):
    losses = demo.main(steps=4)
    assert "all-reduce" in capsys.readouterr().out
    assert losses == sorted(losses, reverse=True)

    step, state = jax.jit(demo.train_step), demo.init_state(0)
    for index, got in enumerate(losses):
        state, want = step(state, demo.batch_at(index))
        assert got == pytest.approx(float(want), rel=1e-3)


@pytest.mark.parametrize("name", ["flax_nnx", "equinox_gru"])
def test_a_model_trains_sharded_as_it_does_on_one_device(name):
    if name == "flax_nnx":
        import_nnx()
    example = importlib.import_module(f"examples.{name}")
    autoshard.clear_cache()
    params, losses = example.train(functools.partial(autoshard.parallelize, mesh=eager_mesh(2, 4)), steps=4)
    want_params, want_losses = example.train(jax.jit, steps=4)
    np.testing.assert_allclose(losses, want_losses, rtol=1e-4)
    assert_same(params, want_params)
    assert not all(leaf.sharding.is_fully_replicated for leaf in jax.tree.leaves(params))
    assert autoshard.cache_info()[:2] == (0, 1), "later steps traced again"

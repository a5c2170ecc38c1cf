import jax
import jax.numpy as jnp
import pytest

import autoshard
from tests.harness import assert_same, eager_mesh, normal

pytestmark = pytest.mark.filterwarnings("error")
X = normal(4, 4)


def total(x):
    return jnp.sin(x).sum()


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap, autoshard.parallelize])
def test_dropped_options_are_named_at_the_callers_line(transform):
    step = autoshard.parallelize(total, eager_mesh(2), out_shardings=jax.P(), memory_limit="1 GB")
    with pytest.warns(UserWarning, match=r"total is called under .* dropped: out_shardings, memory_limit\.") as caught:
        assert_same(transform(step)(X), transform(total)(X))
    assert [warning.filename for warning in caught] == [__file__]


def test_each_option_is_named(tmp_path):
    options = {
        "donate_argnums": 0,
        "donate_argnames": "x",
        "in_shardings": (jax.P("x"),),
        "time_limit": 5,
        "plan": autoshard.parallelize(total, eager_mesh(2)).plan(X),
        "stages": 2,
        "schedule": "gpipe",
        "cache_dir": tmp_path,
        "dump_dir": tmp_path,
    }
    for name, value in options.items():
        with pytest.warns(UserWarning, match=rf"dropped: {name}\."):
            jax.jit(autoshard.parallelize(total, eager_mesh(2), **{name: value})).trace(X)


def test_nothing_is_said_of_what_was_not_asked_for(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOSHARD_CACHE_DIR", str(tmp_path))
    step = autoshard.parallelize(total, eager_mesh(2), in_shardings=(None,), donate_argnums=())
    assert_same(jax.jit(step)(X), total(X))


def test_nothing_is_said_where_nothing_is_to_be_compiled():
    step = autoshard.parallelize(total, eager_mesh(2), memory_limit="1 GB")
    assert jax.eval_shape(step, X).shape == jax.jit(lambda x: jax.eval_shape(step, x).shape)(X[0]) == ()
    with jax.disable_jit():
        assert_same((step(X), jax.grad(step)(X)), (total(X), jnp.cos(X)))

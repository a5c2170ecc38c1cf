import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoshard
from tests.harness import check, check_random_plans, device_ops, eager_mesh, normal

X, W = normal(8, 16), normal(16, 24, scale=0.3)


def composite(fn):
    return lax.composite(fn, "my.op")


def scaled_dot(x, w, x_scale, w_scale):
    return lax.scaled_dot(x, w, lhs_scale=x_scale, rhs_scale=w_scale, preferred_element_type=jnp.float32)


def test_a_scaled_dot_reaches_the_compiler_as_one_op_on_shards():
    x, w = (np.round(normal(*shape)).astype(jnp.float8_e4m3fn) for shape in ((8, 256), (256, 16)))
    args = x, w, *(np.exp2(np.round(normal(*shape))).astype(jnp.float8_e8m0fnu) for shape in ((8, 8), (8, 16)))
    text = autoshard.parallelize(scaled_dot, eager_mesh(2, 4)).lower(*args).as_text()
    assert 'stablehlo.composite "xla.scaled_dot"' in text
    plans = check_random_plans(scaled_dot, *args, seeds=range(8))
    shards = [[v.shape for v in op.operands] for plan in plans for op in device_ops(plan, "composite")]
    assert all(x[1] == 32 * scale[1] for x, _, scale, _ in shards)
    assert all(any(shard[i][d] < args[i].shape[d] for shard in shards) for i, d in ((0, 0), (0, 1), (1, 1)))


CASES = {
    "two layers": (lambda x, w: jnp.tanh(x @ w) @ w.T, X, W),
    "softmax": (functools.partial(jax.nn.softmax, axis=0), X),
    "iota and constants": (lambda x: x * jnp.arange(16.0) + X, X),
    "itself transposed": (lambda x: (x + x.swapaxes(1, 2)).cumsum(1), normal(8, 8, 8)),
    "reshapes": (lambda x: x.reshape(4, 2, 4, 4).sum(1).reshape(4, 16), X),
    "a sum beside another result": (lambda x, w: (x @ w, 2 * x), X, W),
    "a sum that is used again": (lambda x: x / x.sum(1, keepdims=True).clip(1), X),
    "nested": (lambda x: composite(jnp.sin)(x) + 1, X),
}


@pytest.mark.parametrize("name", CASES)
def test_a_composite_is_split_as_all_of_its_ops_allow(name):
    fn, *args = CASES[name]
    op = device_ops(check(composite(fn), *args), "composite")[0]
    assert op.operands[-1].type.size < args[-1].size or op.operands[0].type.size < args[0].size
    check_random_plans(composite(fn), *args)

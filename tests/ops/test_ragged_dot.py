import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoshard
from autoshard import compat
from autoshard.kernels.lowering import Lowering
from tests.harness import check_random_plans, device_ops, eager_mesh, normal, struct


@pytest.fixture
def as_one_op(monkeypatch):
    """JAX spells a ragged dot out for the CPU, whose compiler can also take the op that accelerators get."""
    rules = Lowering.rules

    def one_op(ctx, *operands, **params):
        return compat.own_rule(ctx, "tpu")(ctx, *operands, **params)

    monkeypatch.setattr(Lowering, "rules", lambda self: [*rules(self), (lax.ragged_dot_general_p, one_op)])


def with_gradients(x, w, sizes):
    out, pull = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return out, pull(jnp.cos(out))


@pytest.mark.parametrize("sizes", [[3, 0, 7, 1, 5, 0, 2, 6], [0, 0, 0, 24, 0, 0, 0, 0], [2, 1, 0, 0, 9, 0, 1, 3]])
def test_any_split_by_rows_features_or_groups(as_one_op, sizes):
    args = normal(24, 8), normal(8, 8, 16), np.array(sizes, np.int32)
    plans = check_random_plans(with_gradients, *args, seeds=range(sizes[0] * 8, sizes[0] * 8 + 8))
    shapes = [[v.shape for v in op.operands] for plan in plans for op in device_ops(plan, "chlo.ragged_dot")]
    assert any(groups < (8,) for _, _, groups in shapes) and any(24 not in rows for rows, _, _ in shapes)


@pytest.mark.parametrize(("platform", "times"), [("tpu", 1), ("cuda", 16)])
def test_a_gpu_multiplies_every_row_by_every_group(platform, times):
    args = struct(4096, 256), struct(16, 256, 512), struct(16, dtype=jnp.int32)
    for devices in (1, 8):
        plan = autoshard.parallelize(
            with_gradients, eager_mesh(devices, memory_bandwidth=1e14, platform=platform)
        ).plan(*args)
        assert plan.compute_time == pytest.approx(times * 3 * 2 * 4096 * 256 * 512 / 1e8 / devices, rel=0.01)


def test_experts_that_are_pinned_apart_stay_apart():
    args = struct(256, 1024), struct(8, 1024, 1024), struct(8, dtype=jnp.int32)
    step = autoshard.parallelize(lax.ragged_dot, eager_mesh(8, platform="tpu"), in_shardings=(None, jax.P("x"), None))
    (op,) = device_ops(step.plan(*args), "chlo.ragged_dot")
    assert op.operands[1].shape == (1, 1024, 1024)

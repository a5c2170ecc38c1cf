import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoshard
from autoshard import compat
from autoshard.ir import attributes, mlir
from autoshard.ir.dtypes import dtype_named
from autoshard.kernels.lowering import Lowering
from autoshard.passes import inline_calls
from autoshard.spmd import quirks
from tests.harness import check_random_plans, device_ops, eager_mesh, normal, struct


@pytest.fixture
def as_one_op(monkeypatch):
    """JAX spells a ragged dot out for the CPU, and that is put off here until the op is on shards."""
    rules, (ragged_dot,) = Lowering.rules, compat.primitives_named(["ragged_dot_general"])

    def one_op(ctx, *operands, **params):
        return compat.own_rule(ctx, "tpu")(ctx, *operands, **params)

    monkeypatch.setattr(Lowering, "rules", lambda self: [*rules(self), (ragged_dot, one_op)])
    monkeypatch.setitem(quirks._BY_PLATFORM["cpu"], "chlo.ragged_dot", spelled_out)


def spelled_out(op, b):
    """As on a TPU, a row that is in no group gets junk."""
    found = attributes.fields(op.attrs["ragged_dot_dimension_numbers"])
    contracted, batch = (
        [found[f"{side}_{kind}_dimensions"] for side in ("lhs", "rhs")] for kind in ("contracting", "batching")
    )
    numbers = lax.RaggedDotDimensionNumbers(
        (contracted, batch), found["lhs_ragged_dimensions"], found["rhs_group_dimensions"]
    )

    def dense(x, w, sizes):
        out = lax.ragged_dot_general(x, w, sizes, numbers)
        is_junk = "autoshard.sharers" in op.attrs and out.ndim == 2
        return jnp.where(jnp.arange(len(out))[:, None] < sizes.sum(), out, jnp.nan) if is_junk else out

    module = mlir.read(
        jax.jit(dense).lower(*[struct(*v.shape, dtype=dtype_named(v.type.dtype)) for v in op.operands]).compiler_ir()
    )
    inline_calls(module)
    return b.inline(module.main, op.operands)


def with_gradients(x, w, sizes):
    out, pull = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return out, pull(jnp.cos(out))


def test_any_split_by_rows_features_or_groups(as_one_op, thorough):
    cases = [[3, 0, 7, 1, 5, 0, 2, 6], [0, 0, 0, 24, 0, 0, 0, 0], [2, 1, 0, 0, 9, 0, 1, 3]]

    def each(x, w, sizes):
        return jax.lax.map(lambda row: with_gradients(x, w, row), sizes)

    args = normal(24, 8), normal(8, 8, 16), np.array(cases, np.int32)
    plans = check_random_plans(each, *args, seeds=range(60 if thorough else 6))
    chosen = [plan.search.assignment for plan in plans]
    spreads = [each.strategy(op).spread for each in chosen for op in each.space.node_of if op.name == "chlo.ragged_dot"]
    assert all(any(spread[factor] for spread in spreads) for factor in range(4))


@pytest.mark.parametrize(("platform", "times"), [("tpu", 1), ("cuda", 16)])
def test_a_gpu_multiplies_every_row_by_every_group(platform, times):
    args = struct(4096, 256), struct(16, 256, 512), struct(16, dtype=jnp.int32)
    for devices in (1, 8):
        plan = autoshard.parallelize(
            with_gradients, eager_mesh(devices, memory_bandwidth=1e14, platform=platform)
        ).plan(*args)
        assert plan.compute_time == pytest.approx(times * 3 * 2 * 4096 * 256 * 512 / 1e8 / devices, rel=0.01)


def test_experts_that_are_pinned_apart_stay_apart():
    args = struct(64, 1024), struct(8, 1024, 1024), struct(8, dtype=jnp.int32)
    step = autoshard.parallelize(
        lax.ragged_dot, eager_mesh(8, bandwidth=1e7, platform="tpu"), in_shardings=(None, jax.P("x"), None)
    )
    (op,) = device_ops(step.plan(*args), "chlo.ragged_dot")
    assert op.operands[1].shape == (1, 1024, 1024)

"""No compiler here runs ``lax.dot_general_ext``, so these tests read the plan."""

import jax
import pytest
from jax import P, lax

import autoshard
from autoshard.ir.mlir import EXTENDED_DOT
from tests.harness import device_ops, eager_mesh, struct

pytestmark = pytest.mark.skipif(not hasattr(lax, "dot_general_ext"), reason="new in jax 0.12.2")

ARGS = struct(16, 64), struct(64, 32), struct(8, 32)


def scaled(x, w, scale):
    return lax.dot_general_ext(x, w, (((1,), (0,)), ((), ())), rhs_block_scaling=lax.BlockScaling(scale))


def test_it_stays_whole_with_its_scales_and_is_priced():
    mesh = eager_mesh(2, 4)
    plan = autoshard.parallelize(lambda *args: scaled(*args).T, mesh, in_shardings=P("x", "y")).plan(*ARGS)
    (dot,) = device_ops(plan, EXTENDED_DOT)
    assert [v.shape for v in dot.operands] == [arg.shape for arg in ARGS]
    assert "dot_general_ext runs replicated" in plan.notes[0].text
    assert plan.compute_time >= 2 * 16 * 64 * 32 / 1e8


def in_a_loop(x, w, scale):
    return lax.map(lambda row: scaled(row[None], w, scale), x)


def in_a_shard_map(*args):
    return jax.shard_map(scaled, mesh=eager_mesh(2, 4).jax_mesh, in_specs=P(), out_specs=P())(*args)


@pytest.mark.parametrize(
    "fn",
    [
        scaled,
        in_a_loop,
        in_a_shard_map,
        lax.composite(scaled, "my.op"),
        autoshard.splittable(scaled, "m k, k n, g n -> m n", whole="k g"),
    ],
    ids=["plain", "loop", "shard_map", "composite", "splittable"],
)
def test_several_devices_get_an_error_where_xla_would_crash(fn):
    with pytest.raises(autoshard.AutoshardError, match="dot_general_ext for several devices"):
        autoshard.parallelize(fn, eager_mesh(2, 4)).audit(*ARGS)

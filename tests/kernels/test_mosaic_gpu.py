"""Nothing here can run a Mosaic GPU kernel. So a split one has to be the kernel that is written for its shards."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import attention_mgpu

import autoshard
from autoshard.kernels import scalars
from autoshard.kernels.base import shard_types
from autoshard.ops.kernel import call_of
from tests.harness import device_ops, eager_mesh, kernel_shapes, struct

pytestmark = pytest.mark.filterwarnings("ignore:.*splittable")


def over_rows(body):
    return lambda x: plgpu.kernel(body, out_type=struct(*x.shape), grid=(len(x) // 128,), grid_names=("rows",))(x)


def own_rows(step=None):
    return pl.ds((lax.axis_index("rows") if step is None else step) * 128, 128)


def increment(x, out):
    out[own_rows()] = x[own_rows()] + 1


def pipelined(x, out):
    def double(_, x, out):
        out[...] = 2 * x[...]

    row = lax.axis_index("rows")
    blocks = [pl.BlockSpec((128, 64), lambda j: (row, j))]
    plgpu.emit_pipeline(double, grid=(4,), in_specs=blocks, out_specs=blocks)(x, out)


def attention(q):
    return attention_mgpu.attention(q, q[:, :, ::2], q[:, :, 1::2], attention_mgpu.TuningConfig(64, 64, 2))


def plan_of(fn, x):
    return autoshard.parallelize(fn, eager_mesh(2, 4, flops=1e6, platform="cuda")).plan(x)


def kernel_text(fn, *args):
    (eqn,) = [e for e in scalars.equations(jax.make_jaxpr(fn)(*args)) if e.primitive.name == "mpmd_map"]
    return str(eqn.params["jaxprs"][0]), eqn.params["meshes"][0].grid


@pytest.mark.parametrize(
    ("fn", "x", "shard"),
    [
        (over_rows(increment), struct(2048, 256), (256, 256)),
        (over_rows(pipelined), struct(2048, 256), (256, 256)),
        (attention, struct(2, 256, 8, 64, dtype=jnp.float16), (1, 256, 2, 64)),
    ],
)
def test_ids_that_only_pick_blocks_are_split(fn, x, shard, monkeypatch):
    monkeypatch.setattr(
        attention_mgpu, "cuda_versions", SimpleNamespace(cuda_runtime_get_version=lambda: 13000), raising=False
    )
    plan = plan_of(fn, x)
    assert kernel_shapes(plan) == [shard]
    (call,) = map(call_of, device_ops(plan, "autoshard.kernel"))
    ours = kernel_text(functools.partial(call.kernel.run, call.shard), *shard_types(call.kernel, call.shard)[0])
    assert ours == kernel_text(fn, struct(*shard, dtype=x.dtype))


def numbered(x, out):
    out[own_rows()] = x[own_rows()] + lax.axis_index("rows")


def with_first_rows(x, out):
    out[own_rows()] = x[own_rows()] + x[own_rows(0)]


def shifted(x, out):
    out[own_rows()] = x[own_rows(lax.rem(lax.axis_index("rows") + 1, 16))]


def only_the_first(x, out):
    pl.when(lax.axis_index("rows") == 0)(lambda: increment(x, out))


def counted(x, out):
    lax.fori_loop(0, lax.axis_index("rows"), lambda *_: increment(x, out), None)


def walking(x, out):
    def step(_, row):
        out[own_rows()] = x[own_rows(row)]
        return row // 2

    lax.fori_loop(0, 3, step, lax.axis_index("rows"))


@pytest.mark.parametrize("body", [numbered, with_first_rows, shifted, only_the_first, counted, walking])
def test_ids_with_any_other_use_are_not(body):
    assert kernel_shapes(plan_of(over_rows(body), struct(2048, 256))) == [(2048, 256)]

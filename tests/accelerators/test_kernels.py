"""Kernels are compiled at one device's sizes."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import flash_attention as flash

import autoshard
from tests.harness import kernel_shapes, struct
from tests.kernels import test_mosaic_gpu, test_pallas

BF16 = functools.partial(struct, dtype=jnp.bfloat16)


def gradient(attend):
    return jax.grad(lambda *arrays: jnp.sum(attend(*arrays).astype(jnp.float32) ** 2), (0, 1, 2))


def audited(fn, args, mesh, tolerance=0.35, **options):
    step = autoshard.parallelize(fn, mesh, **options)
    audit = step.audit(*args)
    assert audit.agrees and audit.compiled.compute_time == pytest.approx(audit.predicted.compute_time, rel=tolerance)
    return kernel_shapes(step.plan(*args))


@pytest.mark.only("tpu")
@pytest.mark.parametrize(
    ("shape", "shard"), [((2, 2, 256, 128), (1, 1, 256, 128)), ((1, 1, 512, 128), (1, 1, 128, 128))]
)
def test_flash_attention(shape, shard, mesh):
    """Split by causal rows, a plan prices the device with the most work, and an audit the mean one."""
    fn = gradient(functools.partial(flash.flash_attention, causal=True))
    assert audited(fn, [BF16(*shape)] * 3, mesh, tolerance=0.35 if shard[2] == shape[2] else 0.5) == [shard] * 3


@pytest.mark.only("tpu")
def test_splash_attention(mesh):
    q, k = BF16(2, 4, 256, 128), BF16(2, 2, 256, 128)
    assert [shape[0] for shape in audited(test_pallas.splash_gradient(4, 256), [q, k, k], mesh)] == [1] * 3


@pytest.mark.only("tpu")
def test_a_splittable_kernel_runs_its_forward_call_once(mesh):
    attend = autoshard.splittable(flash.flash_attention, "b h s d, b h s d, b h s d -> b h s d", whole="s d")
    args = [BF16(2, 2, 256, 128)] * 3
    assert audited(gradient(attend), args, mesh) == [(1, 1, 256, 128)] * 2
    assert autoshard.parallelize(gradient(attend), mesh).lower(*args).as_text().count("@tpu_custom_call") == 3


@pytest.mark.only("tpu")
def test_a_kernel_in_a_shard_map_is_priced(mesh):
    spec = P("x", "y")
    attend = jax.shard_map(flash.flash_attention, mesh=mesh.jax_mesh, in_specs=spec, out_specs=spec, check_vma=False)
    step, args = autoshard.parallelize(attend, mesh), [BF16(2, 2, 256, 128)] * 3
    assert (
        step.audit(*args).compiled.compute_time > 0.99 * step.plan(*args).compute_time > 0.99 * 4 * 256**2 * 128 / 1e8
    )


def test_a_kernel_that_reads_its_id(mesh, platform):
    block = pl.BlockSpec((128, 128), lambda i, j: (i, j))
    options = {}
    if platform == "cuda":  # from jax 0.12.2, Pallas has no Triton backend
        options["compiler_params"] = pytest.importorskip("jax.experimental.pallas.triton").CompilerParams()
    fn = pl.pallas_call(
        test_pallas.numbered, struct(512, 512), grid=(4, 4), in_specs=[block], out_specs=block, **options
    )
    assert audited(fn, [struct(512, 512)], mesh, in_shardings=P("x", "y")) == [(256, 256)]


@pytest.mark.only("cuda")
@pytest.mark.parametrize("extras", ["is_causal", "bias", "mask", "query_seq_lengths"])
def test_cudnn_attention(extras, mesh):
    extra = {
        "bias": BF16(1, 8, 512, 512),
        "mask": struct(2, 1, 512, 512, dtype=bool),
        "query_seq_lengths": struct(2, dtype="int32"),
    }

    def attend(q, k, v, given=True):
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **{extras: given})

    args = [
        BF16(2, 512, 8, 64),
        BF16(2, 512, 2, 64),
        BF16(2, 512, 2, 64),
        *([extra[extras]] if extras in extra else []),
    ]
    assert audited(gradient(attend), args, mesh) == [(1, 512, 4, 64)] * 2


@pytest.mark.only("cuda")
def test_mosaic_gpu_kernels(mesh):
    rows = autoshard.parallelize(test_mosaic_gpu.over_rows(test_mosaic_gpu.pipelined), mesh).lower(struct(2048, 256))
    assert "@mosaic_gpu" in rows.as_text() and "512x256xf32" in rows.as_text()
    step, q = autoshard.parallelize(test_mosaic_gpu.attention, mesh), struct(2, 256, 8, 64, dtype=jnp.float16)
    assert math.prod(*kernel_shapes(step.plan(q))) == q.size / 4 and "@mosaic_gpu" in step.lower(q).as_text()

import functools

import jax
import jax.numpy as jnp
import pytest

import autoshard
from tests.harness import eager_mesh, struct


def seconds(fn, *args, hardware="h100", devices=1):
    return autoshard.parallelize(fn, autoshard.DeviceMesh(devices, hardware=hardware)).plan(*args).step_time


@pytest.mark.parametrize(
    ("hardware", "precision", "ratio"),
    [
        ("h100", "highest", 7.5),
        ("h100", "high", 1),
        ("tpu-v5e", "highest", 6),
        ("tpu-v5e", "high", 3),
        ("tpu-v5e", "BF16_BF16_F32_X3", 3),
        ("cpu", "highest", 1),
    ],
)
def test_precision_costs_passes(hardware, precision, ratio):
    x = struct(8192, 8192)
    slow = seconds(functools.partial(jnp.dot, precision=precision), x, x, hardware=hardware)
    assert slow / seconds(jnp.dot, x, x, hardware=hardware) == pytest.approx(ratio)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(
    ("fn", "cubes"),
    [
        (jnp.linalg.cholesky, 1 / 3),
        (jax.lax.linalg.lu, 2 / 3),
        (jnp.linalg.qr, 8 / 3),
        (jnp.linalg.inv, 8 / 3),
        (jnp.linalg.eigh, 9),
    ],
)
def test_factorisations_cost_their_arithmetic_and_are_split_by_batch(fn, cubes, platform):
    mesh = eager_mesh(8, memory_bandwidth=1e15, platform=platform)
    plan = autoshard.parallelize(fn, mesh).plan(struct(8, 128, 128))
    passes = {"cpu": 1, "cuda": 7.5, "tpu": 6}[platform]
    assert plan.compute_time == pytest.approx(passes * cubes * 128**3 / 1e8, rel=0.01)


def test_a_large_cholesky_takes_no_less_than_its_arithmetic_at_the_peak_rate():
    assert seconds(jnp.linalg.cholesky, struct(65536, 65536)) > 65536**3 / 3 / 494e12


def test_a_sort_costs_a_pass_for_each_doubling():
    assert seconds(jax.lax.sort, struct(64, 2**20)) / seconds(jnp.sin, struct(64, 2**20)) >= 20

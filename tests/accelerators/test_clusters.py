"""Compile-only devices, and the compilers' side of what ``Target`` says."""

import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import P

import autoshard
from autoshard import AutoshardError, DeviceMesh
from autoshard.hardware import absent, presets
from autoshard.hardware.target import TARGETS
from autoshard.ir import Type
from autoshard.spmd import tally
from tests.harness import mlp_inputs, mlp_loss, sgd_step, struct

ARGS = mlp_inputs(8192, 2048, 3, lambda *shape: struct(*shape, dtype=jnp.bfloat16))


def with_devices(mesh):
    return DeviceMesh(mesh.shape, devices=absent.devices_for(mesh.hardware, mesh.shape))


@pytest.mark.parametrize("name", ["a100-40gb", "a100", "h100", "tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-7x"])
def test_one_call_audits_a_step_for_a_preset(name, platform):
    if presets.PRESETS[name].platform != platform:
        pytest.skip("for the other compiler")
    mesh = DeviceMesh((2, 8), hardware=name)
    audit = autoshard.parallelize(sgd_step, mesh, donate_argnums=0).audit(*ARGS)
    assert audit.compiled.peak_memory > 0 and audit.compiled.bytes_sent == pytest.approx(
        audit.predicted.bytes_sent, rel=0.5
    )
    assert with_devices(mesh).hardware.name == name


def test_compile_only_devices_are_detected_follow_a_laptops_plan_and_refuse_to_run(mesh, platform, tmp_path):
    laptop = DeviceMesh((2, 2), hardware=mesh.hardware.name)
    autoshard.parallelize(sgd_step, laptop).plan(*ARGS).save(tmp_path / "plan.json")
    autoshard.clear_cache()
    cluster = with_devices(mesh)
    assert cluster.hardware.platform == platform
    step = autoshard.parallelize(sgd_step, cluster, plan=tmp_path / "plan.json")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert step.lower(*ARGS).compile().memory_analysis() and "solve" not in autoshard.cache_info().seconds
    with pytest.raises(AutoshardError, match="only compile"):
        step(*ARGS)


def test_an_audit_counts_the_collectives_of_the_final_program(mesh):
    mesh = DeviceMesh(mesh.shape, hardware=mesh.hardware.name, devices="absent")
    step = autoshard.parallelize(lambda xs: [x.sum(0) for x in xs], mesh, in_shardings=P(("x", "y")), out_shardings=P())
    args = [struct(64, 128 * n) for n in range(1, 7)]
    audit, text = step.audit(args), step.lower(args).compile().as_text()
    assert audit.agrees and audit.predicted.counts == {"all-reduce": 6}
    assert audit.compiled.counts == {"all-reduce": len(re.findall(r" all-reduce(?:-start)?\(.*channel_id", text)) or 1}
    assert audit.compiled.counts["all-reduce"] < 6


def test_stages_are_audited(mesh):
    step = autoshard.parallelize(autoshard.grad(mlp_loss, microbatches=2), mesh, stages=2)
    assert sorted(step.audit(*mlp_inputs(256, 128, 4, struct)).stages) == [0, 1]


@pytest.mark.only("tpu")
def test_a_program_that_the_compiler_refuses_is_planned_again(platform, monkeypatch):
    """The planner is made blind to memory, until it has been told to use less."""
    monkeypatch.setattr(tally, "_PACKING", 0.3)

    def fn(x):
        return jax.lax.optimization_barrier(jnp.outer(x, x))[::512].sum(0)

    fast = autoshard.Hardware(
        flops=1e30, memory_bandwidth=1e30, memory=16e9, bandwidth=1e12, latency=1, name="tpu-v5e", platform="tpu"
    )
    step = autoshard.parallelize(
        fn, DeviceMesh(4, hardware=fast, devices="absent"), in_shardings=P(), out_shardings=P()
    )
    before = step.plan(struct(2**16 + 2**13))
    with pytest.warns(UserWarning, match="Planning again"):
        assert step.audit(struct(2**16 + 2**13)).compiled.peak_memory < 16e9
    assert step.plan(struct(2**16 + 2**13)).peak_memory < before.peak_memory


@pytest.mark.parametrize("precision", [None, "highest"])
def test_gathers_are_as_wide_as_predicted(mesh, precision):
    def fn(x, w):
        return jnp.dot(x, jax.lax.with_sharding_constraint(w, P()), precision=precision)

    rows = P(("x", "y"))
    audit = autoshard.parallelize(fn, mesh, in_shardings=rows, out_shardings=rows).audit(
        struct(4096, 1024), struct(1024, 1024)
    )
    assert audit.compiled.bytes_sent == pytest.approx(audit.predicted.bytes_sent)


@pytest.mark.parametrize("shape", [(1000, 1000), (4096, 1024, 3), (100, 100, 100)])
def test_arrays_are_as_large_as_predicted(mesh, platform, shape):
    compiled = autoshard.parallelize(jnp.sin, mesh, in_shardings=P(), out_shardings=P()).lower(struct(*shape)).compile()
    held = TARGETS[platform].bytes_held(Type(shape, "f32"))
    assert compiled.memory_analysis().argument_size_in_bytes == pytest.approx(held, rel=0.01)


def test_a_ragged_dot_is_as_much_arithmetic_as_predicted(mesh):
    args = struct(4096, 512, dtype=jnp.bfloat16), struct(16, 512, 512, dtype=jnp.bfloat16), struct(16, dtype="int32")
    step = autoshard.parallelize(jax.lax.ragged_dot, DeviceMesh((1, 1), hardware=mesh.hardware, devices="absent"))
    audit = step.audit(*args)
    assert audit.compiled.compute_time == pytest.approx(audit.predicted.compute_time, rel=0.5)

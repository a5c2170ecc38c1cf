"""A plan is for its hardware's platform, whichever machine makes it."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

import autoshard
from autoshard import AutoshardError, DeviceMesh, Hardware, Plan
from autoshard.hardware.target import TARGETS
from autoshard.ir import Type
from tests.harness import assert_same, check, device_ops, eager_mesh, mlp_inputs, normal, sgd_step, struct

X = normal(8, 16, 16)


def differs_by_platform(x):
    noise = jax.random.normal(jax.random.key(0), x.shape)
    return jnp.linalg.cholesky(x @ x.swapaxes(1, 2) + jnp.eye(16)), jnp.cumsum(x, 1) + noise, jnp.fft.fft(x)


@pytest.mark.parametrize("name", ["h100", "tpu-v5e"])
def test_simulated_devices_change_nothing_in_a_presets_plan(name):
    args = mlp_inputs(8192, 4096, 4, lambda *shape: struct(*shape, dtype=jnp.bfloat16))
    meshes = DeviceMesh((2, 4), hardware=name), DeviceMesh((2, 4), hardware=name, devices="absent")
    simulated, absent = (autoshard.parallelize(sgd_step, mesh).plan(*args) for mesh in meshes)
    assert simulated.mesh.devices and dataclasses.replace(simulated, mesh=absent.mesh) == absent


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_simulated_devices_run_another_platforms_plan_in_its_layouts(platform):
    step = autoshard.parallelize(differs_by_platform, eager_mesh(2, 4, platform=platform))
    plan = step.plan(X)
    assert not device_ops(plan, "lapack_spotrf_ffi")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = step(X)
    assert_same(results, jax.jit(differs_by_platform)(X), atol=1e-3)
    assert jax.tree.map(lambda x: x.sharding, results) == plan.out_shardings
    assert step.plan(X) == plan and step.audit(X).agrees


def test_simulated_devices_run_its_stages_and_callbacks():
    def loss(params, batch):
        jax.debug.callback(lambda: None)
        return sgd_step(params, batch)[1] + jax.random.normal(jax.random.key(0))

    mesh = eager_mesh(2, 4, platform="tpu")
    check(loss, *mlp_inputs(), mesh=mesh)
    step = autoshard.grad(lambda ws, x: jnp.cumsum(jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1]), 1).mean(), microbatches=2)
    assert len(check(step, [X[0], X[1]], X[2], mesh=mesh, stages=2).stages) == 2


def test_a_plan_from_elsewhere_is_followed_without_solving(tmp_path):
    absent = DeviceMesh((2, 4), hardware=eager_mesh(2, 4, platform="cuda").hardware, devices="absent")
    autoshard.parallelize(differs_by_platform, absent).plan(X).save(tmp_path / "plan.json")
    autoshard.clear_cache()
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded.mesh.hardware.platform == "cuda"
    assert autoshard.parallelize(differs_by_platform, loaded.mesh, plan=loaded).plan(X).decision == loaded.decision
    assert "solve" not in autoshard.cache_info().seconds


def test_offloading_shows_in_an_accelerators_plan():
    def fn(x):
        return jax.device_put(jax.device_put(jnp.sin(x), jax.memory.Space.Host), jax.memory.Space.Device) * 2

    plan = autoshard.parallelize(fn, DeviceMesh(8, hardware="h100")).plan(X)
    assert len(device_ops(plan, "annotate_device_placement")) == 2


def test_a_kernel_that_asks_for_its_chip_is_told_the_presets():
    seen = []
    autoshard.parallelize(
        lambda x: seen.append(pltpu.get_tpu_info().generation), DeviceMesh(8, hardware="tpu-v6e")
    ).plan(X)
    assert seen == [6]


def test_what_only_the_cpu_has_is_planned_in_that_form():
    negate = Primitive("negate_on_cpu")
    negate.def_abstract_eval(lambda x: x)
    mlir.register_lowering(negate, mlir.lower_fun(jnp.negative, multiple_results=False), "cpu")
    with pytest.warns(UserWarning, match="cannot lower the function for cuda.*negate_on_cpu"):
        plan = check(negate.bind, X, mesh=DeviceMesh(8, hardware="h100"))
    assert "cannot lower the function for cuda" in plan.notes[0].text


def test_a_tpu_pads_to_tiles_in_the_best_order():
    held = TARGETS["tpu"].bytes_held
    assert held(Type((100, 100), "f32")) == pytest.approx(4 * 104 * 128)
    assert held(Type((1024, 8, 3), "f32")) == TARGETS["cuda"].bytes_held(Type((1024, 8, 3), "f32")) == 4 * 1024 * 24


@pytest.mark.parametrize(
    ("platform", "precision", "share"), [("tpu", None, 0.5), ("tpu", "highest", 1), ("cuda", None, 1)]
)
def test_a_tpu_gathers_what_it_will_round_in_bfloat16(platform, precision, share):
    def fn(x, w):
        return jnp.dot(x, jax.lax.with_sharding_constraint(w, jax.P()), precision=precision)

    step = autoshard.parallelize(
        fn, eager_mesh(8, platform=platform), in_shardings=jax.P("x"), out_shardings=jax.P("x")
    )
    assert step.plan(struct(64, 256), struct(256, 256)).bytes_sent == share * 4 * 256**2 * 7 / 8


def test_an_unknown_platform_is_refused():
    with pytest.raises(AutoshardError, match="platform must be one of cpu, cuda"):
        Hardware(flops=1, memory_bandwidth=1, memory=1, bandwidth=1, platform="gpu")


def test_an_empty_residual_leaves_a_shard_maps_operands_split():
    kernel = jax.custom_vjp(jnp.sin)
    kernel.defvjp(lambda x: (jnp.sin(x), (x, 2 * x[:0, 0])), lambda kept, g: (g * jnp.cos(kept[0]) + kept[1].sum(),))
    mesh, rows = eager_mesh(8), jax.P("x")
    wrapped = jax.shard_map(kernel, mesh=mesh.jax_mesh, in_specs=rows, out_specs=rows, check_vma=False)
    plan = check(jax.grad(lambda x: jnp.sum(wrapped(x) ** 2)), X, mesh=mesh, in_shardings=rows, out_shardings=rows)
    assert plan.bytes_sent == 0 and not plan.notes

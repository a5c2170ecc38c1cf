"""Each op's forms on one device, and each collective, get through the compiler."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import io_callback

import autoshard
from tests.harness import counts, random_plans, struct
from tests.ops import test_composite, test_on_device, test_ragged_dot

BOTH = ("x", "y")
CASES = {
    **test_on_device.CASES,
    **{
        f"composite of {name}": (test_composite.composite(fn), *args)
        for name, (fn, *args) in test_composite.CASES.items()
    },
    "ragged dot": (test_ragged_dot.with_gradients, struct(512, 256), struct(8, 256, 256), struct(8, dtype="int32")),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_under_strategies_drawn_at_random(name, mesh, thorough):
    fn, *args = CASES[name]
    args = [struct(128, 128, 128)] if name == "narrow types" else args  # a TPU has no small arrays of 2-bit elements
    for seed in range(8 if thorough else 1):
        with random_plans(seed):
            assert autoshard.parallelize(fn, mesh).audit(*args).compiled.peak_memory > 0


TYPES = (
    "bool int2 int4 uint4 float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3fn float8_e4m3b11fnuz float8_e8m0fnu int16"
)


@pytest.mark.parametrize("dtype", [*TYPES.split(), "bfloat16", "float32"])
def test_each_way_to_move_each_type(dtype, mesh):
    layouts = [P(), P(("y", "x")), P(None, BOTH)]
    step = autoshard.parallelize(lambda *xs: list(xs), mesh, in_shardings=P(BOTH), out_shardings=layouts)
    args = [struct(256, 1024, dtype=dtype)] * 3
    audit = step.audit(*args)
    assert counts(step.plan(*args)).keys() >= {"all-gather", "collective-permute"}
    assert audit.agrees and audit.compiled.bytes_sent == pytest.approx(audit.predicted.bytes_sent)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint32", "bfloat16", "float16", "float32", "complex64"])
@pytest.mark.parametrize(("layout", "kind"), [(P(), "all-reduce"), (P(BOTH), "reduce-scatter")])
def test_each_way_to_sum_each_type(dtype, layout, kind, mesh):
    mesh = autoshard.DeviceMesh(mesh.shape, hardware=mesh.hardware.name, devices="absent")
    step = autoshard.parallelize(lambda x: x.sum(0, dtype), mesh, in_shardings=P(BOTH), out_shardings=layout)
    audit = step.audit(struct(64, 1024, 256, dtype=dtype))
    assert {
        kind,
        "all-to-all",
    } & audit.predicted.counts.keys() and audit.compiled.bytes_sent >= 0.99 * audit.predicted.bytes_sent


@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
def test_a_scaled_dot_compiles_and_on_one_gpu_keeps_its_kernel(mesh, platform, shape):
    mesh = autoshard.DeviceMesh(shape, hardware=mesh.hardware, devices="absent")
    x, w = struct(256, 512, dtype=jnp.float8_e4m3fn), struct(512, 256, dtype=jnp.float8_e4m3fn)
    args = x, w, struct(256, 16, dtype=jnp.float8_e8m0fnu), struct(16, 256, dtype=jnp.float8_e8m0fnu)
    lowered = autoshard.parallelize(test_composite.scaled_dot, mesh).lower(*args)
    assert '"xla.scaled_dot"' in lowered.as_text()
    assert ("scaled-dot(" in lowered.compile().as_text()) == (
        platform == "cuda" and mesh.size == 1
    ) or platform == "tpu"


def test_callbacks_take_the_platforms_form_and_no_collectives_channel(mesh, platform):
    def fn(x):
        jax.debug.print("{}", x.sum())
        y = io_callback(np.sin, x, jax.pure_callback(np.cos, x, x @ x), ordered=True)
        return jax.lax.fori_loop(0, 3, lambda _, y: jax.pure_callback(np.tanh, y, y @ x), y)

    lowered = autoshard.parallelize(fn, mesh, in_shardings=P(BOTH)).lower(struct(128, 128))
    text = lowered.as_text()
    channels = re.findall(r"handle = (\d+), type = (\d)", text)
    assert len({number for number, _ in channels}) == len(channels) > 0
    assert "cpu_callback" not in text
    assert text.count("stablehlo.send" if platform == "tpu" else "python_gpu_callback") == 4
    assert lowered.compile().memory_analysis()


@pytest.mark.parametrize("layout", [P(), P(BOTH), P(None, BOTH)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_split_lookup_is_summed_as_bits_and_sends_no_more(dtype, layout, mesh, platform):
    step = autoshard.parallelize(lambda table, at: table[at], mesh, in_shardings=(P(BOTH), P()), out_shardings=layout)
    with jax.enable_x64(dtype == "float64"):
        audit = step.audit(struct(2**17, 1024, dtype=dtype), struct(512, dtype="int32"))
    assert audit.predicted.counts.keys() & {"all-reduce", "reduce-scatter"}
    copies = 3 if (platform, dtype) == ("tpu", "float64") else 1.51  # a TPU has no 64-bit sum of its own
    assert audit.compiled.bytes_sent <= copies * 512 * 1024 * jnp.dtype(dtype).itemsize


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_terms_are_accumulated_in_float32(dtype, mesh):
    def fn(xs, images):
        def add(total, step):
            x, image = step
            return total + x.T @ x + jax.lax.conv(image, image, [1], "VALID")[..., 0], None

        return jax.lax.scan(add, jnp.zeros((128, 128), dtype), (xs, images))[0]

    mesh = autoshard.DeviceMesh(mesh.shape, hardware=mesh.hardware.name, devices="absent")
    step = autoshard.parallelize(fn, mesh, in_shardings=(P(None, BOTH), P(None, None, BOTH)), out_shardings=P())
    audit = step.audit(struct(8, 2**14, 128, dtype=dtype), struct(8, 128, 2**12, 4, dtype=dtype))
    assert audit.agrees and audit.compiled.bytes_sent == pytest.approx(audit.predicted.bytes_sent)
    assert 128 * 128 * 4 < audit.compiled.bytes_sent < 2 * 128 * 128 * 4

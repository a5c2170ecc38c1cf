"""Meshes, inputs and comparisons that the tests share."""

import contextlib
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoshard
from autoshard import fitting
from autoshard.hlo import compile_with_dump, read_usage


def eager_mesh(*shape, **figures):
    """Slow devices and fast links, so that even small programs are worth splitting."""
    defaults = {"flops": 1e8, "memory_bandwidth": 1e8, "memory": 1e10, "bandwidth": 1e10, "latency": 1e-9}
    return autoshard.DeviceMesh(shape, hardware=autoshard.Hardware(**defaults | figures))


def gpu_mesh(*shape, **figures):
    """Accelerators, with a fast link along the last axis and slow ones along the others."""
    links = [2.5e10] * (len(shape) - 1) + [3e11]
    defaults = {"flops": 4e14, "memory_bandwidth": 3e12, "memory": 8e10, "bandwidth": links, "latency": 5e-6}
    return autoshard.DeviceMesh(shape, hardware=autoshard.Hardware(**defaults | figures))


def import_nnx():
    """Flax NNX rests on JAX's private names, so a new JAX can come out before a Flax that imports with it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def normal(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


def struct(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_same(got, want, rtol=1e-4, atol=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            np.testing.assert_allclose(np.asarray(a, np.complex128), np.asarray(b, np.complex128), rtol, atol)
        else:
            np.testing.assert_array_equal(a, b)


def check(fn, *args, mesh=None, **options):
    """Runs ``fn`` sharded, compares it with ``jax.jit``, and returns its plan."""
    step = autoshard.parallelize(fn, mesh or eager_mesh(2, 4), **options)
    assert_same(step(*args), jax.jit(fn)(*args))
    return step.plan(*args)


@contextlib.contextmanager
def random_plans(seed):
    """Replaces the solver by dice. Any choice of strategies has to give the right numbers."""
    rng = np.random.default_rng(seed)

    def fit(folded, limit, time_limit, solver, record):
        folded.colours = np.arange(len(folded.space.nodes))
        choice = rng.integers([len(node.strategies) for node in folded.space.nodes])
        return fitting.realise(folded, choice, bool(seed % 2), 0.0, record)

    autoshard.clear_cache()
    try:
        with mock.patch.object(fitting, "fit", fit):
            yield
    finally:
        autoshard.clear_cache()


def check_random_plans(fn, *args, seeds=range(4), mesh=None, **tolerances):
    """Runs ``fn`` under strategies that are drawn at random, and returns their plans."""
    want, plans = jax.jit(fn)(*args), []
    for seed in seeds:
        with random_plans(seed):
            step = autoshard.parallelize(fn, mesh or eager_mesh(2, 4))
            assert_same(step(*args), want, **tolerances)
            plans.append(step.plan(*args))
    return plans


def assert_collectives_as_planned(step, *args):
    """Exactly, in the program that leaves the partitioner. The final one may have combined or saved some."""
    audit = step.audit(*args)
    partitioned = read_usage(compile_with_dump(step.lower(*args))[1], step.mesh)
    assert audit.agrees and partitioned.counts == audit.predicted.counts
    assert math.isclose(partitioned.bytes_sent, audit.predicted.bytes_sent, rel_tol=0.01)
    return audit


def device_ops(plan, name):
    """The ops of one device's program that have this name, or are custom calls of it."""
    return [op for op in plan.search.partitioned.module.main.walk() if name in (op.name, op.target)]


def kernel_shapes(plan):
    """The shape of the first result of each kernel, on one device."""
    return [op.results[0].shape for op in device_ops(plan, "autoshard.kernel")]


def counts(plan):
    """How often each kind of collective runs in a step."""
    kinds = {collective.kind for collective in plan.collectives}
    return {kind: sum(c.times for c in plan.collectives if c.kind == kind) for kind in kinds}


def mlp_loss(params, batch):
    x = batch["x"]
    for w in params[:-1]:
        x = jnp.tanh(x @ w)
    return jnp.mean((x @ params[-1] - batch["y"]) ** 2)


def mlp_inputs(batch=32, width=16, layers=2, make=normal):
    params = [make(width, width) for _ in range(layers)]
    if make is normal:
        params = [normal(width, width, seed=i, scale=width**-0.5) for i in range(layers)]
    return params, {"x": make(batch, width), "y": make(batch, width)}


def sgd_step(params, batch):
    loss, grads = jax.value_and_grad(mlp_loss)(params, batch)
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), loss

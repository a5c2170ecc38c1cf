"""Callbacks run once, and what has no rule runs replicated. The plan says so."""

import contextlib
import inspect
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

import autoshard
from autoshard import compat
from autoshard.callbacks import relay
from tests.harness import assert_same, check, eager_mesh, normal, struct

X = normal(16, 16, scale=0.3)


def test_each_callback_runs_once_on_whole_values_and_the_plan_names_its_line():
    seen = []

    def centre(x):
        seen.append(("pure", x.shape))
        return np.asarray(x) - np.median(x, 0)

    def fn(x):
        jax.debug.callback(lambda y: seen.append(("debug", y.shape)), x * 2)
        io_callback(lambda y: seen.append(("io", y.shape)), None, x * 3)
        return jax.pure_callback(centre, struct(16, 16), x @ x) @ x

    step = autoshard.parallelize(fn, eager_mesh(2, 4), in_shardings=P("x", "y"))
    assert_same(step(X), (X @ X - np.median(X @ X, 0)) @ X)
    jax.effects_barrier()
    assert sorted(seen) == [(kind, (16, 16)) for kind in ("debug", "io", "pure")]
    _, first = inspect.getsourcelines(fn)
    notes = step.plan(X).notes
    assert [note.source for note in notes] == [f"{__file__}:{first + i}" for i in (1, 2, 3)]
    assert all("host callback runs once" in note.text for note in notes)


def test_ordered_callbacks_keep_their_order_through_loops_and_branches():
    log = []

    def pull(tag):
        log.append(int(tag))
        return np.full(16, len(log), np.float32)

    def body(x, i):
        x = x @ x + io_callback(pull, struct(16), i, ordered=True)
        return lax.cond(i == 1, lambda: x + io_callback(pull, struct(16), -i, ordered=True), lambda: x) / 99, None

    def fn(x):
        return lax.scan(body, x, jnp.arange(3))[0]

    want = jax.block_until_ready(jax.jit(fn)(X))
    log.clear()
    assert_same(autoshard.parallelize(fn, eager_mesh(2, 3))(X), want)
    assert log == [0, 1, -1, 2]


def test_a_callbacks_results_reach_every_device_bit_for_bit():
    values = [np.array([-0.0, np.nan, 1e-45, -np.inf], np.float32), np.array([True, False]), np.array([1 - 2j], "F")]
    step = autoshard.parallelize(lambda: io_callback(lambda: values, values), eager_mesh(8))
    for got, want in zip(step(), values):
        assert {np.asarray(shard.data).tobytes() for shard in got.addressable_shards} == {want.tobytes()}


def test_a_callback_keeps_64_bits():
    with jax.enable_x64(True):
        x = X.astype(np.float64)
        step = autoshard.parallelize(lambda x: jax.pure_callback(np.sin, x, x), eager_mesh(8))
        assert_same(step(x), np.sin(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int4])
def test_a_callback_on_large_arrays_needs_no_spare_thread(dtype):
    def fn(x):
        y = jnp.sign(x).astype(dtype)
        return jax.pure_callback(lambda a, b: jnp.maximum(a, b[::-1]), y, y, y.T).astype(x.dtype)

    x = normal(256, 256)
    step = autoshard.parallelize(fn, eager_mesh(8), in_shardings=P("x"))
    refused = dtype == jnp.int4 and compat.PACKS_IN_A_THREAD
    for _ in range(4):
        with pytest.raises(autoshard.AutoshardError, match="narrower") if refused else contextlib.nullcontext():
            assert_same(step(x), np.maximum(np.sign(x), np.sign(x).T[::-1]))


def test_a_callback_in_a_shard_map_runs_on_each_device():
    seen = []
    region = jax.shard_map(lambda x: jax.debug.callback(seen.append, x), in_specs=P("x"), out_specs=None)
    autoshard.parallelize(lambda x: region(x), eager_mesh(8))(X)
    assert [x.shape for x in seen] == [(2, 16)] * 8


def test_an_exception_in_a_callback_is_raised_and_the_step_still_works():
    later = []

    def positive(x):
        if np.any(np.asarray(x) < 0):
            raise ValueError("negative input")
        return x

    def fn(x):
        y = jax.pure_callback(positive, x, x) @ x
        jax.debug.callback(later.append, y)
        return y

    step = autoshard.parallelize(fn, eager_mesh(2, 4))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: negative input"):
        step(X)
    assert not later
    assert_same(step(abs(X)), abs(X) @ abs(X))
    assert len(later) == 1


def failing(error):
    def callback(x):
        raise error

    return callback


def waits_for(callback, ordered=False):
    def body(carry):
        return io_callback(callback, jax.ShapeDtypeStruct((), bool), carry[1], ordered=ordered), carry[1] @ X

    return lambda x: lax.while_loop(lambda carry: ~carry[0], body, (False, x))[1]


def doubled_until_large(callback):
    return lambda x: lax.while_loop(lambda y: y.sum() < 9, lambda y: 2 * y, jax.pure_callback(callback, x, x))


def in_a_very_long_loop(callback):
    return lambda x: lax.fori_loop(0, 10**9, lambda _, y: jax.pure_callback(callback, y, y), x)


def on_each_device(fn):
    return lambda x: jax.shard_map(fn, in_specs=P("x"), out_specs=P("x"), check_vma=False)(x) @ x


@pytest.mark.parametrize("error", [ValueError("crashed"), SystemExit("crashed")], ids=["error", "exit"])
@pytest.mark.parametrize("form", [waits_for, doubled_until_large, in_a_very_long_loop])
@pytest.mark.parametrize("place", [lambda fn: fn, on_each_device], ids=["once", "shard_map"])
def test_a_failed_callback_ends_any_loop(error, form, place):
    step = autoshard.parallelize(place(form(failing(error))), eager_mesh(8))
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{type(error).__name__}: crashed"):
        step(X)


def test_devices_take_the_same_branch_after_one_has_failed():
    has_failed = threading.Event()

    def is_fine(device):
        assert device == 0 or has_failed.wait(20)
        return np.True_

    def fail(x):
        has_failed.set()
        raise ValueError("crashed")

    def fn(x):
        fine = io_callback(is_fine, jax.ShapeDtypeStruct((), bool), lax.axis_index("x"))
        return io_callback(fail, x, lax.cond(fine, lambda: x, lambda: lax.psum(x, "x")))

    with pytest.raises(jax.errors.JaxRuntimeError, match="crashed"):
        autoshard.parallelize(on_each_device(fn), eager_mesh(8))(X)


def test_a_failed_callback_is_raised_from_a_lowered_step():
    step = autoshard.parallelize(waits_for(failing(ValueError("crashed"))), eager_mesh(2, 4))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: crashed"):
        jax.block_until_ready(step.lower(X).compile()(X))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_slow_callback_keeps_the_other_devices_out_of_collectives(ordered, monkeypatch):
    """XLA would abort if they stayed in one. Here the callback lasts until they have all come to wait for it."""
    waiting, wait = threading.Semaphore(0), relay.Relay.wait

    def slow(x):
        assert all(waiting.acquire(timeout=20) for _ in range(7))
        return x + 1

    def fn(x):
        return io_callback(slow, x, x @ x, ordered=ordered) @ x, jnp.sin(x).T @ jnp.cos(x)

    monkeypatch.setattr(relay.Relay, "wait", lambda self: (waiting.release(), wait(self))[1])
    step = autoshard.parallelize(fn, eager_mesh(2, 4), in_shardings=P(("x", "y")), out_shardings=P())
    assert_same(step(X), ((X @ X + 1) @ X, np.sin(X).T @ np.cos(X)))


def test_an_ordered_print_needs_one_device(capsys):
    def fn(x):
        jax.debug.print("first {}", x[0, 0] * 0 + 1, ordered=True)

    with pytest.raises(autoshard.AutoshardError, match="ordered=False"):
        autoshard.parallelize(fn, eager_mesh(8))(X)
    autoshard.parallelize(fn, eager_mesh(1))(X)
    jax.effects_barrier()
    assert capsys.readouterr().out == "first 1.0\n"


@pytest.mark.filterwarnings("ignore:.*splittable")
def test_an_unknown_custom_call_is_replicated_and_the_plan_names_its_line():
    def fn(x):
        return jax.ffi.ffi_call("unheard_of", x)(x @ x) @ x

    step = autoshard.parallelize(fn, eager_mesh(2, 4), in_shardings=P("x", "y"))
    (note,) = step.plan(X).notes
    assert note.source == f"{__file__}:{inspect.getsourcelines(fn)[1] + 1}"
    assert "unheard_of runs replicated" in note.text
    (line,) = [line for line in step.lower(X).as_text().splitlines() if "@unheard_of" in line]
    assert line.endswith("(tensor<16x16xf32>) -> tensor<16x16xf32>")


def test_custom_calls_for_special_functions_are_split():
    plan = check(lambda x: lax.lgamma(x) + lax.digamma(x), abs(X) + 1)
    assert not plan.notes
    assert not plan.out_shardings.is_fully_replicated

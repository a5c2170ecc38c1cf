import concurrent.futures
import gc
import os
import subprocess
import sys
import threading
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import autoshard
from autoshard import AutoshardError, Plan, cache, compilation, ilp
from tests.harness import assert_same, eager_mesh, mlp_inputs, normal, sgd_step


@pytest.fixture(autouse=True)
def empty_cache():
    autoshard.clear_cache()


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def has_solved():
    solved = "solve" in autoshard.cache_info().seconds
    autoshard.clear_cache()
    return solved


def test_the_key_has_constants_and_options_but_no_names_or_lines():
    def plan(fn, mesh=None, **options):
        autoshard.parallelize(fn, mesh or eager_mesh(2), **options).plan(normal(4))
        return autoshard.cache_info()[:2]

    def twice(x):
        return x * 2

    assert plan(twice) == (0, 1)
    assert plan(lambda x: x * 2) == (1, 1)
    assert plan(lambda x: x * 3) == (1, 2)
    assert plan(twice, memory_limit="1 GB") == (1, 3)
    assert plan(twice, eager_mesh(2, flops=1e9)) == (1, 4)
    assert {"trace", "clean_up", "solve"} <= autoshard.cache_info().seconds.keys()


def test_eight_threads_on_one_key_compile_once():
    args, ready = mlp_inputs(), threading.Barrier(8)

    def call(_):
        ready.wait()
        return jax.block_until_ready(autoshard.parallelize(sgd_step, eager_mesh(2))(*args))

    with counting(compilation.Compilation, "lower") as lower, concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, range(8)))
    assert (lower.call_count, autoshard.cache_info()[:3]) == (1, (7, 1, 1))
    assert_same(results, [sgd_step(*args)] * 8)


def test_the_least_recently_used_entry_goes_first():
    small = cache.Cache(2)
    for key in "abac":
        small.get(key, object)
    assert [small.peek(key) is not None for key in "abc"] == [True, False, True]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize(("owner", "name"), [(ilp, "solve"), (jax.stages.Lowered, "compile")])
def test_a_failed_compile_leaves_no_entry(owner, name, error):
    step = autoshard.parallelize(jnp.sum, eager_mesh(2))
    with mock.patch.object(owner, name, side_effect=error), pytest.raises(error):
        step(normal(8))
    assert autoshard.cache_info().size == 0
    assert_same(step(normal(8)), jnp.sum(normal(8)))


def test_a_call_in_flight_outlives_release():
    def fn(x):
        return jax.pure_callback(lambda x: (step.release(), autoshard.clear_cache(), x)[2], x, x) * 2

    step = autoshard.parallelize(fn, eager_mesh(2))
    for _ in range(2):
        assert_same(step(normal(8)), 2 * normal(8))


def test_memory_is_flat_over_200_cycles():
    client, mesh, x = jax.devices()[0].client, eager_mesh(2), normal(2)

    def cycle(number):
        step = autoshard.parallelize(lambda x: x + number, mesh)
        step(x).block_until_ready()
        entry = weakref.ref(cache.CACHE.peek(step._warm.variant.key))
        step.release() if number % 2 else autoshard.clear_cache()
        return entry

    def held(numbers):
        entries = list(map(cycle, numbers))
        gc.collect()
        assert not any(entry() for entry in entries)
        return len(client.live_executables()), len(gc.get_objects())

    (executables, objects), (later_executables, later_objects) = held(range(20)), held(range(20, 200))
    assert later_executables <= executables
    assert later_objects - objects < 180 * 25  # a compile makes thousands


def scanning(x):
    return jax.lax.scan(lambda total, row: (total + row.sum(), None), 0.0, x)[0]


def calling_back(x):
    return jax.pure_callback(lambda x: x, x, x) * 2


def staged(x):
    return autoshard.stage_boundary(x @ x.T) @ x


@pytest.mark.parametrize(
    ("fn", "stages", "way"), [(scanning, None, "release"), (calling_back, None, "clear_cache"), (staged, 2, "eviction")]
)
def test_a_signature_leaves_nothing_while_its_function_lives(fn, stages, way, monkeypatch):
    monkeypatch.setattr(cache.CACHE, "_max_size", 1)
    step = autoshard.parallelize(fn, eager_mesh(2), stages=stages)
    step(normal(2, 2)).block_until_ready()
    entry = cache.CACHE.peek(step._warm.variant.key)
    held = [weakref.ref(x) for x in (entry, entry.planner.program.mlir)]
    del entry
    {"release": step.release, "clear_cache": autoshard.clear_cache, "eviction": lambda: step.plan(normal(2, 4))}[way]()
    for _ in range(3):  # each of JAX's weak caches lets go of the next one's key
        if any(reference() for reference in held):
            gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_a_function_forgets_the_signatures_that_the_cache_has_dropped(monkeypatch):
    monkeypatch.setattr(cache.CACHE, "_max_size", 2)
    step = autoshard.parallelize(jnp.sum, eager_mesh(2))
    for length in range(1, 5):
        step(normal(length))
    assert (len(step._variants), len(step._agreed)) == (2, 0)
    step.release()
    assert not step._variants


def test_plans_persist_and_a_damaged_entry_is_replaced(tmp_path, monkeypatch):
    def plan(**options):
        return autoshard.parallelize(sgd_step, eager_mesh(2, 2), **options).plan(*mlp_inputs())

    first = plan(cache_dir=tmp_path)
    assert has_solved()
    monkeypatch.setenv("AUTOSHARD_CACHE_DIR", str(tmp_path))
    assert plan() == first and not has_solved()
    (entry,) = tmp_path.iterdir()
    for text in (entry.read_text()[:300], entry.read_text().replace(first.decision.space, "0")):
        entry.write_text(text)
        with pytest.warns(UserWarning, match="is damaged"):
            assert plan() == first and has_solved()
    assert plan() == first and not has_solved()


def test_a_folder_that_cannot_be_written_costs_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write to the plan cache"):
        assert autoshard.parallelize(jnp.sum, eager_mesh(2), cache_dir=tmp_path / "file")(jnp.ones(8)) == 8


def test_a_second_process_skips_the_solver_and_the_compiler_and_can_still_audit(tmp_path):
    script = """
import jax, numpy as np, autoshard
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
step = autoshard.parallelize(lambda x: (x @ x).sum(), autoshard.DeviceMesh(2), in_shardings=jax.P("x"))
step(np.ones((8, 8)))
print("solve" in autoshard.cache_info().seconds, any(hits), step.audit(np.ones((8, 8))).agrees)
"""
    settings = {
        "AUTOSHARD_CACHE_DIR": str(tmp_path / "plans"),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "executables"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_NUM_CPU_DEVICES": "2",
    }
    runs = [subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings) for _ in range(2)]
    assert [run.split() for run in runs] == [[b"True", b"False", b"True"], [b"False", b"True", b"True"]]


@pytest.fixture
def saved(tmp_path):
    autoshard.parallelize(sgd_step, eager_mesh(2, 2)).plan(*mlp_inputs()).save(tmp_path / "plan.json")
    autoshard.clear_cache()
    return tmp_path / "plan.json"


def test_a_supplied_plan_solves_nothing(saved):
    step = autoshard.parallelize(sgd_step, eager_mesh(2, 2), plan=saved)
    assert_same(step(*mlp_inputs()), sgd_step(*mlp_inputs()))
    assert step.plan(*mlp_inputs()) == Plan.load(saved) and not has_solved()


@pytest.mark.parametrize(
    ("fn", "mesh", "inputs", "message"),
    [
        (sgd_step, (4,), {}, r"for a mesh of \{'x': 2, 'y': 2\}, but this one is \{'x': 4\}"),
        (sgd_step, (2, 2), {"batch": 8}, r"its batch\['x'\] is float32\[32, 16\], but here .* float32\[8, 16\]"),
        (lambda params, batch: jax.tree.map(abs, sgd_step(params, batch)), (2, 2), {}, "ops or constants differ"),
    ],
)
def test_a_plan_for_something_else_is_refused(saved, fn, mesh, inputs, message):
    with pytest.raises(AutoshardError, match=message):
        autoshard.parallelize(fn, eager_mesh(*mesh), plan=saved).plan(*mlp_inputs(**inputs))


def test_a_plan_from_another_jax_keeps_its_outer_layouts(saved):
    old = Plan.load(saved)
    saved.write_text(saved.read_text().replace(old.decision.program, "0").replace(f"jax {jax.__version__}", "jax 0.1"))
    step = autoshard.parallelize(sgd_step, eager_mesh(2, 2, bandwidth=1e3), plan=saved)
    with pytest.warns(UserWarning, match="made with jax 0.1 for cpu, so the layouts .* are kept"):
        plan = step.plan(*mlp_inputs())
    assert (plan.in_shardings, plan.out_shardings) == (old.in_shardings, old.out_shardings)
    assert "planned again" in plan.notes[0].text

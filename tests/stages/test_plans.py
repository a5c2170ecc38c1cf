"""What a staged plan says, what "auto" chooses, and how such plans are stored and audited."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import autoshard
from autoshard import AutoshardError, Plan
from tests.harness import check, eager_mesh, gpu_mesh, normal, sgd_step, struct
from tests.stages.models import check_training, gpt, mlp, training
from tests.storage.steps import FIXTURES


def wide_mlp(widths, rows, microbatches):
    def loss(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    def fn(params, x):
        grads = autoshard.grad(loss, microbatches=microbatches)(params, x)
        return jax.tree.map(jnp.subtract, params, grads)

    return fn, [struct(a, b) for a, b in itertools.pairwise(widths)], struct(rows, widths[0])


def plan_of(fn, *args, mesh, **options):
    return autoshard.parallelize(fn, mesh, donate_argnums=0, **options).plan(*args)


def stages_of_weights(plan):
    return [tensor.stages[0] for tensor in plan.arguments[:-1]]


def test_cuts_balance_time():
    plan = plan_of(*wide_mlp([4096] * 3 + [1024] * 25, 8192, 8), mesh=gpu_mesh(2, 1, bandwidth=1e12), stages=2)
    assert stages_of_weights(plan).count(0) <= 3  # of 27
    assert plan.stages[0].time == pytest.approx(plan.stages[1].time, rel=0.2)


def test_cuts_prefer_a_narrow_place():
    plan = plan_of(*wide_mlp([4096] * 4 + [64] + [4096] * 6, 8192, 8), mesh=gpu_mesh(2, 1, bandwidth=1e9), stages=2)
    assert stages_of_weights(plan) == [0] * 4 + [1] * 6
    assert [c.tensor for c in plan.collectives if c.kind == "send"] == ["f32[1024,64]"]


def test_a_loop_that_draws_random_numbers_is_not_taken_for_the_microbatches():
    fn, params, x = wide_mlp([4] * 3, 64, 2)
    noisy = plan_of(
        lambda w, key: fn(w, jax.random.normal(key, x.shape)), params, jax.random.key(0), mesh=eager_mesh(2), stages=2
    )
    assert (noisy.schedule.name, noisy.schedule.microbatches) == ("1f1b", 2)


def test_markers_in_two_towers_make_one_cut():
    loss, params, batch = mlp(cuts=[2])
    model = training(lambda towers, batch: loss(towers[0], batch) * loss(towers[1], batch), [params, params], batch)
    weights = plan_of(*model, mesh=eager_mesh(2), stages=2).arguments[:16]
    assert [tensor.stages for tensor in weights] == ([(0,)] * 4 + [(1,)] * 4) * 2


def test_a_scan_over_constant_weights_is_split():
    loss, params, batch = mlp(stacked=True)
    assert (
        check(lambda batch: loss(params, batch), batch, mesh=eager_mesh(2), stages=2).stages[1].layers == "layers 2..3"
    )


def test_auto_takes_stages_when_only_they_fit_and_else_names_the_least_memory():
    model, mesh = wide_mlp([101] * 9, 4, 4), eager_mesh(2)
    assert len(plan_of(*model, mesh=mesh, stages="auto", memory_limit=5e5).stages) == 2
    with pytest.raises(autoshard.MemoryLimitError, match=r"The least found is [34]\d\d kB"):
        plan_of(*model, mesh=mesh, stages="auto", memory_limit=1e5)


def test_stages_divide_the_slowest_axis():
    plan = plan_of(*training(*mlp()), mesh=eager_mesh(2, 4, bandwidth=(1e10, 1e9)), stages=2)
    assert [stage.devices for stage in plan.stages] == [(0, 1, 4, 5), (2, 3, 6, 7)]


@pytest.mark.parametrize(("bandwidth", "count"), [(2e10, 4), (1e13, 1)])
def test_auto_takes_stages_only_where_they_are_faster(bandwidth, count):
    model, mesh = wide_mlp([8192] * 9, 16384, 16), gpu_mesh(4, 2, bandwidth=(bandwidth, 1e13))
    auto, unstaged = (plan_of(*model, mesh=mesh, stages=stages) for stages in ("auto", None))
    assert len(auto.stages) == count
    assert auto.step_time <= unstaged.step_time / (1.5 if count > 1 else 1)


def test_auto_follows_markers_or_ignores_them():
    model = training(*mlp(cuts=[1]))
    slow = eager_mesh(4, bandwidth=1e4, flops=1e5)
    assert [s.layers for s in plan_of(*model, mesh=slow, stages="auto").stages] in (
        ["all"],
        ["layers 0", "layers 1..3"],
    )
    assert len(plan_of(*model, mesh=eager_mesh(4), stages="auto").stages) == 1


def test_with_1f1b_activations_do_not_grow_with_the_microbatches():
    def activations(microbatches, schedule):
        fn, *args = wide_mlp([32] * 9, 256 * microbatches, microbatches)
        audit = autoshard.parallelize(fn, eager_mesh(2), donate_argnums=0, stages=2, schedule=schedule).audit(*args)
        batch = 256 * microbatches * 32 * 4  # which is held as it came, and again as it is dealt out
        return audit.predicted.peak_memory - 2 * batch, audit.compiled.peak_memory - 2 * batch

    few, many, gpipe = activations(4, "1f1b"), activations(16, "1f1b"), activations(16, "gpipe")
    for side in (0, 1):
        assert many[side] < 1.05 * few[side] < gpipe[side] / 3


def test_the_memory_limit_counts_the_microbatches_in_flight():
    model, mesh = wide_mlp([2048] * 9, 65536, 16), gpu_mesh(2, 2)
    limit = plan_of(*model, mesh=mesh, stages=2).peak_memory
    assert plan_of(*model, mesh=mesh, stages=2, memory_limit=0.95 * limit).peak_memory <= 0.95 * limit
    with pytest.raises(autoshard.MemoryLimitError):
        plan_of(*model, mesh=mesh, stages=2, memory_limit=limit, schedule="gpipe")


def test_gradients_are_reduced_once_a_step_and_the_audit_agrees():
    fn, *args = wide_mlp([16] * 5, 1024, 8)
    audit = autoshard.parallelize(fn, eager_mesh(4, 2, bandwidth=1e7), donate_argnums=0, stages=2).audit(*args)
    assert audit.agrees and "stage 1: bytes sent" in repr(audit)
    for stage in audit.stages.values():
        assert stage.compiled.bytes_sent == pytest.approx(stage.predicted.bytes_sent, rel=0.01)
    assert [0 < stage.compiled.bytes_sent <= 1.05 * 1.5 * 2 * 16 * 16 * 4 for stage in audit.stages.values()] == [
        True
    ] * 2


def test_reports_show_the_stages():
    plan = plan_of(*training(*gpt(stacked=True)), mesh=eager_mesh(4, 2), stages=2)
    assert "2 stages, 1F1B schedule, 4 microbatches, bubble" in str(plan) and "P('stage'" in str(plan)
    assert "not priced for a plan with stages" in plan.explain("qkv")
    assert "The schedule" in plan.to_html() and len(plan.to_networkx()) > 100


def test_a_mesh_without_devices_plans_stages():
    plan = plan_of(*training(*mlp(stacked=True)), mesh=autoshard.DeviceMesh((4, 4), hardware="h100"), stages=4)
    assert dict(plan.in_shardings[0][0]["w"].mesh.shape) == {"stage": 4, "x": 1, "y": 4}


@pytest.mark.parametrize("stacked", [False, True])
def test_a_saved_or_cached_plan_is_followed_without_solving(stacked, tmp_path):
    fn, *args = training(*mlp(stacked=stacked))
    options = {"mesh": eager_mesh(2, 2), "stages": 2, "schedule": "gpipe", "cache_dir": tmp_path}
    plan = plan_of(fn, *args, **options)
    plan.save(tmp_path / "plan.json")
    autoshard.clear_cache()
    assert plan_of(fn, *args, **options) == plan
    step, state = check_training(fn, *args, mesh=options["mesh"], plan=tmp_path / "plan.json", steps=1)
    assert step.plan(state, args[1]) == plan
    assert "solve" not in autoshard.cache_info().seconds
    assert Plan.load(tmp_path / "plan.json").in_shardings[1] == plan.in_shardings[1]
    with pytest.raises(AutoshardError, match="stages=4, but the plan has 2"):
        autoshard.parallelize(fn, plan=plan, stages=4)


@pytest.mark.filterwarnings("ignore:.*the plan was made with")
def test_the_stored_fixture_opens_and_runs():
    plan = Plan.load(FIXTURES / "plan-v1-stages.json")
    assert ([stage.devices for stage in plan.stages], len(plan.schedule.slots)) == ([(0, 1), (2, 3)], 7)
    args = [normal(16, 16, seed=i, scale=0.25) for i in range(2)], {"x": normal(8, 16), "y": normal(8, 16, seed=1)}
    step, _ = check_training(sgd_step, *args, mesh=eager_mesh(2, 2), plan=plan, steps=1)
    assert step.plan(*args).in_shardings == plan.in_shardings


@pytest.mark.parametrize("model", [{"stacked": True}, {"cuts": [1]}])
def test_an_evaluation_step_reads_the_weights_where_training_left_them(model):
    loss, params, batch = mlp(**model)
    layout = plan_of(*training(loss, params, batch), mesh=eager_mesh(4, 2), stages=2).in_shardings[0][0]
    loss = mlp(**model | {"cuts": ()})[0]  # so only the pins say where the cut was
    evaluate = autoshard.parallelize(loss, eager_mesh(4, 2), stages=2, in_shardings=(layout, None))
    plan = evaluate.plan(params, batch)
    assert plan.in_shardings[0] == layout
    assert not any(turn.kind == "prepare" for turn, _ in plan.search.sliced.transfers)

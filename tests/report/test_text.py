import dataclasses
import functools
import inspect
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autoshard
from autoshard.plan import Tensor
from autoshard.report import facts
from autoshard.report.groups import compact, number_ranges
from autoshard.units import format_bytes
from tests.harness import import_nnx
from tests.report import models
from tests.report.models import adam, array, mesh, mlp_loss, mlp_plan, sgd, with_stages

LAYERS = 80


def assert_fits_a_screen(text):
    lines = text.splitlines()
    assert len(lines) <= 50, text
    assert max(map(len, lines)) <= 120, text


def test_the_summary_has_every_part():
    plan = mlp_plan(32, 256)
    text = str(plan)
    assert text == plan.explain()
    assert f"{format_bytes(plan.bytes_sent)} sent" in text
    assert re.search(r"axis x +\(4\) +tensor parallel", text)
    assert re.search(r"params\[2\] +f32\[256,256\] +P\(.*'x'.*\) +65.5 kB", text)
    matmul = inspect.getsourcelines(models.forward)[1] + 2
    assert re.search(rf"(all-\w+|reduce-scatter) over x +f32\[32,256\] +models.py:{matmul}\n", text)
    assert re.search(r"Time .* compute \d+%.*\nMemory .*limit 16 GB.*arguments.*activations.*\nSolver +gap 0%", text)


def test_the_splits_add_up():
    for plan in (mlp_plan(32, 256), with_stages(mlp_plan(32, 256))):
        assert sum(facts.time_split(plan).values()) == pytest.approx(plan.step_time)
        assert sum(facts.memory_split(plan).values()) == pytest.approx(plan.peak_memory)


def test_a_loaded_plan_reads_the_same(tmp_path):
    plan = mlp_plan(32, 256)
    plan.save(tmp_path / "plan.json")
    loaded = autoshard.Plan.load(tmp_path / "plan.json")
    assert str(loaded) == str(plan)
    assert loaded.to_html() == plan.to_html()


def test_printed_specs_and_in_shardings_work_with_plain_jit():
    plan = mlp_plan(32, 64, shape=(2, 4))
    printed = [eval(spec, {"P": P}) for spec in re.findall(r"\] +(P\(.*\)) ", str(plan))]
    assert printed == [sharding.spec for sharding in jax.tree.leaves(plan.in_shardings)]
    assert any(printed)
    *weights, batch = (NamedSharding(plan.mesh.jax_mesh, spec) for spec in printed)
    rng = np.random.default_rng(0)
    params, x = list(rng.normal(size=(4, 64, 64)).astype("f4") / 8), rng.normal(size=(32, 64)).astype("f4")
    expected = jax.jit(sgd(mlp_loss))(params, x)
    for shardings in ((weights, batch), plan.in_shardings):
        result = jax.jit(sgd(mlp_loss), in_shardings=shardings, out_shardings=plan.out_shardings)(params, x)
        np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("axes", [(), ((), ()), (("a", "b"), (), ("it's",), ()), ((), ("x",))])
def test_specs_are_valid_python(axes):
    assert eval(facts.spec_text(axes), {"P": P}) == Tensor("t", (), "int8", axes, 0).spec


def list_state():
    return adam(None, models.decoder_params(LAYERS, 64, 256))[1]


def dict_state():
    params = models.decoder_params(LAYERS, 64, 256)
    layers = {f"layer_{i}": {k: {"kernel": v} for k, v in layer.items()} for i, layer in enumerate(params["layers"])}
    params = {"params": {"embed": params["embed"], **layers}}
    return params, jax.eval_shape(optax.adam(1e-3).init, params)


def nnx_state():
    nnx = import_nnx()

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(4, 64, rngs=rngs)
            self.up, self.down = nnx.Linear(64, 256, rngs=rngs), nnx.Linear(256, 64, rngs=rngs)
            self.norm1, self.norm2 = nnx.LayerNorm(64, rngs=rngs), nnx.LayerNorm(64, rngs=rngs)

    block = nnx.state(nnx.eval_shape(lambda: Block(nnx.Rngs(0))))
    return adam(None, nnx.State({"blocks": dict.fromkeys(range(LAYERS), block)}))[1]


def equinox_state():
    class Block(eqx.Module):
        attention: eqx.nn.MultiheadAttention
        mlp: eqx.nn.MLP
        norm: eqx.nn.LayerNorm

    def make(key):
        block = Block(
            eqx.nn.MultiheadAttention(4, 64, key=key), eqx.nn.MLP(64, 64, 256, 1, key=key), eqx.nn.LayerNorm(64)
        )
        return eqx.filter(block, eqx.is_array)

    return adam(None, eqx.nn.Sequential([jax.eval_shape(make, jax.random.key(0))] * LAYERS))[1]


def holding(state, axes_of):
    """A plan with ``state`` as its arguments, which spares tracing eighty layers four times."""
    leaves = [(f"state{jax.tree_util.keystr(path)}", x) for path, x in jax.tree.leaves_with_path(state)]
    tensors = [Tensor(path, x.shape, str(x.dtype), axes_of(path, x), float(x.size)) for path, x in leaves]
    return dataclasses.replace(mlp_plan(32, 256), arguments=tuple(tensors), search=None)


@pytest.mark.parametrize("make_state", [list_state, dict_state, nnx_state, equinox_state])
def test_eighty_layers_with_adam_fit_a_screen(make_state):
    plan = holding(make_state(), lambda path, x: (("x",) if x.ndim > 1 else (),) * min(1, x.ndim))
    assert len(plan.arguments) > 20 * LAYERS
    text = str(plan)
    assert_fits_a_screen(text)
    assert "0..79" in text
    assert "smaller array" not in text
    assert_fits_a_screen(str(with_stages(plan, stages=4)))


def test_a_row_never_hides_a_layer_that_differs():
    plan = holding(list_state(), lambda path, x: (("x",),) if x.ndim and "[79]['wq']" not in path else ())
    groups = compact(plan.arguments, facts.ARGUMENT_ROWS)
    assert sorted(t.path for group in groups for t in group.tensors) == sorted(t.path for t in plan.arguments)
    assert all(len({(t.shape, t.axes) for t in group.tensors}) == 1 for group in groups)
    assert re.search(r"\[0\.\.78\]\['wq'\] .* P\('x'\)", str(plan))
    assert re.search(r"\[79\]\['wq'\] .* P\(\)", str(plan))


def test_what_cannot_be_grouped_is_cut_to_the_largest_and_counted():
    plan = holding({f"w{i}": array(4 * i) for i in range(1, 201)}, lambda path, x: (("x",),))
    assert_fits_a_screen(str(plan))
    assert "state['w200']" in str(plan)
    assert f"and {200 - facts.ARGUMENT_ROWS} smaller arrays" in str(plan)


def test_a_planned_deep_model_fits_a_screen_and_says_what_its_gap_is_relative_to():
    plan = models.folded_plan()
    assert plan.folded
    assert_fits_a_screen(str(plan))
    assert "among those that treat repeated layers alike" in str(plan)
    assert "gap 1.25%" in str(dataclasses.replace(plan, optimality_gap=0.0125))
    assert "repeated layers" not in str(mlp_plan(32, 256))


@pytest.mark.parametrize(
    ("numbers", "text"),
    [([3], "3"), (range(80), "0..79"), (range(1, 80, 2), "1,3,..,79"), ([0, 2, 3, 4, 9], "0,2..4,9")],
)
def test_number_ranges(numbers, text):
    assert number_ranges(numbers) == text


def test_replicated_arguments_come_with_their_reasons():
    step = autoshard.parallelize(lambda odd, fixed: (odd * 2, fixed * 2), mesh(), in_shardings=(None, P()))
    text = str(step.plan(array(3, 5), array(8, 8)))
    assert "odd (60 B): no mesh axis divides a dimension" in text
    assert "fixed (256 B): pinned" in text


def test_what_runs_once_or_replicated_is_named_with_its_line():
    def fn(x):
        y = jax.ffi.ffi_call("mystery", array(8, 8))(x)
        return jax.pure_callback(np.sin, array(8, 8), y)

    first = inspect.getsourcelines(fn)[1]
    plan = autoshard.parallelize(fn, mesh()).plan(array(8, 8))
    assert f"test_text.py:{first + 1}: custom call mystery runs replicated" in str(plan)
    assert f"test_text.py:{first + 2}: host callback runs once" in str(plan)
    assert "host callback runs once" in plan.to_html()


def test_deferred_reductions_are_listed():
    train, state = adam(mlp_loss, [array(32, 32)] * 2, functools.partial(autoshard.grad, microbatches=4))
    plan = autoshard.parallelize(train, mesh()).plan(state, array(1024, 32))
    assert re.search(
        r"deferred until after their loop\n.*2 (all-reduce|reduce-scatter)s over x of f32\[32,32\]", str(plan)
    )
    assert "Deferred until after its loop" in plan.to_html()
    assert "deferred" not in str(mlp_plan(256, 32))


def test_stages_and_their_schedule():
    text = str(with_stages(mlp_plan(32, 256), stages=2, microbatches=4))
    assert "2 stages, GPipe schedule, 4 microbatches, bubble 20%" in text
    assert re.search(r"axis x .* pipeline parallel, tensor parallel", text)
    assert re.search(r"stage 0 +devices 0\.\.1 +layers 0-1 +12 ms .* F+\.+B+\n", text)
    assert re.search(r"stage 1 +devices 2\.\.3 +layers 2-3 +12 ms .* \.+F+B+\.+\n", text)
    assert re.search(r"params\[3\] .* stage 1\n", text)


def test_names_cannot_drive_the_terminal():
    text = str(dataclasses.replace(mlp_plan(32, 256), name="a\x1b[2J\nb"))
    assert r"Plan for a\x1b[2J\nb on" in text


@pytest.mark.parametrize("shape", [(1,), (2, 1, 2)])
@pytest.mark.parametrize("args", [(), (1.0,), (array(0, 4),), (jax.eval_shape(jax.random.key, 0),)])
def test_plans_with_next_to_nothing_in_them(shape, args):
    plan = autoshard.parallelize(lambda *xs: (xs, jnp.ones(())), mesh(shape)).plan(*args)
    assert "No collectives." in str(plan)
    assert "Plan for &lt;lambda&gt;" in plan.to_html(plan)
    assert "no other layout" in plan.explain("result[1]")
    assert "result[1]" in plan.to_networkx()

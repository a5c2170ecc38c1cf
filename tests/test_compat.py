"""One test for each thing that autoshard assumes about JAX's internals."""

import gc
import importlib.util
import pathlib
import pkgutil
import re
import subprocess
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autoshard
from autoshard import AutoshardError, compat
from tests.harness import assert_same, check, eager_mesh, normal, struct

X = normal(8, 8)


def lower(fn, *args, rules=()):
    lowered, host = compat.lower(jax.jit(fn).trace(*args), "cpu", rules)
    return str(compat.stablehlo(lowered)), host


def test_arrays_have_one_concrete_type_with_an_aval():
    x = jax.device_put(X)
    assert type(x) is compat.ArrayImpl
    assert x.aval == jax.typeof(X)


@pytest.mark.parametrize("setting", [jax.enable_x64(True), jax.default_matmul_precision("highest")])
def test_the_trace_context_is_hashable_and_follows_settings(setting):
    before = compat.trace_context()
    with setting:
        assert compat.trace_context() not in {before}
    assert compat.trace_context() == before


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_transformations_are_noticed(transform):
    seen = []
    transform(lambda x: seen.append(compat.outside_transformations()) or x.sum())(X)
    assert seen == [False]
    assert compat.outside_transformations()


def test_shardy_can_be_turned_on_for_one_lowering():
    sharding = NamedSharding(eager_mesh(8).jax_mesh, P("x"))
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with compat.with_shardy():
            text, _ = lower(lambda x: jax.lax.with_sharding_constraint(x, sharding), X)
        assert not jax.config.jax_use_shardy_partitioner
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert "sdy.sharding_constraint" in text


def test_constants_stay_inside_the_module():
    constant = jax.device_put(normal(64, 8))
    text, _ = lower(lambda x: constant @ x, X)
    assert "%arg1" not in text


def test_a_lowering_rule_can_be_replaced():
    text, _ = lower(jax.lax.sin, X, rules=[(jax.lax.sin_p, lambda ctx, x, **_: [x])])
    assert "sine" not in text


def test_a_replaced_rule_can_fall_back_on_the_primitives_own():
    (sine,) = compat.primitives_named(["sin"])
    text, _ = lower(jax.lax.sin, X, rules=[(sine, lambda ctx, *xs, **params: compat.own_rule(ctx)(ctx, *xs, **params))])
    assert "sine" in text


def test_a_callback_can_be_lowered_without_its_platforms_backend():
    rules = [(p, compat.lower_for_cpu) for p in compat.primitives_named(["pure_callback"])]
    lowered, host = compat.lower(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).trace(X), "tpu", rules)
    assert "python_cpu_callback" in lowered.as_text() and len(host.callbacks) == 1


def test_settings_can_be_restored():
    with jax.default_matmul_precision("highest"):
        settings = compat.current_settings()
    with settings():
        assert "HIGHEST" in lower(lambda x: x @ x, X)[0]


def test_symbolic_shapes_are_filled_in():
    exported = jax.export.export(jax.jit(jnp.sin))(struct(*jax.export.symbolic_shape("b, 8")))
    assert "?" not in lower(exported.call, X)[0]


def test_callbacks_are_numbered_functions_and_ordered_ones_take_a_token():
    text, host = lower(lambda x: io_callback(np.cos, x, jax.pure_callback(np.sin, x, x), ordered=True), X)
    assert re.findall(r"mhlo.backend_config = \{index = (\d)", text) == ["0", "1"]
    assert "@main(%arg0: !stablehlo.token" in text
    assert len(host.ordered) == 1
    np.testing.assert_array_equal(host.callbacks[0](X), [np.sin(X)])
    assert host.callbacks[1](None, X)[0] is None


def test_only_ordered_prints_need_one_device():
    def effects(fn):
        return compat.one_device_effects(jax.jit(fn).trace())

    assert effects(lambda: jax.debug.print("", ordered=True))
    assert not effects(lambda: jax.debug.print(""))
    assert not effects(lambda: io_callback(print, None, ordered=True))


def test_a_primitive_can_call_a_module_with_callbacks_and_tokens():
    text, host = lower(lambda x: io_callback(np.sin, x, x, ordered=True), X)
    primitive = Primitive("call_text")
    primitive.def_effectful_abstract_eval(lambda x: (x, set(host.effects)))

    def rule(ctx, x):
        ctx.module_context.add_host_callback(*host.callbacks)
        return compat.call_module(ctx, text, host, [x])

    mlir.register_lowering(primitive, rule, cacheable=False)
    np.testing.assert_array_equal(jax.jit(primitive.bind)(X), np.sin(X))


def test_a_forgotten_lowering_is_freed():
    def fn(x):
        return x + 1

    traced = jax.jit(fn, keep_unused=True).trace(X)
    traced.lower()
    compat.forget(traced)
    jaxpr = weakref.ref(traced.jaxpr)
    del fn, traced
    for _ in range(3):
        gc.collect()
    assert jaxpr() is None


def test_call_stacks_can_be_left_out_of_a_lowering():
    def text(count):
        with compat.most_frames(count):
            return jax.jit(lambda x: x * 2).lower(1.0).as_text(debug_info=True)

    assert "test_compat.py" in text(None) and "test_compat.py" not in text(0)


def test_the_high_half_of_a_product_compiles_in_a_shard():
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (8, 8), np.int32)
    check(lambda a, b: (jax.lax.mulhi(a, a.T), jax.lax.mulhi(b, b.T)), words, words.view(np.uint32))


def test_a_lone_process_has_no_coordinator_and_does_not_listen():
    assert compat.coordinator() is None
    assert compat.transfer_address() == ""


def test_an_array_can_be_made_weakly_typed():
    x = jax.device_put(X, NamedSharding(eager_mesh(8).jax_mesh, P("x")))
    weak = compat.weakly_typed(x)
    assert (weak.weak_type, weak.sharding) == (True, x.sharding)
    np.testing.assert_array_equal(weak, X)


BORROWED = [value for value in vars(compat).values() if isinstance(value, compat.Borrowed)]
SUPPORTED = "supports jax 0.10.2 to 0.12.2"
PACKAGE = pathlib.Path(autoshard.__file__).parent


@pytest.mark.parametrize("name", BORROWED, ids=lambda name: name.path)
def test_each_borrowed_name_exists_and_is_named_once_it_is_gone(name, monkeypatch):
    name.get()
    module, _, attributes = name.path.partition(":")
    monkeypatch.delattr(importlib.import_module(module), attributes.partition(".")[0])
    spec = importlib.util.find_spec("autoshard.compat")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    assert name.find() is None
    with pytest.raises(AutoshardError, match=f"{name.feature} needs {module}.{attributes}, .*{SUPPORTED}"):
        name()


def test_a_step_needs_only_the_names_for_planning_compiling_and_calling(monkeypatch):
    """JAX uses these names too, so they are hidden only from autoshard."""
    needed = {name.path for name in BORROWED if re.fullmatch("(planning|compiling|calling) a step", name.feature)}

    def resolve(path):
        return pkgutil.resolve_name(path if path in needed else "jax:gone")

    monkeypatch.setattr(compat, "pkgutil", types.SimpleNamespace(resolve_name=resolve))
    monkeypatch.setattr(compat, "ArrayImpl", None)
    step = autoshard.parallelize(lambda x: x * jnp.ones((), jnp.bfloat16), eager_mesh(2))
    assert_same(step(X), X)
    assert [step(x).dtype for x in (jnp.asarray(1.0), jnp.float32(1))] == [jnp.bfloat16, jnp.float32]
    with pytest.raises(AutoshardError, match=f"a step with effects needs .*{SUPPORTED}"):
        autoshard.parallelize(lambda x: io_callback(np.sin, x, x), eager_mesh(2))(X)
    needed.clear()
    with pytest.raises(AutoshardError, match=f"planning a step needs .*{SUPPORTED}"):
        step.plan(X[0])


def test_private_options_and_attributes_of_lowering_are_named_too():
    with pytest.raises(AutoshardError, match=f"_private_parameters.*{SUPPORTED}"):
        compat.lower(types.SimpleNamespace(lower=lambda lowering_platforms: None), "cpu")
    with pytest.raises(AutoshardError, match=f"compile_args.*{SUPPORTED}"):
        compat.stablehlo(types.SimpleNamespace(compiler_ir=str))


def test_the_import_needs_no_borrowed_module_changes_no_setting_and_starts_no_backend():
    modules = {name.path.partition(":")[0] for name in BORROWED} - {"jax.interpreters.mlir"}
    script = f"""
import sys, jax, jax.extend.core, jax.extend.mlir.dialects.sdy
from jax._src import xla_bridge
before = dict(jax.config.values)
sys.modules.update(dict.fromkeys({modules}))
import autoshard
assert jax.config.values == before and not xla_bridge.backends_are_initialized()
try:
    autoshard.parallelize(abs)(1)
except autoshard.AutoshardError as error:
    print(error)
"""
    assert SUPPORTED in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_nothing_private_or_experimental_is_imported():
    lines = [line for path in PACKAGE.rglob("*.py") for line in path.read_text().splitlines()]
    assert not [line for line in lines if re.match(r"\s*(from|import) (jaxlib|jax\b.*\b(_src|experimental))\b", line)]


def test_the_oldest_supported_jax_is_the_one_required():
    assert f'"jax>={compat.OLDEST_JAX}"' in (PACKAGE.parent / "pyproject.toml").read_text()

import jax
import jax.numpy as jnp
from jax import lax

from autoshard.ir.locations import source_line
from autoshard.passes import inline_calls
from tests.passes.harness import apply, floats, ops, parse, show, trace


def test_nested_calls_and_calls_in_loops():
    inner = jax.jit(jnp.sin)
    outer = jax.jit(lambda x: inner(x) + inner(-x))
    module = trace(lambda x: (outer(x), lax.fori_loop(0, 3, lambda i, y: outer(y), x)), floats(8))
    assert apply(inline_calls, module, [floats(8)])
    assert show(module.main).startswith("add(sine(a), sine(negate(a))); while")
    assert len(ops(module, "sine")) == 4
    assert not ops(module, "func.call") and not module.functions
    assert not apply(inline_calls, module)


def test_a_composite_stays_one_op_and_holds_its_decomposition():
    module = trace(lax.composite(jax.jit(lambda x: -x), "my.negate"), floats(3))
    assert apply(inline_calls, module, [floats(3)])
    assert show(module.main) == "composite(a)" and len(ops(module, "negate")) == 1
    assert not module.functions and not apply(inline_calls, module)


def test_a_users_composite_with_a_loop_in_it_is_dissolved():
    module = trace(lax.composite(lambda x: lax.fori_loop(0, 3, lambda i, y: -y, x), "my.loop"), floats(3))
    assert apply(inline_calls, module, [floats(3)])
    assert not ops(module, "composite")


def test_named_computation():
    module = parse("""
        func.func @main(%a: tensor<2xf32>) -> tensor<2xf32> {
          %0 = sdy.named_computation<"f">(%a) (%x: tensor<2xf32>) {
            %1 = stablehlo.abs %x : tensor<2xf32>
            sdy.return %1 : tensor<2xf32>
          } : (tensor<2xf32>) -> tensor<2xf32>
          return %0 : tensor<2xf32>
        }""")
    assert apply(inline_calls, module)
    assert show(module.main) == "abs(a)"


def test_keeps_and_cleans_the_functions_that_an_attribute_names():
    module = parse("""
        func.func @main(%a: tensor<f32>) -> tensor<f32> {
          %0 = stablehlo.custom_call @f(%a) {called_computations = [@"<kept>"]} : (tensor<f32>) -> tensor<f32>
          return %0 : tensor<f32>
        }
        func.func private @"<kept>"(%a: tensor<f32>) -> tensor<f32> {
          %0 = call @helper(%a) : (tensor<f32>) -> tensor<f32>
          return %0 : tensor<f32>
        }
        func.func private @helper(%a: tensor<f32>) -> tensor<f32> {
          %0 = stablehlo.abs %a : tensor<f32>
          return %0 : tensor<f32>
        }""")
    assert apply(inline_calls, module)
    assert {name: show(block) for name, block in module.functions.items()} == {"<kept>": "abs(a)"}


def test_the_hints_on_a_call_pass_to_its_ops():
    module = parse("""
        func.func @main(%a: tensor<f32>) -> tensor<f32> {
          %0 = call @f(%a) {mhlo.frontend_attributes = {group = "1, 2", inlineable = "false"}}
              : (tensor<f32>) -> tensor<f32>
          return %0 : tensor<f32>
        }
        func.func private @f(%a: tensor<f32>) -> tensor<f32> {
          %0 = stablehlo.abs %a {mhlo.frontend_attributes = {own = "x"}} : tensor<f32>
          return %0 : tensor<f32>
        }""")
    assert apply(inline_calls, module)
    assert module.main.ops[0].attrs == {"mhlo.frontend_attributes": '{group = "1, 2", own = "x"}'}


def test_a_library_op_is_traced_to_each_line_that_called_it():
    def fn(x):
        y = jnp.sort(x)
        return jnp.sort(y)

    module = trace(fn, floats(4))
    inline_calls(module)
    first = fn.__code__.co_firstlineno
    assert [source_line(op) for op in ops(module, "sort")] == [f"{__file__}:{first + n}" for n in (1, 2)]

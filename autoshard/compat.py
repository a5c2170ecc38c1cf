"""Every use of JAX outside its public API, and every difference between its versions.

tests/test_compat.py has a test for each assumption made here.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import callback, config, core, custom_partitioning_sharding_rule, distributed, effects, state, xla_bridge
from jax._src.api_util import InternalFloatingPointError
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir as private_mlir
from jax._src.interpreters import pxla
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

__all__ = ["ArrayImpl", "InternalFloatingPointError"]

#: The settings that a trace depends on, such as 64-bit mode and the default matmul precision.
trace_context: Callable[[], Any] = config.trace_context

#: False under jit, grad, vmap and the like.
outside_transformations: Callable[[], bool] = core.trace_state_clean

#: A context in which shardings are lowered as Shardy's ops, which is how we read them, whatever the user has set.
with_shardy: Callable[[], Any] = functools.partial(config.use_shardy_partitioner, True)

#: Whether XLA can compile ``chlo.mulhi``, which Philox keys use, inside a ``shard_map``.
COMPILES_MULHI = jax.__version_info__ >= (0, 12)

#: Whether passing elements narrower than a byte to a callback needs a free thread of the CPU's runtime.
PACKS_IN_A_THREAD = jax.__version_info__ < (0, 12)


class HostSide(NamedTuple):
    """What a lowered program needs from the process that made it. Each ordered effect is a token of the module."""

    effects: frozenset[Any] = frozenset()
    ordered: tuple[Any, ...] = ()
    callbacks: tuple[Any, ...] = ()
    keepalive: tuple[Any, ...] = ()
    #: Wraps a callback inside a kernel, given the types of its results, as ``callbacks`` have been wrapped.
    adopt: Callable[[Any, Sequence[Any]], Any] | None = None


def lower(traced: Any, platform: str, rules: Sequence[tuple[Any, Any]] = ()) -> tuple[Any, HostSide]:
    """Lowers with constants inside the module. ``rules`` pairs primitives with rules that replace their own."""
    parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules), hoist_constants_as_args=False)
    lowered = traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)
    forget(traced)
    found = lowered._lowering.compile_args
    ordered = tuple(found["ordered_effects"])
    kinds = frozenset(ordered).union(found["unordered_effects"])
    return lowered, HostSide(kinds, ordered, tuple(found["host_callbacks"]), tuple(found["keepalive"]))


def lower_on_devices(traced: Any, rules: Sequence[tuple[Any, Any]]) -> Any:
    lowered = traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=tuple(rules)))
    forget(traced)
    return lowered


def forget(traced: Any) -> None:
    """Lets JAX free a function that was lowered with ``keep_unused``, and its executable.

    In newer versions, that leaves an entry in a weak cache whose value holds its own key.
    """
    pxla._dce_jaxpr.evict_weakref(traced.jaxpr)


def most_frames(count: int | None) -> Any:
    """A context that limits the call stacks in lowered ops' locations; None leaves the limit as it is."""
    limit = config.traceback_in_locations_limit
    return limit(limit.value if count is None else count)


def stablehlo(lowered: Any) -> Any:
    """The module, with the shapes filled in that an exported function which it calls left symbolic."""
    module, shapes = lowered.compiler_ir("stablehlo"), lowered._lowering.compile_args["shape_poly_state"]
    return private_mlir.refine_polymorphic_shapes(module) if shapes is not None and shapes.uses_dim_vars else module


def one_device_effects(traced: Any) -> list[Any]:
    """The ordered effects that JAX refuses to run on several devices."""
    return list(
        effects.shardable_ordered_effects.filter_not_in(effects.ordered_effects.filter_in(traced.jaxpr.effects))
    )


def call_module(ctx: Any, text: str, host: HostSide, operands: Sequence[Any]) -> list[Any]:
    """A lowering rule's way to call the module in ``text``. Its callbacks are left to the caller."""
    context = ctx.module_context
    for held in host.keepalive:
        context.add_keepalive(held)
    module = mlir.ir.Module.parse(text)
    types = mlir.ir.SymbolTable(module.operation)["main"].type.results
    name = mlir.merge_mlir_modules(context.module, "shard", module, dst_symtab=context.symbol_table)
    tokens = [ctx.tokens_in.get(effect) for effect in host.ordered]
    callee = {"callee": mlir.ir.FlatSymbolRefAttr.get(name)}
    results = list(mlir.ir.Operation.create("func.call", types, [*tokens, *operands], callee).results)
    if tokens:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet(dict(zip(host.ordered, results)))))
    return results[len(tokens) :]


def load_plugins() -> None:
    """Registers the installed plugins, such as CUDA's, without starting a backend."""
    xla_bridge._discover_and_register_pjrt_plugins()


def coordinator() -> Any:
    """The client of ``jax.distributed``'s key-value store, or None in a lone process."""
    return distributed.global_state.client


def transfer_address() -> str:
    """Where this process listens for ``jax.device_put`` from others, or "" if it does not."""
    return xla_bridge.CROSS_HOST_TRANSFER_SOCKET_ADDRESS.value or ""


def weakly_typed(array: Any) -> Any:
    """The same buffers, typed as a Python scalar is."""
    shards = [shard.data for shard in array.addressable_shards]
    return ArrayImpl(array.aval.update(weak_type=True), array.sharding, shards, committed=True)


# Lowering rules


def primitives_named(names: Container[str]) -> list[Any]:
    tables = (private_mlir._lowerings, private_mlir._platform_specific_lowerings["cpu"])
    return list({primitive: None for table in tables for primitive in list(table) if primitive.name in names})


def own_rule(ctx: Any, platform: str = "") -> Callable[..., Any]:
    """The rule that JAX has for the primitive that is being lowered."""
    special = private_mlir._platform_specific_lowerings.get(platform or ctx.module_context.platforms[0], {})
    return (special.get(ctx.primitive) or private_mlir._lowerings[ctx.primitive]).rule


def lower_for_cpu(ctx: Any, *operands: Any, **params: Any) -> Any:
    """Lowers one equation as for the CPU, in a module for any platform."""
    own = ctx.replace(module_context=ctx.module_context.replace(platforms=("cpu",), backend=None), platforms=None)
    results = own_rule(ctx, "cpu")(own, *operands, **params)
    if own.tokens_out is not None:
        ctx.set_tokens_out(own.tokens_out)
    return results


def emit_callback(ctx: Any, function: Callable[..., Any], token: Any, operands: Sequence[Any]) -> tuple[Any, Any]:
    """The results, and the next token, of a call that each device makes for itself."""
    sharding = callback._callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    types = (ctx.avals_in, ctx.avals_out)
    options = {"has_side_effect": True, "returns_token": token is not None, "sharding": sharding}
    return callback.emit_python_callback(ctx, function, token, operands, *types, **options)[:2]


def is_manual(ctx: Any) -> bool:
    """Whether the equation that is being lowered lies in a ``shard_map``."""
    return bool(getattr(ctx.module_context.axis_context, "manual_axes", ()))


def ir_types(ctx: Any, avals: Sequence[Any]) -> list[Any]:
    return [private_mlir.aval_to_ir_type(ctx.module_context, aval) for aval in avals]


def sharding_rule(ctx: Any, params: Mapping[str, Any], mesh: Any) -> Any:
    """The rule of a ``custom_partitioning`` equation, as Shardy's attribute, or None if it has none for its types."""
    rules, rule, options = custom_partitioning_sharding_rule, params["sharding_rule"], {}
    types = ir_types(ctx, ctx.avals_in), ir_types(ctx, ctx.avals_out)
    try:
        if callable(rule):
            rule = rule(*params["static_args"], mesh, *types)
        if isinstance(rule, (list, tuple)):
            rule, options = rule
        if isinstance(rule, str):
            rule = rules.str_to_sdy_sharding_rule(rule, **options)
        return rule and sdy.OpShardingRuleAttr(rules.sdy_sharding_rule_to_mlir(rule, *types))
    except ValueError:
        return None


# Tracing again, later

_SETTINGS = "default_matmul_precision enable_x64 numpy_dtype_promotion numpy_rank_promotion threefry_partitionable"


@contextlib.contextmanager
def without_mesh(device: Any = None) -> Iterator[None]:
    """``device`` is what kernels are told that they will run on."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


def abstract_tpu(kind: str, cores: int) -> Any:
    return jax.sharding.AbstractDevice(kind, cores, "tpu")


def current_settings() -> Callable[[], Any]:
    """Makes contexts in which a function is traced as it would be now."""
    values = {setting: setting.value for setting in (getattr(config, name) for name in _SETTINGS.split())}
    mesh = jax.sharding.get_abstract_mesh()

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack, jax.sharding.use_abstract_mesh(mesh):
            for setting, value in values.items():
                stack.enter_context(setting(value))
            yield

    return restored


# Jaxprs of kernels. Pallas is imported only by those who use it.


def written_refs(jaxpr: Any) -> list[Any]:
    """The arguments that a kernel writes to. Older versions number them in effects."""
    writes = [effect for effect in jaxpr.effects if isinstance(effect, (state.WriteEffect, state.AccumEffect))]
    places = [getattr(effect, "input", None) or getattr(effect, "input_index", 0) for effect in writes]
    return [[*jaxpr.constvars, *jaxpr.invars][place] if isinstance(place, int) else place for place in places]


def fills_ref(swap: Any) -> bool:
    """Whether a ``swap`` equation writes all of its ref."""
    ref, value, *indices = (atom.aval for atom in swap.invars)
    return value.size == ref.size and not any(index.shape for index in indices)


def scan_carries(params: Mapping[str, Any]) -> tuple[int, int]:
    """Where a scan's carries start among its operands, and how many there are."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def trace_refs(fn: Callable[..., Any], avals: Sequence[Any], debug_info: Any = None, closed: bool = False) -> Any:
    traced = jax.make_jaxpr(fn)(*avals)
    if closed:
        return traced
    return traced.jaxpr.replace(debug_info=traced.jaxpr.debug_info._replace(func_src_info=debug_info.func_src_info))


def scalars_ref(length: int, on_tpu: bool) -> Any:
    """The type of a Pallas kernel's scalar operand."""
    from jax.experimental.pallas import tpu

    return state.AbstractRef(core.ShapedArray((length,), "int32"), tpu.SMEM if on_tpu else None)


def whole_block(grid_mapping: Any, length: int) -> Any:
    """The block mapping of a vector of integers that each step of a Pallas call gets whole."""
    from jax.experimental import pallas

    known = {
        name: getattr(grid_mapping, name) for name in ("index_map_avals", "index_map_tree", "grid", "vmapped_dims")
    }
    return pallas.BlockSpec().to_block_mapping("starts", core.ShapedArray((length,), "int32"), **known)


def block_ref(block_mapping: Any) -> Any:
    return getattr(block_mapping, "transformed_block_aval", None) or block_mapping.block_aval


def shifted_ids(sizes: Sequence[Any], shifts: Mapping[int, Any]) -> Any:
    """A context in which each ``program_id`` that is bound has its shift added."""
    from jax._src.pallas import core as pallas_core
    from jax.experimental import pallas

    ids = [
        pallas.program_id(axis) + shifts[axis] if axis in shifts else pallas.program_id(axis)
        for axis in range(len(sizes))
    ]
    sizes = [size if isinstance(size, int) else pallas.num_programs(axis) for axis, size in enumerate(sizes)]
    return pallas_core.grid_env(tuple(map(pallas_core.GridAxis, ids, sizes)))


def resized_ref(var: Any, shape: tuple[int, ...]) -> Any:
    return core.Var(var.aval.update(inner_aval=var.aval.inner_aval.update(shape=shape)))


def renamed_effects(found: Any, renamed: Mapping[Any, Any]) -> Any:
    return {e.replace(renamed[e.input]) if getattr(e, "input", None) in renamed else e for e in found}


def rebuilt_jaxpr(jaxpr: Any, eqns: Sequence[Any], renamed: Mapping[Any, Any]) -> Any:
    """A jaxpr, open or closed as it was, with other equations and with some of its arguments replaced."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    constvars, invars = ([renamed.get(var, var) for var in side] for side in (inner.constvars, inner.invars))
    fields = {
        "constvars": constvars,
        "invars": invars,
        "eqns": eqns,
        "effects": renamed_effects(inner.effects, renamed),
    }
    if inner is not jaxpr:
        return jaxpr.replace(jaxpr=inner.replace(**fields))
    return jaxpr.replace(**fields, **({"consts": jaxpr.consts} if hasattr(jaxpr, "consts") else {}))

"""Every use of JAX outside its public API, and every difference between its versions.

A private or experimental name is never imported. It is declared as ``Borrowed``, so that a JAX without it loses only
the feature that needs it. tests/test_compat.py has a test for each assumption made here, and takes each name away.
"""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.extend.core import Var
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from autoshard.errors import AutoshardError

OLDEST_JAX, NEWEST_JAX = "0.10.2", "0.12.2"


class Borrowed(NamedTuple):
    """Something at ``"module:attribute"`` that JAX may drop, and the ``feature``, if any, that cannot do without it."""

    path: str
    feature: str = ""

    def find(self, default: Any = None) -> Any:
        try:
            return pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError):
            return default

    def get(self) -> Any:
        try:
            return pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            raise _lacking(self.path.replace(":", "."), self.feature) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)


def _lacking(name: str, feature: str) -> AutoshardError:
    return AutoshardError(
        f"{feature} needs {name}, which jax {jax.__version__} does not have. This autoshard supports jax {OLDEST_JAX} "
        f'to {NEWEST_JAX}: upgrade autoshard, or run pip install "jax>={OLDEST_JAX},<={NEWEST_JAX}".'
    )


_PLANNING, _CALLING, _CALLBACKS = "planning a step", "calling a step", "a step with host callbacks"
_PALLAS, _PARTITIONED = "splitting a Pallas kernel", "splitting a custom_partitioning function"
_PROCESSES, _ABSENT = "a mesh over several processes", "compiling for absent devices"

_trace_context = Borrowed("jax._src.config:trace_context", _PLANNING)
_trace_state_clean = Borrowed("jax._src.core:trace_state_clean", _CALLING)
_array_type = Borrowed("jax._src.array:ArrayImpl", "a weakly typed result of pipeline stages")
_nan_error = Borrowed("jax._src.api_util:InternalFloatingPointError")
_use_shardy = Borrowed("jax._src.config:use_shardy_partitioner")
_evict_pruned = Borrowed("jax._src.interpreters.pxla:_dce_jaxpr.evict_weakref")
_frame_limit = Borrowed("jax._src.config:traceback_in_locations_limit", _PROCESSES)
_lowering_parameters = Borrowed("jax.interpreters.mlir:LoweringParameters", _PLANNING)
_merge_modules = Borrowed("jax.interpreters.mlir:merge_mlir_modules", "compiling a step")
_token_set = Borrowed("jax.interpreters.mlir:TokenSet", _CALLBACKS)
_rules = Borrowed("jax._src.interpreters.mlir:_lowerings", _PLANNING)
_platform_rules = Borrowed("jax._src.interpreters.mlir:_platform_specific_lowerings", _PLANNING)
_refine_shapes = Borrowed("jax._src.interpreters.mlir:refine_polymorphic_shapes", "an export with symbolic shapes")
_ir_type = Borrowed("jax._src.interpreters.mlir:aval_to_ir_type", "splitting a kernel")
_ordered_effects = Borrowed("jax._src.effects:ordered_effects", "a step with effects")
_shardable_effects = Borrowed("jax._src.effects:shardable_ordered_effects", "a step with ordered effects")
_callback_sharding = Borrowed("jax._src.callback:_callback_op_sharding", f"{_CALLBACKS} on TPUs")
_emit_callback = Borrowed("jax._src.callback:emit_python_callback", f"{_CALLBACKS} on TPUs")
_register_plugins = Borrowed("jax._src.xla_bridge:_discover_and_register_pjrt_plugins", "compiling for absent GPUs")
_on_tpu_host = Borrowed("jax._src.cloud_tpu_init:running_in_cloud_tpu_vm")
_client = Borrowed("jax._src.distributed:global_state.client", _PROCESSES)
_transfer_address = Borrowed("jax._src.xla_bridge:CROSS_HOST_TRANSFER_SOCKET_ADDRESS", "a stage in another process")
_parse_rule = Borrowed("jax._src.custom_partitioning_sharding_rule:str_to_sdy_sharding_rule", _PARTITIONED)
_rule_to_mlir = Borrowed("jax._src.custom_partitioning_sharding_rule:sdy_sharding_rule_to_mlir", _PARTITIONED)
_write_effect = Borrowed("jax._src.state:WriteEffect", _PALLAS)
_accumulate_effect = Borrowed("jax._src.state:AccumEffect", _PALLAS)
_ref_type = Borrowed("jax._src.state:AbstractRef", _PALLAS)
_grid_env = Borrowed("jax._src.pallas.core:grid_env", _PALLAS)
_grid_axis = Borrowed("jax._src.pallas.core:GridAxis", _PALLAS)
_scalar_memory = Borrowed("jax.experimental.pallas.tpu:SMEM", _PALLAS)
_block_spec = Borrowed("jax.experimental.pallas:BlockSpec", _PALLAS)
_program_id = Borrowed("jax.experimental.pallas:program_id", _PALLAS)
_num_programs = Borrowed("jax.experimental.pallas:num_programs", _PALLAS)

process_allgather = Borrowed("jax.experimental.multihost_utils:process_allgather", _PROCESSES)
broadcast_one_to_all = Borrowed("jax.experimental.multihost_utils:broadcast_one_to_all", _PROCESSES)
get_topology_desc = Borrowed("jax.experimental.topologies:get_topology_desc", _ABSENT)
create_device_mesh = Borrowed("jax.experimental.mesh_utils:create_device_mesh", _ABSENT)
io_callback = Borrowed("jax.experimental:io_callback", "replaying host callbacks")

# A warm call uses these four, so they are looked up once. A function that is missing raises when it is called.

#: The settings that a trace depends on, such as 64-bit mode and the default matmul precision.
trace_context: Callable[[], Any] = _trace_context.find(_trace_context)

#: False under jit, grad, vmap and the like.
outside_transformations: Callable[[], bool] = _trace_state_clean.find(_trace_state_clean)

#: The type of a plain array. Without it, arrays take the slower way of other leaves.
ArrayImpl: Any = _array_type.find()

#: What an executable raises under ``jax.debug_nans``. Without it, there is nothing to catch.
InternalFloatingPointError: Any = _nan_error.find(())

#: Whether XLA can compile ``chlo.mulhi``, which Philox keys use, inside a ``shard_map``.
COMPILES_MULHI = jax.__version_info__ >= (0, 12)

#: Whether passing elements narrower than a byte to a callback needs a free thread of the CPU's runtime.
PACKS_IN_A_THREAD = jax.__version_info__ < (0, 12)


def with_shardy() -> Any:
    """A context in which shardings are lowered as Shardy's ops, which is how we read them, whatever the user has set.

    A JAX without the setting has no other way.
    """
    return _use_shardy.find(contextlib.nullcontext)(True)


class HostSide(NamedTuple):
    """What a lowered program needs from the process that made it. Each ordered effect is a token of the module."""

    effects: frozenset[Any] = frozenset()
    ordered: tuple[Any, ...] = ()
    callbacks: tuple[Any, ...] = ()
    keepalive: tuple[Any, ...] = ()
    #: Wraps a callback inside a kernel, given the types of its results, as ``callbacks`` have been wrapped.
    adopt: Callable[[Any, Sequence[Any]], Any] | None = None
    #: Asked now and then by a long loop, given the loop and the device, where a callback's failure has to end it.
    may_go_on: Callable[[object, Any], Any] | None = None


def lower(traced: Any, platform: str, rules: Sequence[tuple[Any, Any]] = ()) -> tuple[Any, HostSide]:
    """Lowers with constants inside the module. ``rules`` pairs primitives with rules that replace their own."""
    lowered = _lower(traced, (platform,), override_lowering_rules=tuple(rules), hoist_constants_as_args=False)
    names = ("ordered_effects", "unordered_effects", "host_callbacks", "keepalive")
    ordered, unordered, callbacks, keepalive = (tuple(_compile_argument(lowered, name)) for name in names)
    return lowered, HostSide(frozenset(ordered + unordered), ordered, callbacks, keepalive)


def lower_on_devices(traced: Any, rules: Sequence[tuple[Any, Any]]) -> Any:
    return _lower(traced, None, override_lowering_rules=tuple(rules))


def _lower(traced: Any, platforms: tuple[str, ...] | None, **parameters: Any) -> Any:
    try:
        lowered = traced.lower(lowering_platforms=platforms, _private_parameters=_lowering_parameters(**parameters))
    except TypeError as error:
        for name in ("_private_parameters", *parameters):
            if f"unexpected keyword argument '{name}'" in str(error):
                raise _lacking(f"the lowering option {name}", _PLANNING) from error
        raise
    forget(traced)
    return lowered


def _compile_argument(lowered: Any, name: str) -> Any:
    try:
        return lowered._lowering.compile_args[name]
    except (AttributeError, KeyError) as error:
        raise _lacking(f"Lowered._lowering.compile_args[{name!r}]", _PLANNING) from error


def forget(traced: Any) -> None:
    """Lets JAX free a function that was lowered with ``keep_unused``, and its executable.

    In newer versions, that leaves an entry in a weak cache whose value holds its own key.
    """
    if (evict := _evict_pruned.find()) is not None:
        evict(traced.jaxpr)


def most_frames(count: int | None) -> Any:
    """A context that limits the call stacks in lowered ops' locations; None leaves the limit as it is."""
    return contextlib.nullcontext() if count is None else _frame_limit(count)


def stablehlo(lowered: Any) -> Any:
    """The module, with the shapes filled in that an exported function which it calls left symbolic."""
    module, shapes = lowered.compiler_ir("stablehlo"), _compile_argument(lowered, "shape_poly_state")
    return _refine_shapes(module) if shapes is not None and shapes.uses_dim_vars else module


def one_device_effects(traced: Any) -> list[Any]:
    """The ordered effects that JAX refuses to run on several devices."""
    ordered = [effect for effect in traced.jaxpr.effects if _ordered_effects.get().contains(effect)]
    return [effect for effect in ordered if not _shardable_effects.get().contains(effect)]


def call_module(ctx: Any, text: str, host: HostSide, operands: Sequence[Any]) -> list[Any]:
    """A lowering rule's way to call the module in ``text``. Its callbacks are left to the caller."""
    context = ctx.module_context
    for held in host.keepalive:
        context.add_keepalive(held)
    module = ir.Module.parse(text)
    types = ir.SymbolTable(module.operation)["main"].type.results
    name = _merge_modules(context.module, "shard", module, dst_symtab=context.symbol_table)
    tokens = [ctx.tokens_in.get(effect) for effect in host.ordered]
    callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
    results = list(ir.Operation.create("func.call", types, [*tokens, *operands], callee).results)
    if tokens:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(_token_set(dict(zip(host.ordered, results)))))
    return results[len(tokens) :]


def load_plugins() -> None:
    """Registers the installed plugins, such as CUDA's, without starting a backend."""
    _register_plugins()


def for_installed_libtpu() -> Any:
    """A context in which kernels are written as the installed libtpu reads them.

    JAX looks at its version only on a TPU's host, and elsewhere takes it to be the newest. Cluster detection has its
    own copy of this flag, so nothing here asks a metadata server.
    """
    if _on_tpu_host.find() is None:
        return contextlib.nullcontext()
    return mock.patch(_on_tpu_host.path.replace(":", "."), True)


def coordinator() -> Any:
    """The client of ``jax.distributed``'s key-value store, or None in a lone process."""
    return _client.get()


def transfer_address() -> str:
    """Where this process listens for ``jax.device_put`` from others, or "" if it does not."""
    return _transfer_address.get().value or ""


def weakly_typed(array: Any) -> Any:
    """The same buffers, typed as a Python scalar is."""
    shards = [shard.data for shard in array.addressable_shards]
    return _array_type(array.aval.update(weak_type=True), array.sharding, shards, committed=True)


# Lowering rules


def primitives_named(names: Container[str]) -> list[Any]:
    tables = (_rules.get(), _platform_rules.get()["cpu"])
    return list({primitive: None for table in tables for primitive in list(table) if primitive.name in names})


def own_rule(ctx: Any, platform: str = "") -> Callable[..., Any]:
    """The rule that JAX has for the primitive that is being lowered."""
    special = _platform_rules.get().get(platform or ctx.module_context.platforms[0], {})
    return (special.get(ctx.primitive) or _rules.get()[ctx.primitive]).rule


def lower_for_cpu(ctx: Any, *operands: Any, **params: Any) -> Any:
    """Lowers one equation as for the CPU, in a module for any platform."""
    own = ctx.replace(module_context=ctx.module_context.replace(platforms=("cpu",), backend=None), platforms=None)
    results = own_rule(ctx, "cpu")(own, *operands, **params)
    if own.tokens_out is not None:
        ctx.set_tokens_out(own.tokens_out)
    return results


def emit_callback(ctx: Any, function: Callable[..., Any], token: Any, operands: Sequence[Any]) -> tuple[Any, Any]:
    """The results, and the next token, of a call that each device makes for itself."""
    sharding = _callback_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    types = (ctx.avals_in, ctx.avals_out)
    options = {"has_side_effect": True, "returns_token": token is not None, "sharding": sharding}
    return _emit_callback(ctx, function, token, operands, *types, **options)[:2]


def is_manual(ctx: Any) -> bool:
    """Whether the equation that is being lowered lies in a ``shard_map``."""
    return bool(getattr(ctx.module_context.axis_context, "manual_axes", ()))


def ir_types(ctx: Any, avals: Sequence[Any]) -> list[Any]:
    return [_ir_type(ctx.module_context, aval) for aval in avals]


def sharding_rule(ctx: Any, params: Mapping[str, Any], mesh: Any) -> Any:
    """The rule of a ``custom_partitioning`` equation, as Shardy's attribute, or None if it has none for its types."""
    rule, options = params["sharding_rule"], {}
    types = ir_types(ctx, ctx.avals_in), ir_types(ctx, ctx.avals_out)
    try:
        if callable(rule):
            rule = rule(*params["static_args"], mesh, *types)
        if isinstance(rule, (list, tuple)):
            rule, options = rule
        if isinstance(rule, str):
            rule = _parse_rule(rule, **options)
        return rule and sdy.OpShardingRuleAttr(_rule_to_mlir(rule, *types))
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
    """Makes contexts in which a function is traced as it would be now. A setting that JAX has dropped cannot differ."""
    values = {getattr(jax, name): getattr(jax, name).value for name in _SETTINGS.split() if hasattr(jax, name)}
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
    kinds = (_write_effect.get(), _accumulate_effect.get())
    writes = [effect for effect in jaxpr.effects if isinstance(effect, kinds)]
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
    return _ref_type(jax.core.ShapedArray((length,), "int32"), _scalar_memory.get() if on_tpu else None)


def whole_block(grid_mapping: Any, length: int) -> Any:
    """The block mapping of a vector of integers that each step of a Pallas call gets whole."""
    known = {
        name: getattr(grid_mapping, name) for name in ("index_map_avals", "index_map_tree", "grid", "vmapped_dims")
    }
    return _block_spec().to_block_mapping("starts", jax.core.ShapedArray((length,), "int32"), **known)


def block_ref(block_mapping: Any) -> Any:
    return getattr(block_mapping, "transformed_block_aval", None) or block_mapping.block_aval


def shifted_ids(sizes: Sequence[Any], shifts: Mapping[int, Any]) -> Any:
    """A context in which each ``program_id`` that is bound has its shift added."""
    ids = [_program_id(axis) + shifts[axis] if axis in shifts else _program_id(axis) for axis in range(len(sizes))]
    sizes = [size if isinstance(size, int) else _num_programs(axis) for axis, size in enumerate(sizes)]
    return _grid_env(tuple(map(_grid_axis.get(), ids, sizes)))


def resized_ref(var: Any, shape: tuple[int, ...]) -> Any:
    return Var(var.aval.update(inner_aval=var.aval.inner_aval.update(shape=shape)))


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

"""Every use of JAX outside its public API, and every difference between its versions.

tests/test_compat.py has a test for each assumption made here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config, core, custom_partitioning, distributed, effects, xla_bridge
from jax._src.api_util import InternalFloatingPointError
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla
from jax._src.interpreters.mlir import refine_polymorphic_shapes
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


def lower(traced: Any, platform: str, rules: Sequence[tuple[Any, Any]] = ()) -> tuple[Any, HostSide]:
    """Lowers with constants inside the module, and with ``custom_partitioning`` ops as their one-device bodies."""

    def unpartitioned(ctx: Any, *operands: Any, call: Any, **_: Any) -> Any:
        return mlir.lower_fun(core.jaxpr_as_fun(call), multiple_results=True)(ctx, *operands)

    parameters = mlir.LoweringParameters(
        override_lowering_rules=((custom_partitioning.custom_partitioning_p, unpartitioned), *rules),
        hoist_constants_as_args=False,
    )
    lowered = traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)
    forget(traced)
    found = lowered._lowering.compile_args
    ordered = tuple(found["ordered_effects"])
    kinds = frozenset(ordered).union(found["unordered_effects"])
    return lowered, HostSide(kinds, ordered, tuple(found["host_callbacks"]), tuple(found["keepalive"]))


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
    return refine_polymorphic_shapes(module) if shapes is not None and shapes.uses_dim_vars else module


def one_device_effects(traced: Any) -> list[Any]:
    """The ordered effects that JAX refuses to run on several devices."""
    return list(
        effects.shardable_ordered_effects.filter_not_in(effects.ordered_effects.filter_in(traced.jaxpr.effects))
    )


def call_module(ctx: Any, text: str, host: HostSide, operands: Sequence[Any]) -> list[Any]:
    """A lowering rule's way to call the module in ``text``, whose callbacks are numbered from zero."""
    context = ctx.module_context
    for callback in host.callbacks:
        context.add_host_callback(callback)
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

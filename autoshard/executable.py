"""Hands one device's program back to JAX, as the body of a ``shard_map`` over the whole mesh."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir as jax_mlir

from autoshard import compat, expansion
from autoshard.callbacks import made_safe
from autoshard.hardware import absent
from autoshard.hardware.target import platform_of, target_named
from autoshard.ir import Module, mlir
from autoshard.ir.locations import location_text, name_text
from autoshard.kernels.lowering import final_rules
from autoshard.mesh import DeviceMesh, array_mesh, processes_of
from autoshard.ops.kernel import Call
from autoshard.plan import Plan, Tensor, shardings
from autoshard.program import Leaf, Program, Trees
from autoshard.spmd.quirks import options_against_quirks, refuse_crashes
from autoshard.spmd.stacking import with_stacked_shards


@dataclasses.dataclass(eq=False)
class _Body:
    """What the primitive stands for. JAX's caches outlive a lowering, so this is emptied once it has been used."""

    text: str
    host: compat.HostSide
    kernels: Sequence[Call]
    runs: bool
    results: Sequence[Any] = ()


_shard_p = Primitive("autoshard")
_shard_p.multiple_results = True
_shard_p.def_effectful_abstract_eval(lambda *_, body: (body.results, set(body.host.effects)))


def _lower_body(ctx: Any, *operands: Any, body: _Body) -> list[Any]:
    results = compat.call_module(ctx, body.text, body.host, operands)
    expansion.expand(ctx, body.kernels, body.host, body.runs)
    return results


jax_mlir.register_lowering(_shard_p, _lower_body, cacheable=False)


class Layouts(Protocol):
    """Where a program's arguments and results lie. A ``Plan`` says that, and so does each program of a stage."""

    @property
    def mesh(self) -> DeviceMesh: ...
    @property
    def arguments(self) -> Sequence[Tensor]: ...
    @property
    def results(self) -> Sequence[Tensor]: ...


def lower_flat(program: Program, plan: Layouts, module: Module) -> Any:
    """A ``jax.stages.Lowered`` that takes and returns flat lists of leaves."""
    donated = tuple(i for i, leaf in enumerate(program.arguments) if leaf.donated)

    def trace(run: Callable[..., Any], structs: list[Any], outputs: list[Any]) -> Any:
        return _jit(run, program, plan, module, out_shardings=outputs, donate_argnums=donated).trace(*structs)

    return _lower(program, plan, module, trace)


def lower_like_function(program: Program, plan: Plan, module: Module, trees: Trees, static: set[int]) -> Any:
    """A ``jax.stages.Lowered`` with the function's own signature, less its static arguments."""

    def arrange(leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = jax.tree.unflatten(trees.arguments, leaves)
        return [x for i, x in enumerate(args) if i not in static], kwargs

    def trace(run: Callable[..., Any], structs: list[Any], outputs: list[Any]) -> Any:
        def step(*args: Any, **kwargs: Any) -> Any:
            return jax.tree.unflatten(trees.result, run(*jax.tree.leaves((args, kwargs))))

        args, kwargs = arrange([leaf.donated for leaf in program.arguments])
        options = {
            "out_shardings": jax.tree.unflatten(trees.result, outputs),
            "donate_argnums": [i for i, flags in enumerate(args) if any(jax.tree.leaves(flags))],
            "donate_argnames": [name for name, flags in kwargs.items() if any(jax.tree.leaves(flags))],
        }
        args, kwargs = arrange(structs)
        return _jit(step, program, plan, module, **options).trace(*args, **kwargs)

    return _lower(program, plan, module, trace)


def peak_memory(compiled: Any) -> float | None:
    """The bytes per device that XLA says an executable needs, where the backend says."""
    found = compiled.memory_analysis()
    if found is None:
        return None
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return float(held + found.temp_size_in_bytes)


def _jit(fn: Callable[..., Any], program: Program, plan: Layouts, module: Module, **options: Any) -> Any:
    fn.__name__ = fn.__qualname__ = program.name
    assert plan.mesh.devices is not None
    device = plan.mesh.devices[0]
    platform = platform_of(device)
    refuse_crashes(module.main, plan.mesh.size)
    flags = dict(target_named(platform).options) | absent.compiler_options(device)
    flags |= options_against_quirks(module.main, platform, plan.mesh.size)
    return jax.jit(fn, keep_unused=True, compiler_options=flags or None, **options)


def _lower(program: Program, plan: Layouts, module: Module, trace: Callable[..., Any]) -> Any:
    mesh = array_mesh(plan.mesh)
    sizes = dict(zip(plan.mesh.axis_names, plan.mesh.shape))
    if mesh.devices.flat[0].platform == "cpu":
        module = with_stacked_shards(module)
    module, host = made_safe(module, program.host, plan.mesh)
    module, kernels = expansion.number_kernels(module)
    # Collectives meet only between executables with one fingerprint, which covers the call stacks in their locations.
    # Those differ between processes when, say, one has called plan() first.
    is_shared = len(processes_of(plan.mesh)) > 1
    body = _Body(
        mlir.write(module, name_text if is_shared else location_text),
        host,
        kernels,
        bool(processes_of(plan.mesh)),
    )

    def shard_type(leaf: Leaf, tensor: Tensor) -> Any:
        return jax.typeof(0).update(
            shape=tuple(n // math.prod(sizes[a] for a in axes) for n, axes in zip(leaf.shape, tensor.axes)),
            dtype=leaf.dtype,
            weak_type=leaf.weak_type,
            sharding=jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P()),
        )

    def on_shards(*shards: Any) -> list[Any]:
        body.results = list(map(shard_type, program.results, plan.results))
        types = map(shard_type, program.arguments, plan.arguments)
        operands = [jax.lax.full(type.shape, 0, type.dtype) if x is None else x for x, type in zip(shards, types)]
        return _shard_p.bind(*operands, body=body)

    def run(*leaves: Any) -> list[Any]:
        if plan.mesh.size == 1:
            return on_shards(*leaves)
        in_specs, out_specs = tuple(t.spec for t in plan.arguments), [t.spec for t in plan.results]
        given = [leaf if leaf.size else None for leaf in leaves]  # the partitioner can fail on empty operands
        return jax.shard_map(on_shards, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*given)

    structs = [leaf.struct(sharding) for leaf, sharding in zip(program.arguments, shardings(plan.arguments, plan.mesh))]
    try:
        with (
            jax.set_mesh(mesh),
            compat.most_frames(0 if is_shared else None),
            absent.lowering_for(mesh.devices.flat[0]),
        ):
            return compat.lower_on_devices(trace(run, structs, shardings(plan.results, plan.mesh)), final_rules())
    finally:
        body.text, body.host, body.kernels = "", compat.HostSide(), ()

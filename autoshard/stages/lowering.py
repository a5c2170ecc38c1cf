"""Hands each segment of a staged plan to JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from autoshard import compat, executable
from autoshard.ir import Module
from autoshard.ir.dtypes import dtype_named
from autoshard.mesh import DeviceMesh, processes_of
from autoshard.plan import Plan, Tensor
from autoshard.program import Leaf
from autoshard.stages.schedules import Turn
from autoshard.stages.segments import Port
from autoshard.stages.summary import Staged


class _Layouts(NamedTuple):
    mesh: DeviceMesh
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]


def describe(plan: Plan, stage: int, port: Port) -> tuple[Leaf, Tensor]:
    """The array in a stage's slot, and how it lies on the stage's mesh."""
    part, program = plan.parts[stage], plan.search.programs[stage]
    if port.kind == "argument":
        return program.arguments[port.number], part.arguments[port.number]
    if port.kind == "result":
        return program.results[port.number], part.results[port.number]
    shape, dtype = (part.mesh.size * port.shape[0], *port.shape[1:]), dtype_named(port.type.dtype)
    axes = (part.mesh.axis_names, *[()] * (len(shape) - 1))
    return Leaf(port.kind, shape, dtype), Tensor(port.kind, shape, str(dtype), axes, port.type.nbytes)


def local_turns(plan: Plan) -> list[Turn]:
    """The turns of the stages that have devices in this process, or all of them if no process has any."""
    if not processes_of(plan.mesh):
        return list(plan.search.segments)
    local = set(jax.local_devices())
    return [turn for turn in plan.search.segments if not local.isdisjoint(plan.parts[turn.stage].mesh.devices or ())]


def has_wide_slots(staged: Staged) -> bool:
    """JAX's own lowerings use 64-bit values even where the user has none, and those may have to wait in a slot."""
    ports = [port for segment in staged.segments.values() for port in segment.outputs]
    return any(port.is_internal and port.type.dtype in ("i64", "ui64", "f64", "complex<f64>") for port in ports)


def lower_segment(plan: Plan, turn: Turn, host: compat.HostSide) -> Any:
    staged: Staged = plan.search
    segment, whole, part = staged.segments[turn], staged.programs[turn.stage], plan.parts[turn.stage]
    inputs, outputs = ([describe(plan, turn.stage, p) for p in ports] for ports in (segment.inputs, segment.outputs))
    calls_host = any(op.has_effects or "_python_" in op.target for op in segment.main.walk())
    program = dataclasses.replace(
        whole,
        name=f"{whole.name}_{turn.kind}",
        arguments=[leaf._replace(donated=i < segment.donated) for i, (leaf, _) in enumerate(inputs)],
        results=[leaf for leaf, _ in outputs],
        host=host if calls_host else host._replace(effects=frozenset(), ordered=(), callbacks=()),
    )
    layouts = _Layouts(part.mesh, [tensor for _, tensor in inputs], [tensor for _, tensor in outputs])
    with jax.enable_x64(jax.config.jax_enable_x64 or has_wide_slots(staged)):
        return executable.lower_flat(program, layouts, Module(segment.main, part.search.partitioned.module.functions))

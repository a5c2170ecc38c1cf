"""Turns a stored module back into a program, a mesh and a plan.

A replay sees tensors as the module does, so a typed key is just its ``uint32`` bits.
"""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from autoshard.compilation import Compilation, plan_key
from autoshard.errors import AutoshardError
from autoshard.hardware import Hardware, presets
from autoshard.mesh import DeviceMesh, for_own_devices, links, target_of
from autoshard.options import Options
from autoshard.plan import Plan, Tensor
from autoshard.planner import Planner
from autoshard.program import Leaf, Program, Trees
from autoshard.recorder import Recorder
from autoshard.replay import modules, tensors
from autoshard.replay.sources import Source


def read_program(source: Source, stored: Plan | None, name: str) -> tuple[Program, int]:
    """The program, still without its host side, and its number of tokens."""
    signature = modules.main(source.module).type
    inputs, outputs = list(signature.inputs), list(signature.results)
    tokens = next((i for i, type in enumerate(inputs) if str(type) != tensors.TOKEN), len(inputs))
    if [str(type) for type in outputs[:tokens]] != [tensors.TOKEN] * tokens:
        raise AutoshardError("the program does not return the tokens that it takes, as JAX's programs do.")
    arguments = [tensors.leaf_of(type, f"args[{i}]") for i, type in enumerate(inputs[tokens:])]
    results = [tensors.leaf_of(type, f"result[{i}]") for i, type in enumerate(outputs[tokens:])]
    if stored is None or source.snapshot is None:
        donated = {index - tokens for index in modules.donated(source.module)}
        trees = Trees.flat(len(arguments), len(results))
    else:
        for leaves, planned in ((arguments, stored.arguments), (results, stored.results)):
            if len(leaves) != len(planned) or any(x.shape[: len(t.shape)] != t.shape for x, t in zip(leaves, planned)):
                raise source.snapshot.damaged("its plan is for another program")
            leaves[:] = [leaf._replace(path=tensor.path) for leaf, tensor in zip(leaves, planned)]
        name, donated, trees = stored.name, set(source.snapshot.manifest.donated), stored.trees
    arguments = [leaf._replace(donated=i in donated) for i, leaf in enumerate(arguments)]
    return Program(name, source.module, arguments, results, trees), tokens


def choose_mesh(source: Source, stored: Plan | None, shape: tuple[int, ...] | None) -> DeviceMesh:
    """On real devices if there are enough of the kind that the program was lowered for, and else on the CPU's."""
    axes = dict(zip(stored.mesh.axis_names, stored.mesh.shape)) if stored else modules.mesh_axes(source.module)
    real = jax.devices() if source.platform in (None, jax.default_backend()) else jax.devices("cpu")
    shape = shape or tuple(axes.values()) or (len(real),)
    count = math.prod(shape)
    devices = (real if len(real) >= count else jax.devices("cpu"))[:count]
    names = tuple(axes) if len(axes) == len(shape) else None
    hardware = _hardware_for(stored.mesh, shape) if stored else None
    return for_own_devices(DeviceMesh(shape, names, devices=devices, hardware=hardware))


def _hardware_for(old: DeviceMesh, shape: tuple[int, ...]) -> Hardware:
    """The same machines. Where the number of axes changes, the first gets the first link and the rest the last."""
    if shape == old.shape:
        return old.hardware
    if old.hardware.name in presets.PRESETS:
        return dataclasses.replace(presets.preset(old.hardware.name, shape), memory=old.hardware.memory)
    known = links(old)
    bandwidth, latency = zip(*(known if len(known) == len(shape) else known[:1] + known[-1:] * (len(shape) - 1)))
    return dataclasses.replace(old.hardware, bandwidth=bandwidth, latency=latency)


def plan(program: Program, mesh: DeviceMesh, stored: Plan | None) -> Compilation:
    """Follows ``stored``, or else plans afresh."""
    written_for = modules.mesh_axes(program.mlir)
    if stored is None and written_for and tuple(written_for.values()) != mesh.shape:
        warnings.warn(f"the program's own sharding constraints are for {written_for}, and are dropped.", stacklevel=2)
        modules.drop_constraints(program.mlir)
    program, options = dataclasses.replace(program, target=target_of(mesh)), Options()
    if stored is not None:
        # The snapshot vouches that the plan is this program's, although reading it back may change its fingerprint.
        followed = dataclasses.replace(
            stored,
            mesh=mesh,
            arguments=_as_bits(stored.arguments, program.arguments),
            results=_as_bits(stored.results, program.results),
            decision=dataclasses.replace(stored.decision, program=program.fingerprint),
        )
        options = Options(memory_limit=stored.memory_limit, plan=followed)
    pins = ((None,) * len(program.arguments), (None,) * len(program.results))
    planner = Planner(program, mesh, pins, options, Recorder(lambda step, seconds: None))
    return Compilation(planner, plan_key(planner))


def load_kernels(module: Any) -> None:
    """JAX loads LAPACK only when it lowers a call to it, and calling it before that crashes the process."""
    if any(modules.call_target(op).startswith(("lapack_", "blas_")) for op in modules.operations(module)):
        jax.jit(jax.lax.linalg.cholesky).trace(np.eye(1, dtype=np.float32)).lower(lowering_platforms=("cpu",))


def _as_bits(planned: Sequence[Tensor], leaves: Sequence[Leaf]) -> tuple[Tensor, ...]:
    return tuple(
        dataclasses.replace(t, shape=x.shape, dtype=str(x.dtype), axes=t.axes + ((),) * (len(x.shape) - len(t.shape)))
        for t, x in zip(planned, leaves)
    )

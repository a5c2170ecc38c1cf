"""Compares a replay with the program as it was stored, on one device and with none of autoshard's passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from autoshard import executable
from autoshard.errors import AutoshardError
from autoshard.ir import mlir
from autoshard.ir.dtypes import dtype_named
from autoshard.ir.rewrite import rewrite
from autoshard.mesh import DeviceMesh
from autoshard.ops.record import without_annotations
from autoshard.plan import Plan, Tensor
from autoshard.program import Leaf, Program
from autoshard.replay import modules
from autoshard.search.constraints import CONSTRAINTS, MANUAL


def require_one_device(program: Program) -> None:
    if any(op.name == MANUAL for op in modules.operations(program.mlir)):
        raise AutoshardError("the program uses shard_map, so it cannot run on one device. Drop --check.")


def compile_unsharded(program: Program, plan: Plan) -> tuple[Any, Plan]:
    """The executable, and a stand-in plan that holds its layouts."""
    module = mlir.read(program.mlir)
    module.meshes.clear()
    for function in (module.main, *module.functions.values()):
        rewrite(function, lambda op, _: op.operands, CONSTRAINTS)
        for op in function.walk():
            op.attrs = without_annotations(op.attrs)

    def whole(planned: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(dataclasses.replace(tensor, axes=((),) * len(tensor.shape)) for tensor in planned)

    assert plan.mesh.devices is not None
    mesh = DeviceMesh(1, devices=plan.mesh.devices[:1], hardware="cpu")  # nothing is priced
    alone = dataclasses.replace(plan, mesh=mesh, arguments=whole(plan.arguments), results=whole(plan.results))
    return executable.lower_flat(program, alone, module).compile(), alone


def default_tolerance(program: Program) -> float:
    """Half the digits of the coarsest float, of 16 bits or more, that the program computes in."""
    names = {str(getattr(x.type, "element_type", "")) for op in modules.operations(program.mlir) for x in op.results}
    floats = [name for name in ("bf16", "f16", "f32", "complex<f32>") if name in names] + ["f64"]
    return float(jnp.finfo(dtype_named(floats[0])).eps) ** 0.5


def differences(
    leaves: Sequence[Leaf], found: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float
) -> Iterator[str]:
    """Integers must be equal, and so must the places of infinities and NaNs."""
    for leaf, ours, theirs in zip(leaves, found, expected):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            if count := np.count_nonzero(ours != theirs):
                yield f"{leaf.path} differs in {count} of {theirs.size} elements"
            continue
        wide = np.complex128 if jnp.issubdtype(leaf.dtype, jnp.complexfloating) else np.float64
        ours, theirs = ours.astype(wide), theirs.astype(wide)
        finite = np.isfinite(theirs)
        if not (np.isfinite(ours[finite]).all() and np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)):
            yield f"{leaf.path} has infinities or NaNs in other places"
            continue
        error, scale = (np.abs(x).max(initial=0) for x in (ours[finite] - theirs[finite], theirs[finite]))
        if error > tolerance * scale:
            yield f"{leaf.path} is off by {error:.3g}, where its largest magnitude is {scale:.3g}"

"""The steps of the compiler, in order."""

from __future__ import annotations

from collections.abc import Callable

from autoshard import passes
from autoshard.fitting import Search
from autoshard.ir import Module, mlir
from autoshard.ir.verify import Verifier
from autoshard.mesh import DeviceMesh
from autoshard.ops import kernel
from autoshard.program import Program
from autoshard.recorder import Recorder
from autoshard.search.fold import Folded
from autoshard.search.space import Boundary, Space

PREPARE = (passes.inline_calls, passes.remove_zero_sized_tensors, passes.eliminate_common_subexpressions)
CLEAN_UP = (
    passes.remove_tuples,
    passes.sink_loop_constants,
    passes.unroll_trivial_loops,
    passes.simplify_gathers_and_scatters,
    passes.remove_redundant_slices,
    passes.fold_constants,
    passes.simplify_conditionals,
    passes.simplify_algebra,
    passes.fold_transposes_into_dots,
    passes.move_reshapes_past_elementwise,
    passes.drop_unused_sort_operands,
    passes.eliminate_common_subexpressions,
    passes.drop_dead_carries,
    passes.eliminate_dead_code,
)


def clean_up(program: Program, record: Recorder) -> Module:
    """From JAX's StableHLO to the module that is planned."""
    with record.step("read"):
        module = mlir.read(program.mlir)
        kernel.attach(module, program.kernels, program.target)
    record.dump("traced", module)
    verify = Verifier()

    def after(name: str) -> None:
        record.dump(name, module)
        verify(module, name)

    with record.step("clean_up"):
        passes.run_passes(module, PREPARE, CLEAN_UP, after)
    record.dump("before_sharding", module)
    return module


def shard(
    module: Module, mesh: DeviceMesh, boundary: Boundary, decide: Callable[[Folded], Search], record: Recorder
) -> Search:
    """From there to one device's program. ``decide`` solves, or recalls an earlier answer, and partitions with it."""
    with record.step("search_space"):
        folded = Folded(Space(module, mesh, boundary))
    search = decide(folded)
    record.dump("per_device", search.partitioned.module)
    return search

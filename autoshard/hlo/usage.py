"""Adds up a partitioned module's collectives and compute, and prices them with the planner's cost model."""

from __future__ import annotations

import collections
import dataclasses
import math
import re

from autoshard.hlo.groups import device_groups
from autoshard.hlo.integers import Scope
from autoshard.hlo.scatters import Fused, fuse_reductions
from autoshard.hlo.text import Computation, Instruction, numbers, parse
from autoshard.mesh import DeviceMesh
from autoshard.ops import record_named
from autoshard.search.costs import CostModel
from autoshard.spmd.tally import spans_of

_COLLECTIVES = {
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "reduce-scatter",
}
_STABLEHLO_NAMES = {
    "bitcast": "reshape",
    "broadcast": "broadcast_in_dim",
    "copy": "reshape",
    "dot": "dot_general",
    "opt-barrier": "optimization_barrier",
    "parameter": "constant",
}


@dataclasses.dataclass(frozen=True)
class Usage:
    """What one device does in one step.

    Attributes:
        counts: How often each kind of collective, such as "all-reduce", runs.
        bytes_sent: Bytes sent, as ring collectives send them.
        peak_memory: The most bytes held at once, or None where the backend does not say.
        step_time: Modelled seconds, with no overlap of compute and communication.
        compute_time: The part of ``step_time`` that is not spent in collectives.
    """

    counts: dict[str, float]
    bytes_sent: float
    peak_memory: float | None
    step_time: float
    compute_time: float


def read_usage(text: str, mesh: DeviceMesh, peak_memory: float | None = None, *, fuse: bool = False) -> Usage:
    """A loop whose length depends on data counts once, and a conditional as the mean of its branches.

    With ``fuse``, all-reduces count as an accelerator's compiler would rewrite them: see ``fuse_reductions``.
    """
    module, costs = parse(text), CostModel(mesh)
    counts: dict[str, float] = collections.defaultdict(float)
    totals = {"compute": 0.0, "communication": 0.0, "sent": 0.0}

    def transfer(instruction: Instruction, runs_as: Fused, times: float) -> None:
        spans = spans_of(runs_as.groups, mesh.shape)
        if max(spans) > 1:
            price = costs.collective(runs_as.kind.replace("-", "_"), spans)
            size = max(instruction.nbytes, sum(operand.nbytes for operand in instruction.operands))
            counts[runs_as.kind] += times
            totals["communication"] += times * price.seconds(size)
            totals["sent"] += times * size * price.sent_per_byte

    def visit(computation: Computation, scope: Scope, times: float) -> None:
        fused = fuse_reductions(computation, scope) if fuse else {}
        for instruction in computation.instructions:
            if instruction in fused:
                if runs_as := fused[instruction]:
                    transfer(instruction, runs_as, times)
            elif instruction.opcode in _COLLECTIVES:
                transfer(instruction, Fused(instruction.opcode, device_groups(instruction, mesh.size)), times)
            elif instruction.opcode == "while":
                trips = scope.trip_count(instruction)
                for region in module.called(instruction, "condition", "body") if trips != 0 else ():
                    visit(region, scope.inside_loop(instruction), times * (trips or 1))
            elif instruction.opcode == "conditional":
                branches = module.called(instruction, "branch_computations", "true_computation", "false_computation")
                for index, branch in enumerate(branches):
                    visit(branch, scope.inside_branch(instruction, index), times / len(branches))
            elif instruction.opcode == "call":
                visit(module.called(instruction, "to_apply")[0], scope.inside_call(instruction), times)
            else:
                totals["compute"] += times * _seconds(instruction, costs)

    visit(module.entry, Scope(module, mesh.size), 1.0)
    compute = totals["compute"]
    return Usage(tidy_counts(counts), totals["sent"], peak_memory, compute + totals["communication"], compute)


def tidy_counts(counts: dict[str, float]) -> dict[str, float]:
    """In order of name, and as whole numbers wherever no conditional makes them fractions."""
    rounded = {kind: round(count, 6) for kind, count in sorted(counts.items()) if count}
    return {kind: int(count) if count == int(count) else count for kind, count in rounded.items()}


def _seconds(instruction: Instruction, costs: CostModel) -> float:
    if instruction.opcode in ("tuple", "get-tuple-element"):  # these can be thousands of types wide
        return 0.0
    name = _STABLEHLO_NAMES.get(instruction.opcode) or instruction.opcode.replace("-", "_")
    operands = [type for operand in instruction.operands for type in operand.types]
    return costs.seconds([record_named(name).traffic(name, operands, instruction.types, _flops(instruction))])


def _flops(instruction: Instruction) -> float:
    if instruction.opcode not in ("dot", "convolution"):
        return 0.0
    lhs, rhs = (operand.types[0] for operand in instruction.operands[:2])
    if instruction.opcode == "dot":
        contracted = numbers(instruction.attribute("lhs_contracting_dims").partition("}")[0])
        return 2.0 * instruction.types[0].size * math.prod(lhs.shape[d] for d in contracted)
    kernel_labels = re.split("_|->", instruction.attribute("dim_labels"))[1]
    dilation = instruction.attribute("window").partition("}")[0].partition("lhs_dilate=")[2].partition(" ")[0]
    terms = rhs.size / max(rhs.shape[kernel_labels.index("o")], 1) / math.prod(numbers(dilation))
    return 2.0 * instruction.types[0].size * terms

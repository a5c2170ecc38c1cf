"""Adds up the collectives and compute of a partitioned or a final module, and prices them with the cost model."""

from __future__ import annotations

import collections
import dataclasses
import math
import re

import numpy as np

from autoshard.hardware import Target
from autoshard.hlo.groups import device_groups
from autoshard.hlo.integers import Scope
from autoshard.hlo.scatters import Fused, fuse_reductions
from autoshard.hlo.text import Computation, Instruction, Module, numbers, parse
from autoshard.mesh import DeviceMesh
from autoshard.ops import record_named
from autoshard.ops.custom_call import stated_flops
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
_FREE = {"tuple", "get-tuple-element", "copy-start", "slice-start", "add-dependency"}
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
        elements_sent: What ``bytes_sent`` counts, in elements, which compilers widen and narrow.
    """

    counts: dict[str, float]
    bytes_sent: float
    peak_memory: float | None
    step_time: float
    compute_time: float
    elements_sent: float = 0.0


def read_usage(text: str, mesh: DeviceMesh, peak_memory: float | None = None, *, fuse: bool = False) -> Usage:
    """A loop whose length depends on data counts once, and a conditional as the mean of its branches.

    With ``fuse``, all-reduces count as an accelerator's compiler would rewrite them: see ``fuse_reductions``.
    """
    module, costs = parse(text), CostModel(mesh)
    counts: dict[str, float] = collections.defaultdict(float)
    totals = {"compute": 0.0, "communication": 0.0, "sent": 0.0, "elements": 0.0}

    def transfer(instruction: Instruction, runs_as: Fused, times: float) -> None:
        spans = spans_of(runs_as.groups, mesh.shape)
        if max(spans) > 1:
            price = costs.collective(runs_as.kind.replace("-", "_"), spans)
            copies = runs_as.groups.shape[1] if runs_as.kind == "all-gather" else 1
            types = [type for operand in instruction.operands for type in operand.types] * copies
            size = sum(type.nbytes for type in types)
            totals["elements"] += times * sum(type.size for type in types) * price.sent_per_byte
            counts[runs_as.kind] += times
            totals["communication"] += times * price.seconds(size)
            totals["sent"] += times * size * price.sent_per_byte

    def visit(computation: Computation, scope: Scope, times: float, is_grouped: bool = False) -> None:
        fused = fuse_reductions(computation, scope) if fuse else _fused_on_tpus(computation, mesh.size)
        for instruction in computation.instructions:
            kind = instruction.opcode.removesuffix("-start")
            if instruction in fused:
                if runs_as := fused[instruction]:
                    transfer(instruction, runs_as, times)
            elif instruction.opcode.endswith(("-done", "-update")) and instruction.operands:
                continue
            elif callee := _callee(instruction, module):
                found = None if is_grouped else re.search(r'"num_groups_in_ragged_dot":"(\d+)', instruction.attributes)
                share = 1 / max(int(found[1]), 1) if found else 1  # a TPU skips the rows of other groups
                visit(callee, scope.inside_call(instruction), times * share, is_grouped or bool(found))
            elif kind in _COLLECTIVES:
                transfer(instruction, Fused(kind, device_groups(instruction, mesh.size)), times)
            elif instruction.opcode == "while":
                trips = scope.trip_count(instruction)
                for region in module.called(instruction, "condition", "body") if trips != 0 else ():
                    visit(region, scope.inside_loop(instruction), times * (trips or 1))
            elif instruction.opcode == "conditional":
                branches = module.called(instruction, "branch_computations", "true_computation", "false_computation")
                for index, branch in enumerate(branches):
                    visit(branch, scope.inside_branch(instruction, index), times / len(branches))
            else:
                totals["compute"] += times * _seconds(instruction, costs)

    visit(module.entry, Scope(module, mesh.size), 1.0)
    compute = totals["compute"]
    seconds = compute + totals["communication"]
    return Usage(tidy_counts(counts), totals["sent"], peak_memory, seconds, compute, totals["elements"])


def _callee(instruction: Instruction, module: Module) -> Computation | None:
    """What a call or a fusion runs, or what a TPU hands to its other cores."""
    attribute = {"call": "to_apply", "call-start": "to_apply", "custom-call-start": "called_computations"}
    return next(iter(module.called(instruction, "calls", attribute.get(instruction.opcode, "calls"))), None)


def _fused_on_tpus(computation: Computation, device_count: int) -> dict[Instruction, Fused | None]:
    """A TPU writes a reduce-scatter as a fusion, and repeats a collective in each fusion that it runs beside."""
    collectives = [each for each in computation.instructions if each.opcode in _COLLECTIVES]
    if computation.name.startswith("all-reduce-scatter"):
        sums = [each for each in collectives if each.opcode == "all-reduce"]
        return {each: Fused("reduce-scatter", device_groups(each, device_count)) for each in sums}
    ends = any(_target(each) == "AsyncCollectiveDone" for each in computation.instructions)
    return dict.fromkeys(collectives) if ends or computation.name.startswith("async_collective_fusion") else {}


def _target(instruction: Instruction) -> str:
    return instruction.attribute("custom_call_target").partition(",")[0].strip('"')


def tidy_counts(counts: dict[str, float]) -> dict[str, float]:
    """In order of name, and as whole numbers wherever no conditional makes them fractions."""
    rounded = {kind: round(count, 6) for kind, count in sorted(counts.items()) if count}
    return {kind: int(count) if count == int(count) else count for kind, count in rounded.items()}


def _seconds(instruction: Instruction, costs: CostModel) -> float:
    if instruction.opcode in _FREE or re.search("Bitcast|Allocate|Assume|AsyncCollective", _target(instruction)):
        return 0.0
    name = _STABLEHLO_NAMES.get(instruction.opcode) or instruction.opcode.replace("-", "_")
    operands = [type for operand in instruction.operands for type in operand.types]
    return costs.seconds(
        [record_named(name).traffic(name, operands, instruction.types, _flops(instruction, costs.target))]
    )


def _flops(instruction: Instruction, target: Target) -> float:
    if instruction.opcode == "convolution":
        return _convolution_flops(instruction, skips_padding=target.platform == "tpu")
    if instruction.opcode != "dot" and "cublas" not in _target(instruction):
        estimate = re.search(r'"cost_estimate":\{"flops":"(\d+)', instruction.attributes)  # of XLA's own TPU kernels
        return stated_flops(instruction.attribute("frontend_attributes")) or float(estimate[1] if estimate else 0)
    found = re.search(r'lhs_contracting_dim\w*(?:=\{|":\[)([^}\]]*)', instruction.attributes)
    lhs = instruction.operands[0].types[0]
    return 2.0 * instruction.types[0].size * math.prod(lhs.shape[d] for d in numbers(found[1])) if found else 0.0


def _convolution_flops(convolution: Instruction, skips_padding: bool) -> float:
    """A TPU writes a matmul's further dimensions as windows that are mostly padding."""
    tensors = (*convolution.operands[:2], convolution)
    labels = re.split("_|->", convolution.attribute("dim_labels").partition(",")[0])
    image, kernel, out = (dict(zip(names, each.types[0].shape)) for names, each in zip(labels, tensors))
    window = dict(re.findall(r"(\w+)=(\S+)", convolution.attribute("window").partition("}")[0]))

    def setting(name: str, dim: int, default: int) -> int:
        return numbers(window[name].split("x")[dim])[0] if name in window else default

    flops = 2.0 * out["b"] * out["f"] * kernel["i"]
    for dim in range(len(out) - 2):
        holes, gaps = setting("lhs_dilate", dim, 1), setting("rhs_dilate", dim, 1)
        if not skips_padding:
            flops *= out[str(dim)] * kernel[str(dim)] / holes
            continue
        starts = np.arange(out[str(dim)]) * setting("stride", dim, 1) - setting("pad", dim, 0)
        last = (image[str(dim)] - 1) * holes
        taps = (starts + tap * gaps for tap in range(kernel[str(dim)]))
        flops *= sum(int(np.count_nonzero((at >= 0) & (at <= last) & (at % holes == 0))) for at in taps)
    return flops

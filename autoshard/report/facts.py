"""What the text and the page both say about a plan.

All of it is read from the fields that a saved plan keeps, so a plan that was loaded reads the same.
"""

from __future__ import annotations

import collections
import math
import re
import sys
from collections.abc import Sequence

import numpy as np

from autoshard.layout import Layout
from autoshard.mesh import DeviceMesh
from autoshard.plan import Collective, Plan, Tensor
from autoshard.report.groups import held
from autoshard.search.space import Space
from autoshard.units import format_bytes, format_seconds

ARGUMENT_ROWS = 22


def spec_text(axes: Sequence[Sequence[str]]) -> str:
    """Valid Python, where ``P`` is ``jax.sharding.PartitionSpec``."""
    parts = [None if not names else names[0] if len(names) == 1 else tuple(names) for names in axes]
    while parts and parts[-1] is None:
        parts.pop()
    return f"P({', '.join(map(repr, parts))})"


def layout_text(space: Space, layout: Layout) -> str:
    """A layout of the search as a PartitionSpec, and the axes along which it is a partial sum."""
    *dims, partial = (
        [space.mesh.axis_names[a] for a in space.grid.mesh_axes(axes)] for axes in (*layout.dims, layout.partial)
    )
    return spec_text(dims) + (f" partial over {', '.join(partial)}" if partial else "")


def type_text(tensor: Tensor) -> str:
    """As the types of collectives are written: ``bf16[8,128]``."""
    dtype = re.sub(r"^(b?f)loat|^(u?i)nt", lambda match: match[1] or match[2], tensor.dtype)
    return f"{dtype}[{','.join(map(str, tensor.shape))}]"


def short_source(source: str) -> str:
    """Without its folders. A notebook's cell has a made-up file, so it is named as IPython's tracebacks name it."""
    file, _, line = source.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None and (cell := shell.compile.format_code_name(file)):
        return f"{cell[1]}:{line}"
    return re.split(r"[/\\]", source)[-1]


def percent(part: float, whole: float) -> str:
    share = 100 * part / whole if whole else 0.0
    return "<1%" if 0 < share < 0.5 else f"{share:.0f}%"


def count(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def rate_text(rate: float) -> str:
    return "unlimited" if math.isinf(rate) else f"{format_bytes(rate)}/s"


def limit_text(plan: Plan) -> str:
    return "no limit" if math.isinf(plan.memory_limit) else f"limit {format_bytes(plan.memory_limit)}"


def mesh_text(mesh: DeviceMesh) -> str:
    shape = f" as {'x'.join(map(str, mesh.shape))}" if len(mesh.shape) > 1 else ""
    return f"{count(mesh.size, 'device')}{shape} ({mesh.hardware.name})"


def stage_shape(plan: Plan) -> tuple[int, ...]:
    """The sizes of the mesh axes within a stage."""
    devices = plan.stages[0].devices
    return tuple(len(set(places.tolist())) for places in np.unravel_index(devices, plan.mesh.shape))


def axis_jobs(plan: Plan) -> list[str]:
    """What each mesh axis does."""
    texts = []
    for size, inner, roles in zip(plan.mesh.shape, stage_shape(plan), plan.roles):
        jobs = dict.fromkeys(["pipeline parallel", *roles] if inner < size else roles)
        idle = "one device, so nothing to split" if size == 1 else "unused: its devices repeat the same work"
        texts.append(", ".join(jobs) or idle)
    return texts


def time_split(plan: Plan) -> dict[str, float]:
    """The seconds of a step by what they go on. Of a staged plan, the average stage's work and its idle time."""
    kinds: dict[str, float] = collections.defaultdict(float)
    for collective in plan.collectives:
        kinds[collective.kind] += collective.seconds
    split = {"compute": plan.compute_time, **dict(sorted(kinds.items(), key=lambda item: -item[1]))}
    if plan.schedule is None:
        return split
    idle = plan.schedule.bubble * plan.step_time
    scale = (plan.step_time - idle) / (sum(split.values()) or 1)
    return {**{name: seconds * scale for name, seconds in split.items()}, "bubble": idle}


def memory_split(plan: Plan) -> dict[str, float]:
    """The bytes at the peak, on the device that holds most."""
    fullest = max(range(len(plan.stages)), key=lambda stage: plan.stages[stage].memory)
    arguments = min(plan.peak_memory, sum(tensor.size for tensor in plan.arguments if fullest in tensor.stages))
    results = enumerate(plan.results, len(plan.decision.boundary.results) - len(plan.results))
    new = [tensor for i, tensor in results if i not in plan.decision.boundary.donated and fullest in tensor.stages]
    kept = min(plan.peak_memory - arguments, sum(tensor.size for tensor in new))
    kept = kept if kept > 1e-3 * plan.peak_memory else 0.0  # a loss is not worth a mention
    return {"arguments": arguments, "results": kept, "activations": plan.peak_memory - arguments - kept}


def gap_text(plan: Plan) -> str:
    """Folding and staging restrict the search, and the solver's bound is only a bound on what was searched."""
    terms = ["treat repeated layers alike"] * plan.folded + ["have these stages"] * (plan.schedule is not None)
    rivals = f"those that {' and '.join(terms)}" if terms else "all in the search space"
    return f"gap {gap_percent(plan)}: the most that another plan could save, among {rivals}"


def gap_percent(plan: Plan) -> str:
    return f"{100 * round(plan.optimality_gap, 4):g}%"


def schedule_text(plan: Plan) -> str:
    assert plan.schedule is not None
    name = {"1f1b": "1F1B", "gpipe": "GPipe"}.get(plan.schedule.name, plan.schedule.name)
    microbatches = f"{plan.schedule.microbatches} microbatch{'' if plan.schedule.microbatches == 1 else 'es'}"
    return f"{count(len(plan.stages), 'stage')}, {name} schedule, {microbatches}, bubble {plan.schedule.bubble:.0%}"


def deferred_lines(plan: Plan) -> list[tuple[str, str]]:
    """The source line and a sentence for each kind of reduction that waits for the end of a loop."""
    found: dict[tuple[str, str, tuple[str, ...]], list[Collective]] = collections.defaultdict(list)
    for collective in plan.collectives:
        if collective.deferred:
            found[collective.source, collective.kind, collective.axes].append(collective)
    lines = []
    for (source, kind, axes), same in found.items():
        types = list(dict.fromkeys(collective.tensor for collective in same))
        tensors = ", ".join(types[:2]) + (f" and {len(types) - 2} more" if types[2:] else "")
        times, seconds = sum(c.times for c in same), format_seconds(sum(c.seconds for c in same))
        lines.append((source, f"{count(times, kind)} over {', '.join(axes)} of {tensors} ({seconds})"))
    return lines


def pinned_paths(plan: Plan) -> set[str]:
    """The arguments with a pinned dimension. Tokens come first in the boundary, so it is read backwards."""
    pins = zip(reversed(plan.arguments), reversed(plan.decision.boundary.arguments))
    return {tensor.path for tensor, pin in pins if pin and not pin.open.issuperset(range(len(tensor.shape)))}


def can_split(tensor: Tensor, mesh: DeviceMesh) -> bool:
    return any(size > 1 and length and length % size == 0 for size in mesh.shape for length in tensor.shape)


def replicated(plan: Plan) -> list[tuple[str, list[Tensor]]]:
    """The arguments that every device holds whole, by reason, with the most bytes first. Scalars go without saying."""
    pinned = pinned_paths(plan)
    found: dict[str, list[Tensor]] = collections.defaultdict(list)
    for tensor in plan.arguments:
        if any(tensor.axes) or math.prod(tensor.shape) <= 1 or all(len(s.devices) == 1 for s in plan.stages):
            continue
        if tensor.path in pinned:
            found["pinned so"].append(tensor)
        elif not can_split(tensor, plan.mesh):
            found["no mesh axis divides a dimension"].append(tensor)
        else:
            found["splitting would save no time"].append(tensor)
    return sorted(found.items(), key=lambda item: -held(item[1]))


def notes(plan: Plan) -> list[tuple[list[str], str]]:
    """Each note once, with the source lines that it is about."""
    sources: dict[str, list[str]] = collections.defaultdict(list)
    for note in plan.notes:
        sources[note.text] += [note.source] if note.source else []
    return [(lines, text) for text, lines in sources.items()]

"""Joins the stages' plans into the plan of the whole step."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence

from autoshard.fitting import Search
from autoshard.ir import Value
from autoshard.ir.locations import source_line
from autoshard.mesh import DeviceMesh, links
from autoshard.plan import Collective, Decision, Plan, Slot, Stage, Tensor, Timetable
from autoshard.program import Leaf, Program, Trees
from autoshard.report.groups import number_ranges
from autoshard.search import handovers
from autoshard.search.space import Boundary
from autoshard.spmd.tally import tally
from autoshard.stages import schedules
from autoshard.stages.division import Division
from autoshard.stages.meshes import places_by_stage, slowest_axis, stage_axis_name
from autoshard.stages.schedules import PER_MICROBATCH, Handover, Task, Turn
from autoshard.stages.segments import Segment, cut_segments
from autoshard.stages.slicing import Sliced
from autoshard.summary import summarise, type_text

#: What it costs the host to start a program. It keeps stages from looking good on a step that is too small for them.
_DISPATCH_SECONDS = 1e-4


@dataclasses.dataclass(frozen=True)
class Staged:
    """What is behind a staged plan: its programs, and the order in which they are dispatched."""

    sliced: Sliced
    programs: list[Program]
    segments: dict[Turn, Segment]
    handovers: list[Handover]
    tasks: list[Task]

    def simulate(self, seconds: Mapping[Turn, float]) -> dict[Task, tuple[float, float]]:
        busy = {turn: max(time, _DISPATCH_SECONDS) for turn, time in seconds.items()}
        return schedules.simulate(self.sliced.schedule, self.sliced.microbatches, busy, self.handovers)


def summarise_stages(
    program: Program,
    mesh: DeviceMesh,
    boundary: Boundary,
    division: Division,
    sliced: Sliced,
    searches: Sequence[Search],
    limit: float,
) -> Plan:
    """The plan's collectives and compute are those of the busiest stage, and its memory is the fullest one's."""
    programs = [_part_of(program, sliced, stage) for stage in range(len(searches))]
    parts = [summarise(own, search, limit) for own, search in zip(programs, searches)]
    segments = {
        Turn(stage, number): segment
        for stage, search in enumerate(searches)
        for number, segment in cut_segments(
            search.partitioned.module.main, search.folded.space.boundary.donated, sliced.microbatches
        ).items()
    }
    staged = Staged(sliced, programs, segments, _handovers(segments, mesh), [])
    spaces = [search.folded.space for search in searches]
    times = staged.simulate({turn: tally(s.main, spaces[turn.stage]).seconds for turn, s in segments.items()})
    slots = [
        Slot(turn.stage, turn.kind, i if turn.number in PER_MICROBATCH else None, *span)
        for (turn, i), span in times.items()
    ]
    busy = [sum(slot.end - slot.start for slot in slots if slot.stage == stage) for stage in range(len(parts))]
    busiest = busy.index(max(busy))
    arguments = _tensors(program.arguments, [s.arguments for s in sliced.slices], [p.arguments for p in parts], mesh)
    places = places_by_stage(mesh, len(parts)).reshape(len(parts), -1).tolist()
    layers = _name_layers(arguments, len(parts), division.layers)
    collectives = [*parts[busiest].collectives, *_sends(searches[busiest], sliced, mesh)]
    return Plan(
        name=program.name,
        mesh=mesh,
        arguments=arguments,
        results=_tensors(program.results, [s.results for s in sliced.slices], [p.results for p in parts], mesh),
        collectives=tuple(sorted(collectives, key=lambda collective: -collective.seconds)),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        compute_time=parts[busiest].compute_time,
        memory=max(parts, key=lambda part: part.peak_memory).memory,
        memory_limit=limit,
        optimality_gap=max(part.optimality_gap for part in parts),
        folded=any(part.folded for part in parts),
        roles=parts[busiest].roles,
        stages=tuple(map(Stage, map(tuple, places), layers, busy, [part.peak_memory for part in parts])),
        schedule=Timetable(sliced.schedule, sliced.microbatches, tuple(slots)),
        parts=tuple(parts),
        decision=Decision(program.toolchain, program.fingerprint, boundary, "", tuple(division.cuts), False),
        trees=program.trees,
        search=dataclasses.replace(staged, tasks=list(times)),
    )


def _part_of(program: Program, sliced: Sliced, stage: int) -> Program:
    def pieces(leaves: Sequence[Leaf], numbers: list[int], values: list[Value]) -> list[Leaf]:
        return [leaves[n]._replace(shape=v.shape[: len(leaves[n].shape)]) for n, v in zip(numbers, values)]

    main, arguments, results = sliced.slices[stage]
    part = dataclasses.replace(
        program,
        name=f"{program.name}_stage_{stage}",
        arguments=pieces(program.arguments, arguments, main.args),
        results=pieces(program.results, results, main.results),
        trees=Trees.flat(len(arguments), len(results)),
    )
    vars(part)["fingerprint"] = program.fingerprint  # which takes a while to compute
    return part


def _tensors(
    leaves: Sequence[Leaf], numbers: list[list[int]], tensors: list[tuple[Tensor, ...]], mesh: DeviceMesh
) -> tuple[Tensor, ...]:
    pieces: list[dict[int, Tensor]] = [{} for _ in leaves]
    for stage, held in enumerate(map(zip, numbers, tensors)):
        for number, tensor in held:
            pieces[number][stage] = tensor
    joined = []
    for leaf, held_by in zip(leaves, pieces):
        piece = held_by[min(held_by)]
        stacked = [(stage_axis_name(mesh),) * (whole != part) for whole, part in zip(leaf.shape, piece.shape)]
        axes = tuple(outer + inner for outer, inner in zip(stacked, piece.axes))
        joined.append(dataclasses.replace(piece, shape=leaf.shape, axes=axes, stages=tuple(held_by)))
    return tuple(joined)


def _handovers(segments: Mapping[Turn, Segment], mesh: DeviceMesh) -> list[Handover]:
    bandwidth, latency = links(mesh)[slowest_axis(mesh)]
    first_readers = {port: turn for turn in sorted(segments, reverse=True) for port in segments[turn].inputs}
    sizes: dict[tuple[Turn, Turn], float] = collections.defaultdict(float)
    for turn, segment in segments.items():
        for port in (port for port in segment.outputs if port.kind == "transfer" and port in first_readers):
            sizes[turn, first_readers[port]] += port.type.nbytes
    return [Handover(*ends, latency + size / bandwidth) for ends, size in sizes.items()]


def _sends(search: Search, sliced: Sliced, mesh: DeviceMesh) -> list[Collective]:
    axis, space = slowest_axis(mesh), search.folded.space
    totals: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for op in (op for op in space.module.main.walk() if op.name == handovers.SEND):
        is_repeated = sliced.transfers[handovers.transfer_number(op)][0].number in PER_MICROBATCH
        size = space.grid.local(op.result.type, search.assignment.made(op.result)).nbytes
        totals[type_text(op.result.type), source_line(op)] += [size] * (sliced.microbatches if is_repeated else 1)
    names, (bandwidth, _) = (mesh.axis_names[axis],), links(mesh)[axis]
    return [Collective("send", names, *key, False, len(s), sum(s) / bandwidth, sum(s)) for key, s in totals.items()]


def _name_layers(arguments: Sequence[Tensor], count: int, stacked: int | None) -> list[str]:
    """The numbers of a stage's layers, from the scan or from the paths of its weights, or else its weights' names."""
    if stacked is not None:
        return [
            f"layers {number_ranges(range(s * stacked // count, (s + 1) * stacked // count))}" for s in range(count)
        ]
    own = [tensor for tensor in arguments if len(tensor.stages) == 1 and len(tensor.shape) > 1]
    alike = collections.defaultdict(list)
    for tensor in own:
        alike[re.sub(r"\d+", "", tensor.path)].append(tensor)
    numbers = collections.defaultdict(set)
    for tensors in alike.values():
        found = [re.findall(r"\d+", tensor.path) for tensor in tensors]
        column = max(zip(*found), key=lambda texts: len(set(texts)), default=())
        for tensor, text in zip(tensors, column if len({t.stages for t in tensors}) > 1 else ()):
            numbers[tensor.stages[0]].add(int(text))
    names = []
    for stage in range(count):
        largest = max((t for t in own if t.stages == (stage,)), key=lambda t: t.size, default=None)
        names.append(f"layers {number_ranges(numbers[stage])}" if numbers[stage] else largest.path if largest else "")
    return names

"""Plans each stage on its own mesh, in order. What crosses keeps the layout that the earlier stage gave it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable

from autoshard import pipeline
from autoshard.errors import AutoshardError
from autoshard.fitting import Search
from autoshard.ir import Module, Value
from autoshard.layout import Pin
from autoshard.mesh import DeviceMesh, links
from autoshard.recorder import Recorder
from autoshard.search import handovers
from autoshard.search.fold import Folded
from autoshard.search.space import Boundary, End
from autoshard.stages.meshes import slowest_axis, stage_meshes
from autoshard.stages.slicing import Slice, Sliced


def plan_parts(
    sliced: Sliced,
    whole: Module,
    mesh: DeviceMesh,
    boundary: Boundary,
    decide: Callable[[int, Folded], Search],
    record: Recorder,
) -> list[Search]:
    """``decide`` is given each stage's number and search space."""
    axis, count = slowest_axis(mesh), len(sliced.slices)
    shorten = re.compile(rf'(?<="{re.escape(mesh.axis_names[axis])}"=){mesh.shape[axis]}\b')
    meshes = {
        name: attrs | {"mesh": shorten.sub(str(mesh.shape[axis] // count), attrs["mesh"])}
        for name, attrs in whole.meshes.items()
    }
    arguments, results = list(boundary.arguments), list(boundary.results)
    crossing: dict[int, Pin] = {}
    searches = []
    for stage, (part, own) in enumerate(zip(sliced.slices, stage_meshes(mesh, count))):
        transfers = {handovers.transfer_number(op): op for op in part.main.walk() if op.name in handovers.TRANSFERS}
        for number, op in transfers.items():
            op.attrs = handovers.transfer_attrs(number, links(mesh)[axis][0], crossing.get(number))
        module = Module(part.main, whole.functions, meshes)
        record.dump(f"stage_{stage}", module)
        asked = _narrowed(dataclasses.replace(boundary, arguments=arguments, results=results), part, own)
        search = pipeline.shard(module, own, asked, functools.partial(decide, stage), record)
        space = search.folded.space
        crossing |= {number: _pin(search, space.made[op.result]) for number, op in transfers.items()}
        for pins, numbers, ends in (
            (arguments, part.arguments, space.arguments),
            (results, part.results, space.results),
        ):
            for number, end in zip(numbers, ends):
                pins[number] = _pin(search, end)
        searches.append(search)
    return searches


def _pin(search: Search, end: End) -> Pin:
    return Pin(tuple(map(search.folded.space.grid.mesh_axes, search.assignment.layout(end).dims)))


def _narrowed(boundary: Boundary, part: Slice, mesh: DeviceMesh) -> Boundary:
    place = {number: i for i, number in enumerate(part.arguments)}
    ties, donated = (
        {i: place[pairs[number]] for i, number in enumerate(part.results) if number in pairs}
        for pairs in (boundary.ties, boundary.donated)
    )
    return Boundary(
        tuple(_checked(boundary.arguments[n], v, mesh) for n, v in zip(part.arguments, part.main.args)),
        tuple(_checked(boundary.results[n], v, mesh) for n, v in zip(part.results, part.main.results)),
        ties,
        donated,
    )


def _checked(pin: Pin | None, value: Value, mesh: DeviceMesh) -> Pin | None:
    for size, axes in zip(value.shape, pin.dims if pin else ()):
        for axis in axes:
            size, rest = divmod(size, mesh.shape[axis])
            if rest:
                raise AutoshardError(
                    f"a pin splits stacked layers over the axis {mesh.axis_names[axis]!r}, which does not divide a "
                    f"stage's part of them, {list(value.shape)}. Leave that dimension open."
                )
    return pin

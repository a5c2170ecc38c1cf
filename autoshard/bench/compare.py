"""The two benchmarks: strategies on one mesh, and mesh shapes for a number of devices."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from autoshard.bench import running
from autoshard.bench.contenders import Contender, Settings, contenders, solve
from autoshard.bench.progress import Progress
from autoshard.bench.results import AUTOSHARD, Comparison, Row
from autoshard.bench.workloads import Workload
from autoshard.calibration.clock import on_every_process
from autoshard.hardware import Hardware, presets
from autoshard.mesh import DeviceMesh
from autoshard.units import format_bytes, format_seconds

#: A step that is modelled to take more seconds than this is not run.
_LONGEST_STEP = 60.0
#: Each compilation of a large model takes gigabytes.
_MOST_THREADS = 4


def compare_strategies(workload: Workload, mesh: DeviceMesh, settings: Settings, progress: Progress) -> Comparison:
    made = _make_all(workload, mesh, settings, progress)
    comparison = Comparison(workload.name, [contender.row for contender in made])
    if settings.rounds:
        comparison.note = _measure(workload, made, mesh, settings.rounds, progress)
    elif settings.simulated:
        comparison.note = f"Nothing was run: CPU devices stand in for {mesh.hardware.name}."
    return comparison


def compare_shapes(
    workload: Workload, count: int, most_axes: int, hardware: Hardware | str, settings: Settings, progress: Progress
) -> Comparison:
    """Plans for each way to arrange ``count`` devices, fastest first. Nothing is compiled."""
    shapes = sorted(mesh_shapes(count, most_axes), key=len) or [(1,)]
    rows = []
    with progress.task(f"{workload.name}: planning", len(shapes) * (1 + len(settings.stages))) as begin:
        for shape in shapes:
            for stages in (None, *settings.stages):
                name = "x".join(map(str, shape)) + (f", stages={stages}" if stages else "")
                begin(name)
                mesh = DeviceMesh(shape, hardware=hardware)
                rows.append(solve(workload, mesh, settings, Row(name, AUTOSHARD), False, stages=stages).row)
    rows.sort(key=lambda row: math.inf if row.modelled_time is None else row.modelled_time)
    return Comparison(
        workload.name, rows, "Mesh shapes, fastest first. The figures are the plans': nothing was compiled."
    )


def mesh_shapes(count: int, most_axes: int) -> Iterator[tuple[int, ...]]:
    """Every ordered way to write ``count`` as a product of at most ``most_axes`` numbers above one."""
    for size in range(2, count + 1):
        if size == count:
            yield (size,)
        elif count % size == 0 and most_axes > 1:
            yield from ((size, *rest) for rest in mesh_shapes(count // size, most_axes - 1))


def _make_all(workload: Workload, mesh: DeviceMesh, settings: Settings, progress: Progress) -> list[Contender]:
    """Planning is timed, so it runs alone. Baselines that need none are then compiled side by side."""

    def finish(make: Callable[[], Contender]) -> Contender:
        contender = make()
        return contender if settings.rounds else Contender(contender.row)  # which frees the executable

    entries = list(contenders(workload, mesh, settings))
    made = []
    # Several processes may consult each other as they compile, so they have to keep to one order.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS) if jax.process_count() == 1 else 1)
    with progress.task(f"{workload.name}: compiling", len(entries)) as begin:
        try:
            for entry in (entry for entry in entries if entry.plans):
                begin(entry.name)
                made.append(finish(entry.make))
            for name, future in [(e.name, pool.submit(finish, e.make)) for e in entries if not e.plans]:
                begin(name)
                made.append(future.result())
        finally:
            pool.shutdown(cancel_futures=True)
    return made


def _measure(workload: Workload, made: list[Contender], mesh: DeviceMesh, rounds: int, progress: Progress) -> str:
    """Checks and times whatever the devices can hold, and returns a note on what was left out."""
    assert mesh.devices is not None
    memory = float(on_every_process(np.array([presets.device_memory(mesh.devices) or math.inf]), mesh).min())
    # CPU devices share their process's memory, which also holds the arguments and the results to check.
    sharing = 2 * mesh.size / jax.process_count() if mesh.devices[0].platform == "cpu" else 1
    runnable = []
    for contender in (contender for contender in made if contender.run and contender.row.fits):
        row = contender.row
        if (row.peak_memory or 0) * sharing > memory:
            row.note = f"not run: too large for this machine's {format_bytes(memory)}"
        elif (row.modelled_time or 0) > _LONGEST_STEP:
            row.note = f"not run: a step would take over {format_seconds(_LONGEST_STEP)}"
        else:
            runnable.append(contender)
    if not runnable:
        return ""
    note = ""
    if _bytes_on_one_device(workload, runnable, mesh) > memory:
        note = "Results were not checked: the step is too large for one device."
    else:
        with progress.task(f"{workload.name}: checking", 1) as begin:
            begin("against one device")
            expected = running.on_one_device(workload, mesh)
            for contender in runnable:
                running.check(workload, contender, expected, mesh)
    with progress.task(f"{workload.name}: timing", rounds + 1) as begin:
        running.time_in_turns(workload, runnable, mesh, rounds, begin)
    return note


def _bytes_on_one_device(workload: Workload, runnable: list[Contender], mesh: DeviceMesh) -> float:
    """An estimate from above: all the shards of the leanest strategy, and results that are not donated."""
    leanest = min(contender.row.peak_memory or 0 for contender in runnable)
    return leanest * mesh.size + sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(workload.result))

"""``python -m autoshard.bench``. It exits with 1 if a result differs from one device's, and with 2 on bad input."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import socket
import sys

import jax
from rich.console import Console

from autoshard.bench import flags, models, tables, workloads
from autoshard.bench.compare import compare_shapes, compare_strategies
from autoshard.bench.contenders import Settings
from autoshard.bench.progress import Progress
from autoshard.bench.results import Comparison, to_json
from autoshard.errors import AutoshardError
from autoshard.hardware import Hardware, presets
from autoshard.mesh import DeviceMesh, as_device_mesh
from autoshard.storage.files import write_atomically

_SIMULATED_SHAPE = (2, 4)


def main(arguments: list[str] | None = None) -> int:
    options = flags.parse(arguments)
    try:
        return _list_models() if options.list else _run(options)
    except AutoshardError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _list_models() -> int:
    for family, sizes in models.CATALOGUE.items():
        print(*(f"{family}-{size}" for size in sizes), sep="  ")
    return 0


def _run(options: argparse.Namespace) -> int:
    _start_devices(options)
    is_first = options.process_id == 0
    progress = Progress(quiet=options.quiet or not is_first)
    only_calibrates = isinstance(options.calibrate, str) and not options.models
    names = () if only_calibrates else options.models or flags.DEFAULT_MODELS
    mesh = _search_mesh(options) if options.search else _mesh(options)
    with contextlib.redirect_stdout(sys.stderr):  # a user's module may print
        loaded = [workloads.load(name, options.microbatches) for name in names]
    if options.calibrate:
        mesh = _calibrated(mesh, options.calibrate if is_first else True, progress)
    simulated = not options.search and _stands_in(mesh, options.hardware)
    measures = not simulated if options.measure is None else options.measure
    settings = Settings(
        options.memory_limit, options.stages, options.rounds * measures, not options.no_mixes, simulated
    )

    wide = None if sys.stdout.isatty() else 120
    silent = not is_first or "-" in (options.json, options.html)
    console = Console(width=wide, markup=False, highlight=False, emoji=False, quiet=silent)
    heading = tables.describe(mesh, options.memory_limit)
    console.print(heading)
    comparisons: list[Comparison] = []
    try:
        while loaded:
            workload = loaded.pop(0)  # its values are freed with it
            if options.search:
                hardware = options.hardware or mesh.hardware.name
                found = compare_shapes(workload, options.search, options.max_axes, hardware, settings, progress)
            else:
                found = compare_strategies(workload, mesh, settings, progress)
            comparisons.append(found)
            console.print("", tables.to_table(found), *tables.remarks(found), sep="\n")
    finally:  # what was finished survives an interrupt, or a later model's error
        if is_first and comparisons:
            limit = options.memory_limit if options.memory_limit != math.inf else None
            _write(options.json, json.dumps(to_json(comparisons, mesh, limit), indent=2) + "\n")
            _write(options.html, tables.to_html(comparisons, heading))
    if summary := tables.summary(comparisons):
        console.print("", *summary, sep="\n")
    return int(any(row.matches is False for comparison in comparisons for row in comparison.rows))


def _start_devices(options: argparse.Namespace) -> None:
    """Asks for enough CPU devices to stand in for the mesh, before a user's module can start JAX."""
    if not options.search:
        count = math.prod(options.mesh or _SIMULATED_SHAPE)
        with contextlib.suppress(RuntimeError):  # main() was called from a program that has its devices already
            jax.config.update("jax_num_cpu_devices", math.ceil(count / options.processes))
    if options.coordinator:
        _reserve_standard_output()
        is_local = options.coordinator.startswith(("localhost:", "127."))
        if address := options.transfer_address or (options.stages and is_local and _free_address()):
            jax.config.update("jax_cross_host_transfer_socket_address", address)
            jax.config.update("jax_cross_host_transport_addresses", f"{address.rpartition(':')[0]}:0")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator if is_local else None,  # by default, every interface
        )


def _reserve_standard_output() -> None:
    """The CPU's collectives announce each connection on standard output. This sends that to standard error."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
    os.dup2(2, 1)


def _free_address() -> str:
    """An address that other processes on this machine can reach. JAX cannot take port 0 for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _mesh(options: argparse.Namespace) -> DeviceMesh:
    is_lone_cpu = jax.default_backend() == "cpu" and options.processes == 1
    shape = options.mesh or (_SIMULATED_SHAPE if is_lone_cpu else as_device_mesh(None).shape)
    if math.prod(shape) <= jax.device_count():
        return DeviceMesh(shape, hardware=options.hardware)
    hardware = options.hardware or DeviceMesh(1).hardware.name
    return DeviceMesh(shape, devices=jax.devices("cpu")[: math.prod(shape)], hardware=hardware)


def _search_mesh(options: argparse.Namespace) -> DeviceMesh:
    """All the devices in a row, which checks that the hardware suits any shape."""
    if options.hardware and not presets.is_preset(options.hardware) and "." in options.hardware:
        figures = Hardware.load(options.hardware)
        if any(isinstance(value, tuple) for value in (figures.bandwidth, figures.latency)):
            raise AutoshardError(
                f"{options.hardware} has a link for each axis of one mesh, so it cannot price other shapes. Search "
                "with a preset, or with a profile that has one bandwidth and one latency."
            )
    return DeviceMesh(options.search, hardware=options.hardware or DeviceMesh(1).hardware.name)


def _stands_in(mesh: DeviceMesh, hardware: str | None) -> bool:
    """Whether the mesh's devices are other than the hardware says. A profile is taken to describe this machine."""
    assert mesh.devices is not None
    if mesh.devices[0].platform != jax.default_backend():
        return True
    is_preset = hardware is not None and presets.is_preset(hardware)
    return is_preset and mesh.hardware.name != DeviceMesh(1).hardware.name


def _calibrated(mesh: DeviceMesh, path: str | bool, progress: Progress) -> DeviceMesh:
    if _stands_in(mesh, None):
        raise AutoshardError(f"--calibrate needs the mesh's {mesh.size} devices, but JAX has {jax.device_count()}.")
    progress.say("calibrating: timing matrix multiplies, memory traffic and collectives")
    hardware = Hardware.measure(mesh)
    if isinstance(path, str):
        hardware.save(path)
        progress.say(f"saved {path}")
    return DeviceMesh(mesh.shape, mesh.axis_names, devices=mesh.devices, hardware=hardware)


def _write(path: str | None, text: str) -> None:
    if path == "-":
        sys.stdout.write(text)
    elif path:
        try:
            write_atomically(path, text.encode())
        except OSError as error:
            raise AutoshardError(f"cannot write {path}: {error.strerror}.") from None


if __name__ == "__main__":
    sys.exit(main())

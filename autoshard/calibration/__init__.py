"""Times small programs on a mesh's devices, and fits the cost model to them."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from autoshard.calibration import clock, fit, probes
from autoshard.hardware import Hardware, presets
from autoshard.mesh import as_device_mesh, require_devices


def measure(mesh: Any = None) -> Hardware:
    """See ``Hardware.measure``. All devices work at once, so whatever they share is part of the figures."""
    mesh = as_device_mesh(mesh)
    require_devices(mesh, "measure hardware")
    assert mesh.devices is not None
    suite = probes.for_mesh(mesh)
    seconds = clock.time_probes(suite, mesh)
    memory = clock.on_every_process(np.array([presets.device_memory(mesh.devices) or mesh.hardware.memory]), mesh).min()
    name = f"{'x'.join(map(str, mesh.shape))} {mesh.devices[0].device_kind}, measured"
    fitted = fit.fit(list(zip(suite, seconds)), mesh.shape, memory, name)
    return dataclasses.replace(fitted, platform=presets.platform_for(mesh.devices[0]))

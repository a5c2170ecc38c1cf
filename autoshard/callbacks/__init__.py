"""Keeps host callbacks from aborting or hanging a process that runs several CPU devices.

While one device is in a callback, the others wait for it in their next collective, and XLA's CPU runtime ends a long
wait by aborting. That would follow from an exception, from a slow callback, or from one that needs a waiting thread.
"""

from __future__ import annotations

import dataclasses

from autoshard import compat
from autoshard.callbacks.guard import Guard
from autoshard.callbacks.loops import with_watched_loops
from autoshard.callbacks.operands import with_aligned_operands
from autoshard.callbacks.relay import with_relays
from autoshard.ir import Module
from autoshard.mesh import DeviceMesh

__all__ = ["Guard", "made_safe"]


def made_safe(module: Module, host: compat.HostSide, mesh: DeviceMesh) -> tuple[Module, compat.HostSide]:
    """One device's program and its callbacks, as they are handed to XLA."""
    if mesh.size == 1 or any(device.platform != "cpu" for device in mesh.devices or ()):
        return module, host
    host = with_aligned_operands(host)
    if not host.callbacks and not host.may_go_on:
        return module, host
    main = module.main.clone({})
    host = with_relays(main, with_watched_loops(main, host), mesh.devices or ())
    return dataclasses.replace(module, main=main), host

"""Reads the user's sharding constraints and shard_map regions, and maps their meshes onto ours."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from autoshard.errors import AutoshardError
from autoshard.ir import Module, Op, attributes
from autoshard.ir.locations import source_line
from autoshard.layout import Axes, Pin
from autoshard.mesh import DeviceMesh

CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard")
MANUAL = "sdy.manual_computation"
_STRING = r'"((?:[^"\\]|\\.)*)"'
_SHARDING = re.compile(rf'<(@(?:{_STRING}|[\w$.-]+)), \[((?:"(?:[^"\\]|\\.)*"|[^\]"])*)\][^>]*>')
_DIMENSION = re.compile(r'\{((?:"(?:[^"\\]|\\.)*"|[^}"])*)\}')


class Sharding(NamedTuple):
    """A Shardy sharding: its mesh's axes and their sizes, the axes on each dimension, and the open dimensions."""

    mesh: dict[str, int]
    dims: list[list[str]]
    open: frozenset[int]


def axis_names(text: str) -> list[str]:
    return [attributes.unquote(name) for name in re.findall(_STRING, text)]


def mesh_sizes(module: Module, reference: str) -> dict[str, int]:
    text = module.meshes[attributes.symbols(reference)[0]]["mesh"]
    return {attributes.unquote(name): int(size) for name, size in re.findall(_STRING + r"=(\d+)", text)}


def read_shardings(op: Op, attribute: str, module: Module) -> list[Sharding]:
    """Unreduced axes are not read: where a sum is finished is the plan's to choose."""
    found = []
    for reference, _, body in _SHARDING.findall(op.attrs[attribute]):
        dims = _DIMENSION.findall(body)
        opened = frozenset(d for d, text in enumerate(dims) if text.endswith("?"))
        found.append(Sharding(mesh_sizes(module, reference), [axis_names(text) for text in dims], opened))
    return found


def manual_shardings(op: Op, module: Module) -> list[Sharding]:
    """How a shard_map region sees its operands and then its results: split on its manual axes, and no others."""
    manual = axis_names(op.attrs["manual_axes"])
    shardings = read_shardings(op, "in_shardings", module) + read_shardings(op, "out_shardings", module)
    return [Sharding(s.mesh, [[a for a in axes if a in manual] for axes in s.dims], frozenset()) for s in shardings]


def find_pins(module: Module, mesh: DeviceMesh) -> dict[Op, list[Pin]]:
    """The pin of each constraint, and of each operand and result of the shard_map regions that fit ``mesh``."""
    pins = {}
    blocks = [module.main]
    for block in blocks:
        for op in block.ops:
            if op.name in ("while", "case"):
                blocks += op.regions
            elif op.name in CONSTRAINTS and mesh.size > 1:
                pins[op] = [_constraint_pin(op, module, mesh)]
            elif op.name == MANUAL and (found := _manual_pins(op, module, mesh)) is not None:
                pins[op] = found
    return pins


def _constraint_pin(op: Op, module: Module, mesh: DeviceMesh) -> Pin:
    """A dimension keeps the leading axes that are ours too and that divide it. If it loses any, it is left open."""
    (sharding,) = read_shardings(op, "sharding", module)
    if sharding.mesh and math.prod(sharding.mesh.values()) == 1:
        return Pin(((),) * op.result.type.rank, frozenset(range(op.result.type.rank)))
    dims: list[Axes] = []
    opened = set(sharding.open)
    for dim, (size, names) in enumerate(zip(op.result.shape, sharding.dims)):
        taken = {axis for axes in dims for axis in axes}
        for count in range(len(names), -1, -1):
            axes = _by_name(names[:count], sharding.mesh, mesh) or _by_position(names[:count], sharding.mesh, mesh)
            if axes is not None and taken.isdisjoint(axes) and (size or 1) % _size(mesh, axes) == 0:
                dims.append(axes)
                break
            opened.add(dim)
    return Pin(tuple(dims), frozenset(opened))


def _manual_pins(op: Op, module: Module, mesh: DeviceMesh) -> list[Pin] | None:
    if "unreduced" in op.attrs["in_shardings"] + op.attrs["out_shardings"]:
        raise AutoshardError(
            f"{source_line(op)}: shard_map takes or returns an unreduced value, which is not supported. Finish the sum "
            "inside it, with jax.lax.psum."
        )
    pins = []
    for sharding in manual_shardings(op, module):
        if sharding.mesh and math.prod(sharding.mesh.values()) != mesh.size:
            raise AutoshardError(
                f"{source_line(op)}: shard_map runs on the mesh {sharding.mesh}, but {mesh} has {mesh.size} devices. "
                "Pass it mesh.jax_mesh."
            )
        dims = [axes for names in sharding.dims if (axes := _by_position(names, sharding.mesh, mesh)) is not None]
        if len(dims) < len(sharding.dims):
            return None
        pins.append(Pin(tuple(dims)))
    # An empty array is never split. Any device can make its own shard of one from nothing.
    return [Pin(((),) * len(pin.dims)) if 0 in v.shape else pin for v, pin in zip(op.operands + op.results, pins)]


def _size(mesh: DeviceMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _by_name(names: list[str], theirs: dict[str, int], mesh: DeviceMesh) -> Axes | None:
    ours = dict(zip(mesh.axis_names, mesh.shape))
    return tuple(map(mesh.axis_names.index, names)) if all(ours.get(n) == theirs[n] for n in names) else None


def _by_position(names: list[str], theirs: dict[str, int], mesh: DeviceMesh) -> Axes | None:
    """Our axes that cut the list of devices as their axes do, if there are any."""
    if names and math.prod(theirs.values()) != mesh.size:
        return None
    # An axis is known by the number of pieces that the list is in before it cuts, and after. Neighbours join up.
    spans: list[tuple[int, int]] = []
    for name in names:
        before = math.prod(list(theirs.values())[: list(theirs).index(name)])
        if theirs[name] > 1:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == before else before, before * theirs[name]))
    cuts = [math.prod(mesh.shape[:axis]) for axis in range(len(mesh.shape) + 1)]
    if not all(cut in cuts for span in spans for cut in span):
        return None
    return tuple(axis for start, end in spans for axis in range(cuts.index(start), cuts.index(end)))

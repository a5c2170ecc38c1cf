"""Plans as JSON. The format's fields are those of ``Plan``, so a change to them needs a new ``VERSION``."""

from __future__ import annotations

import math
import os
from typing import Any

from autoshard.errors import AutoshardError
from autoshard.mesh import DeviceMesh
from autoshard.plan import Plan, Tensor
from autoshard.program import Trees
from autoshard.stages.meshes import slowest_axis, stage_axis_name
from autoshard.storage import documents, profile, records, trees
from autoshard.storage.files import read_at_most, write_atomically
from autoshard.storage.records import FieldError, inside

VERSION = 1
MAX_BYTES = 64_000_000
_FIELDS = {name: kind for name, kind in records.fields_of(Plan).items() if name != "search"}


def save(plan: Plan, path: str | os.PathLike[str]) -> None:
    try:
        write_atomically(path, dumps(plan).encode())
    except OSError as error:
        raise AutoshardError(
            f"cannot save the plan to {path}: {error.strerror}. Choose a file in a folder that can be written."
        ) from None


def load(path: str | os.PathLike[str]) -> Plan:
    try:
        text = read_at_most(path, MAX_BYTES)
    except OSError as error:
        raise AutoshardError(f"cannot read a plan from {path}: {error.strerror}. Check the path.") from None
    if text is None:
        raise AutoshardError(f"{path} is not a plan file: it is over the limit of {MAX_BYTES // 10**6} MB.")
    return loads(text, str(path))


def dumps(plan: Plan) -> str:
    return documents.write("plan", VERSION, _plan_data(plan, None))


def loads(text: str | bytes, where: str) -> Plan:
    """The plan in ``text``, on this process's first devices if it has enough. Errors name the text as ``where``."""
    body = documents.read("plan", VERSION, text, where)
    try:
        return _read_plan(body, "", None)
    except (FieldError, RecursionError) as error:
        problem = documents.cause_of(error)
        raise AutoshardError(f"{where} is not a valid plan file: {problem}. Save the plan again.") from None


def _plan_data(plan: Plan, whole: DeviceMesh | None) -> dict[str, Any]:
    special = {
        "mesh": _mesh_data(plan.mesh, whole),
        "parts": [_plan_data(part, plan.mesh) for part in plan.parts],
        "trees": {name: trees.to_data(tree) for name, tree in plan.trees._asdict().items()},
    }
    return {name: special[name] if name in special else records.to_data(getattr(plan, name)) for name in _FIELDS}


def _read_plan(data: Any, field: str, whole: DeviceMesh | None) -> Plan:
    records.check_keys(data, _FIELDS, field)
    mesh = _read_mesh(data["mesh"], inside(field, "mesh"), whole)
    records.check_keys(data["trees"], Trees._fields, inside(field, "trees"))
    if not isinstance(data["parts"], list):
        raise records.unexpected(inside(field, "parts"), "a list", data["parts"])
    values = {
        "mesh": mesh,
        "parts": tuple(_read_plan(part, inside(field, f"parts[{i}]"), mesh) for i, part in enumerate(data["parts"])),
        "trees": Trees(*(trees.from_data(data["trees"][n], inside(field, f"trees.{n}")) for n in Trees._fields)),
    }
    for name, kind in _FIELDS.items():
        if name not in values:
            values[name] = records.from_data(kind, data[name], inside(field, name))
    plan = Plan(**values)  # type: ignore[arg-type]
    _check(plan, field, is_part=whole is not None)
    return plan


def _mesh_data(mesh: DeviceMesh, whole: DeviceMesh | None) -> dict[str, Any]:
    """Devices belong to a process and are not stored. A part's mesh keeps their ``places`` in the whole mesh."""
    data = {"shape": list(mesh.shape), "axis_names": list(mesh.axis_names), "hardware": profile.to_dict(mesh.hardware)}
    if whole is None:
        return data
    place = {device: i for i, device in enumerate(whole.devices or ())}
    return data | {"places": [place[device] for device in mesh.devices] if place and mesh.devices else None}


def _read_mesh(data: Any, field: str, whole: DeviceMesh | None) -> DeviceMesh:
    records.check_keys(data, ("shape", "axis_names", "hardware", *(["places"] if whole else [])), field)
    shape = records.from_data(tuple[int, ...], data["shape"], f"{field}.shape")
    names = records.from_data(tuple[str, ...], data["axis_names"], f"{field}.axis_names")
    places = records.from_data(tuple[int, ...] | None, data.get("places"), f"{field}.places")
    if whole and any(place >= whole.size for place in places or ()):
        raise FieldError(f"{field}.places", f"must be places in a mesh of {whole.size} devices")
    devices = [whole.devices[place] for place in places] if whole and whole.devices and places else None
    try:
        hardware = profile.from_dict(data["hardware"])
    except AutoshardError as error:
        raise FieldError(f"{field}.hardware", f"is wrong ({str(error).rstrip('.')})") from None
    try:
        return DeviceMesh(shape, names, devices=devices, hardware=hardware)
    except AutoshardError as error:
        raise FieldError(field, f"is wrong ({str(error).rstrip('.')})") from None


def _check(plan: Plan, field: str, is_part: bool) -> None:
    """What the types alone do not say."""

    def require(holds: Any, name: str, problem: str) -> None:
        if not holds:
            raise FieldError(inside(field, name), problem)

    require(plan.memory, "memory", "is empty")
    require(plan.stages, "stages", "is empty")
    is_even = plan.mesh.shape[slowest_axis(plan.mesh)] % len(plan.stages) == 0
    require(is_even, "stages", "must divide the slowest mesh axis")
    require(len(plan.parts) in (0, len(plan.stages)), "parts", "must have a plan for each stage")
    require(plan.parts or len(plan.roles) == len(plan.mesh.shape), "roles", "must have an entry for each mesh axis")
    for i, stage in enumerate(plan.stages):
        is_inside = stage.devices and max(stage.devices) < plan.mesh.size
        require(is_inside, f"stages[{i}].devices", f"must be places in a mesh of {plan.mesh.size} devices")
    if plan.schedule is not None:
        require(plan.schedule.slots, "schedule.slots", "is empty")
        for i, slot in enumerate(plan.schedule.slots):
            require(slot.stage < len(plan.stages), f"schedule.slots[{i}].stage", "is not one of the stages")
    for side, name, tree in zip(("arguments", "results"), Trees._fields, plan.trees):
        tensors = getattr(plan, side)
        counts = f"has {tree.num_leaves} leaves, but {side} has {len(tensors)}"
        require(is_part or tree.num_leaves == len(tensors), f"trees.{name}", counts)
        for i, tensor in enumerate(tensors):
            _check_tensor(tensor, plan, inside(field, f"{side}[{i}]"))
    kinds = [(tree.node_data() or [None])[0] for tree in (plan.trees.arguments, *plan.trees.arguments.children())]
    require(is_part or kinds == [tuple, tuple, dict], "trees.arguments", "must be a tuple of a tuple and an object")
    boundary = plan.decision.boundary
    for side in ("arguments", "results"):
        for i, pin in enumerate(() if plan.parts else getattr(boundary, side)):
            axes = [axis for dim in pin.dims for axis in dim] if pin else []
            is_valid = len(set(axes)) == len(axes) and all(axis < len(plan.mesh.shape) for axis in axes)
            require(is_valid, f"decision.boundary.{side}[{i}].dims", "must number mesh axes, each at most once")


def _check_tensor(tensor: Tensor, plan: Plan, field: str) -> None:
    if not tensor.stages or max(tensor.stages) >= len(plan.stages):
        raise FieldError(f"{field}.stages", f"must number some of the plan's {len(plan.stages)} stages, from 0")
    if len(tensor.axes) != len(tensor.shape):
        raise FieldError(f"{field}.axes", f"must have an entry for each of the {len(tensor.shape)} dimensions")
    known = (*plan.mesh.axis_names, *[stage_axis_name(plan.mesh)] * (len(tensor.stages) > 1))
    used = [name for names in tensor.axes for name in names]
    for name in used:
        if name not in known:
            raise FieldError(f"{field}.axes", f"names {name!r}, but the mesh's axes are {plan.mesh.axis_names}")
        if used.count(name) > 1:
            raise FieldError(f"{field}.axes", f"uses {name!r} twice")
    sizes = dict(zip(plan.mesh.axis_names, plan.mesh.shape))
    for size, names in () if plan.parts else zip(tensor.shape, tensor.axes):
        if size % (count := math.prod(sizes[name] for name in names)):
            raise FieldError(f"{field}.axes", f"splits a dimension of {size} over {count} devices")

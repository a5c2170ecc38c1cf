"""Writes up the outcome of a search, as a ``Plan`` or as the reason that nothing fits."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from autoshard.errors import MemoryLimitError
from autoshard.fitting import Search
from autoshard.ir import Op, Type, Value
from autoshard.ir.locations import source_line
from autoshard.ir.queries import trip_count
from autoshard.ops import record_of
from autoshard.plan import Collective, Decision, Note, Plan, Stage, Tensor
from autoshard.program import Leaf, Program
from autoshard.report.roles import find_roles
from autoshard.search import constraints
from autoshard.search.liveness import Liveness
from autoshard.search.space import End
from autoshard.spmd.effects import runs_once
from autoshard.units import format_bytes

_MEMORY_POINTS = 200
_LARGE_SHARE = 0.1


def summarise(program: Program, search: Search, limit: float) -> Plan:
    space, memory = search.folded.space, search.tally.memory
    tokens = len(program.host.ordered)
    source = functools.cache(source_line)
    return Plan(
        name=program.name,
        mesh=space.mesh,
        arguments=_tensors(search, program.arguments, space.arguments[tokens:]),
        results=_tensors(search, program.results, space.results[tokens:]),
        collectives=_collectives(search, source),
        notes=tuple(
            dict.fromkeys(
                [
                    *[Note("", program.remark)] * bool(program.remark),
                    *(Note(source(op), text) for op, text in _notes(search)),
                ]
            )
        ),
        compute_time=search.tally.compute_seconds,
        memory=tuple(float(part.max()) for part in np.array_split(memory, min(len(memory), _MEMORY_POINTS))),
        memory_limit=limit,
        optimality_gap=search.gap,
        folded=search.folded.is_folded,
        roles=find_roles(search),
        stages=(Stage(tuple(range(space.mesh.size)), "all", search.tally.seconds, search.tally.peak),),
        schedule=None,
        parts=(),
        decision=Decision(
            program.toolchain,
            program.fingerprint,
            space.boundary,
            search.folded.fingerprint,
            tuple(search.choice.tolist()),
            search.frugal,
        ),
        trees=program.trees,
        search=search,
    )


def type_text(type: Type) -> str:
    return f"{type.dtype}[{','.join(map(str, type.shape))}]"


def _tensors(search: Search, leaves: Sequence[Leaf], ends: Sequence[End]) -> tuple[Tensor, ...]:
    space = search.folded.space
    names = functools.cache(lambda axes: tuple(space.mesh.axis_names[a] for a in space.grid.mesh_axes(axes)))
    dtype_name = functools.cache(str)
    tensors = []
    for leaf, end in zip(leaves, ends):
        axes = tuple(map(names, search.assignment.layout(end).dims[: len(leaf.shape)]))
        size = float(end.port.sizes[search.assignment.choice[end.node]])
        tensors.append(Tensor(leaf.path, leaf.shape, dtype_name(leaf.dtype), axes, size))
    return tuple(tensors)


def _collectives(search: Search, source: Callable[[Op], str]) -> tuple[Collective, ...]:
    names = search.folded.space.mesh.axis_names
    deferred = _accumulated(search)
    totals: dict[tuple[str, tuple[str, ...], str, str, bool], np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
    for op, spans, _, times, seconds, sent in search.tally.transfers:
        value = search.partitioned.moved.get(op)
        axes = tuple(name for name, span in zip(names, spans) if span > 1)
        is_deferred = value in deferred and "reduce" in op.name
        key = (op.name.replace("_", "-"), axes, type_text((value or op.results[0]).type), source(op), is_deferred)
        totals[key] += (times, seconds, sent)
    found = [Collective(*key, *total.tolist()) for key, total in totals.items()]
    return tuple(sorted(found, key=lambda collective: -collective.seconds))


def _accumulated(search: Search) -> set[Value]:
    """The values that hold what a loop left partial."""
    space = search.folded.space
    values = {value for value in space.partials.accumulators if search.assignment.made(value).partial}
    for op in reversed(space.partials.linear) if values else ():
        if not values.isdisjoint(op.operands):
            values.add(op.result)
    return values


def warn_of_whole_kernels(plan: Plan) -> None:
    """Warns once, of the kernel that takes most of those that cannot be split, if that is a large share of the step."""
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for space in (part.search.folded.space for part in plan.parts or [plan]):
        for op in space.unruled if space.grid.axes else ():
            if op.name in ("custom_call", "composite") and not runs_once(op) and any(v.shape for v in op.results):
                node = space.node_of[op]
                seconds[source_line(op), record_of(op).why_whole(op)] += (
                    space.times[node] * space.nodes[node].seconds[0]
                )
    if sum(seconds.values()) > _LARGE_SHARE * plan.step_time > 0:
        source, why = max(seconds, key=seconds.__getitem__)
        warnings.warn(
            f"{source}: {why}. Such calls take {min(sum(seconds.values()) / plan.step_time, 1):.0%} of the modelled "
            f"time of {plan.name}. If it can work on shards, say how with autoshard.splittable.",
            stacklevel=2,
        )


def _notes(search: Search) -> Iterator[tuple[Op, str]]:
    space = search.folded.space
    if not space.grid.axes:
        return
    for op in space.unruled:
        if runs_once(op):
            what = "host callback" if "callback" in op.target else op.target or op.name
            yield op, f"{what} runs once, on the first device, with its operands gathered"
        elif op.name == constraints.MANUAL:
            yield op, "shard_map's mesh does not line up with this one, so its operands and results are replicated"
        elif any(value.type.size > 1 for value in op.operands + op.results):
            yield op, record_of(op).why_whole(op)
    for op, pins in space.pins.items():
        if op.name == constraints.MANUAL:
            first = next(iter(constraints.manual_shardings(op, space.module)), None)
            if first and len(constraints.axis_names(op.attrs["manual_axes"])) < len(first.mesh):
                yield op, "shard_map runs replicated along the axes that it leaves automatic"
        elif pins[0].open != constraints.read_shardings(op, "sharding", space.module)[0].open:
            yield op, "a sharding constraint does not fit its tensor or this mesh, and is kept only as far as it does"
    for op in space.module.main.walk():
        if op.name == "while" and trip_count(op) is None:
            yield op, "a loop's length depends on data, so the figures count one trip"


def does_not_fit(plan: Plan) -> MemoryLimitError:
    """``plan`` is the leanest that was found."""
    search: Search = plan.search
    main, donated = search.partitioned.module.main, search.folded.space.boundary.donated
    time = int(search.tally.memory.argmax())
    buffers = Liveness(main, donated, search.folded.space.costs.target).buffers.items()
    held = sorted((v for v, (start, end) in buffers if v.op and start <= time < end), key=lambda v: -v.type.nbytes)
    largest = [(v.type.nbytes, f"{v.op.name} {type_text(v.type)} at {source_line(v.op)}") for v in held[:5] if v.op]
    kept = [tensor for i, tensor in enumerate(plan.results, len(main.results) - len(plan.results)) if i not in donated]
    largest += [
        (tensor.size, f"{tensor.path} {tensor.dtype}{list(tensor.shape)}") for tensor in (*plan.arguments, *kept)
    ]
    arguments, results = (sum(tensor.size for tensor in tensors) for tensors in (plan.arguments, kept))
    activations = plan.peak_memory - arguments - results
    remedies = {
        "donate the state with donate_argnums, so that results reuse its memory": results > 0.05 * plan.peak_memory,
        "recompute activations with jax.checkpoint, or split the batch with autoshard.value_and_grad(..., "
        "microbatches=k)": activations > 0.1 * plan.peak_memory,
        "remove pins, which may keep tensors whole": any(search.folded.space.boundary.arguments),
        "use more devices, or narrower dtypes": True,
        f"raise memory_limit to {format_bytes(plan.peak_memory * 1.01)}": True,
    }
    lines = [
        f"no plan for {plan.name} fits in {format_bytes(plan.memory_limit)} per device on {plan.mesh}. The least found "
        f"is {format_bytes(plan.peak_memory)}: {format_bytes(arguments)} of arguments, {format_bytes(results)} of "
        f"results and {format_bytes(activations)} of activations. The largest tensors, per device:",
        *(f"  {format_bytes(size):>9}  {name}" for size, name in sorted(largest, key=lambda item: -item[0])[:8]),
        "What would help:",
        *(f"  - {remedy}" for remedy, applies in remedies.items() if applies),
    ]
    return MemoryLimitError("\n".join(lines + [f"Note: {note.text}" for note in plan.notes if not note.source]))

"""Names the jobs of each mesh axis, from how the matmuls are split and from where their operands come.

In a matmul of activations and a weight, an axis that splits the weight is tensor parallel, or expert parallel where
the activations are split along with it. One that splits only the activations is data parallel on their first free
dimension, and sequence parallel on a later one. An axis that splits a weight at rest but not in use shards weights.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING

from autoshard.layout import Layout
from autoshard.ops import record_of
from autoshard.report.weights import Use, find_weight_uses

if TYPE_CHECKING:
    from autoshard.fitting import Search
    from autoshard.search.space import Assignment

#: A job is named when it covers this share of the arithmetic, or of the bytes.
_SHARE = 0.1

_Shares = dict[tuple[int, str], float]


def find_roles(search: Search) -> tuple[tuple[str, ...], ...]:
    """For each mesh axis, its jobs in the field's words, most important first."""
    assignment = search.assignment
    grid = assignment.space.grid
    uses = find_weight_uses(assignment.space) if grid.axes else []
    ranked = [
        key
        for shares in (_matmul_jobs(assignment, uses), _storage_jobs(assignment, uses))
        for key, share in sorted(shares.items(), key=lambda item: -item[1])
        if share >= _SHARE
    ]
    roles: list[tuple[str, ...]] = [()] * len(grid.shape)
    for axis in grid.axes:
        jobs = tuple(dict.fromkeys(job for owner, job in ranked if owner == axis)) or _other_job(assignment, axis, uses)
        implied = "sharded activations" if {"data parallel", "sequence parallel"}.intersection(jobs) else None
        for member in grid.members[axis]:
            roles[member] = tuple(job for job in jobs if job != implied)
    return tuple(roles)


def _split_by(layout: Layout) -> set[int]:
    return {axis for axes in layout.dims for axis in axes}


def _matmul_jobs(assignment: Assignment, uses: list[Use]) -> _Shares:
    space = assignment.space
    work = [
        record_of(op).flops(op, [v.type for v in op.operands], [op.result.type], space.costs.target)
        * space.times[space.node_of[op]]
        for op in (use.op for use in uses)
    ]
    total = sum(work) or 1
    expert_counts = {use.op.operands[use.side].shape[dim] for use in uses for dim in use.weight.batch}
    shares: _Shares = collections.defaultdict(float)
    for use, flops in zip(uses, work):
        for key, weight in _jobs_in(assignment, use, expert_counts):
            shares[key] += weight * flops / total
    return shares


def _jobs_in(assignment: Assignment, use: Use, expert_counts: set[int]) -> Iterator[tuple[tuple[int, str], float]]:
    """The jobs of the axes in one matmul, and how much each counts."""
    layouts = assignment.strategy(use.op).operands
    weight, data = layouts[use.side], layouts[1 - use.side]
    shape = use.op.operands[use.side].shape
    for dim, axes in enumerate(weight.dims):
        # Where every token goes to every expert, the experts are the weight's first dimension all the same.
        is_experts = dim in use.weight.batch or (dim == 0 and len(shape) == 3 and shape[0] in expert_counts)
        yield from (((axis, "expert parallel" if is_experts else "tensor parallel"), 1.0) for axis in axes)
    later = record_of(use.op).later_role
    source = assignment.space.made.get(use.op.operands[1 - use.side])
    for place, dim in enumerate(use.data.free):
        # The tokens that an expert is given have no order.
        yield from (
            ((axis, later if place and not use.weight.batch else "data parallel"), 1.0) for axis in data.dims[dim]
        )
        if source is not None and not use.weight.batch:  # split between the matmuls, and gathered for this one
            between = set(assignment.layout(source).dims[dim]) & _split_by(weight)
            yield from (((axis, later if place else "sharded activations"), 0.5) for axis in between)


def _storage_jobs(assignment: Assignment, uses: list[Use]) -> _Shares:
    """Optimizer state is what the step replaces, is shaped like a weight, and is no weight itself."""
    space = assignment.space
    arguments = space.module.main.args
    in_use: dict[int, set[int]] = {}
    for use in uses:
        in_use.setdefault(use.argument, _split_by(assignment.strategy(use.op).operands[use.side]))
    by_shape: dict[tuple[int, ...], set[int]] = collections.defaultdict(set)
    for index, axes in in_use.items():
        by_shape[arguments[index].shape] |= axes
    replaced = sorted(set(space.boundary.ties.values()).difference(in_use))
    trained = not in_use.keys().isdisjoint(space.boundary.ties.values())
    state = {i: by_shape[arguments[i].shape] for i in replaced if trained and arguments[i].shape in by_shape}
    shares: _Shares = collections.defaultdict(float)
    for job, members in (("sharded weights", in_use), ("sharded optimizer state", state)):
        total = sum(arguments[index].type.nbytes for index in members) or 1
        for index, working in members.items():
            for axis in sorted(_split_by(assignment.layout(space.arguments[index])) - working):
                shares[axis, job] += arguments[index].type.nbytes / total
    return shares


def _other_job(assignment: Assignment, axis: int, uses: list[Use]) -> tuple[str, ...]:
    """The job of an axis that splits no matmul with a weight, or too few to name."""
    space = assignment.space
    weights = {use.argument for use in uses}
    inputs = [assignment.layout(end) for index, end in enumerate(space.arguments) if index not in weights]
    if not uses and any(layout.dims and axis in layout.dims[0] for layout in inputs):
        return ("data parallel",)
    strategies = map(assignment.strategy, space.node_of)
    if any(axis in axes for s in strategies for layout in s.operands + s.results for axes in layout.dims):
        return ("splits some ops",)
    return ()

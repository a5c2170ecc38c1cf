"""Gets a program its plan: from the solver, or by following one that was made before."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping

import numpy as np

from autoshard import fitting, pipeline
from autoshard.boundary import Pins, find_boundary
from autoshard.errors import AutoshardError, MemoryLimitError
from autoshard.fitting import Search
from autoshard.ir import Module
from autoshard.layout import Pin
from autoshard.mesh import DeviceMesh
from autoshard.options import Options
from autoshard.plan import Note, Plan, Tensor
from autoshard.program import Program
from autoshard.recorder import Recorder
from autoshard.search.fold import Folded
from autoshard.search.space import Boundary
from autoshard.stages.marker import without_markers
from autoshard.summary import does_not_fit, summarise
from autoshard.units import format_bytes


class OtherSpaceError(Exception):
    """A recorded choice numbers the strategies of another search space."""


@dataclasses.dataclass
class Planner:
    program: Program
    mesh: DeviceMesh
    pins: tuple[Pins, Pins]
    options: Options
    record: Recorder
    #: The function's file and line, for errors that belong to no op.
    where: str = ""
    #: For each argument that is pinned to a stage's devices, that stage and the number of stages.
    homes: Mapping[int, tuple[int, int]] = dataclasses.field(default_factory=dict)

    @property
    def limit(self) -> float:
        return self.options.memory_limit or self.mesh.hardware.memory

    @functools.cached_property
    def marked_module(self) -> Module:
        """The module with the user's stage boundaries still in it."""
        return pipeline.clean_up(self.program, self.record)

    @functools.cached_property
    def module(self) -> Module:
        return without_markers(self.marked_module)

    def solve(self, margin: float = 1.0, pins: tuple[Pins, Pins] | None = None) -> Plan:
        """The fastest plan that is predicted to need at most ``margin`` times the memory limit."""
        plan = self.search(find_boundary(self.program, self.module, pins or self.pins), self.limit * margin)
        if margin == 1 and plan.peak_memory > self.limit:
            raise does_not_fit(max(plan.parts or [plan], key=lambda part: part.peak_memory))
        return plan

    def search(self, boundary: Boundary, limit: float) -> Plan:
        """The fastest plan within ``limit``, or else the leanest."""

        def decide(folded: Folded) -> Search:
            return fitting.fit(folded, limit, self.options.time_limit, self.options.solver, self.record)

        search = pipeline.shard(self.module, self.mesh, boundary, decide, self.record)
        return summarise(self.program, search, self.limit)

    def repeat(self, plan: Plan) -> Plan | None:
        """Partitions as ``plan`` decided, without solving. None if it was decided for anything else."""
        decision = plan.decision
        if decision.program != self.program.fingerprint:
            return None
        donated = find_boundary(self.program, self.module, self.pins).donated
        ties = decision.boundary.ties
        boundary = dataclasses.replace(
            decision.boundary, donated={r: a for r, a in donated.items() if ties.get(r) == a}
        )
        if not _is_for(boundary, self.module):
            return None
        try:
            again = self.replan(plan, boundary)
        except OtherSpaceError:
            return None
        return again if _layouts(again) == _layouts(plan) else None

    def replan(self, plan: Plan, boundary: Boundary) -> Plan:
        search = pipeline.shard(self.module, self.mesh, boundary, functools.partial(self.recall, plan), self.record)
        return summarise(self.program, search, self.limit)

    def recall(self, plan: Plan, folded: Folded) -> Search:
        decision = plan.decision
        counts = [len(folded.space.nodes[node].strategies) for node in folded.examples]
        fits = len(counts) == len(decision.choice) and all(0 <= i < n for i, n in zip(decision.choice, counts))
        if decision.space != folded.fingerprint or not fits:
            raise OtherSpaceError
        choice = np.array(decision.choice, int)
        return fitting.realise(folded, choice, decision.frugal, plan.optimality_gap, self.record)

    def adopt(self, plan: Plan) -> Plan:
        """Follows a plan that the user supplied: exactly where that is possible, and else in its outer layouts."""
        self._check(plan)
        adopted = self.repeat(plan)
        if adopted is None:
            if plan.decision.program != self.program.fingerprint and plan.decision.toolchain == self.program.toolchain:
                raise AutoshardError(
                    f"the plan is for another program: {plan.name} took and returned the same arrays as "
                    f"{self.program.name}, but its ops or constants differ. Plan again, or keep only its layouts with "
                    "in_shardings=plan.in_shardings and out_shardings=plan.out_shardings."
                )
            same = plan.decision.toolchain == self.program.toolchain
            cause = (
                "edited, or made by another release of autoshard" if same else f"made with {plan.decision.toolchain}"
            )
            kept = "the layouts of its arguments and results are kept"
            text = f"the plan was {cause}, so {kept} and the rest is planned again"
            warnings.warn(f"{self.program.name}: {text}.", stacklevel=2)
            adopted = self.solve(pins=self._pins_of(plan))
            adopted = dataclasses.replace(adopted, notes=(Note("", text), *adopted.notes))
        if adopted.peak_memory > self.limit:
            raise MemoryLimitError(
                f"the supplied plan needs {format_bytes(adopted.peak_memory)} per device, but the limit is "
                f"{format_bytes(self.limit)}. Raise memory_limit, or drop plan= to plan within it."
            )
        return adopted

    def imitate(self, plan: Plan) -> Plan:
        """Follows a plan of the same function that was lowered otherwise. Its memory limit held for that lowering."""
        found = self.repeat(plan) or self.search(
            find_boundary(self.program, self.module, self._pins_of(plan)), self.limit
        )
        return dataclasses.replace(found, memory_limit=max(found.memory_limit, found.peak_memory))

    def _pins_of(self, plan: Plan) -> tuple[Pins, Pins]:
        return tuple(map(self._pin, plan.arguments)), tuple(map(self._pin, plan.results))

    def _pin(self, tensor: Tensor) -> Pin:
        ours = self.mesh.axis_names  # which leaves out the axis of the stages
        return Pin(tuple(tuple(ours.index(name) for name in names if name in ours) for names in tensor.axes))

    def _check(self, plan: Plan) -> None:
        theirs, ours = (dict(zip(mesh.axis_names, mesh.shape)) for mesh in (plan.mesh, self.mesh))
        if list(theirs.items()) != list(ours.items()):
            raise AutoshardError(
                f"the plan is for a mesh of {theirs}, but this one is {ours}. Plan again for this mesh."
            )
        sides = zip(
            ("arguments", "results"), (plan.arguments, plan.results), (self.program.arguments, self.program.results)
        )
        for (side, tensors, leaves), pins in zip(sides, self.pins):
            for tensor, leaf, pin in zip(tensors, leaves, pins):
                if (tensor.shape, tensor.dtype) != (leaf.shape, str(leaf.dtype)):
                    raise AutoshardError(
                        f"the plan is for another program: its {tensor.path} is {tensor.dtype}{list(tensor.shape)}, "
                        f"but here {leaf.path} is {leaf.dtype}{list(leaf.shape)}. Plan again."
                    )
                if pin is not None and not self._agrees(tensor, pin):
                    raise AutoshardError(
                        f"the plan lays out {leaf.path} as {tensor.spec}, against its pin. Drop one of them."
                    )
            if len(tensors) != len(leaves):
                raise AutoshardError(
                    f"the plan is for another program: it has {len(tensors)} {side}, and this has {len(leaves)}. "
                    "Plan again."
                )

    def _agrees(self, tensor: Tensor, pin: Pin) -> bool:
        real = [[[a for a in axes if self.mesh.shape[a] > 1] for axes in p.dims] for p in (self._pin(tensor), pin)]
        return all(planned == asked or dim in pin.open for dim, (planned, asked) in enumerate(zip(*real)))


def _layouts(plan: Plan) -> list[object]:
    return [(tensor.axes, tensor.stages) for tensor in plan.arguments + plan.results]


def _is_for(boundary: Boundary, module: Module) -> bool:
    args, results = module.main.args, module.main.results
    return (len(boundary.arguments), len(boundary.results)) == (len(args), len(results)) and all(
        0 <= r < len(results) and 0 <= a < len(args) and results[r].type == args[a].type
        for r, a in boundary.ties.items()
    )

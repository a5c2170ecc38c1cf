"""Sets what a plan predicts beside what XLA compiled."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from autoshard.executable import peak_memory
from autoshard.hardware import absent
from autoshard.hlo import Usage, read_usage
from autoshard.hlo.usage import tidy_counts
from autoshard.mesh import DeviceMesh
from autoshard.plan import Plan
from autoshard.units import format_bytes, format_seconds


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """The result of ``step.audit(*args)``. It prints as a table.

    Each side has ``counts``, ``bytes_sent``, ``peak_memory`` and ``step_time``, per device and step. Both times are
    modelled: one from the planned program, and one from XLA's final program. For a
    staged step, the collectives are the busiest stage's, and ``stages`` has the audit of each.
    """

    predicted: Usage
    compiled: Usage
    stages: dict[int, Audit] = dataclasses.field(default_factory=dict)
    #: Whether both sides are of the program for devices that only stand in for the hardware.
    is_imitation: bool = False

    @property
    def agrees(self) -> bool:
        """Whether XLA sends what was planned, to within 1%, or has saved some of it.

        It may combine collectives, merge equal ones, move them out of loops, and change their types.
        """
        ours, theirs = self.predicted.elements_sent, self.compiled.elements_sent
        same = ours == theirs or 0 < theirs <= 1.01 * ours
        return same and all(stage.agrees for stage in self.stages.values())

    def __repr__(self) -> str:
        sides = (self.predicted, self.compiled)
        kinds = sorted(self.predicted.counts | self.compiled.counts)
        rows = [
            ("per device and step", "predicted", "compiled"),
            *((kind, *(f"{side.counts.get(kind, 0):g}" for side in sides)) for kind in kinds),
            ("bytes sent", *(format_bytes(side.bytes_sent) for side in sides)),
            ("peak memory", *("unknown" if s.peak_memory is None else format_bytes(s.peak_memory) for s in sides)),
            ("modelled time", *(format_seconds(side.step_time) for side in sides)),
        ]
        for number, stage in self.stages.items():
            pair = (stage.predicted, stage.compiled)
            rows.append((f"stage {number}: bytes sent", *(format_bytes(side.bytes_sent) for side in pair)))
        is_less = self.compiled.elements_sent < 0.99 * self.predicted.elements_sent
        verdict = (
            f"send {'less than' if is_less else 'what'} was planned" if self.agrees else "DIFFER from the planned ones"
        )
        lines = [*("{:<20} {:>10} {:>10}".format(*row) for row in rows), f"XLA's collectives {verdict}."]
        return "\n".join(
            lines
            + ['These devices only stand in. For the hardware\'s compiler, pass devices="absent".'] * self.is_imitation
        )


def audit(plan: Plan, lowered: Any) -> Audit:
    """Compiles ``lowered``, which is ``plan``'s program. Nothing is run."""
    return Audit(predicted_usage(plan), compile_and_read(lowered, plan.mesh)[1])


def compile_and_read(lowered: Any, mesh: DeviceMesh) -> tuple[Any, Usage]:
    assert mesh.devices is not None
    if absent.is_compile_only(mesh.devices[0]):
        absent.hide_from_cudnn(lowered.compiler_ir())
    compiled = lowered.compile()
    return compiled, read_usage(compiled.as_text(), mesh, peak_memory(compiled))


def predicted_usage(plan: Plan) -> Usage:
    counts: dict[str, float] = collections.defaultdict(float)
    for collective in plan.collectives:
        counts[collective.kind] += collective.times
    elements = 0.0
    for op, _, size, _, _, sent in () if plan.parts else plan.search.tally.transfers:
        elements += (
            sent / size * max(sum(v.type.size for v in side) for side in (op.operands, op.results)) if size else 0
        )
    return Usage(tidy_counts(counts), plan.bytes_sent, plan.peak_memory, plan.step_time, plan.compute_time, elements)

"""Audits a staged plan, segment by segment."""

from __future__ import annotations

import collections
import dataclasses

from autoshard.audit import Audit, compile_and_read, predicted_usage
from autoshard.hlo import Usage
from autoshard.hlo.usage import tidy_counts
from autoshard.plan import Plan
from autoshard.stages.lowering import local_turns, lower_segment
from autoshard.stages.runtime import peak_by_stage
from autoshard.stages.schedules import Turn
from autoshard.stages.summary import Staged
from autoshard.stages.tasks import write_script


def audit_stages(plan: Plan) -> Audit:
    """With several processes, each audits the stages that it has devices in."""
    staged: Staged = plan.search
    compiled, usages = {}, {}
    for turn in local_turns(plan):
        lowered = lower_segment(plan, turn, staged.programs[turn.stage].host)
        compiled[turn], usages[turn] = compile_and_read(lowered, plan.parts[turn.stage].mesh)
    peaks = peak_by_stage(write_script(staged.tasks, staged.segments, staged.sliced.transfers), compiled)
    runs = collections.defaultdict(list)
    for turn, _ in (task for task in staged.tasks if task.turn in usages):
        runs[turn.stage].append(usages[turn])
    audits = {
        stage: Audit(predicted_usage(plan.parts[stage]), _total(runs[stage], peaks[stage] if peaks else None))
        for stage in sorted(runs)
    }
    assert plan.schedule is not None
    seconds: dict[Turn, float] = {turn: s.end - s.start for (turn, _), s in zip(staged.tasks, plan.schedule.slots)}
    times = staged.simulate(seconds | {turn: usage.step_time for turn, usage in usages.items()})
    busiest = audits[max(audits, key=lambda stage: plan.stages[stage].time)]
    sends = [collective for collective in plan.collectives if collective.kind == "send"]

    def whole(usage: Usage, peak: float | None, step_time: float) -> Usage:
        counts = tidy_counts(usage.counts | {"send": sum(send.times for send in sends)})
        sent = usage.bytes_sent + sum(send.bytes_sent for send in sends)
        return dataclasses.replace(usage, counts=counts, bytes_sent=sent, peak_memory=peak, step_time=step_time)

    return Audit(
        whole(busiest.predicted, plan.peak_memory, plan.step_time),
        whole(busiest.compiled, max(peaks.values()) if peaks else None, max(end for _, end in times.values())),
        audits,
    )


def _total(usages: list[Usage], peak: float | None) -> Usage:
    counts: dict[str, float] = collections.defaultdict(float)
    for usage in usages:
        for kind, times in usage.counts.items():
            counts[kind] += times
    sent, *others = map(sum, zip(*((u.bytes_sent, u.step_time, u.compute_time, u.elements_sent) for u in usages)))
    return Usage(tidy_counts(counts), sent, peak, *others)

"""The options of ``parallelize`` that shape planning, checked once."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from pathlib import Path
from typing import Any

from autoshard import ilp
from autoshard.errors import AutoshardError, shown
from autoshard.mesh import MAX_DEVICES
from autoshard.plan import Plan
from autoshard.stages import schedules
from autoshard.units import parse_bytes, to_float


@dataclasses.dataclass(frozen=True)
class Options:
    memory_limit: float | None = None
    time_limit: float | None = None
    solver: Any = None
    plan: Plan | None = None
    stages: int | str | None = None
    schedule: str = "1f1b"
    cache_dir: Path | None = None
    dump_dir: Path | None = None

    @staticmethod
    def checked(
        *,
        memory_limit: Any,
        time_limit: Any,
        solver: Any,
        plan: Any,
        stages: Any,
        schedule: Any,
        cache_dir: Any,
        dump_dir: Any,
    ) -> Options:
        if time_limit is not None and not (_is(time_limit, numbers.Real) and time_limit > 0):
            raise AutoshardError(f"time_limit must be a positive number of seconds, but got {shown(time_limit)}.")
        if not (stages is None or stages == "auto" or (_is(stages, numbers.Integral) and stages > 0)):
            raise AutoshardError(f'stages must be a positive whole number or "auto", but got {shown(stages)}.')
        if stages not in (None, "auto") and stages > MAX_DEVICES:
            raise AutoshardError(f"stages is too large a number: no mesh has more than {MAX_DEVICES:,} devices.")
        if isinstance(plan, (str, os.PathLike)):
            plan = Plan.load(plan)
        if not (plan is None or isinstance(plan, Plan)):
            raise AutoshardError(f"plan must be a Plan, or the path of a saved one, but got {shown(plan)}.")
        if schedule not in (None, *schedules.NAMES):
            raise AutoshardError(f"schedule must be one of {schedules.NAMES}, but got {shown(schedule)}.")
        if plan is not None:
            stages, schedule = _staging_of(plan, stages, schedule)
        try:
            solver = None if solver is None else ilp.resolve_solver(solver)
        except (TypeError, ValueError) as error:
            raise AutoshardError(f"solver: {error}") from None
        return Options(
            None if memory_limit is None else parse_bytes(memory_limit, "memory_limit"),
            None if time_limit in (None, math.inf) else to_float(time_limit, "time_limit"),
            solver,
            plan,
            stages if stages in (None, "auto") else int(stages),
            schedule or Options.schedule,
            _folder("cache_dir", cache_dir or os.environ.get("AUTOSHARD_CACHE_DIR") or None),
            _folder("dump_dir", dump_dir),
        )

    @property
    def is_staged(self) -> bool:
        return self.stages not in (None, 1)

    def key(self) -> tuple[Any, ...]:
        """The options that can change the plan, the same in every process."""
        solver = None if self.solver is None else sorted(self.solver.toDict().items(), key=str)
        decisions = self.plan and [plan.decision for plan in (self.plan, *self.plan.parts)]
        return self.memory_limit, self.time_limit, solver, self.stages, self.schedule, decisions


def _staging_of(plan: Plan, stages: Any, schedule: Any) -> tuple[int, str | None]:
    planned = plan.schedule.name if plan.schedule and plan.schedule.name in schedules.NAMES else None
    if stages not in (None, "auto", len(plan.stages)):
        raise AutoshardError(f"stages={stages}, but the plan has {len(plan.stages)}. Drop one of them.")
    if planned and schedule not in (None, planned):
        raise AutoshardError(f"schedule={schedule!r}, but the plan's is {planned!r}. Drop one of them.")
    return len(plan.stages), planned


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _folder(option: str, path: Any) -> Path | None:
    if not (path is None or isinstance(path, (str, os.PathLike))):
        raise AutoshardError(f"{option} must be the path of a folder, but got {shown(path)}.")
    return None if path is None else Path(path).expanduser().absolute()

"""An entry of the cache: a program's plan and, once it is needed, its executable."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from autoshard import executable, hosts
from autoshard.audit import Audit, audit
from autoshard.callbacks import Guard
from autoshard.errors import AutoshardError, MemoryLimitError
from autoshard.mesh import target_of, with_compiler
from autoshard.plan import Plan
from autoshard.planner import Planner
from autoshard.stages.audit import audit_stages
from autoshard.stages.meshes import stage_meshes
from autoshard.stages.runtime import StagedExecutable
from autoshard.storage import plan_cache
from autoshard.summary import warn_of_whole_kernels
from autoshard.units import format_bytes
from autoshard.version import __version__

T = TypeVar("T")

_MOST_REPLANS = 3
#: How a TPU's compiler refuses a program for its size. The first two amounts are what it needs, and what there is.
_REFUSAL = re.compile(r"RESOURCE_EXHAUSTED.*?(?:hbm|HBM)", re.DOTALL)
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?)([KMGT])\b")


def plan_key(planner: Planner) -> str:
    """Equal, in any process, for requests that have the same plan."""
    program, mesh = planner.program, planner.mesh
    parts = (
        (__version__, program.toolchain, program.fingerprint),
        [(leaf.path, str(leaf.dtype), leaf.weak_type, leaf.donated) for leaf in (*program.arguments, *program.results)],
        (mesh.shape, mesh.axis_names, mesh.hardware, target_of(mesh)),
        (planner.pins, planner.homes, planner.options.key()),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Compilation:
    def __init__(self, planner: Planner, key: str, imitates: bool = False) -> None:
        """With ``imitates``, the plan in the options is for other devices, which these only stand in for."""
        self.planner = planner
        self._imitates = imitates
        self._key = key
        self._lock = threading.Lock()
        self._executable: Any = None
        self.plan = self._shared(key, self._find_plan)
        if not imitates:
            warn_of_whole_kernels(self.plan)
        if planner.program.remark:
            warnings.warn(f"{planner.program.name}: {planner.program.remark}.", stacklevel=2)

    def _find_plan(self) -> Plan:
        """From the user, from an earlier process, or from the solver."""
        planner, folder = self.planner, self.planner.options.cache_dir
        if planner.options.plan is not None:
            return (planner.imitate if self._imitates else planner.adopt)(planner.options.plan)
        if folder is not None and (stored := plan_cache.read(folder, self._key)) is not None:
            if (plan := planner.repeat(stored)) is not None and plan.peak_memory <= planner.limit:
                return plan
            plan_cache.warn_damaged(folder, self._key, "it does not match the program")
        return self._stored(planner.solve())

    def _stored(self, plan: Plan) -> Plan:
        if (folder := self.planner.options.cache_dir) is not None:
            plan_cache.write(folder, self._key, plan)
        return plan

    def _shared(self, key: str, find: Callable[[], Plan]) -> Plan:
        return hosts.solve_once(self.planner.mesh, key, find, self.planner.repeat)

    def lower(self, how: Callable[..., Any] = executable.lower_flat) -> Any:
        planner = self.planner
        if self.plan.parts:
            raise AutoshardError(
                f"lower() does not cover pipeline stages: {self.plan.name} is several programs, not one. Use "
                "step.audit() for what XLA makes of them, or dump_dir= for their modules."
            )
        with planner.record.step("lower"):
            lowered = how(planner.program, _compilable(self.plan, "lower"), self.plan.search.partitioned.module)
        planner.record.dump("before_partitioning", lowered.as_text)
        return lowered

    def executable(self) -> Any:
        """A function from the argument leaves, each in its planned layout, to the result leaves."""
        with self._lock:
            if self._executable is None:
                self._executable = self._within_limit(self._compile)
            return self._executable

    def audit(self) -> Audit:
        """A program that is over the limit is reported as it is. One that the compiler refuses is planned again."""

        def attempt() -> tuple[Audit, None]:
            plan = _compilable(self.plan, "audit")
            return audit_stages(plan) if plan.parts else audit(plan, self.lower()), None

        with self._lock:
            return dataclasses.replace(self._within_limit(attempt), is_imitation=self._imitates)

    def _compile(self) -> tuple[Any, float | None]:
        """The executable, and the memory that XLA says it needs."""
        planner = self.planner
        guard = Guard(planner.program, planner.module, planner.mesh)
        if self.plan.parts:
            stages = StagedExecutable(self.plan, guard.program, planner.record)
            return guard.around(stages), stages.peak_memory()
        lowered = self.lower(lambda _, plan, module: executable.lower_flat(guard.program, plan, module))
        with planner.record.step("compile"):
            compiled = lowered.compile()
        return guard.around(compiled), executable.peak_memory(compiled)

    def _within_limit(self, compile: Callable[[], tuple[T, float | None]]) -> T:
        """XLA has the last word on memory. If it needs more than was predicted, plan for less."""
        planner = self.planner
        for attempt in range(_MOST_REPLANS + 1):
            limit = planner.limit
            try:
                compiled, needed = compile()
                if needed is None or needed <= limit or self._imitates:
                    return compiled
            except jax.errors.JaxRuntimeError as error:
                if not _REFUSAL.match(str(error)):
                    raise
                needed, room = _shortage(str(error), self.plan, limit)
                limit = min(limit, room)
            excess = (
                f"{self.plan.name} compiled to {format_bytes(needed)} per device, over the limit of "
                f"{format_bytes(limit)} (predicted: {format_bytes(self.plan.peak_memory)})"
            )
            if planner.options.plan is not None:
                raise MemoryLimitError(f"with the supplied plan, {excess}. Raise memory_limit, or drop plan=.")
            if attempt == _MOST_REPLANS:
                break
            warnings.warn(f"{excess}. Planning again for less.", stacklevel=2)
            margin = 0.95 * self.plan.peak_memory / needed * limit / planner.limit
            leaner = self._shared(f"{self._key}/{needed:.0f}", functools.partial(planner.solve, margin))
            if leaner.peak_memory >= self.plan.peak_memory:
                break
            self.plan = self._stored(leaner)
        raise MemoryLimitError(
            f"{excess}, and no leaner plan fits. Raise memory_limit, use more devices, donate the state, or recompute "
            "activations with jax.checkpoint."
        )


def _shortage(refusal: str, plan: Plan, limit: float) -> tuple[float, float]:
    """The bytes that a refused program needs, and those that a device has. The message may count only temporaries."""
    amounts = [float(number) * 1024 ** (1 + "KMGT".index(unit)) for number, unit in _AMOUNT.findall(refusal)]
    needed, room = amounts[:2] if len(amounts) > 1 else (0.0, min(limit, plan.peak_memory))
    if "temporaries" in refusal.partition("\n")[0]:
        needed += sum(tensor.size for tensor in plan.arguments)
    return max(needed, 1.05 * room), room


def _compilable(plan: Plan, action: str) -> Plan:
    """The plan on compile-only devices, if its mesh has no others."""
    if plan.mesh.devices is not None:
        return plan
    mesh = with_compiler(plan.mesh, action)
    meshes = stage_meshes(mesh, len(plan.parts)) if plan.parts else []
    parts = tuple(dataclasses.replace(part, mesh=own) for part, own in zip(plan.parts, meshes))
    return dataclasses.replace(plan, mesh=mesh, parts=parts)

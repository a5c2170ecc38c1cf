"""Keeps the processes of a ``jax.distributed`` job on one plan, through its key-value store.

Any process may plan alone, as in ``if jax.process_index() == 0: print(step.plan(...))``, so whichever asks first
solves and leaves the answer for the others. Running takes them all, so they compare notes before a first run.

Each question has one outcome, which whoever writes first settles for all: with the answer, with a failure, or by giving
up. So a process that comes too late raises what the others did. Each process reads a fixed number of keys, except for
the mesh's first, which reads one from every other.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax

from autoshard import compat, coordinator
from autoshard.errors import AutoshardError, MemoryLimitError
from autoshard.mesh import DeviceMesh, processes_of
from autoshard.plan import Plan
from autoshard.storage import plan_file

T = TypeVar("T")

_DONE, _REFUSED = "done", "refused"
_MOST_NAMED = 8


class _Outcome(NamedTuple):
    """``kind`` is ``_DONE``, ``_REFUSED`` or the name of an exception."""

    kind: str
    text: str = ""

    def encode(self) -> bytes:
        return zlib.compress(f"{self.kind}\n{self.text}".encode(errors="replace"))

    @staticmethod
    def decode(data: bytes) -> _Outcome:
        return _Outcome(*zlib.decompress(data).decode().split("\n", 1))

    def check(self) -> None:
        if self.kind != _DONE:
            raise (MemoryLimitError if self.kind == MemoryLimitError.__name__ else AutoshardError)(self.text)


def is_shared(mesh: DeviceMesh) -> bool:
    processes = processes_of(mesh)
    return len(processes) > 1 and jax.process_index() in processes and compat.coordinator() is not None


def at_work(mesh: DeviceMesh) -> contextlib.AbstractContextManager[None]:
    """A context in which the others wait for this process however long it takes."""
    return coordinator.beating(_pulse_of(jax.process_index())) if is_shared(mesh) else contextlib.nullcontext()


def solve_once(mesh: DeviceMesh, key: str, solve: Callable[[], Plan], follow: Callable[[Plan], Plan | None]) -> Plan:
    """``solve()`` in the first process to ask for ``key``, and ``follow`` of that plan, or its error, in the others."""
    if not is_shared(mesh):
        return solve()
    me = jax.process_index()
    for attempt in itertools.count():
        here, after = (f"autoshard/plans/{key}/{number}" for number in (attempt, attempt + 1))
        if coordinator.claim(f"{here}/solver", b"%d" % me):
            coordinator.claim(f"{here}/seen/{me}")
            with _telling_of_failure(f"{here}/outcome"), at_work(mesh):
                solved = solve()
                _settle(f"{here}/outcome", _Outcome(_DONE, plan_file.dumps(solved))).check()
            return solved
        solver = int(coordinator.peek(f"{here}/solver") or 0)
        outcome = _await(f"{here}/outcome", solver, "to send the plan that it began to solve")
        if outcome.kind == _DONE:
            break
        if coordinator.claim(f"{here}/seen/{me}") and coordinator.peek(f"{after}/solver") is None:  # else old news
            outcome.check()
    plan = follow(plan_file.loads(outcome.text, "the plan from another process"))
    if plan is None:
        raise AutoshardError(f"process {me} cannot follow the plan from another process. Run the same code in each.")
    return plan


def prepare_together(mesh: DeviceMesh, prepare: Callable[[], T], plan_of: Callable[[T], Plan]) -> T:
    """``prepare()``, once it has given the same plan in every process. If it fails in one, it fails in all."""
    if not is_shared(mesh):
        return prepare()
    me, group = jax.process_index(), _digest([device.id for device in mesh.devices or ()])
    first, *others = processes_of(mesh)
    counter = f"autoshard/runs/{group}/count/{me}"
    number = int(coordinator.peek(counter) or 0)
    coordinator.put(counter, b"%d" % (number + 1))
    here = f"autoshard/runs/{group}/{number}"
    with _telling_of_failure(f"{here}/outcome", f"{here}/{me}"):
        with at_work(mesh):
            prepared = prepare()
        plan = plan_of(prepared)
        if me == first:
            with coordinator.beating(f"{here}/comparing"):
                outcome = _settle(f"{here}/outcome", _compare(here, plan, others))
        else:
            _settle(f"{here}/{me}", _report(plan))
            outcome = _await(f"{here}/outcome", first, _first_run(plan), f"{here}/comparing")
    outcome.check()
    return prepared


def _compare(here: str, plan: Plan, others: Sequence[int]) -> _Outcome:
    """Whether the others report this process's plan."""
    mine = _report(plan)
    for place, process in enumerate(others):
        if (data := coordinator.wait_for(f"{here}/{process}", [_pulse_of(process)])) is None:
            late = [other for other in others[place + 1 :] if coordinator.peek(f"{here}/{other}") is None]
            return _giving_up(process, _first_run(plan), late)
        if (theirs := _Outcome.decode(data)).kind != _DONE:
            return theirs
        if theirs != mine:
            return _Outcome(
                _REFUSED,
                f"processes {jax.process_index()} and {process} have different plans for {plan.name}. Give every "
                "process the same function, shapes, hardware and options.",
            )
    return _Outcome(_DONE)


def _report(plan: Plan) -> _Outcome:
    return _Outcome(_DONE, _digest(_essence(plan)))


def _essence(plan: Plan) -> object:
    """What has to be equal for collectives to meet."""
    collectives = sorted((c.kind, c.axes, c.tensor, c.times) for c in plan.collectives)
    schedule = plan.schedule and [(slot.stage, slot.kind, slot.microbatch) for slot in plan.schedule.slots]
    return plan.decision.space, plan.decision.choice, collectives, schedule, list(map(_essence, plan.parts))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _pulse_of(process: int) -> str:
    return f"autoshard/pulses/{process}"


def _settle(key: str, outcome: _Outcome) -> _Outcome:
    """``outcome``, unless another was there first."""
    return outcome if coordinator.claim(key, outcome.encode()) else _Outcome.decode(coordinator.peek(key) or b"")


def _await(key: str, process: int, task: str, *other_pulses: str) -> _Outcome:
    data = coordinator.wait_for(key, [_pulse_of(process), *other_pulses])
    return _settle(key, _giving_up(process, task)) if data is None else _Outcome.decode(data)


@contextlib.contextmanager
def _telling_of_failure(*keys: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        kind = type(error).__name__
        for key in keys:
            coordinator.claim(
                key, _Outcome(kind, f"process {jax.process_index()} failed with {kind}: {error}").encode()
            )
        raise


def _first_run(plan: Plan) -> str:
    return f"to be ready for the first run of {plan.name}"


def _giving_up(process: int, task: str, late: Sequence[int] = ()) -> _Outcome:
    names = ", ".join(map(str, late[:_MOST_NAMED])) + f" and {len(late) - _MOST_NAMED} more" * (len(late) > _MOST_NAMED)
    return _Outcome(
        _REFUSED,
        f"process {jax.process_index()} gave up waiting for process {process} {task}: it has shown no sign of planning "
        f"or compiling for {coordinator.timeout():g} s.{f' Not ready either: {names}.' * bool(late)} Check that every "
        f"process is running and makes the same calls, or allow more seconds in {coordinator.TIMEOUT_VARIABLE}.",
    )

"""The protocol between processes, with a thread for each and a dictionary for the coordinator."""

import concurrent.futures
import pathlib
import threading
import time
import types

import jax
import pytest

from autoshard import AutoshardError, MemoryLimitError, Plan, compat, coordinator, hosts

MESH = types.SimpleNamespace(devices=())
TIMEOUT = 0.3


class Store:
    """What ``jax.distributed``'s client does. ``calls`` leaves out blocking reads that came back empty: ``polls``."""

    def __init__(self):
        self.values, self.changed, self.calls, self.polls = {}, threading.Condition(), [], []

    def key_value_set_bytes(self, key, value, allow_overwrite=False):
        with self.changed:
            self.calls.append(key)
            if key in self.values and not allow_overwrite:
                raise jax.errors.JaxRuntimeError("ALREADY_EXISTS")
            self.values[key] = value
            self.changed.notify_all()

    def key_value_try_get_bytes(self, key):
        self.calls.append(key)
        if key not in self.values:
            raise jax.errors.JaxRuntimeError("NOT_FOUND")
        return self.values[key]

    def blocking_key_value_get_bytes(self, key, milliseconds):
        with self.changed:
            if not self.changed.wait_for(lambda: key in self.values, milliseconds / 1000):
                self.polls.append(key)
                raise jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED")
            self.calls.append(key)
            return self.values[key]


class Job:
    def __init__(self, size, monkeypatch, timeout):
        self.size, self.store, self._own = size, Store(), threading.local()
        monkeypatch.setenv(coordinator.TIMEOUT_VARIABLE, str(timeout))
        monkeypatch.setattr(compat, "coordinator", lambda: self.store)
        monkeypatch.setattr(hosts, "processes_of", lambda _: list(range(size)))
        monkeypatch.setattr(jax, "process_index", lambda: self._own.rank)

    def run(self, work, ranks=None):
        """What ``work(rank)`` returns or raises in each process."""

        def process(rank):
            self._own.rank = rank
            try:
                return work(rank)
            except Exception as error:
                return error

        with concurrent.futures.ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(process, range(self.size) if ranks is None else ranks))


@pytest.fixture
def job(monkeypatch):
    return lambda size, timeout=TIMEOUT: Job(size, monkeypatch, timeout)


@pytest.fixture(scope="module")
def plan():
    return Plan.load(pathlib.Path(__file__).parent / "fixtures" / "plan-v1.json")


def prepare(make):
    return hosts.prepare_together(MESH, make, lambda plan: plan)


def solve(make):
    return hosts.solve_once(MESH, "key", make, lambda plan: plan)


def slowly(plan):
    time.sleep(2 * TIMEOUT)
    return plan


@pytest.mark.parametrize("size", [4, 48])
def test_traffic_is_linear(job, plan, size, monkeypatch):
    monkeypatch.setattr(coordinator, "_LONGEST_BEAT", 1000)
    processes = job(size, "inf")
    assert processes.run(lambda _: prepare(lambda: solve(lambda: plan))) == [plan] * size
    assert len(processes.store.calls) <= 13 * size


def test_a_waiting_process_watches_only_one_other(job, plan):
    processes = job(24)
    processes.run(lambda _: prepare(lambda: plan), ranks=range(1, 24))
    assert len(set(processes.store.polls)) == 1
    assert len(processes.store.calls) <= 6 * 24 + 2 * len(processes.store.polls)


@pytest.mark.parametrize(
    ("present", "named"),
    [([0, 1, 3], "for process 2 to be ready.*Not ready either: 4, 5"), ([1, 2], "for process 0 to be ready")],
)
def test_all_name_a_process_that_never_comes_and_so_does_it_if_it_does(job, plan, present, named):
    processes = job(6)
    errors = processes.run(lambda _: prepare(lambda: plan), present)
    errors += processes.run(lambda _: prepare(lambda: plan), sorted({*range(6)} - {*present}))
    assert len(set(map(str, errors))) == 1
    with pytest.raises(AutoshardError, match=f"gave up waiting {named}.*AUTOSHARD_PEER_TIMEOUT"):
        raise errors[0]
    assert processes.run(lambda _: prepare(lambda: plan)) == [plan] * 6


def test_a_solver_that_falls_silent_is_named_and_then_replaced(job, plan):
    processes = job(3)
    processes.store.values["autoshard/plans/key/0/solver"] = b"2"
    for error in processes.run(lambda _: solve(lambda: plan), [0, 1]):
        assert isinstance(error, AutoshardError) and "waiting for process 2 to send the plan" in str(error)
    assert processes.run(lambda _: solve(lambda: plan), [0, 1]) == [plan] * 2


def test_a_long_solve_is_waited_for(job, plan):
    assert job(3).run(lambda _: prepare(lambda: solve(lambda: slowly(plan)))) == [plan] * 3


@pytest.mark.parametrize("slow", [0, 2])
def test_a_long_compile_is_waited_for(job, plan, slow):
    assert job(3).run(lambda rank: prepare(lambda: slowly(plan) if rank == slow else plan)) == [plan] * 3


def test_a_process_that_first_plans_alone_is_waited_for(job, plan):
    def work(rank):
        with hosts.at_work(MESH):
            alone = slowly(plan) if rank == 1 else plan
        return prepare(lambda: alone)

    assert job(3).run(work) == [plan] * 3


@pytest.mark.parametrize("failing", [0, 2])
def test_a_failure_reaches_all(job, plan, failing):
    def make(rank):
        if rank == failing:
            raise MemoryLimitError("too tight")
        return plan

    errors = job(4, 60).run(lambda rank: prepare(lambda: make(rank)))
    assert all(isinstance(error, MemoryLimitError) and "too tight" in str(error) for error in errors)


def test_all_hear_of_one_different_plan(job, plan):
    other = Plan.load(pathlib.Path(__file__).parent / "fixtures" / "plan-v1-stages.json")
    errors = job(4, 60).run(lambda rank: prepare(lambda: other if rank == 2 else plan))
    assert all("processes 0 and 2 have different plans" in str(error) for error in errors)


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_bad_timeout_is_named(text, monkeypatch):
    monkeypatch.setenv("AUTOSHARD_PEER_TIMEOUT", text)
    with pytest.raises(AutoshardError, match="AUTOSHARD_PEER_TIMEOUT must be a positive number"):
        coordinator.timeout()

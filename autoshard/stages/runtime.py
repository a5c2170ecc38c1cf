"""Runs a staged plan: it dispatches every task in order, and JAX's asynchronous execution overlaps them."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from autoshard import compat, placement
from autoshard.errors import AutoshardError
from autoshard.mesh import processes_of
from autoshard.plan import Plan, planned_shardings, shardings
from autoshard.program import Leaf, Program
from autoshard.recorder import Recorder
from autoshard.stages.lowering import describe, has_wide_slots, local_turns, lower_segment
from autoshard.stages.schedules import Turn
from autoshard.stages.segments import Port
from autoshard.stages.summary import Staged
from autoshard.stages.tasks import Script, write_script

_LONGEST_STEP_MILLISECONDS = 24 * 3600 * 1000


class StagedExecutable:
    """A function from the argument leaves to the result leaves.

    Every process walks the whole script. For another process's stage it holds arrays without data, which lets it take
    its part in each ``jax.device_put``.
    """

    def __init__(self, plan: Plan, program: Program, record: Recorder) -> None:
        staged: Staged = plan.search
        _check_transfers(plan)
        self._crosses_cpu_processes = _crosses_processes(plan) and jax.default_backend() == "cpu"
        self._plan, self._program, self._is_wide = plan, program, has_wide_slots(staged)
        self._script = write_script(staged.tasks, staged.segments, staged.sliced.transfers)
        self._compiled = {}
        for turn in local_turns(plan):
            with record.step("lower"):
                lowered = lower_segment(plan, turn, program.host)
            record.dump(f"stage_{turn.stage}_{turn.kind}_before_partitioning", lowered.as_text)
            with record.step("compile"):
                self._compiled[turn] = lowered.compile()
        self._sharding = functools.cache(functools.partial(_sharding_of, plan))
        self._programs = {turn: self._compiled.get(turn) or self._stand_in(turn) for turn in staged.segments}
        self._arguments, self._outputs = (planned_shardings(plan, side) for side in (plan.arguments, plan.results))
        self._pieces = [shardings(part.arguments, part.mesh) for part in plan.parts]

    def peak_memory(self) -> float | None:
        """What XLA needs on the fullest stage. With several processes none knows, since each compiles only its own."""
        if len(self._compiled) < len(self._programs):
            return None
        peaks = peak_by_stage(self._script, self._compiled)
        return None if peaks is None else max(peaks.values(), default=0.0)

    def __call__(self, *leaves: Any) -> list[Any]:
        registers: list[Any] = [None] * self._script.registers
        slices = self._plan.search.sliced.slices
        arrays = [x if isinstance(x, jax.Array) else placement.move(x, s) for x, s in zip(leaves, self._arguments)]
        for (stage, place), register in self._script.arguments.items():
            registers[register] = self._piece(arrays[slices[stage].arguments[place]], stage, place)
        with jax.enable_x64(jax.config.jax_enable_x64 or self._is_wide):
            self._dispatch(registers)
        pieces: list[list[Any]] = [[] for _ in self._outputs]
        for (stage, place), register in self._script.results.items():
            pieces[slices[stage].results[place]].append(registers[register])
        if self._crosses_cpu_processes:
            _finish_together(pieces, processes_of(self._plan.mesh))
        return list(map(_joined, pieces, self._program.results, self._outputs))

    def _dispatch(self, registers: list[Any]) -> None:
        for turn, reads, writes, moves, frees, _ in self._script.instructions:
            for register, array in zip(writes, self._programs[turn](*[registers[number] for number in reads])):
                registers[register] = array
            for move in moves:
                target, array = self._sharding(move.target.stage, move.port), registers[move.source]
                registers[move.register] = _sent(array, target)
            for register in frees:
                registers[register] = None

    def _piece(self, array: Any, stage: int, place: int) -> Any:
        """The part of an argument that lies on a stage, with no copy."""
        if array.sharding.num_devices < self._plan.mesh.size:
            return array
        leaf = self._plan.search.programs[stage].arguments[place]
        return _assembled([array], leaf, self._pieces[stage][place])

    def _stand_in(self, turn: Turn) -> Callable[..., list[Any]]:
        ports = self._plan.search.segments[turn].outputs
        leaves = [describe(self._plan, turn.stage, port)[0] for port in ports]
        with jax.enable_x64(jax.config.jax_enable_x64 or self._is_wide):
            arrays = [_assembled([], leaf, self._sharding(turn.stage, port)) for leaf, port in zip(leaves, ports)]
        return lambda *_: arrays


def peak_by_stage(script: Script, compiled: Mapping[Turn, Any]) -> dict[int, float] | None:
    """The most that a stage's registers and a running segment's temporaries hold together, where the backend says."""
    found = {turn: program.memory_analysis() for turn, program in compiled.items()}
    if None in found.values():
        return None
    peaks: dict[int, float] = {}
    for step in (step for step in script.instructions if step.turn in found):
        needed = step.held + found[step.turn].temp_size_in_bytes
        peaks[step.turn.stage] = max(needed, peaks.get(step.turn.stage, 0))
    return peaks


def _sharding_of(plan: Plan, stage: int, port: Port) -> Any:
    return shardings([describe(plan, stage, port)[1]], plan.parts[stage].mesh)[0]


def _assembled(sources: Sequence[Any], like: Any, sharding: Any) -> Any:
    """An array of the shards that ``sources`` have on ``sharding``'s devices in this process, which may be none."""
    held = {shard.device: shard.data for array in sources for shard in array.addressable_shards}
    shards = [held[device] for device in sharding.mesh.devices.flat if device in held]
    return jax.make_array_from_single_device_arrays(like.shape, sharding, shards, dtype=like.dtype)


def _sent(array: Any, target: Any) -> Any:
    """JAX wants every process to see a transfer between processes, but refuses to see one within another process."""
    if target.addressable_devices or _processes(array.sharding) != _processes(target):
        return jax.device_put(array, target)
    return _assembled([], array, target)


def _processes(sharding: Any) -> set[int]:
    return {device.process_index for device in sharding.device_set}


def _joined(pieces: list[Any], leaf: Leaf, sharding: Any) -> Any:
    whole = pieces[0] if len(pieces) == 1 else _assembled(pieces, leaf, sharding)
    return compat.weakly_typed(whole) if leaf.weak_type and not whole.weak_type else whole


def _finish_together(results: Any, processes: Sequence[int]) -> None:
    """On the CPU a send needs one of the threads that collectives wait in. If the next program took them all, it would
    wait for ever for a process that still waits for this step's last array."""
    try:
        jax.block_until_ready(results)
    finally:
        name = f"autoshard/steps/{zlib.crc32(repr(processes).encode())}"
        compat.coordinator().wait_at_barrier(name, _LONGEST_STEP_MILLISECONDS, list(processes))


def _crosses_processes(plan: Plan) -> bool:
    return len({tuple(processes_of(part.mesh)) for part in plan.parts}) > 1


def _check_transfers(plan: Plan) -> None:
    if not _crosses_processes(plan):
        return
    address = compat.transfer_address()
    if address.endswith(":0") or (not address and jax.default_backend() == "cpu"):
        raise AutoshardError(
            "stages in different processes send arrays with jax.device_put, which needs an address here. Before "
            'jax.distributed.initialize, call jax.config.update("jax_cross_host_transfer_socket_address", "HOST:PORT") '
            "in each process, with its own host and a free port other than 0."
        )

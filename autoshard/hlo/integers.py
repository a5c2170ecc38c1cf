"""Works out the integers that are known before a program runs: loop lengths, and each device's offsets."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable

import numpy as np

from autoshard.hlo.text import Computation, Instruction, Module, Path, numbers, origin

#: A scalar's value on each device, or None where that depends on data.
Known = np.ndarray | None

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda a, b: np.sign(a * b) * (abs(a) // np.maximum(abs(b), 1)),
    "remainder": lambda a, b: np.fmod(a, np.maximum(abs(b), 1)),
    "minimum": np.minimum,
    "maximum": np.maximum,
    "select": np.where,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert": np.asarray,
    "reshape": np.asarray,
    "bitcast": np.asarray,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": np.not_equal,
}


@dataclasses.dataclass
class Scope:
    """One call of a computation. ``parameter`` takes a parameter's number and a path into it."""

    module: Module
    device_count: int
    parameter: Callable[[int, Path], Known] = lambda number, path: None
    _known: dict[tuple[Instruction, Path], Known] = dataclasses.field(default_factory=dict, init=False)

    def value(self, instruction: Instruction, path: Path = ()) -> Known:
        key = origin(instruction, path)
        if key not in self._known:
            self._known[key] = self._evaluate(*key)
        return self._known[key]

    def inside_call(self, call: Instruction) -> Scope:
        return self._with(lambda number, path: self.value(call.operands[number], path))

    def inside_branch(self, conditional: Instruction, branch: int) -> Scope:
        return self._with(lambda _, path: self.value(conditional.operands[1 + branch], path))

    def inside_loop(self, loop: Instruction) -> Scope:
        """What is known on every trip: the carried values that the body hands on untouched."""
        (body,) = self.module.called(loop, "body")

        def carried(_: int, path: Path) -> Known:
            source, place = origin(body.root, path)
            return self.value(loop.operands[0], path) if (source.opcode, place) == ("parameter", path) else None

        return self._with(carried)

    def trip_count(self, loop: Instruction) -> int | None:
        """The length of a loop whose counter nears its bound at a steady pace, and None for any other."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)', loop.attributes):
            return int(known[1])
        condition, body = self.module.called(loop, "condition", "body")
        test, _ = origin(condition.root)
        direction = test.attribute("direction")[:2]
        if test.opcode != "compare" or direction not in ("LT", "LE", "GT", "GE"):
            return None
        distances, trip = [], self.inside_call(loop)
        for _ in range(3):
            left, right = map(trip.value, test.operands)
            if left is None or right is None:
                return None
            distances.append(int((right - left if direction[0] == "L" else left - right).max()) + (direction[1] == "E"))
            trip = trip._after(body)
        pace = distances[0] - distances[1]
        if distances[0] <= 0:
            return 0
        return -(-distances[0] // pace) if pace > 0 and pace == distances[1] - distances[2] else None

    def _with(self, parameter: Callable[[int, Path], Known]) -> Scope:
        return Scope(self.module, self.device_count, parameter)

    def _after(self, body: Computation) -> Scope:
        return self._with(lambda _, path: self.value(body.root, path))

    def _evaluate(self, instruction: Instruction, path: Path) -> Known:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "parameter":
            return self.parameter(int(instruction.literal), path)
        if opcode in ("call", "fusion"):
            (callee,) = self.module.called(instruction, "to_apply", "calls")
            return self.inside_call(instruction).value(callee.root, path)
        if path or not _is_integer(instruction) or instruction.types[0].size != 1:
            return None
        if opcode == "partition-id":
            return np.arange(self.device_count)
        if opcode == "constant":
            return np.full(self.device_count, _table(instruction)[0])
        if opcode == "dynamic-slice" and len(operands) == 2:
            table, index = origin(operands[0])[0], self.value(operands[1])
            return (
                None
                if index is None or table.opcode != "constant" or "..." in table.literal
                else _table(table).take(index, mode="clip")
            )
        function = _FUNCTIONS.get(instruction.attribute("direction")[:2] if opcode == "compare" else opcode)
        values = [self.value(operand) for operand in operands] if function else []
        return None if function is None or any(v is None for v in values) else function(*values).astype(np.int64)


def _is_integer(instruction: Instruction) -> bool:
    return not isinstance(instruction.shape, list) and instruction.shape.dtype.startswith(("i", "ui"))


def _table(constant: Instruction) -> np.ndarray:
    values = numbers(constant.literal.replace("true", "1").replace("false", "0"))
    return np.array([min(value, 2**62) for value in values], np.int64)

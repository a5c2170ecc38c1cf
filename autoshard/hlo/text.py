"""Parses HLO text, as far as costs need it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator

from autoshard.ir import Type

#: An array's type, or a tuple of shapes.
Shape = Type | list["Shape"]
#: Indices into nested tuples, outermost first.
Path = tuple[int, ...]

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[^ ]+) .*\{")
_INSTRUCTION = re.compile(
    r" +(?P<root>ROOT )?%(?P<name>[^ ]+) = (?P<shape>.+?) (?P<opcode>[a-z][a-z0-9-]*)\((?P<inside>.*?)\)"
    r"(?:, (?P<attributes>[a-z_-]+=.*))?"
)
_SHAPE_TOKEN = re.compile(r"([a-z]\w*)\[([^\]]*)\](?:\{[^}]*\})?|([()])")
_DTYPES = {"pred": "i1", "c64": "complex<f32>", "c128": "complex<f64>", "token": "!token", "opaque": "!opaque"}


@dataclasses.dataclass(eq=False)
class Instruction:
    """``literal`` is a constant's value or a parameter's number, and ``index`` the element that is read of a tuple."""

    opcode: str
    shape: Shape
    operands: list[Instruction]
    attributes: str = ""
    literal: str = ""
    index: int = 0

    @property
    def types(self) -> list[Type]:
        return list(_leaves(self.shape))

    @property
    def nbytes(self) -> float:
        return sum(type.nbytes for type in self.types)

    def attribute(self, name: str) -> str:
        """The text from an attribute's value to the end of the line; empty if there is no such attribute."""
        return f", {self.attributes}".partition(f", {name}=")[2]

    def callees(self, name: str) -> list[str]:
        """The computations that an attribute names."""
        found = re.match(r"\{[^}]*\}|[^,]*", self.attribute(name))
        return re.findall(r"%([^ ,}]+)", found[0]) if found else []


@dataclasses.dataclass(eq=False)
class Computation:
    name: str
    instructions: list[Instruction]
    root: Instruction


@dataclasses.dataclass
class Module:
    computations: dict[str, Computation]
    entry: Computation

    def called(self, instruction: Instruction, *attributes: str) -> list[Computation]:
        return [self.computations[name] for attribute in attributes for name in instruction.callees(attribute)]


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    entry = None
    lines = iter(text.split("\n"))
    for line in lines:
        if header := _HEADER.fullmatch(line):
            computations[header["name"]] = _computation(header["name"], lines)
            entry = computations[header["name"]] if header["entry"] else entry
    if entry is None:
        raise ValueError("the HLO text has no entry computation")
    return Module(computations, entry)


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", text)]


def origin(instruction: Instruction, path: Path = ()) -> tuple[Instruction, Path]:
    """Where an element of a value was made, looking through tuples, copies and barriers."""
    while True:
        if instruction.opcode == "get-tuple-element":
            instruction, path = instruction.operands[0], (instruction.index, *path)
        elif instruction.opcode == "tuple" and path:
            instruction, path = instruction.operands[path[0]], path[1:]
        elif instruction.opcode in ("copy", "opt-barrier"):
            instruction = instruction.operands[0]
        else:
            return instruction, path


def _computation(title: str, lines: Iterator[str]) -> Computation:
    named: dict[str, Instruction] = {}

    def find(name: str) -> Instruction:
        if name not in named:  # newer versions write %tuple#2 in place of a get-tuple-element
            outer, _, index = name.rpartition("#")
            whole = find(outer)
            assert isinstance(whole.shape, list)
            named[name] = Instruction("get-tuple-element", whole.shape[int(index)], [whole], index=int(index))
        return named[name]

    root = None
    for line in _logical_lines(lines):
        parts = _INSTRUCTION.fullmatch(line)
        if parts is None:
            raise ValueError(f"unreadable HLO: {line[:200]}")
        made = Instruction(parts["opcode"], _shape(parts["shape"]), [], parts["attributes"] or "")
        if made.opcode in ("constant", "parameter"):
            made.literal = parts["inside"]
        else:
            made.operands = [find(name) for name in re.findall(r"%([^ ,]+)", parts["inside"])]
        if made.opcode == "get-tuple-element":
            made.index = numbers(made.attribute("index"))[0]
        named[parts["name"]] = made
        root = made if parts["root"] else root
    instructions = list(named.values())
    return Computation(title, instructions, root or instructions[-1])


def _logical_lines(lines: Iterator[str]) -> Iterator[str]:
    """A computation's instructions. One with a tuple constant or a long string may span several lines."""
    pending: list[str] = []
    for line in lines:
        is_end = line == "}" or line.startswith("}, execution_thread=")
        if pending and (is_end or line.startswith(("  %", "  ROOT %"))):
            yield " ".join(pending)
            pending = []
        if is_end:
            return
        pending.append(line)


@functools.lru_cache(maxsize=1024)
def _shape(text: str) -> Shape:
    stack: list[list[Shape]] = [[]]
    for dtype, sizes, bracket in _SHAPE_TOKEN.findall(text):
        if bracket == "(":
            stack.append([])
        else:
            finished: Shape = stack.pop() if bracket else Type(tuple(numbers(sizes)), _dtype(dtype))
            stack[-1].append(finished)
    return stack[0][0]


def _dtype(name: str) -> str:
    """StableHLO's name for an element type."""
    return _DTYPES.get(name) or {"s": "i", "u": "ui"}.get(name[0], name[0]) + name[1:]


def _leaves(shape: Shape) -> Iterator[Type]:
    if isinstance(shape, list):
        for element in shape:
            yield from _leaves(element)
    else:
        yield shape

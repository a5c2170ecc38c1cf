"""Reads and writes the text of the attributes that the compiler looks into."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np


@functools.lru_cache(maxsize=4096)
def ints(text: str) -> tuple[int, ...]:
    """The numbers in ``array<i64: 1, 2>``, ``3 : i64`` or ``dense<[[1, 2]]> : tensor<1x2xi64>``, flattened."""
    if text.startswith("array<"):
        return _numbers(text.partition(":")[2])
    body, _, kind = text.partition(" : ")
    count = 1
    for size in re.findall(r"(\d+)x", kind):
        count *= int(size)
    if body.startswith('dense<"0x'):
        raw = bytes.fromhex(body[9:-2])
        width = len(raw) // count
        return tuple(int.from_bytes(raw[i : i + width], "little", signed=True) for i in range(0, len(raw), width))
    numbers = _numbers(body)
    return numbers * count if len(numbers) == 1 else numbers


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(n) for n in re.findall(r"-?\d+", text))


def integer(text: str) -> int:
    return ints(text)[0]


def i64(number: int) -> str:
    return f"{number} : i64"


def array(numbers: Iterable[int]) -> str:
    body = ", ".join(map(str, numbers))
    return f"array<i64: {body}>" if body else "array<i64>"


def matrix(rows: Iterable[Iterable[int]]) -> str:
    table = [[int(n) for n in row] for row in rows]
    return f"dense<{table}> : tensor<{len(table)}x{len(table[0])}xi64>"


def rows(text: str) -> np.ndarray:
    """What ``matrix`` wrote."""
    return np.array(ints(text), int).reshape(-1, int(text.rpartition("<")[2].split("x")[1]))


@functools.lru_cache(maxsize=4096)
def fields(text: str) -> Mapping[str, tuple[int, ...]]:
    """The fields of a dot's, gather's or scatter's dimension numbers. One that is left out reads as empty."""
    found = {name: _numbers(value) for name, value in re.findall(r"(\w+) = (\[.*?\]|\d+)", text)}
    return collections.defaultdict(tuple, found)


def dot_dimensions(
    lhs_batch: Iterable[int], rhs_batch: Iterable[int], lhs_contract: Iterable[int], rhs_contract: Iterable[int]
) -> str:
    named = {
        "lhs_batching_dimensions": list(lhs_batch),
        "rhs_batching_dimensions": list(rhs_batch),
        "lhs_contracting_dimensions": list(lhs_contract),
        "rhs_contracting_dimensions": list(rhs_contract),
    }
    return f"#stablehlo.dot<{', '.join(f'{name} = {dims}' for name, dims in named.items() if dims)}>"


class ConvDimensions(NamedTuple):
    """The dimensions of each tensor of a convolution: batch (or output feature), feature, then the spatial ones."""

    lhs: tuple[int, ...]
    rhs: tuple[int, ...]
    out: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def conv_dimensions(text: str) -> ConvDimensions:
    def order(labels: str, first: str, second: str) -> tuple[int, ...]:
        names = labels.split(", ")
        return tuple(names.index(name) for name in (first, second, *map(str, range(len(names) - 2))))

    lhs, rhs, out = re.findall(r"\[(.*?)\]", text)
    return ConvDimensions(order(lhs, "b", "f"), order(rhs, "o", "i"), order(out, "b", "f"))


def symbols(text: str) -> list[str]:
    """The names of the functions or meshes that an attribute refers to."""
    return [quoted or plain for quoted, plain in re.findall(r'@(?:"((?:[^"\\]|\\.)*)"|([\w$.-]+))', text)]


def quote(text: str) -> str:
    """A string literal that MLIR reads back as ``text``."""
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode()) + '"'


def unquote(literal: str) -> str:
    """The text between the quotes of an MLIR string literal, unescaped."""
    escape = re.compile(rb"\\([0-9A-F]{2}|.)")
    return escape.sub(lambda m: bytes.fromhex(m[1].decode()) if len(m[1]) == 2 else m[1], literal.encode()).decode()

"""Reads and writes the JSON format of the ASPLOS/EuroSys 2025 contest on intra-operator parallelism."""

from __future__ import annotations

import gzip
import json
import os
import pathlib
import zlib
from typing import Any

import numpy as np

from autoshard.ilp.problem import Edge, Problem, Usage

MAX_BYTES = 2**30
FORBIDDEN_WRITTEN = 10**18
FORBIDDEN_FROM = 1e17
LARGEST_WRITTEN = 1e15  # Exact as a float, and far from being read as forbidden.


class FormatError(ValueError):
    """A file is not a problem in the contest's format, or is too large."""


def read_problem(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> Problem:
    """The problem in a JSON file, which may be gzipped and may hold up to ``max_bytes`` once decompressed."""
    try:
        problem = _parse(json.loads(_read(pathlib.Path(path), max_bytes)))
        problem.validate()
    except RecursionError:
        raise FormatError(f"{path}: not valid JSON: it is nested too deeply") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{path}: not valid JSON: {error}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise FormatError(f"{path}: damaged gzip data: {error}") from None
    except ValueError as error:
        cause = "it holds too large a number" if "integer string conversion" in str(error) else error
        raise FormatError(f"{path}: {cause}") from None
    return problem


def _read(path: pathlib.Path, max_bytes: int) -> bytearray:
    text = bytearray()
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        too_large = os.fstat(file.fileno()).st_size > max_bytes
        while not too_large and (chunk := stream.read(2**20)):
            text += chunk
            too_large = len(text) > max_bytes
    if too_large:
        raise ValueError(f"holds more than the limit of {max_bytes:,} bytes")
    return text


def _parse(document: Any) -> Problem:
    arrays = _Arrays()
    costs = [arrays.costs(row, f"nodes.costs[{n}]") for n, row in enumerate(_list(document, "nodes.costs"))]
    usages = []
    intervals, amounts = (_list(document, name, len(costs)) for name in ("nodes.intervals", "nodes.usages"))
    for node, (interval, row) in enumerate(zip(intervals, amounts)):
        start, end = _pair(interval, f"nodes.intervals[{node}]")
        usages.append(Usage(node, arrays.numbers(row, f"nodes.usages[{node}]", costs[node].shape), start, end))
    edges = []
    ends = _list(document, "edges.nodes")
    for index, (pair, row) in enumerate(zip(ends, _list(document, "edges.costs", len(ends)))):
        a, b = _pair(pair, f"edges.nodes[{index}]")
        if not (0 <= a < len(costs) and 0 <= b < len(costs)):
            raise ValueError(f"edges.nodes[{index}] is {pair}, but there are {len(costs)} nodes")
        edges.append(Edge(a, b, arrays.costs(row, f"edges.costs[{index}]", (len(costs[a]), len(costs[b])))))
    limit = document["problem"].get("usage_limit")
    if limit is not None and (type(limit) not in (int, float) or not 0 <= limit < 1e300):
        raise ValueError("usage_limit must be a number, zero or more")
    return Problem(costs, edges, usages, limit)


def _list(document: Any, name: str, length: int | None = None) -> list[Any]:
    value = document
    for key in ["problem", *name.split(".")]:
        value = value.get(key) if isinstance(value, dict) else None
    if not isinstance(value, list):
        raise ValueError(f"problem.{name} is missing, or is not a list")
    if length is not None and len(value) != length:
        raise ValueError(f"{name} has {len(value)} entries, but needs {length}")
    return value


def _pair(value: Any, name: str) -> list[int]:
    if not (isinstance(value, list) and len(value) == 2 and all(type(x) is int and abs(x) < 2**63 for x in value)):
        raise ValueError(f"{name} must be a pair of integers")
    return value


class _Arrays:
    """Turns lists into arrays. Equal lists, which repeated layers are full of, share one."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, ...], np.ndarray] = {}

    def costs(self, row: Any, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        return self.numbers(row, name, shape, FORBIDDEN_FROM)

    def numbers(self, row: Any, name: str, shape: tuple[int, ...] | None, infinite: float = np.inf) -> np.ndarray:
        complaint = f"{name} must be a list of finite numbers, and not empty"
        if not isinstance(row, list) or not row:
            raise ValueError(complaint)
        try:
            key = (tuple(row), shape, infinite)
            if (array := self._seen.get(key)) is not None:
                return array
            array = np.array(row, float)
        except OverflowError:
            raise ValueError(f"{name} holds too large a number") from None
        except (TypeError, ValueError):
            raise ValueError(complaint) from None
        if not set(map(type, row)) <= {int, float} or not np.isfinite(array).all():
            raise ValueError(complaint)
        if array.min() < -1e300:  # sums would overflow
            raise ValueError(f"{name} holds too large a negative number")
        if shape is not None and len(row) != np.prod(shape):
            raise ValueError(f"{name} has {len(row)} entries, but needs {' x '.join(map(str, shape))}")
        self._seen[key] = array = np.where(array >= infinite, np.inf, array).reshape(shape or -1)
        return array


def write_problem(problem: Problem, path: str | os.PathLike[str], *, name: str = "autoshard") -> float:
    """Writes the problem, gzipped if ``path`` ends in ``.gz``, and returns the factor that its costs were scaled by.

    The format has whole numbers only, so fractional costs are scaled by a power of ten, and bytes are rounded up.
    It has one usage per node, so each further usage gets a node of its own after the problem's, with a strategy per
    distinct amount and an edge that allows only the right one.
    """
    problem.validate()
    scale = _scale([*problem.costs, *(edge.costs for edge in problem.edges)])
    costs = [_integers(row, scale) for row in problem.costs]
    ends = [[int(a), int(b)] for a, b, _ in problem.edges]
    matrices = [_integers(edge.costs, scale) for edge in problem.edges]
    usages, intervals = [[0] * len(row) for row in costs], [[0, 0] for _ in costs]
    for node, amounts, start, end in problem.usages:
        if start >= end:
            continue
        held, interval = np.ceil(amounts).astype(np.int64), [int(start), int(end)]
        if intervals[node] == [0, 0]:
            usages[node], intervals[node] = held.tolist(), interval
            continue
        distinct = np.unique(held)
        ends.append([int(node), len(costs)])
        matrices.append(np.where(held[:, None] == distinct, 0, FORBIDDEN_WRITTEN).ravel().tolist())
        costs.append([0] * len(distinct))
        usages.append(distinct.tolist())
        intervals.append(interval)
    body: dict[str, Any] = {
        "name": name,
        "nodes": {"intervals": intervals, "costs": costs, "usages": usages},
        "edges": {"nodes": ends, "costs": matrices},
    }
    if problem.limit is not None and problem.limit < np.inf:
        body["usage_limit"] = int(problem.limit)
    text = json.dumps({"problem": body}, separators=(",", ":")).encode()
    pathlib.Path(path).write_bytes(gzip.compress(text, 6, mtime=0) if str(path).endswith(".gz") else text)
    return scale


def _scale(arrays: list[np.ndarray]) -> float:
    finite = [array[np.isfinite(array)] for array in {id(array): array for array in arrays}.values()]
    largest = max((float(abs(values).max(initial=0)) for values in finite), default=0.0)
    if largest < FORBIDDEN_FROM and all((values % 1 == 0).all() for values in finite):
        return 1.0
    return float(10 ** np.floor(np.log10(LARGEST_WRITTEN / largest)))


def _integers(costs: np.ndarray, scale: float) -> list[int]:
    return np.minimum(np.rint(np.asarray(costs, float) * scale), FORBIDDEN_WRITTEN).astype(np.int64).ravel().tolist()

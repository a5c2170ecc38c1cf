"""Reads the time, traffic and memory of a step off one device's program."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from autoshard.hardware import Target
from autoshard.ir import Block, Op, attributes
from autoshard.ir.queries import COLLECTIVES, runs
from autoshard.ops import record_of
from autoshard.ops.dot import is_rounded
from autoshard.ops.kernel import collectives_in
from autoshard.search.costs import Price
from autoshard.search.liveness import Liveness
from autoshard.search.space import Space

#: XLA packs temporaries into one block, with gaps between them, and adds small copies of its own.
_PACKING = 1.07
_JOINED_ALONG = {"all_gather": "all_gather_dim", "reduce_scatter": "scatter_dimension", "all_to_all": "split_dimension"}


class Transfer(NamedTuple):
    """A collective that runs ``times`` a step, among ``spans[i]`` devices along each mesh axis."""

    op: Op
    spans: tuple[int, ...]
    size: float
    times: float
    seconds: float
    sent: float


@dataclasses.dataclass
class Tally:
    """A loop whose length depends on data counts once, and a conditional as the mean of its branches."""

    compute_seconds: float
    transfers: list[Transfer]
    memory: np.ndarray  # the bytes held during each op

    @property
    def seconds(self) -> float:
        return self.compute_seconds + sum(transfer.seconds for transfer in self.transfers)

    @property
    def peak(self) -> float:
        return float(self.memory.max())


def tally(main: Block, space: Space) -> Tally:
    costs, target = space.costs, space.costs.target
    live = Liveness(main, space.boundary.donated, target)
    total = Tally(0.0, [], _memory_over_time(live, target) + _scratch(live, target))
    narrowed = _narrowed_gathers(main) if target.narrows_gathers else set()

    @functools.cache
    def price(kind: str, groups: str) -> tuple[tuple[int, ...], Price]:
        spans = spans_of(attributes.rows(groups), costs.shape)
        return spans, costs.collective(kind, spans)

    def add_transfer(op: Op, times: float) -> None:
        spans, rate = price(op.name, op.attrs.get("replica_groups") or op.attrs["source_target_pairs"])
        size = max(sum(v.type.nbytes for v in values) for values in (op.operands, op.results))
        size /= 2 if op in narrowed else 1
        seconds, sent = times * rate.seconds(size), times * size * rate.sent_per_byte
        total.transfers += [Transfer(op, spans, size, times, seconds, sent)] if max(spans) > 1 else []

    for op, times in runs(main):
        if op.name in COLLECTIVES:
            add_transfer(op, times)
            continue
        total.compute_seconds += times * costs.op_seconds(op)
        for inner, repeats in collectives_in(block) if (block := record_of(op).inside(op)) else ():
            add_transfer(inner, times * repeats)
    return total


def _narrowed_gathers(main: Block) -> set[Op]:
    """The gathers of float32 that nothing reads but matmuls which round it anyway."""
    exact = {*main.results, *(value for op in main.walk() for region in op.regions for value in region.results)}
    for op in reversed(list(main.walk())):
        is_view = op.name in ("reshape", "transpose") and op.result not in exact
        if not is_view and not (record_of(op).is_matmul and is_rounded(op)):
            exact.update(op.operands)
    gathers = [op for op in main.walk() if op.name == "all_gather" and op.results[0].type.dtype == "f32"]
    return {op for op in gathers if exact.isdisjoint(op.results)}


def _memory_over_time(live: Liveness, target: Target) -> np.ndarray:
    changes, held = np.zeros(live.length + 1), functools.cache(target.bytes_held)
    sizes = np.array([held(value.type) * (_PACKING if value.op else 1) for value in live.buffers])
    starts, ends = np.array(list(live.buffers.values()), int).reshape(-1, 2).T
    np.add.at(changes, starts, sizes)
    np.add.at(changes, ends, -sizes)
    for value, count, span in live.waiting():
        changes[list(span)] += np.array([1, -1]) * count * held(value.type)
    return changes.cumsum()[:-1] + sum(held(value.type) for value in live.outputs)


def _scratch(live: Liveness, target: Target) -> np.ndarray:
    """The largest short-lived copy that XLA adds at each time, or the temporaries inside an op.

    A collective works on contiguous blocks, so along any but the outermost dimension it needs a transposed copy.
    """
    scratch = np.zeros(live.length)
    for op, (start, stop) in live.span.items():
        record = record_of(op)
        if record.is_opaque and (block := record.inside(op)):
            inner = Liveness(block, range(len(block.results)), target)
            size = _memory_over_time(inner, target).max() - sum(target.bytes_held(v.type) for v in block.args)
        elif record.is_widened and op.operands:
            type = max([value.type for value in op.operands + op.results], key=lambda type: type.size)
            size = 0.0
            along = attributes.integer(op.attrs[_JOINED_ALONG[op.name]]) if op.name in _JOINED_ALONG else 0
            if math.prod(type.shape[:along]) > 1:
                size = type.nbytes
                stop = max(stop, min([live.span[reader][0] for reader in live.readers[op.results[0]]], default=0))
            if target.widens_halves and type.is_float and type.itemsize < 4:
                size += 4 * type.size - type.nbytes
        else:
            continue
        np.maximum(scratch[start:stop], size, out=scratch[start:stop])
    return scratch


def spans_of(rows: np.ndarray, shape: tuple[int, ...]) -> tuple[int, ...]:
    """How many places along each mesh axis the devices in one row take, at most."""
    places = np.sort(np.unravel_index(rows, shape), axis=-1)
    return tuple((1 + (np.diff(places, axis=-1) != 0).sum(-1).max(-1, initial=0)).tolist())

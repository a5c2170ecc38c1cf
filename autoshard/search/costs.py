"""The cost model: seconds for an op on one device, and for a collective.

An op takes the larger of its arithmetic and its memory traffic, as its record counts them. Nothing overlaps.
Measured hardware refines this with the optional terms of ``Hardware``.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autoshard.hardware import collective_key
from autoshard.ir import Op
from autoshard.layout import Axes
from autoshard.mesh import DeviceMesh, links, target_of
from autoshard.ops import Work
from autoshard.ops.table import work_of


class Price(NamedTuple):
    """A collective's cost. Its size is the larger of its operand and its result, on one device."""

    latency: float
    seconds_per_byte: float
    sent_per_byte: float

    def seconds(self, size: float) -> float:
        return self.latency + size * self.seconds_per_byte


class CostModel:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.shape = mesh.shape
        self.target = target_of(mesh)
        self.links = links(mesh)
        self._hardware = mesh.hardware
        self.memory_bandwidth = mesh.hardware.memory_bandwidth
        self._flops_of = functools.cache(mesh.hardware._flops_of)
        #: Seconds per byte held: too little to outweigh a real cost, and enough to prefer the leaner of two equals.
        self.nudge = 1e-4 / min(max(rate for rate, _ in self.links), 1e15)

    def op_seconds(self, op: Op) -> float:
        return self.seconds(work_of(op, self.target))

    def seconds(self, works: Iterable[Work]) -> float:
        return sum([self._seconds(work) for work in works])

    def _seconds(self, work: Work) -> float:
        factor = self._hardware.op_factors.get(work.name)
        if work.is_free and factor is None:
            return 0.0
        seconds = work.moved / self.memory_bandwidth
        if work.flops:
            arithmetic, rate = work.flops / self._flops_of(work.dtype), self._hardware.matmul_bandwidth
            seconds = arithmetic + work.moved / rate if rate else max(arithmetic, seconds)
        elif work.reduced and (rate := self._hardware.read_bandwidth):
            seconds += work.reduced / rate
        return seconds if factor is None else seconds * factor

    def collective(self, kind: str, spans: Sequence[int]) -> Price:
        """The price of a collective among ``spans[i]`` devices along each mesh axis."""
        price = on_rings(kind, spans, self.links)
        if not (factors := self._hardware.collective_factors):
            return price
        axes = [axis for axis, span in enumerate(spans) if span > 1]
        delay, transfer = factors.get(collective_key(kind, axes)) or factors.get(collective_key(kind), (1.0, 1.0))
        return Price(price.latency * delay, price.seconds_per_byte * transfer, price.sent_per_byte)

    def over(self, kind: str, mesh_axes: Axes) -> Price:
        """The price of a collective over whole mesh axes."""
        return self.collective(kind, [size if axis in mesh_axes else 1 for axis, size in enumerate(self.shape)])


def on_rings(kind: str, spans: Sequence[int], axis_links: Sequence[tuple[float, float]]) -> Price:
    """One ring per axis, fastest link first. ``axis_links`` holds each axis's bandwidth and latency."""
    crossed = [(*axis_links[axis], span) for axis, span in enumerate(spans) if span > 1]
    crossed = sorted(crossed, key=lambda link: link[0])[::-1]  # of equal links, the minor axis's goes first
    if not crossed:
        return Price(0.0, 0.0, 0.0)
    if kind in ("collective_permute", "collective_broadcast"):
        return Price(max(delay for _, delay, _ in crossed), 1 / crossed[-1][0], 1.0)
    latency = seconds = sent = 0.0
    share = 2.0 if kind == "all_reduce" else 1.0
    for rate, delay, span in crossed:
        moved = share * (span - 1) / span
        latency, seconds, sent = latency + delay, seconds + moved / rate, sent + moved
        share /= 1 if kind == "all_to_all" else span
    return Price(latency, seconds, sent)

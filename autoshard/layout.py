"""The mesh as the search sees it, and the layouts of tensors on it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autoshard.errors import AutoshardError
from autoshard.ir import Type

#: Strategies grow exponentially with the number of axes, so beyond this many, neighbours are searched as one.
#: If pins keep them apart, each axis is tried in only a few places.
MAX_AXES = 3
MAX_PINNED_AXES = 8
#: Each collective lists every device.
MAX_PLANNED_DEVICES = 2**24

Axes = tuple[int, ...]
#: For each axis, the factors or dimensions that it may split.
Offers = tuple[tuple[int, ...], ...]


class Layout(NamedTuple):
    """The axes that split each dimension, major first. Along a ``partial`` axis, devices hold terms of a sum."""

    dims: tuple[Axes, ...]
    partial: Axes = ()

    @staticmethod
    def replicated(rank: int) -> Layout:
        return Layout(((),) * rank)

    def with_dim(self, dim: int, axes: Axes) -> Layout:
        return Layout((*self.dims[:dim], axes, *self.dims[dim + 1 :]), self.partial)


class Pin(NamedTuple):
    """What a user asks of a layout: the mesh axes on each dimension, and the dimensions that may take more."""

    dims: tuple[Axes, ...]
    open: frozenset[int] = frozenset()


class Grid:
    """The axes that layouts are made of. Each stands for one or more neighbouring mesh axes of ``shape``."""

    def __init__(self, shape: Sequence[int], members: Sequence[Axes], pinned: Iterable[Axes] = ()) -> None:
        self.shape = tuple(shape)
        self.members = tuple(members)
        self.axes: Axes = tuple(range(len(members)))
        self.sizes = tuple(math.prod(shape[m] for m in group) for group in members)
        self.device_count = math.prod(shape)
        self.size = functools.cache(self._size)
        # Several axes go on one dimension in mesh order, or in an order that the user asked for.
        self._orders = set(subsets(self.axes))
        for axes in map(self.from_mesh_axes, pinned):
            self._orders.update(subsets(axes))

    @classmethod
    def for_search(cls, shape: Sequence[int], bandwidth: Sequence[float], pins: Iterable[Pin]) -> Grid:
        """Drops axes of size one, and joins the neighbours with the most similar links that no pin tells apart."""
        if (count := math.prod(shape)) > MAX_PLANNED_DEVICES:
            raise AutoshardError(f"the mesh has {count:,} devices, and a plan may have up to {MAX_PLANNED_DEVICES:,}.")
        pinned = {tuple(a for a in axes if shape[a] > 1) for pin in pins for axes in pin.dims}
        members: list[Axes] = [(axis,) for axis, size in enumerate(shape) if size > 1]

        def joinable(i: int) -> bool:
            both = members[i] + members[i + 1]
            runs = [[axes[k : k + len(both)] for k in range(len(axes))] for axes in pinned if set(axes) & set(both)]
            return all(both in run for run in runs)

        def unlikeness(i: int) -> tuple[float, int]:
            both = members[i] + members[i + 1]
            rates = [min(bandwidth[a], 1e30) for a in both]
            return max(rates) / min(rates), math.prod(shape[a] for a in both)

        while len(members) > MAX_AXES and (places := list(filter(joinable, range(len(members) - 1)))):
            i = min(places, key=unlikeness)
            members[i : i + 2] = [members[i] + members[i + 1]]
        if len(members) > MAX_PINNED_AXES:
            raise AutoshardError(
                f"the pins and constraints tell {len(members)} mesh axes apart, and the limit is {MAX_PINNED_AXES}. "
                "Merge some axes of the mesh, or pin neighbouring axes together."
            )
        return cls(shape, members, pinned)

    @property
    def is_large(self) -> bool:
        return len(self.axes) > MAX_AXES

    def _size(self, axes: Axes) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def mesh_axes(self, axes: Axes) -> Axes:
        return tuple(member for axis in axes for member in self.members[axis])

    def from_mesh_axes(self, mesh_axes: Axes) -> Axes:
        return tuple(axis for m in mesh_axes for axis, group in enumerate(self.members) if group[0] == m)

    def stride(self, axis: int) -> int:
        """The difference between the ids of neighbouring devices along ``axis``."""
        return math.prod(self.shape[self.members[axis][-1] + 1 :])

    def groups(self, axes: Axes) -> np.ndarray:
        """Device ids, with a row for each group that ``axes`` span, in the order of their shards."""
        others = [axis for axis in self.axes if axis not in axes]
        ids = np.arange(self.device_count).reshape(self.sizes)
        return ids.transpose([*others, *axes]).reshape(-1, self.size(axes))

    def local(self, type: Type, layout: Layout) -> Type:
        """The type of one device's shard."""
        return Type(tuple([n // self.size(axes) for n, axes in zip(type.shape, layout.dims)]), type.dtype)

    def spreads(
        self, sizes: Sequence[int], any_order: bool = False, offers: Offers | None = None
    ) -> Iterator[tuple[Axes, ...]]:
        """Every way to give each axis to one of ``sizes`` that it divides, or to none. The first gives none away."""
        everywhere = [[i for i, size in enumerate(sizes) if size != 1]] * len(self.axes)
        for owners in itertools.product(*([None, *own] for own in offers or everywhere)):
            shares = [tuple(a for a in self.axes if owners[a] == i) for i in range(len(sizes))]
            if all(size % self.size(share) == 0 for size, share in zip(sizes, shares)):
                orders = [[p for p in itertools.permutations(s) if any_order or p in self._orders] for s in shares]
                yield from itertools.product(*orders)

    def layouts(
        self, shape: Sequence[int], partial: bool = False, any_order: bool = False, offers: Offers | None = None
    ) -> list[Layout]:
        """Every layout of a tensor, replicated first."""
        sizes = [size or 1 for size in shape]
        return [
            Layout(dims, pending)
            for dims in self.spreads(sizes, any_order, offers)
            for pending in (self.carriers(Layout(dims)) if partial else [()])
        ]

    def unused(self, layout: Layout) -> Axes:
        """The axes along which devices hold the same data."""
        used = {axis for axes in layout.dims for axis in axes}.union(layout.partial)
        return tuple(axis for axis in self.axes if axis not in used)

    def carriers(self, layout: Layout) -> list[Axes]:
        """The sets of axes along which it could hold terms instead of replicas. On a large grid, none or all."""
        unused = self.unused(layout)
        return list(dict.fromkeys([(), unused])) if self.is_large else subsets(unused)

    def obeys(self, layout: Layout, pin: Pin) -> bool:
        wanted = map(self.from_mesh_axes, pin.dims)
        return all(
            (axes[: len(asked)] if dim in pin.open else axes) == asked
            for dim, (axes, asked) in enumerate(zip(layout.dims, wanted))
        )


def subsets(axes: Axes) -> list[Axes]:
    return [subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count)]

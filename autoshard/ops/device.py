"""A builder for one device's program: its place on the mesh, and its collectives."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from autoshard.hardware.target import UNNAMED, Target
from autoshard.ir import Block, Builder, Type, Value, attributes
from autoshard.ir.builder import combiner
from autoshard.layout import Axes, Grid, Layout

INDEX = Type((), "i32")
#: On a TPU, callbacks talk to the host over channels too, whose numbers have 16 bits.
_FIRST_CHANNEL = 2**16


@functools.lru_cache(maxsize=256)
def _groups_text(shape: tuple[int, ...], members: tuple[Axes, ...], axes: Axes) -> str:
    return attributes.matrix(Grid(shape, members).groups(axes))


class DeviceBuilder(Builder):
    """Builds one block. A program's builders share its ``target``, ``channels``, and the ``spreads`` of paired ops."""

    def __init__(self, grid: Grid, outer: DeviceBuilder | None = None, target: Target = UNNAMED) -> None:
        super().__init__()
        self.grid, self.is_nested = grid, outer is not None
        self.target: Target = outer.target if outer else target
        self.channels: Iterator[int] = outer.channels if outer else itertools.count(_FIRST_CHANNEL)
        self.spreads: dict[Hashable, set[tuple[Axes, ...]]] = outer.spreads if outer else collections.defaultdict(set)
        self._offsets: dict[tuple[Axes, int], Value] = {}

    def nested(self) -> DeviceBuilder:
        """A builder for a region of the next op."""
        inner = DeviceBuilder(self.grid, self)
        inner.location = self.location
        return inner

    def offset(self, axes: Axes, step: int = 1) -> Value:
        """``step`` times this device's place among those that ``axes`` span."""
        if (axes, step) not in self._offsets:
            type = INDEX if step * self.grid.size(axes) < 2**31 else INDEX.with_dtype("i64")
            if step != 1:
                place = self.elementwise("multiply", self.convert(self.offset(axes), type.dtype), self.full(step, type))
            elif len(axes) > 1:
                major = self.offset(axes[:-1], self.grid.sizes[axes[-1]])
                place = self.elementwise("add", major, self.offset(axes[-1:]))
            else:
                device = self.convert(self.value("partition_id", [], Type((), "ui32")), type.dtype)
                place = self.elementwise("divide", device, self.full(self.grid.stride(axes[0]), type))
                place = self.elementwise("remainder", place, self.full(self.grid.sizes[axes[0]], type))
            self._offsets[axes, step] = place
        return self._offsets[axes, step]

    def only_where(self, test: Value, x: Value) -> Value:
        """Zero elsewhere. The CPU would select 16-bit floats as float32, and change their NaNs."""
        bits = self.bits(x) if x.type.itemsize == 2 else x
        return self.bitcast(self.elementwise("select", test, bits, self.full(0, bits.type)), x.type)

    def channel(self) -> str:
        return f"#stablehlo.channel_handle<handle = {next(self.channels)}, type = 1>"

    def all_reduce(self, x: Value, axes: Axes, region: Block | None = None) -> Value:
        return self._collective("all_reduce", x, x.shape, axes, [region or combiner("add", x.type.dtype)])

    def all_gather(self, x: Value, axes: Axes, dim: int) -> Value:
        shape = _resized(x.shape, dim, x.shape[dim] * self.grid.size(axes))
        return self._collective("all_gather", x, shape, axes, all_gather_dim=dim)

    def reduce_scatter(self, x: Value, axes: Axes, dim: int) -> Value:
        shape = _resized(x.shape, dim, x.shape[dim] // self.grid.size(axes))
        return self._collective(
            "reduce_scatter", x, shape, axes, [combiner("add", x.type.dtype)], scatter_dimension=dim
        )

    def all_to_all(self, x: Value, axes: Axes, split: int, joined: int) -> Value:
        count = self.grid.size(axes)
        shape = _resized(_resized(x.shape, split, x.shape[split] // count), joined, x.shape[joined] * count)
        numbers = {"split_dimension": split, "concat_dimension": joined, "split_count": count}
        return self._collective("all_to_all", x, shape, axes, (), **numbers)

    def permute(self, x: Value, sources: np.ndarray, targets: np.ndarray) -> Value:
        """Sends each source's ``x`` to its target. A device that is no target gets zeros."""
        pairs = attributes.matrix(zip(sources.ravel(), targets.ravel()))
        return self.value("collective_permute", [x], x.type, source_target_pairs=pairs, channel_handle=self.channel())

    def cut(self, x: Value, dims: Sequence[Axes]) -> Value:
        """This device's share of ``x``, split further by the axes in ``dims``."""
        if not any(dims):
            return x
        shape = self.grid.local(x.type, Layout(tuple(dims))).shape
        return self.dynamic_slice(x, self._starts(dims, shape), shape)

    def mask(self, x: Value, axes: Axes) -> Value:
        """Turns replicas into terms of a sum: the first device keeps ``x``."""
        is_first = self.compare("EQ", self.offset(axes), self.full(0, INDEX))
        return self.only_where(is_first, x)

    def embed(self, x: Value, axes: Axes, dim: int) -> Value:
        """Turns shards into terms of a sum: each device has its own in place, and zeros elsewhere."""
        starts = self._starts([axes if d == dim else () for d in range(x.type.rank)], x.shape)
        empty = self.full(0, x.type.with_shape(_resized(x.shape, dim, x.shape[dim] * self.grid.size(axes))))
        return self.value("dynamic_update_slice", [empty, x, *starts], empty.type)

    def _starts(self, dims: Sequence[Axes], shard: Sequence[int]) -> list[Value]:
        offsets = [self.offset(axes, size) if axes else self.full(0, INDEX) for axes, size in zip(dims, shard)]
        widest = max(v.type.dtype for v in offsets)
        return [self.convert(v, widest) for v in offsets]

    def _collective(
        self, kind: str, x: Value, shape: Sequence[int], axes: Axes, regions: Sequence[Block] = (), **numbers: int
    ) -> Value:
        attrs = {name: attributes.i64(number) for name, number in numbers.items()}
        attrs |= {
            "replica_groups": _groups_text(self.grid.shape, self.grid.members, axes),
            "channel_handle": self.channel(),
        }
        if kind != "all_to_all":
            attrs["use_global_device_ids"] = "unit"
        return self.add(kind, [x], [x.type.with_shape(shape)], attrs, regions)[0]


def _resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])

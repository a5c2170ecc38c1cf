"""Writes one step of a reshard."""

from __future__ import annotations

import numpy as np

from autoshard.ir import Type, Value
from autoshard.layout import Axes, Grid, Layout
from autoshard.ops.device import DeviceBuilder
from autoshard.search.routes import Step


def take_step_on_bits(b: DeviceBuilder, x: Value, step: Step) -> Value:
    """For terms of which all but one are zero bits. Adding them as floats would change NaNs, -0.0 and subnormals."""
    bits = b.bits(x)
    if x.type.itemsize != 2 or not b.target.widens_shorts or step.kind not in ("all_reduce", "reduce_scatter"):
        moved = take_step(b, bits, step)
        return b.bitcast(moved, x.type.with_shape(moved.shape))
    moved = take_step(b, b.bitcast(bits, Type((*x.shape, 2), "ui8")), step)
    return b.bitcast(moved, x.type.with_shape(moved.shape[:-1]))


def take_step(b: DeviceBuilder, x: Value, step: Step) -> Value:
    kind, axes, before, after = step
    shrunk = next((d for d, (old, new) in enumerate(zip(before.dims, after.dims)) if len(old) < len(new)), -1)
    grown = next((d for d, (old, new) in enumerate(zip(before.dims, after.dims)) if len(old) > len(new)), -1)
    match kind:
        case "slice":
            return b.cut(x, [axes if d == shrunk else () for d in range(x.type.rank)])
        case "mask":
            return b.mask(x, axes)
        case "embed":
            return b.embed(x, axes, grown)
        case "all_reduce":
            return b.all_reduce(x, axes)
        case "all_gather":
            return b.all_gather(x, axes, grown)
        case "reduce_scatter":
            return b.reduce_scatter(x, axes, shrunk)
        case "all_to_all":
            return b.all_to_all(x, axes, shrunk, grown)
    return b.permute(x, _holders(b.grid, before, axes), _holders(b.grid, after, axes))


def _holders(grid: Grid, layout: Layout, moved: Axes) -> np.ndarray:
    """Device ids in the order of the shards that they hold, with axes that do not move outermost."""
    split = [axis for axes in layout.dims for axis in axes if axis in moved]
    return grid.groups((*split, *(axis for axis in moved if axis not in split)))

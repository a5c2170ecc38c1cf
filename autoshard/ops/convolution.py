"""Convolutions. A spatial dimension is split where input and output line up, and shards borrow their edges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from autoshard.hardware import Target
from autoshard.ir import Block, Op, Type, Value, attributes
from autoshard.layout import Axes, Grid
from autoshard.ops.device import INDEX, DeviceBuilder
from autoshard.ops.dot import Matmul
from autoshard.ops.record import Dims, Exchange, Work, resized
from autoshard.ops.rules import Rule, Strategy, can_be_partial


class Halo(NamedTuple):
    """The elements that a shard borrows from each neighbour, and the padding of the convolution that it then runs."""

    before: int
    after: int
    padding: tuple[int, int]


class Trim(NamedTuple):
    """The borrowed elements that a shard drops again, and the padding of the convolution that it then runs."""

    before: int
    after: int
    padding: tuple[int, int]


class Window(NamedTuple):
    """One spatial dimension of a convolution."""

    input: int
    kernel: int
    output: int
    stride: int
    padding: tuple[int, int]
    input_dilation: int
    kernel_dilation: int
    reversed: bool

    @property
    def splits_output(self) -> bool:
        """Whether equal shares of the input and the output line up."""
        return self.input * self.input_dilation == self.output * self.stride

    @property
    def splits_kernel(self) -> bool:
        """Whether equal shares of the input and the kernel line up instead, as in the gradient of a kernel."""
        lined_up = self.input * self.input_dilation == self.kernel * self.kernel_dilation
        return lined_up and not self.reversed and (not self.splits_output or self.kernel > self.output)

    def halo(self, parts: int) -> Halo | None:
        """What each of ``parts`` shards needs, or None if that reaches past its nearest neighbours."""
        share = self.input // parts
        kernel, output = (
            (self.kernel // parts, self.output) if self.splits_kernel else (self.kernel, self.output // parts)
        )
        low = self.padding[0]
        reach = (output - 1) * self.stride + (kernel - 1) * self.kernel_dilation + 1 - low
        before = max(0, low // self.input_dilation)
        after = max(0, (reach - 1) // self.input_dilation + 1 - share)
        if max(before, after) > share:
            return None
        high = reach - (share + after - 1) * self.input_dilation - 1
        return Halo(before, after, (low - before * self.input_dilation, high))


def windows(conv: Op) -> list[Window]:
    dims = attributes.conv_dimensions(conv.attrs["dimension_numbers"])
    count = len(dims.lhs) - 2

    def numbers(name: str, default: tuple[int, ...]) -> tuple[int, ...]:
        return attributes.ints(conv.attrs[name]) if name in conv.attrs and count else default

    tensors = zip((*conv.operands, conv.result), dims)
    inputs, kernels, outputs = ([value.shape[d] for d in order[2:]] for value, order in tensors)
    padding = numbers("padding", (0,) * 2 * count)
    reversal = "true" in conv.attrs.get("window_reversal", "")
    strides, lhs, rhs = (numbers(name, (1,) * count) for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    return [
        Window(
            inputs[i],
            kernels[i],
            outputs[i],
            strides[i],
            (padding[2 * i], padding[2 * i + 1]),
            lhs[i],
            rhs[i],
            reversal,
        )
        for i in range(count)
    ]


class Convolution(Matmul):
    is_widened = True
    noun, later_role, weight_side = "convolution", "spatial parallel", 1

    def rule(self, op: Op) -> Rule:
        dims = attributes.conv_dimensions(op.attrs["dimension_numbers"])
        by_feature, by_batch = (attributes.integer(op.attrs[f"{kind}_group_count"]) for kind in ("feature", "batch"))
        groups = by_feature * by_batch
        group, batch, inputs, outputs = range(4)
        sizes = [
            groups,
            op.result.shape[dims.out[0]],
            op.operands[1].shape[dims.rhs[1]],
            op.result.shape[dims.out[1]] // groups,
        ]
        lhs: list[tuple[int, ...]] = [
            (group, batch) if by_batch > 1 else (batch,),
            (group, inputs) if by_feature > 1 else (inputs,),
        ]
        rhs: list[tuple[int, ...]] = [(group, outputs), (inputs,)]
        out: list[tuple[int, ...]] = [(batch,), (group, outputs)]
        summed = {inputs}
        for window in windows(op):
            factor = len(sizes)
            if window.splits_kernel:
                summed.add(factor)
            other = window.kernel if window.splits_kernel else window.output if window.splits_output else 1
            sizes.append(math.gcd(window.input, other))
            lhs.append((factor,))
            rhs.append((factor,) if window.splits_kernel else ())
            out.append(() if window.splits_kernel else (factor,))
        if not can_be_partial(op.result.type):
            sizes = [1 if f in summed else size for f, size in enumerate(sizes)]
        placed = [tuple(fs[order.index(d)] for d in range(len(order))) for fs, order in zip((lhs, rhs, out), dims)]
        return Rule(tuple(sizes), (placed[0], placed[1]), (placed[2],), frozenset(summed))

    def settle(self, op: Op, strategy: Strategy, grid: Grid) -> Strategy | None:
        return strategy if all(halo for _, _, halo in _halos(op, strategy, grid)) else None

    def dims(self, op: Op, side: int) -> Dims:
        batch, _, *spatial = attributes.conv_dimensions(op.attrs["dimension_numbers"]).lhs
        return Dims((), () if side else (batch, *spatial))

    def flops(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> float:
        outputs = operands[1].shape[attributes.conv_dimensions(op.attrs["dimension_numbers"]).rhs[0]]
        holes = math.prod(attributes.ints(op.attrs.get("lhs_dilation", "array<i64>")))
        return 2.0 * results[0].size * operands[1].size / max(outputs, 1) / holes

    def split_work(self, op: Op, strategy: Strategy, grid: Grid, target: Target) -> list[Work]:
        return super().split_work(op, strategy, grid, target) + _borrowing(op, strategy, grid)[0]

    def exchanges(self, op: Op, strategy: Strategy, grid: Grid) -> list[Exchange]:
        return _borrowing(op, strategy, grid)[1]

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        dims = attributes.conv_dimensions(op.attrs["dimension_numbers"])
        lhs, rhs = operands
        forms, tells_apart = [], _may_skip_padding(b, op)
        for dim, window in zip(dims.lhs[2:], windows(op)):
            axes = strategy.operands[0].dims[dim]
            halo = window.halo(b.grid.size(axes)) if axes else Halo(0, 0, window.padding)
            assert halo is not None
            lhs = _exchange_halos(b, lhs, dim, axes, halo.before, halo.after) if axes else lhs
            forms.append(_by_place(halo, window, b.grid.size(axes)) if tells_apart else [Trim(0, 0, halo.padding)])
        features = b.grid.size(strategy.operands[1].dims[dims.rhs[0]])
        names = ("feature_group_count", "batch_group_count")
        counts = {name: attributes.i64(max(1, attributes.integer(op.attrs[name]) // features)) for name in names}

        def convolve(b: DeviceBuilder, trims: Sequence[Trim]) -> list[Value]:
            x = lhs
            for dim, (before, after, _) in zip(dims.lhs[2:], trims):
                x = b.slice_along(x, dim, before, x.shape[dim] - after) if before or after else x
            padding = {"padding": attributes.matrix(trim.padding for trim in trims)} if trims else {}
            return resized(b, op, strategy, [x, rhs], **counts, **padding)

        first, *others = itertools.product(*forms)
        if not others:
            return convolve(b, first)
        index = b.full(0, INDEX)
        for dim, own in zip(dims.lhs[2:], forms):
            if len(own) > 1:
                index = b.elementwise("multiply", index, b.full(len(own), INDEX))
                index = b.elementwise("add", index, _place(b, strategy.operands[0].dims[dim]))
        branches = [Block([], (inner := b.nested()).ops, convolve(inner, trims)) for trims in (first, *others)]
        return b.add("case", [index], [branches[0].results[0].type], regions=branches)


def _may_skip_padding(b: DeviceBuilder, conv: Op) -> bool:
    """The CPU's fast convolutions multiply by padding. In a loop or a branch, XLA uses them only for some layouts."""
    type, sides = conv.result.type, windows(conv)
    if not b.target.skips_padding or not (type.is_float or type.is_complex):
        return False
    is_plain = len(sides) <= 3 and not any(side.reversed or side.input_dilation > 1 for side in sides)
    is_wide = type.dtype in ("f64", "complex<f64>")
    return b.is_nested or is_wide or not is_plain or attributes.integer(conv.attrs["batch_group_count"]) > 1


def _by_place(halo: Halo, window: Window, parts: int) -> list[Trim]:
    """For the first shard, any in the middle, and the last. Those at the ends drop the zeros that they received, and
    pad instead, since an infinite weight times zero is NaN."""
    (low, high), gap = halo.padding, window.input_dilation
    middle = Trim(0, 0, halo.padding)
    if not halo.before and not halo.after:
        return [middle]
    first, last = (
        Trim(halo.before, 0, (low + halo.before * gap, high)),
        Trim(0, halo.after, (low, high + halo.after * gap)),
    )
    return [first, middle, last] if parts > 2 else [first, last]


def _place(b: DeviceBuilder, axes: Axes) -> Value:
    """Which of ``_by_place``'s forms is this device's."""
    offset, parts = b.offset(axes), b.grid.size(axes)
    if parts == 2:
        return offset
    is_later = b.elementwise("minimum", offset, b.full(1, INDEX))
    return b.elementwise("add", is_later, b.elementwise("divide", offset, b.full(parts - 1, INDEX)))


def _halos(conv: Op, strategy: Strategy, grid: Grid) -> list[tuple[int, Axes, Halo | None]]:
    """Each spatial dimension of the input that is split, with its axes and its halo."""
    spatial = zip(attributes.conv_dimensions(conv.attrs["dimension_numbers"]).lhs[2:], windows(conv))
    split = strategy.operands[0].dims
    return [(dim, split[dim], window.halo(grid.size(split[dim]))) for dim, window in spatial if split[dim]]


def _borrowing(conv: Op, strategy: Strategy, grid: Grid) -> tuple[list[Work], list[Exchange]]:
    """The input is copied with its halos, one dimension after another."""
    shard = grid.local(conv.operands[0].type, strategy.operands[0])
    size, copies, exchanges = shard.nbytes, [], []
    for dim, axes, halo in _halos(conv, strategy, grid):
        if halo and (widths := [width / shard.shape[dim] for width in (halo.before, halo.after) if width]):
            exchanges += [Exchange("collective_permute", axes, size * width) for width in widths]
            size *= 1 + sum(widths)
            copies.append(Work("concatenate", size))
    return copies, exchanges


def _exchange_halos(b: DeviceBuilder, x: Value, dim: int, axes: Axes, before: int, after: int) -> Value:
    """The devices at either end receive zeros, which is the padding that they need."""
    line, size = b.grid.groups(axes), x.shape[dim]
    left = [b.permute(b.slice_along(x, dim, size - before, size), line[:, :-1], line[:, 1:])] if before else []
    right = [b.permute(b.slice_along(x, dim, 0, after), line[:, 1:], line[:, :-1])] if after else []
    return b.concatenate([*left, x, *right], dim)


RECORDS = {"convolution": Convolution()}

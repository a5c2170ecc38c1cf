"""Reductions: over whole dimensions, over windows, and cumulative."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from autoshard.ir import Op, Type, Value, attributes
from autoshard.ir.bounds import extremes
from autoshard.ir.builder import combiner_name
from autoshard.ir.queries import ELEMENTWISE, splat
from autoshard.layout import Axes, Grid
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import Exchange, Record, Work, resized
from autoshard.ops.rules import Rule, Strategy

_IDEMPOTENT = ("maximum", "minimum", "and", "or")


class _Reader(Record):
    """An op that reads far more than it writes."""

    is_widened = True

    def traffic(self, name: str, operands: Sequence[Type], results: Sequence[Type], flops: float) -> Work:
        return Work(name, sum(type.nbytes for type in results), reduced=sum(type.nbytes for type in operands))


class Reduce(_Reader):
    asks_shardy = fuses_operands = True

    def key(self, op: Op) -> Hashable:
        return op.signature(), self.sums(op), _picks(op)

    def sums(self, op: Op) -> bool:
        return combiner_name(op.regions[0]) == "add" and splat(op.operands[-1]) == 0

    def combines(self, op: Op) -> bool:
        """Each device applies the initial value, which is harmless for these, and for a selection such as argmax."""
        return (combiner_name(op.regions[0]) in _IDEMPOTENT or _picks(op)) and not op.results[0].type.is_complex

    def whole_dims(self, op: Op) -> Iterable[int]:
        """A selection may prefer the first of equals, so a device has to hold one run of the elements."""
        reduced = [d for d in sorted(attributes.ints(op.attrs["dimensions"])) if op.operands[0].shape[d] > 1]
        return reduced[1:] if _picks(op) else ()

    def linear_in(self, op: Op) -> list[tuple[int, ...]]:
        return [(0,)] if self.sums(op) else []

    def exchanges(self, op: Op, strategy: Strategy, grid: Grid) -> list[Exchange]:
        if not (axes := _combined_axes(op, strategy)):
            return []
        kind, copies = ("all_reduce", 1) if _all_reduces(op) else ("all_gather", grid.size(axes))
        return [Exchange(kind, axes, type.nbytes * copies) for type in strategy.shards(op, grid)[1]]

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        results = resized(b, op, strategy, operands)
        if not (axes := _combined_axes(op, strategy)):
            return results
        initial = operands[len(results) :]
        if _all_reduces(op):  # XLA drops the initial value where a shard has one element
            total = b.all_reduce(results[0], axes, op.regions[0].clone({}))
            start = b.broadcast(initial[0], total.shape)
            return [total if starts_from_identity(op) else b.elementwise(op.regions[0].ops[0].name, start, total)]
        stacks = [b.all_gather(b.reshape(v, (1, *v.shape)), axes, 0) for v in results]
        attrs = {"dimensions": attributes.array([0])}
        return b.add("reduce", stacks + initial, [v.type for v in results], attrs, [op.regions[0].clone({})])


def _combined_axes(reduce: Op, strategy: Strategy) -> Axes:
    """The axes over which a reduction that is not a sum has to combine its results, in the order of the shards."""
    dims = (strategy.operands[0].dims[dim] for dim in sorted(attributes.ints(reduce.attrs["dimensions"])))
    return tuple(axis for axes in dims for axis in axes if axis not in strategy.results[0].partial)


def starts_from_identity(op: Op) -> bool:
    """Whether it does not matter how often a reduction, or a pooling, applies its initial value."""
    start = op.operands[len(op.results)]
    lowest, highest = extremes(start.type)
    ones = -1 if lowest < 0 else highest
    identities = {"add": 0, "or": 0, "xor": 0, "multiply": 1, "and": ones, "maximum": lowest, "minimum": highest}
    name = combiner_name(op.regions[0])
    return splat(start) == identities[name] if name in identities else _picks(op)


def _picks(op: Op) -> bool:
    """Whether it keeps one of two elements by comparing them, and starts from one at an end of their range."""
    region, start = op.regions[0], op.operands[len(op.results)]
    return (
        all(v.op is not None and v.op.name == "select" for v in region.results)
        and all(inner.name in ("compare", "select", "and", "or") for inner in region.ops)
        and not region.captures()
        and splat(start) in extremes(start.type)
    )


def _all_reduces(reduce: Op) -> bool:
    """Whether an all-reduce can combine the results. If not, they are gathered and reduced again.

    It takes no tuple of values and no bitwise op, and its maximum can lose a NaN.
    """
    name, type = combiner_name(reduce.regions[0]), reduce.results[0].type
    if type.dtype == "i1":
        return name in ("and", "or")
    return name in ("maximum", "minimum") and not type.is_float and type.itemsize >= 1


class Pool(_Reader):
    def rule(self, op: Op) -> Rule:
        return _by_windows(op, op.results[0].shape)


class PoolGradient(Record):
    def rule(self, op: Op) -> Rule:
        return _by_windows(op, op.operands[1].shape)


def _by_windows(op: Op, counts: Sequence[int]) -> Rule:
    """A dimension is split where its windows tile it, and do not overlap."""
    shape = op.operands[0].shape

    def numbers(name: str, default: int = 1, each: int = 1) -> tuple[int, ...]:
        return attributes.ints(op.attrs[name]) if name in op.attrs and shape else (default,) * each * len(shape)

    padding = numbers("padding", 0, each=2)
    reaches = [(n - 1) * gap + 1 for n, gap in zip(numbers("window_dimensions"), numbers("window_dilations"))]
    plain = [sides == (0, 0, 1) for sides in zip(padding[::2], padding[1::2], numbers("base_dilations"))]
    dims = zip(shape, counts, numbers("window_strides"), reaches, plain)
    sizes = [n if is_plain and reach <= step and n * step == size else 1 for size, n, step, reach, is_plain in dims]
    return Rule.by_dimension(op, sizes)


class Scan(Record):
    """A cumulative sum and its like, as JAX writes them for GPUs: one input, one carry and an elementwise body."""

    def rule(self, op: Op) -> Rule | None:
        if (len(op.operands), len(op.results)) != (2, 2) or any(o.name not in ELEMENTWISE for o in op.regions[0].ops):
            return None
        along, shape = attributes.integer(op.attrs["dimension"]), op.operands[0].shape
        dims = tuple((d,) for d in range(len(shape)))
        both = (dims, dims[:along] + dims[along + 1 :])
        return Rule(tuple(1 if d == along else n or 1 for d, n in enumerate(shape)), both, both)

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        """The body works on whole slices, which shrink with the carry."""
        results = resized(b, op, strategy, operands)
        if operands[-1].shape != op.operands[-1].shape:
            (body,) = b.ops[-1].regions
            for value in body.args + [inner.result for inner in body.ops]:
                value.type = value.type.with_shape(operands[-1].shape)
        return results


RECORDS = {"reduce": Reduce(), "reduce_window": Pool(), "select_and_scatter": PoolGradient(), "chlo.scan": Scan()}

"""Appends common ops to a list."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from autoshard.ir import attributes
from autoshard.ir.nodes import Block, Op, Type, Value


class Builder:
    """Makes ops at the end of ``ops``, each with the current ``location``."""

    def __init__(self, location: tuple[Any, ...] = ()) -> None:
        self.ops: list[Op] = []
        self.location = location

    def add(
        self,
        name: str,
        operands: Iterable[Value],
        types: Iterable[Type],
        attrs: dict[str, str] | None = None,
        regions: Sequence[Block] = (),
    ) -> list[Value]:
        op = Op(name, operands, types, attrs, regions, self.location)
        self.ops.append(op)
        return op.results

    def value(self, name: str, operands: Iterable[Value], type: Type, **attrs: str) -> Value:
        return self.add(name, operands, [type], attrs)[0]

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        """Copies ``block``'s ops here, and returns its results."""
        mapping = dict(zip(block.args, args, strict=True))
        self.ops += [op.clone(mapping) for op in block.ops]
        return [mapping.get(v, v) for v in block.results]

    def full(self, number: float, type: Type) -> Value:
        """A constant with the same finite ``number`` in every element."""
        if type.is_complex:
            text = f"({float(number):.17e}, {float(number):.17e})" if number == 0 else f"({float(number):.17e}, 0.0)"
        elif type.is_float:
            text = f"{float(number):.17e}"
        else:
            text = str(bool(number)).lower() if type.dtype == "i1" else str(int(number))
        return self.value("constant", [], type, value=f"dense<{text}> : {type}")

    def elementwise(self, name: str, *operands: Value) -> Value:
        return self.value(name, operands, operands[-1].type)

    def compare(self, direction: str, a: Value, b: Value) -> Value:
        how = f"#stablehlo<comparison_direction {direction}>"
        return self.value("compare", [a, b], a.type.with_dtype("i1"), comparison_direction=how)

    def convert(self, x: Value, dtype: str) -> Value:
        return x if x.type.dtype == dtype else self.value("convert", [x], x.type.with_dtype(dtype))

    def bitcast(self, x: Value, type: Type) -> Value:
        return x if x.type == type else self.value("bitcast_convert", [x], type)

    def bits(self, x: Value) -> Value:
        """A float's bits as an unsigned integer, and anything else as it is."""
        return self.bitcast(x, x.type.with_dtype(f"ui{x.type.itemsize * 8:.0f}")) if x.type.is_float else x

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        type = x.type.with_shape(shape)
        return x if type == x.type else self.value("reshape", [x], type)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        type = x.type.with_shape(x.shape[d] for d in order)
        return self.value("transpose", [x], type, permutation=attributes.array(order))

    def broadcast(self, x: Value, shape: Iterable[int], dims: Iterable[int] = ()) -> Value:
        type = x.type.with_shape(shape)
        return self.value("broadcast_in_dim", [x], type, broadcast_dimensions=attributes.array(dims))

    def iota(self, type: Type, dim: int) -> Value:
        return self.value("iota", [], type, iota_dimension=attributes.i64(dim))

    def slice(self, x: Value, starts: Sequence[int], limits: Sequence[int], strides: Sequence[int] = ()) -> Value:
        strides = strides or [1] * len(starts)
        type = x.type.with_shape(-((lo - hi) // step) for lo, hi, step in zip(starts, limits, strides))
        bounds = map(attributes.array, (starts, limits, strides))
        return self.value("slice", [x], type, **dict(zip(("start_indices", "limit_indices", "strides"), bounds)))

    def slice_along(self, x: Value, dim: int, start: int, limit: int) -> Value:
        starts, limits = [0] * x.type.rank, list(x.shape)
        starts[dim], limits[dim] = start, limit
        return self.slice(x, starts, limits)

    def dynamic_slice(self, x: Value, starts: Sequence[Value], sizes: Sequence[int]) -> Value:
        return self.value("dynamic_slice", [x, *starts], x.type.with_shape(sizes), slice_sizes=attributes.array(sizes))

    def concatenate(self, parts: Sequence[Value], dim: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return self.value("concatenate", parts, parts[0].type.with_shape(shape), dimension=attributes.i64(dim))


def combiner(name: str, dtype: str) -> Block:
    """The region of a reduction that applies the binary op ``name``."""
    args = [Value(Type((), dtype)), Value(Type((), dtype))]
    op = Op(name, args, [args[0].type])
    return Block(args, [op], [op.result])


def combiner_name(block: Block) -> str | None:
    """The binary op that a reduction's region applies, if that is all it does."""
    if len(block.ops) == 1 and len(block.args) == 2:
        (op,) = block.ops
        if set(op.operands) == set(block.args) and op.results == block.results:
            return op.name
    return None

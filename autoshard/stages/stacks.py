"""Splits the arrays that stack layers into a piece per stage, with everything that is computed from them.

The split starts at the scan over layers, and spreads through factor rules: to the weights, their gradients, the
optimizer's state and the results. Where an op cannot work piece by piece, the pieces are joined for it.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence

from autoshard.ir import Builder, Module, Op, Type, Value
from autoshard.ir.builder import combiner_name
from autoshard.ir.queries import ELEMENTWISE, splat_text
from autoshard.ops import Rule, find_rules, rule_key
from autoshard.search import constraints
from autoshard.stages.outline import Carry, Outline
from autoshard.stages.scans import Scan, as_scan, split_scan

#: Ops with no attribute that mentions a size, so that they work on pieces as they are.
_PIECEWISE = ELEMENTWISE | {"broadcast_in_dim", "dot_general", "reduce", "reshape", "transpose"}
_PASSING = ("optimization_barrier", *constraints.CONSTRAINTS)
_JOINS = ("maximum", "minimum", "and", "or")

#: The dimension that is split in each operand and result of an op; None for one that every piece needs whole.
_Dims = list[int | None]


def split_stacks(outline: Outline, layers: Scan, count: int, ties: Mapping[int, int], module: Module) -> Outline:
    """``ties`` maps results to the arguments that they replace, which are split alike."""
    spread = _Spread(outline, layers, count, ties, module)
    writer = _Writer(spread, count)
    arguments = [writer.declare(v) for (v,) in outline.arguments]
    before = writer.write(outline.before)
    initial = [writer.as_split(carry.initial, carry.before) for carry in outline.carries]
    starts = [writer.declare(carry.before) for carry in outline.carries]
    body = writer.write(outline.body)
    ends = [writer.as_split(carry.after, carry.before) for carry in outline.carries]
    finals = [writer.declare(carry.final, carry.before) for carry in outline.carries]
    after = writer.write(outline.after)
    like = [outline.arguments[ties[i]][0] if i in ties else v for i, (v,) in enumerate(outline.results)]
    results = [writer.as_split(v, model) for (v,), model in zip(outline.results, like)]
    carries = [Carry(*values) for pieces in zip(initial, starts, ends, finals) for values in zip(*pieces)]
    return Outline(arguments, before, body, after, results, carries, outline.trips)


class _Spread:
    """``dims[value]`` is the dimension along which a value is split, and ``ops`` and ``scans`` work on pieces."""

    def __init__(self, outline: Outline, layers: Scan, count: int, ties: Mapping[int, int], module: Module) -> None:
        self.dims: dict[Value, int] = {}
        self.ops: dict[Op, _Dims] = {}
        self.scans: dict[Op, Scan] = {}
        self._count, self._trips, self._module = count, layers.trips, module
        self._rules: dict[object, Rule | None] = {}
        self._as_scan = functools.cache(as_scan)
        touching: dict[Value, list[tuple[Op, int]]] = collections.defaultdict(list)
        alike: dict[Value, list[Value]] = collections.defaultdict(list)
        groups: list[Sequence[Value]] = [*outline.carries]
        groups += [outline.results[result] + outline.arguments[argument] for result, argument in ties.items()]
        for op in outline.before + outline.body + outline.after:
            groups += zip(op.operands, op.results) if op.name in _PASSING else ()
            for place, value in enumerate(op.operands + op.results):
                touching[value].append((op, place))
        for group in groups:
            for value in group:
                alike[value] += group
        pending = [(layers.loop.operands[layers.stacks[0]], 0)]
        while pending:
            value, dim = pending.pop()
            if value in self.dims or splat_text(value) is not None:  # constants are shared by unrelated ops
                continue
            self.dims[value] = dim
            pending += [(other, dim) for other in alike[value]]
            for op, place in touching[value]:
                if op not in self.ops and (dims := self._through(op, place, dim)):
                    self.ops[op] = dims
                    pending += [(v, d) for v, d in zip(op.operands + op.results, dims) if d is not None]

    def _through(self, op: Op, place: int, dim: int) -> _Dims | None:
        if scan := self._as_scan(op):
            if dim or scan.trips != self._trips or place % len(op.operands) not in scan.stacks:
                return None
            self.scans[op] = scan
            return [0 if i in scan.stacks else None for i in range(len(op.operands))] * 2
        if op.name not in _PIECEWISE:
            return None
        if (key := rule_key(op)) not in self._rules:
            (self._rules[key],) = find_rules([op], self._module)
        rule = self._rules[key]
        if rule is None or not (factors := (rule.operands + rule.results)[place][dim]):
            return None
        factor, tensors = factors[0], rule.operands + rule.results
        if rule.sizes[factor] % self._count or any(factor in each[1:] for dims in tensors for each in dims):
            return None
        dims = [next((d for d, each in enumerate(dims) if factor in each), None) for dims in tensors]
        joins = factor in rule.summed or (op.name == "reduce" and combiner_name(op.regions[0]) in _JOINS)
        return dims if None not in dims[len(op.operands) :] or joins else None


class _Writer:
    def __init__(self, spread: _Spread, count: int) -> None:
        self._spread, self._count = spread, count
        self._b = Builder()
        #: Each value's pieces along a dimension, or the whole of it under None.
        self._made: dict[Value, dict[int | None, list[Value]]] = collections.defaultdict(dict)

    def declare(self, value: Value, like: Value | None = None) -> list[Value]:
        dim = self._spread.dims.get(like or value)
        pieces = [Value(self._piece_type(value.type, dim)) for _ in range(1 if dim is None else self._count)]
        self._made[value][dim] = pieces
        return pieces

    def as_split(self, value: Value, like: Value) -> list[Value]:
        return self._pieces(value, self._spread.dims.get(like))

    def write(self, ops: Sequence[Op]) -> list[Op]:
        """The list that is returned still grows with what is asked for before the next call."""
        self._b = b = Builder()
        for made in self._made.values():  # what was cut or joined for a loop's body does not outlive it
            for dim in list(made)[1:]:
                del made[dim]
        for op in ops:
            b.location = op.location
            dims = self._spread.ops.get(op)
            if op.name in _PASSING:
                dims = [self._spread.dims.get(v) for v in op.results] * 2
            dims = dims or [None] * len(op.operands + op.results)
            operands = [self._pieces(v, dim) for v, dim in zip(op.operands, dims)]
            result_dims = dims[len(op.operands) :]
            for value, dim, pieces in zip(op.results, result_dims, self._results(op, operands, result_dims)):
                self._made[value][dim] = pieces
        return b.ops

    def _results(self, op: Op, operands: list[list[Value]], dims: _Dims) -> list[list[Value]]:
        b = self._b
        if op.regions:
            whole = {v: self._pieces(v, None)[0] for region in op.regions for v in region.captures()}
            original, op = op, op.clone(whole)
            if scan := self._spread.scans.get(original):
                return split_scan(b, scan._replace(loop=op), operands, self._count)
        if op.name in _PASSING and any(dim is not None for dim in dims):
            return [[b.add(op.name, [v], [v.type], op.attrs)[0] for v in pieces] for pieces in operands]
        is_split = any(dim is not None for dim in dims) or any(len(pieces) > 1 for pieces in operands)
        types = [self._piece_type(v.type, dim) for v, dim in zip(op.results, dims)]
        made = [
            b.add(op.name, [x[i % len(x)] for x in operands], types, op.attrs, [r.clone({}) for r in op.regions])
            for i in range(self._count if is_split else 1)
        ]
        results = [list(pieces) for pieces in zip(*made)]
        if is_split and dims[0] is None:
            join = combiner_name(op.regions[0]) if op.regions else "add"
            return [[functools.reduce(functools.partial(b.elementwise, str(join)), results[0])]]
        return results

    def _pieces(self, value: Value, dim: int | None) -> list[Value]:
        b, made = self._b, self._made[value]
        if dim not in made:
            if dim is None:
                along, pieces = next(iter(made.items()))
                assert along is not None
                made[None] = [b.concatenate(pieces, along)]
            elif (text := splat_text(value)) is not None:
                type = self._piece_type(value.type, dim)
                made[dim] = [b.value("constant", [], type, value=f"dense<{text}> : {type}")] * self._count
            else:
                (whole,), size = self._pieces(value, None), value.shape[dim] // self._count
                made[dim] = [b.slice_along(whole, dim, i * size, (i + 1) * size) for i in range(self._count)]
        return made[dim]

    def _piece_type(self, type: Type, dim: int | None) -> Type:
        return type.with_shape(n // self._count if d == dim else n for d, n in enumerate(type.shape))

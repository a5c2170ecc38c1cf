"""Composites, such as ``xla.scaled_dot``: one op to a compiler that knows it, and else the ops in its region.

A composite is split along whatever all of those ops can be split along together, with nothing sent between them.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Sequence

from networkx.utils import UnionFind

from autoshard.hardware import Target
from autoshard.ir import Block, Module, Op, Type, Value
from autoshard.layout import Grid, Layout
from autoshard.ops.constants import is_remade, remake
from autoshard.ops.device import DeviceBuilder
from autoshard.ops.record import Record, Work, without_annotations
from autoshard.ops.rules import Factors, Rule, Spread, Strategy, factors_in
from autoshard.ops.table import find_rules, record_of, work_in


class _Decomposition:
    """Joins the dimensions of a region's values with the factors of its ops. Each set that is left is a factor."""

    def __init__(self, region: Block) -> None:
        ops = [op for op in region.ops if not is_remade(op)]
        self.rules = dict(zip(ops, find_rules(ops, Module(region))))
        self._sets = UnionFind()
        self._sizes: dict[Hashable, int] = {}
        for op, rule in self.rules.items():
            self._join(op, rule or Rule.by_dimension(op, [1] * max(v.type.rank for v in op.operands + op.results)))
        sizes: dict[Hashable, int] = collections.defaultdict(int)
        for member, size in self._sizes.items():
            sizes[self._sets[member]] = math.gcd(sizes[self._sets[member]], size)
        summed = set()
        for op, rule in self.rules.items():
            for factor in factors_in(rule.operands) - factors_in(rule.results) if rule else ():
                is_last = op.results == region.results and rule is not None and factor in rule.summed
                # Terms could overflow float16, and a lookup's would be added as floats.
                is_last &= op.results[0].type.dtype != "f16" and not record_of(op).only_moves(op)
                summed.add(self._sets[op, factor])
                sizes[self._sets[op, factor]] *= is_last
        for value in region.args + [v for op in ops for v in op.results]:
            counts = collections.Counter(self._sets[value, dim] for dim in range(value.type.rank))
            sizes.update((root, 1) for root, count in counts.items() if count > 1)
        outer = [self._sets[value, dim] for value in region.args + region.results for dim in range(value.type.rank)]
        self._numbers = {root: i for i, root in enumerate(dict.fromkeys(root for root in outer if sizes[root] > 1))}
        self.rule = Rule(
            tuple(sizes[root] for root in self._numbers),
            tuple(map(self._factors, region.args)),
            tuple(map(self._factors, region.results)),
            frozenset(self._numbers[root] for root in summed if root in self._numbers),
        )
        self.rule = self.rule.keeping_whole(self.rule.summed & factors_in(self.rule.results))

    def _join(self, op: Op, rule: Rule) -> None:
        """Only the major factor of a dimension can follow it. An op that would have to exchange anything cannot."""
        for factor, size in enumerate(rule.sizes):
            self._sizes[op, factor] = size if self._works_alone(op, rule, factor) else 1
        for value, dims in zip(op.operands + op.results, rule.operands + rule.results):
            for dim, factors in enumerate(dims):
                self._sizes.update(((op, factor), 1) for factor in factors[1:])
                if not is_remade(value.op):
                    self._sets.union((value, dim), *((op, factor) for factor in factors[:1]))
                    self._sizes[value, dim] = self._sizes.get((value, dim), value.shape[dim]) if factors else 1

    def _works_alone(self, op: Op, rule: Rule, factor: int) -> bool:
        grid, record = Grid([rule.sizes[factor]], [(0,)]), record_of(op)
        strategy = rule.strategy(tuple((0,) if f == factor else () for f in range(len(rule.sizes))))
        if rule.sizes[factor] == 1 or record.settle(op, strategy, grid) != strategy:
            return False
        return not record.exchanges(op, strategy, grid) and not (record.added_to and factor in rule.summed)

    def _factors(self, value: Value) -> Factors:
        roots = [self._sets[value, dim] for dim in range(value.type.rank)]
        return tuple((self._numbers[root],) if root in self._numbers else () for root in roots)

    def strategy(self, op: Op, spread: Spread) -> Strategy:
        if (rule := self.rules[op]) is None:
            return Strategy.whole(op)
        numbers = [self._numbers.get(self._sets[op, factor]) for factor in range(len(rule.sizes))]
        return rule.strategy(tuple(() if number is None else spread[number] for number in numbers))


class Composite(Record):
    is_heavy = is_opaque = mixes = True

    def rule(self, op: Op) -> Rule:
        return _Decomposition(op.regions[0]).rule

    def why_whole(self, op: Op) -> str:
        return f"composite {op.attrs['name']} runs replicated: no dimension can be split in all of its ops"

    def multiplies(self, op: Op) -> bool:
        return any(record_of(inner).multiplies(inner) for inner in op.regions[0].walk())

    def work(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> list[Work]:
        return work_in(op.regions[0], target)

    def split_work(self, op: Op, strategy: Strategy, grid: Grid, target: Target) -> list[Work]:
        parts = grid.size(tuple(itertools.chain(*strategy.spread)))
        return [work.times(1 / parts) for work in work_in(op.regions[0], target)]

    def inside(self, op: Op) -> Block:
        return op.regions[0]

    def on_device(self, b: DeviceBuilder, op: Op, strategy: Strategy, operands: list[Value]) -> list[Value]:
        if not any(strategy.spread):
            return super().on_device(b, op, strategy, operands)
        (region,), inner = op.regions, b.nested()
        decomposition, shards = _Decomposition(region), {v: Value(x.type) for v, x in zip(region.args, operands)}

        def fetch(value: Value, layout: Layout) -> Value:
            if value.op is None or not is_remade(value.op):
                return shards[value]
            return remake(inner, value.op, layout, [fetch(v, Layout(())) for v in value.op.operands])

        for each in decomposition.rules:
            own = decomposition.strategy(each, strategy.spread)
            made = record_of(each).on_device(inner, each, own, list(map(fetch, each.operands, own.operands)))
            shards.update(zip(each.results, made))
        results = list(map(fetch, region.results, strategy.results))
        body = Block([shards[v] for v in region.args], inner.ops, results)
        return b.add(op.name, operands, [v.type for v in results], without_annotations(op.attrs), [body])


RECORDS = {"composite": Composite()}

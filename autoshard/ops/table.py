"""Finds the record of an op, and its rule."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.extend.mlir import passmanager
from jax.extend.mlir.dialects import sdy

from autoshard.hardware import Target
from autoshard.ir import Block, Module, Op, mlir
from autoshard.ir.queries import runs
from autoshard.ir.verify import isolate
from autoshard.ops.record import Record, Work
from autoshard.ops.rules import Rule

_UNKNOWN = Record()


@functools.cache
def _records() -> dict[str, Record]:
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    tables = [getattr(importlib.import_module(f"{__package__}.{name}"), "RECORDS", {}) for name in names]
    return {key: record for table in tables for key, record in table.items()}


@functools.cache
def record_named(name: str, target: str = "") -> Record:
    records = _records()
    calls = (record for key, record in records.items() if key[0] == "@" and re.fullmatch(key[1:], target))
    return next(calls, None) or records.get(name) or records.get(name.partition(".")[0] + ".*") or _UNKNOWN


def record_of(op: Op) -> Record:
    return record_named(op.name, op.target) if op.name == "custom_call" else record_named(op.name)


def rule_key(op: Op) -> Hashable:
    """Equal for ops that have the same rule and costs."""
    return record_of(op).key(op)


def find_rules(ops: Sequence[Op], module: Module) -> list[Rule | None]:
    asked = [op for op in ops if record_of(op).asks_shardy]
    answers = dict(zip(asked, _ask_shardy(asked, module)))
    return [record_of(op).vet(op, answers[op]) if answers.get(op) else record_of(op).rule(op) for op in ops]


def work_of(op: Op, target: Target) -> list[Work]:
    """What the op does on the types that it has."""
    return record_of(op).work(op, [v.type for v in op.operands], [v.type for v in op.results], target)


def work_in(block: Block, target: Target) -> list[Work]:
    return [work.times(times) for op, times in runs(block) for work in work_of(op, target)]


def _ask_shardy(ops: Sequence[Op], module: Module) -> Iterator[Any]:
    if not ops:
        return
    parsed = mlir.parse(mlir.write(isolate(ops, module)))
    pipeline = "builtin.module(func.func(sdy-populate-op-sharding-rules))"
    passmanager.PassManager.parse(pipeline, parsed.context).run(parsed.operation)
    main = parsed.body.operations[len(module.meshes)]
    for op in list(main.regions[0].blocks[0].operations)[:-1]:
        found = "sdy.sharding_rule" in op.attributes
        yield sdy.OpShardingRuleAttr(op.attributes["sdy.sharding_rule"]) if found else None

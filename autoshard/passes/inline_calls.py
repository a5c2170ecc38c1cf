"""Replaces each call with its callee's body, so that every call site can get layouts of its own."""

from __future__ import annotations

import re
from typing import Any

from autoshard.ir import Block, Builder, Module, Op, Value, attributes
from autoshard.ir.rewrite import rewrite

_CALLEE = {"func.call": "callee", "composite": "decomposition"}
_CALLS = frozenset({*_CALLEE, "sdy.named_computation"})
_STRUCTURE = frozenset({"while", "case", "optimization_barrier", "custom_call"})
_HINTS = "mhlo.frontend_attributes"
_ENTRY = re.compile(r'("(?:[^"\\]|\\.)*"|[\w$.]+) = ("(?:[^"\\]|\\.)*"|[^,}]+)')


def inline_calls(module: Module) -> bool:
    """Inlines calls and named computations, and drops the functions that nothing refers to any more.

    A composite stays one op, since a compiler may have a kernel for it, and gets its decomposition as a region.
    """

    def inline(op: Op, builder: Builder) -> list[Value] | None:
        if _is_kept(op):
            return None
        return _Inliner(module, builder.ops, (), {}).call(op, op.operands)

    changed = False
    kept: dict[str, Block] = {}
    pending = [module.main]
    while pending:
        block = pending.pop()
        changed |= rewrite(block, inline, _CALLS)
        for name in _referenced(block) if module.functions else ():
            if name in module.functions and name not in kept:
                kept[name] = module.functions[name]
                pending.append(kept[name])
    changed |= len(kept) < len(module.functions)
    module.functions = kept
    return changed


def _is_kept(op: Op) -> bool:
    return op.name == "composite" and bool(op.regions)


def _referenced(block: Block) -> list[str]:
    texts = [text for op in block.walk() for text in op.attrs.values() if "@" in text]
    return [attributes.unquote(name) for text in texts for name in attributes.symbols(text)]


class _Inliner:
    """Copies blocks to the end of ``ops``, from within calls that were made at ``location`` and carried ``hints``."""

    def __init__(self, module: Module, ops: list[Op], location: tuple[Any, ...], hints: dict[str, str]) -> None:
        self.module = module
        self.ops = ops
        self.location = location
        self.hints = hints

    def expand(self, block: Block, mapping: dict[Value, Value]) -> list[Value]:
        for op in block.ops:
            operands = [mapping.get(v, v) for v in op.operands]
            results = (
                self.call(op, operands) if op.name in _CALLS and not _is_kept(op) else self._copy(op, operands, mapping)
            )
            mapping.update(zip(op.results, results))
        return [mapping.get(v, v) for v in block.results]

    def call(self, op: Op, operands: list[Value]) -> list[Value]:
        if op.regions:
            callee = op.regions[0]
        else:
            (name,) = attributes.symbols(op.attrs[_CALLEE[op.name]])
            callee = self.module.functions[attributes.unquote(name)]
        if op.name == "composite" and (kept := self._composite(op, callee, operands)):
            return kept
        # What a call asks of XLA (where to compute, how to schedule), it asks for each op inside.
        hints = self.hints | _hints(op)
        hints.pop("inlineable", None)
        inner = _Inliner(self.module, self.ops, op.location + self.location, hints)
        return inner.expand(callee, dict(zip(callee.args, operands, strict=True)))

    def _composite(self, op: Op, callee: Block, operands: list[Value]) -> list[Value] | None:
        """One that XLA has no name for is dissolved after all if it holds control flow, effects or annotations."""
        region = _Inliner(self.module, [], op.location + self.location, {})._region(callee, {})
        is_plain = all(
            inner.name not in _STRUCTURE and not inner.name.startswith("sdy.") and not inner.has_effects
            for inner in region.walk()
        )
        if not is_plain and not op.attrs["name"].startswith('"xla.'):
            return None
        attrs = {name: text for name, text in op.attrs.items() if name != "decomposition"}
        return self._copy(
            Op(op.name, operands, [v.type for v in op.results], attrs, [region], op.location), operands, {}
        )

    def _copy(self, op: Op, operands: list[Value], mapping: dict[Value, Value]) -> list[Value]:
        attrs = op.attrs
        if self.hints and op.name != "constant" and not op.name.startswith("sdy."):
            entries = sorted((self.hints | _hints(op)).items())
            attrs = attrs | {_HINTS: "{" + ", ".join(f"{key} = {text}" for key, text in entries) + "}"}
        regions = [self._region(block, mapping) for block in op.regions] if op.regions else ()
        self.ops.append(
            Op(op.name, operands, [v.type for v in op.results], attrs, regions, op.location + self.location)
        )
        return self.ops[-1].results

    def _region(self, block: Block, mapping: dict[Value, Value]) -> Block:
        copy = Block([Value(v.type) for v in block.args], [], [])
        mapping.update(zip(block.args, copy.args))
        copy.results = _Inliner(self.module, copy.ops, self.location, self.hints).expand(block, mapping)
        return copy


def _hints(op: Op) -> dict[str, str]:
    return dict(_ENTRY.findall(op.attrs[_HINTS])) if _HINTS in op.attrs else {}

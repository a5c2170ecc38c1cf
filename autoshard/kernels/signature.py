"""Reads the rule of ``splittable``, such as ``"b s (k g) d, b s k d -> b s (k g) d"``."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from autoshard.errors import AutoshardError
from autoshard.ops import Rule
from autoshard.ops.rules import factors_in

_ANY = "..."
_NAME = r"[^\W\d]\w*"
_DIMENSION = rf"\.\.\.|1\b|{_NAME}|\(\s*{_NAME}(?:\s+{_NAME})*\s*\)"

#: The names on each dimension of one array.
_Term = tuple[tuple[str, ...], ...]


class Signature:
    def __init__(self, rule: str, whole: str | Iterable[str]) -> None:
        if not isinstance(rule, str) or rule.count("->") != 1:
            raise AutoshardError(f'splittable: the rule must be a text such as "b i, i j -> b j", but got {rule!r}.')
        self._where = f"splittable: the rule {rule!r}"
        self._operands, self._results = ([self._term(text) for text in side.split(",")] for side in rule.split("->"))
        try:
            self._whole = {name for text in ([whole] if isinstance(whole, str) else whole) for name in _words(text)}
        except TypeError:
            raise AutoshardError(f'splittable: whole must be names, as in "s d", but got {whole!r}.') from None
        if unknown := self._whole.difference(_names(self._operands + self._results)):
            raise AutoshardError(f"{self._where} has no dimension {min(unknown)!r}, which whole names.")

    def _term(self, text: str) -> _Term:
        dims = re.findall(_DIMENSION, text)
        if "".join("".join(dims).split()) != "".join(text.split()) or dims.count(_ANY) > 1:
            raise AutoshardError(
                f"{self._where} cannot be read at {text.strip()!r}. An array is names with spaces between them, and "
                'perhaps "(a b)", "1" or one "...".'
            )
        return tuple(() if dim == "1" else tuple(dim.strip("()").split()) for dim in dims)

    def match(
        self, operands: Sequence[tuple[int, ...]], results: Sequence[tuple[int, ...]]
    ) -> tuple[Rule, dict[str, int]]:
        """The rule for arrays of these shapes, and the size of each name, in the order of the rule's factors."""
        labelled: list[tuple[str, _Term, tuple[int, ...]]] = []
        for kind, terms, shapes in (("argument", self._operands, operands), ("result", self._results, results)):
            if len(terms) != len(shapes):
                raise AutoshardError(
                    f"{self._where} has {len(terms)} {kind}s, but the call has {len(shapes)}. Each array counts, "
                    "within trees too. Pass any other argument by keyword."
                )
            labelled += [(f"{kind} {i}", term, shape) for i, (term, shape) in enumerate(zip(terms, shapes))]
        labelled = [(label, self._spelled_out(label, term, shape), shape) for label, term, shape in labelled]
        sizes, terms = self._sizes(labelled), [term for _, term, _ in labelled]
        numbers = {name: i for i, name in enumerate(sizes)}
        tensors = tuple(tuple(tuple(numbers[name] for name in dim) for dim in term) for term in terms)
        ins, outs = tensors[: len(operands)], tensors[len(operands) :]
        read, somewhere = factors_in(ins), factors_in(outs)
        everywhere = somewhere.intersection(*(factors_in([dims]) for dims in outs))
        # A result that lacks a name which another has may be a sum over it, or may not depend on it.
        whole = somewhere - (read & everywhere)
        whole |= {numbers[name] for name in sizes if (_ANY if name.startswith(_ANY) else name) in self._whole}
        whole |= {numbers[name] for term in terms for name in _names([term]) if _names([term]).count(name) > 1}
        rule = Rule(tuple(size or 1 for size in sizes.values()), ins, outs, frozenset(read - somewhere))
        return rule.keeping_whole(whole), sizes

    def _spelled_out(self, label: str, term: _Term, shape: tuple[int, ...]) -> _Term:
        """With names for the dimensions that "..." stands for, which line up from the last."""
        spare = len(shape) - len(term) + 1
        if (_ANY,) in term and spare >= 0:
            at = term.index((_ANY,))
            return (*term[:at], *((f"{_ANY}{i}",) for i in reversed(range(spare))), *term[at + 1 :])
        if len(term) != len(shape):
            raise AutoshardError(f"{self._where} gives {label} {len(term)} dimensions, but its shape is {shape}.")
        return term

    def _sizes(self, labelled: Sequence[tuple[str, _Term, tuple[int, ...]]]) -> dict[str, int]:
        dims = [(label, shape, names, size) for label, term, shape in labelled for names, size in zip(term, shape)]
        sizes: dict[str, int] = {}
        for _ in dims:
            for _, _, names, size in dims:
                if len(unknown := [name for name in names if name not in sizes]) == 1:
                    sizes[unknown[0]] = size // (math.prod(sizes.get(name, 1) for name in names) or 1)
        for label, shape, names, size in dims:
            if unknown := [name for name in names if name not in sizes]:
                raise AutoshardError(
                    f"{self._where} leaves the size of {unknown[0]} open. Give that dimension one name."
                )
            if size != math.prod(sizes[name] for name in names):
                known = ", ".join(f"{name} = {sizes[name]}" for name in names) or "1"
                raise AutoshardError(
                    f"{self._where} does not match {label}, whose shape {shape} has {size} where the rule has {known}."
                )
        return sizes


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,]+", text)


def _names(terms: Sequence[_Term]) -> list[str]:
    return [name for term in terms for dim in term for name in dim]

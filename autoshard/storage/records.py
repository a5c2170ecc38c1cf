"""Turns typed records into JSON data and back. Their annotations are the schema."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import sys
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autoshard.errors import AutoshardError

_WORDS = {bool: "true or false", str: "a string", int: "a whole number, zero or more", float: "a number, zero or more"}


class FieldError(AutoshardError):
    """A field of a file, named as in ``arguments[3].shape``, holds what it cannot."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field or 'the top level'} {problem}")


def unexpected(field: str, wanted: str, data: Any) -> FieldError:
    try:
        shown = json.dumps(data)
    except RecursionError:
        shown = "nested too deeply"
    return FieldError(field, f"must be {wanted}, but is {shown if len(shown) <= 60 else shown[:57] + '...'}")


def inside(field: str, name: str) -> str:
    return f"{field}.{name}" if field else name


@functools.cache
def fields_of(kind: Any) -> dict[str, Any]:
    """The type of each field of a dataclass or named tuple."""
    return typing.get_type_hints(kind)


def to_data(value: Any) -> Any:
    """Mappings become lists of pairs and infinity becomes "inf", since JSON has neither integer keys nor infinity."""
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        kind: Any = type(value)
        return {name: to_data(getattr(value, name)) for name in fields_of(kind)}
    if isinstance(value, Mapping):
        return to_data(list(value.items()))
    if isinstance(value, (tuple, list, frozenset)):
        return [to_data(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    if hasattr(value, "item"):  # a NumPy scalar
        value = value.item()
    return "inf" if value == math.inf else value


def from_data(kind: Any, data: Any, field: str) -> Any:
    """The value of type ``kind`` that ``to_data`` turned into ``data``. Every stored number is a size or an index."""
    if kind in _WORDS:
        return _scalar(kind, data, field)
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else from_data(parameters[0], data, field)
    if origin is None:
        fields = fields_of(kind)
        check_keys(data, fields, field)
        return kind(**{name: from_data(fields[name], data[name], inside(field, name)) for name in fields})
    if not isinstance(data, list):
        raise unexpected(field, "a list", data)
    if origin is Mapping:
        return dict(from_data(Sequence[tuple[parameters]], data, field))  # type: ignore[valid-type]
    is_fixed = origin is tuple and parameters[-1] is not Ellipsis
    if is_fixed and len(data) != len(parameters):
        raise unexpected(field, f"a list of {len(parameters)}", data)
    items = (from_data(parameters[i if is_fixed else 0], item, f"{field}[{i}]") for i, item in enumerate(data))
    return frozenset(items) if origin is frozenset else tuple(items)


def check_keys(data: Any, names: Collection[str], field: str) -> None:
    if not isinstance(data, dict):
        raise unexpected(field, "an object", data)
    if missing := [name for name in names if name not in data]:
        raise FieldError(inside(field, missing[0]), "is missing")
    if unknown := [name for name in data if name not in names]:
        raise FieldError(inside(field, unknown[0]), "is not a field of this format")


def _scalar(kind: type, data: Any, field: str) -> Any:
    if kind is float and data == "inf":
        return math.inf
    if kind in (int, float):
        most = 2**63 - 1 if kind is int else sys.float_info.max
        if type(data) in (int, float) and 0 <= data <= most and (kind is float or data == int(data)):
            return kind(data)
        if type(data) in (int, float) and data > most:
            raise FieldError(field, f"is too large a number: the limit is {most:.3g}")
    elif type(data) is kind:
        return data
    raise unexpected(field, _WORDS[kind], data)

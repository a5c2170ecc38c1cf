"""JSON documents that name their format and version, laid out for people and for diffs."""

from __future__ import annotations

import collections
import json
from typing import Any

from autoshard.errors import AutoshardError, shown
from autoshard.storage.records import FieldError, from_data
from autoshard.version import __version__

_ENVELOPE = ("format", "version", "written_by")


def write(kind: str, version: int, body: dict[str, Any]) -> str:
    return _text(dict(zip(_ENVELOPE, (f"autoshard-{kind}", version, __version__))) | body, "") + "\n"


def read(kind: str, version: int, text: str | bytes, where: str) -> dict[str, Any]:
    """The body of a document of at most that ``version``. Bytes may be in any Unicode encoding."""
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_object)
    except (ValueError, RecursionError, FieldError) as error:
        raise AutoshardError(
            f"{where} is not a {kind} file, or is damaged: {cause_of(error)}. Save the {kind} again."
        ) from None
    found = data.get("format") if isinstance(data, dict) else None
    if found != f"autoshard-{kind}":
        raise AutoshardError(
            f'{where} is not a {kind} file: its "format" is {shown(found, 60)}, not "autoshard-{kind}".'
        )
    try:
        stated = from_data(int, data.get("version"), "version")
        if stated < 1:
            raise FieldError("version", "must be 1 or more")
    except FieldError as error:
        raise AutoshardError(f"{where} is not a valid {kind} file: {error}. Save the {kind} again.") from None
    if stated > version:
        raise AutoshardError(
            f"{where} is in version {stated} of the {kind} format, and autoshard {__version__} reads up to version "
            f"{version}. Upgrade autoshard, or save the {kind} again with this release."
        )
    return {name: value for name, value in data.items() if name not in _ENVELOPE}


def cause_of(error: Exception) -> str:
    """A parser's error, with Python's own limits put in terms of the file."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return "it holds too large a number" if "integer string conversion" in str(error) else str(error)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise FieldError(collections.Counter(name for name, _ in pairs).most_common(1)[0][0], "appears twice")
    return result


def _text(data: Any, indent: str) -> str:
    """An object takes a line for each field, and a list of records a line for each record."""
    deeper = indent + "  "
    if isinstance(data, dict) and data:
        lines = [f"{json.dumps(name)}: {_text(value, deeper)}" for name, value in data.items()]
    elif isinstance(data, list) and data and all(isinstance(item, dict) for item in data):
        lines = [
            _text(item, deeper) if any(isinstance(v, dict) for v in item.values()) else _line(item) for item in data
        ]
    else:
        return _line(data)
    opening, closing = "{}" if isinstance(data, dict) else "[]"
    return f"{opening}\n{deeper}" + f",\n{deeper}".join(lines) + f"\n{indent}{closing}"


def _line(data: Any) -> str:
    return json.dumps(data, allow_nan=False)

"""Hardware profiles: small versioned files that people edit. docs/hardware.md describes the format."""

from __future__ import annotations

import codecs
import collections
import dataclasses
import decimal
import difflib
import json
import math
import os
import pathlib
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from autoshard.errors import AutoshardError, shown
from autoshard.hardware import Hardware, presets
from autoshard.storage.documents import cause_of
from autoshard.storage.files import read_at_most, write_atomically
from autoshard.units import refuse_bits, split_quantity, to_float

VERSION = 2
MAX_BYTES = 1_000_000
#: A key such as a.b.c, 32 deep. The memory that ``tomllib`` takes grows with the square of that depth.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")

#: Units to write, each with its size. Case matters: a GB is eight Gb.
_PREFIXES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15}
_FLOPS = {f"{prefix}FLOP/s": size for prefix, size in _PREFIXES.items()}
_BYTES = {f"{prefix}B": size for prefix, size in _PREFIXES.items()}
_RATES = {f"{unit}/s": size for unit, size in _BYTES.items()}
_TIMES = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}
#: Other spellings, which are only read.
_BINARY = {"KB": 10**3} | {f"{prefix}iB": 1024 ** (power + 1) for power, prefix in enumerate("KMGTP")}
_BITS = {f"{prefix}{bit}": size / 8 for prefix, size in _PREFIXES.items() for bit in ("b/s", "bit/s", "bps")}
_OTHER_RATES = _BITS | {f"{unit}/s": size for unit, size in _BINARY.items()}
_OTHER_FLOPS = {f"{prefix}{name}": size for prefix, size in _PREFIXES.items() for name in ("FLOPS", "FLOPs")}
_OTHER_TIMES = {"\N{MICRO SIGN}s": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6}


@dataclasses.dataclass(frozen=True)
class _Field:
    comment: str
    units: Mapping[str, float] = dataclasses.field(default_factory=dict)
    other_units: Mapping[str, float] = dataclasses.field(default_factory=dict)
    required: bool = False


_FIELDS = {
    "name": _Field("what reports call this hardware"),
    "platform": _Field("what plans are made for"),
    "memory": _Field("per device; the default memory limit", _BYTES, _BINARY, required=True),
    "memory_bandwidth": _Field("between a device and its memory", _RATES, _OTHER_RATES, required=True),
    "bandwidth": _Field("sent by one device along each mesh axis", _RATES, _OTHER_RATES, required=True),
    "latency": _Field("of a collective along each mesh axis", _TIMES, _OTHER_TIMES),
    "read_bandwidth": _Field("of a reduction's operands", _RATES, _OTHER_RATES),
    "matmul_bandwidth": _Field("of a matrix multiply's tensors, on top of its arithmetic", _RATES, _OTHER_RATES),
    "flops": _Field("of one device's matrix multiplies", _FLOPS, _OTHER_FLOPS, required=True),
    "op_factors": _Field("times the modelled time of an op"),
    "collective_factors": _Field('"kind axes" = [times the latency, times the time per byte]'),
}


def to_dict(hardware: Hardware) -> dict[str, Any]:
    """Plain JSON data, from which ``from_dict`` makes an equal ``Hardware``."""
    values = {name: getattr(hardware, name) for name in _FIELDS}
    given = {name: _written(value, _FIELDS[name]) for name, value in values.items() if value not in (None, {})}
    is_first = hardware.platform is None and hardware.name not in presets.PRESETS  # which earlier releases read too
    return {"version": 1 if is_first else VERSION} | given


def from_dict(data: Any) -> Hardware:
    if not isinstance(data, Mapping):
        raise AutoshardError(f"a hardware profile is a table of fields, but this is a {type(data).__name__}.")
    version = data.get("version")
    if type(version) is int and version > VERSION:
        raise AutoshardError(
            f"version is {shown(version)}, but this autoshard reads up to {VERSION}. Upgrade autoshard."
        )
    for name, value in data.items():
        if name != "version" and name not in _FIELDS:
            close = difflib.get_close_matches(str(name).lower(), [*_FIELDS, "version"], 1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"The fields are {', '.join(_FIELDS)}."
            raise AutoshardError(f"{shown(name)} is not a field. {remedy}")
        if isinstance(value, Mapping) and (misplaced := [key for key in value if key in _FIELDS]):
            raise AutoshardError(f"{misplaced[0]} stands under [{name}]. Move it above the first [table].")
    if type(version) is not int or version < 1:
        found = "missing" if version is None else shown(version)
        raise AutoshardError(f"version is {found}. A hardware profile starts with version = {VERSION}.")
    for name, field in _FIELDS.items():
        if field.required and name not in data:
            raise AutoshardError(f"{name} is missing. Add it: {field.comment}.")
    fields = {name: _read(data[name], name, field) for name, field in _FIELDS.items() if name in data}
    if version == 1 and str(data.get("name")) in presets.PRESETS:  # which had no platform to save
        fields.setdefault("platform", presets.PRESETS[data["name"]].platform)
    return Hardware(**fields)


def save(hardware: Hardware, path: str | os.PathLike[str]) -> None:
    """As TOML with comments, or as JSON if the name ends in .json."""
    data = to_dict(hardware)
    text = json.dumps(data, indent=2) + "\n" if pathlib.Path(path).suffix.lower() == ".json" else _toml(data)
    try:
        write_atomically(path, text.encode())
    except OSError as error:
        raise AutoshardError(f"cannot write the hardware profile {os.fspath(path)}: {error.strerror}.") from None


def load(path: str | os.PathLike[str]) -> Hardware:
    where = f"hardware profile {os.fspath(path)}"
    try:
        raw = read_at_most(path, MAX_BYTES)
    except OSError as error:
        raise AutoshardError(f"cannot read the {where}: {error.strerror}.") from None
    if raw is None:
        raise AutoshardError(f"{where}: it is over the limit of {MAX_BYTES // 10**6} MB. Check the path.")
    text = _decoded(raw)
    try:
        return from_dict(_parsed(text))
    except (tomllib.TOMLDecodeError, json.JSONDecodeError) as error:
        place = re.search(r"line (\d+)", str(error))
        line = f", in {text.split(chr(10))[int(place[1]) - 1].strip()[:100]!r}" if place else ""
        raise AutoshardError(f'{where}: {error}{line}. Write fields as in memory = "80 GB".') from None
    except (RecursionError, ValueError) as error:
        raise AutoshardError(f'{where}: {cause_of(error)}. Write fields as in memory = "80 GB".') from None
    except AutoshardError as error:
        raise AutoshardError(f"{where}: {str(error).removeprefix('Hardware: ')}") from None


def _parsed(text: str) -> Any:
    def number(digits: str) -> float:
        return to_float(digits, shown(digits, 30))

    if text.lstrip().startswith("{"):
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=number)
    if _DEEP_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text, parse_float=number)


def _decoded(raw: bytes) -> str:
    """Editors on Windows add byte-order marks, and may save comments in a local code page."""
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise AutoshardError(f"{repeated[0]} is given twice. Remove one.")
    return dict(pairs)


def _read(value: Any, name: str, field: _Field) -> Any:
    """Turns each text with a unit into a number. ``Hardware`` checks the rest."""
    if isinstance(value, Mapping):
        return {key: _read(item, f"{name}.{key}", field) for key, item in value.items()}
    if isinstance(value, list):
        return [_read(item, f"{name}[{i}]", field) for i, item in enumerate(value)]
    if not isinstance(value, str) or not field.units:
        return value
    units = {"": 1, **field.units, **field.other_units}
    number, unit = split_quantity(value) or ("", "?")
    if field.units is _BYTES:
        refuse_bits(value, unit, name)
    if unit not in units:
        raise AutoshardError(
            f"{name} is {shown(value)}. Give a number such as 2.5, then one of the units {', '.join(field.units)}."
        )
    if not to_float(number, name, units[unit]):  # zero may have an exponent that no Decimal holds
        return 0.0
    return float(decimal.Decimal(number) * decimal.Decimal(str(units[unit])))


def _written(value: Any, field: _Field) -> Any:
    if isinstance(value, Mapping):
        return {key: _written(item, field) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_written(item, field) for item in value]
    if not field.units:
        return value
    if math.isinf(value):
        return "inf"
    unit = [unit for i, (unit, size) in enumerate(field.units.items()) if size <= value or i == 0][-1]
    scaled = decimal.Decimal(repr(value)) / decimal.Decimal(str(field.units[unit]))  # exact, so it reads back equal
    return f"{scaled.normalize():f} {unit}"


def _toml(data: dict[str, Any]) -> str:
    """Strings, numbers and lists are spelled in TOML as in JSON. Tables have to come last."""

    def spell(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    lines = [
        "# An autoshard hardware profile. Use it with DeviceMesh(..., hardware=path).",
        f"version = {data['version']}",
    ]
    tables = []
    for name, field in _FIELDS.items():
        if isinstance(data.get(name), dict):
            entries = (f"{spell(key) if ' ' in key else key} = {spell(value)}" for key, value in data[name].items())
            tables += ["", f"[{name}]  # {field.comment}", *entries]
        elif name in data:
            lines.append(f"{name} = {spell(data[name])}  # {field.comment}")
    return "\n".join([*lines, *tables, ""])

"""Sizes and times, as people type and read them."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

from autoshard.errors import AutoshardError, shown

_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgtp")
    for suffix, base in (("b", 1000), ("ib", 1024))
}
#: A number, then its unit. Nothing backtracks, so a long text is refused as quickly as it is read.
_QUANTITY = re.compile(r"\s*+([+-]?(?>\d+\.?\d*|\.\d+)(?>e[+-]?\d+)?+|inf)\s*+(\S*+)\s*+", re.IGNORECASE)
_BITS = re.compile(r"[KMGTP][iI]?b|[kmgtp]Ib|(?i:(?:[kmgtp]i?|kilo|mega|giga|tera|peta)?bits?)")


def parse_bytes(size: float | str, name: str) -> float:
    """A positive number of bytes, from a number or a text such as "40 GB" or "37.5 GiB"."""
    value: float | None = None
    if isinstance(size, str):
        number, unit = split_quantity(size) or ("", "?")
        refuse_bits(size, unit, name)
        if unit.lower() in _BYTES:
            value = to_float(number, name, _BYTES[unit.lower()])
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = to_float(size, name)
    if value is None or not value > 0:
        raise AutoshardError(
            f'{name}={shown(size)} is not a positive size. Give bytes, as in 4e10, "40 GB" or "37.5 GiB".'
        )
    return value


def split_quantity(text: str) -> tuple[str, str] | None:
    """The number and the unit of a text such as "2.5 TB/s"."""
    match = _QUANTITY.fullmatch(text)
    return match and (match[1], match[2])


def refuse_bits(size: str, unit: str, name: str) -> None:
    """A unit that is all in lower case makes no claim either way, and is taken for bytes."""
    if _BITS.fullmatch(unit):
        raise AutoshardError(
            f'{name}={shown(size)} is in bits: a GB is eight Gb. Give bytes, with a capital B, as in "40 GB".'
        )


def to_float(number: Any, name: str, scale: float = 1) -> float:
    """A number, or its digits, times ``scale``. It is infinite only if it was given as that."""
    try:
        value = float(number) * scale
    except OverflowError:
        value = math.inf
    if math.isinf(value) and not ("inf" in number.lower() if isinstance(number, str) else abs(number) == math.inf):
        raise AutoshardError(f"{name} is too large a number: floats end near 1e308. Check its digits and its unit.")
    return value


def format_bytes(size: float) -> str:
    return _scaled(size, [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")])


def format_seconds(seconds: float) -> str:
    return _scaled(seconds, [(1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")]) if seconds else "0 s"


def _scaled(value: float, units: list[tuple[float, str]]) -> str:
    scale, unit = next(((s, u) for s, u in units if abs(value) >= s * 0.9995), units[-1])
    return f"{value / scale:.{3 if abs(value) < 999.5 * scale else 6}g} {unit}"

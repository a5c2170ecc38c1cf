"""Facts about values and loops that both the passes and the search need."""

from __future__ import annotations

import collections
import re
import struct
from collections.abc import Iterator

from autoshard.ir.nodes import Block, Op, Value

#: Ops whose every result element depends only on the operands' elements at the same place.
ELEMENTWISE = frozenset(
    """abs add and atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide exp2 exponential
    exponential_minus_one floor fma imag is_finite log log2 log_plus_one logistic maximum minimum multiply negate not
    or popcnt power real reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select shift_left
    shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh xor chlo.acos chlo.acosh chlo.asin
    chlo.asinh chlo.atan chlo.atanh chlo.bessel_i1e chlo.conj chlo.cosh chlo.digamma chlo.erf chlo.erf_inv chlo.erfc
    chlo.is_inf chlo.is_neg_inf chlo.is_pos_inf chlo.lgamma chlo.mulhi chlo.next_after chlo.polygamma chlo.sinh
    chlo.square chlo.tan chlo.zeta""".split()  # noqa: SIM905
)
COLLECTIVES = frozenset(
    {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute", "collective_broadcast"}
)
_SPLAT = re.compile(r'dense<([^\["<>]+)> : ')


def splat_text(value: Value) -> str | None:
    """MLIR's text for the one element that fills ``value``, if it is a uniform constant or a broadcast of one."""
    op = value.op
    while op is not None and op.name in ("broadcast_in_dim", "reshape"):
        op = op.operands[0].op
    match = _SPLAT.match(op.attrs["value"]) if op is not None and op.name == "constant" else None
    return match[1] if match else None


def splat(value: Value) -> float | None:
    """The real number that fills ``value``, where that is known. Integers stay exact."""
    text = splat_text(value)
    if text is None:
        return None
    if value.type.is_complex:
        return 0.0 if re.fullmatch(r"\(0\.0+e\+00, ?0\.0+e\+00\)", text) else None
    if text in ("true", "false"):
        return int(text == "true")
    if text.startswith("0x"):  # MLIR prints the bits of infinities, NaNs and some long fractions
        code = {"f16": ">e", "bf16": ">f", "f32": ">f", "f64": ">d"}.get(value.type.dtype)
        padded = text[2:].zfill(int(value.type.itemsize * 2)) + "0000" * (value.type.dtype == "bf16")
        return struct.unpack(code, bytes.fromhex(padded))[0] if code else None
    return float(text) if value.type.is_float else int(text)


def is_zero(value: Value) -> bool:
    """Whether every bit of ``value`` is known to be zero, which those of -0.0 are not."""
    return splat(value) == 0 and "-" not in (splat_text(value) or "")


def use_counts(block: Block) -> collections.Counter[Value]:
    """How often each value is an operand or a block's result, at any depth."""
    uses = list(block.results)
    for op in block.walk():
        uses += op.operands
        for region in op.regions:
            uses += region.results
    return collections.Counter(uses)


def runs(block: Block, times: float = 1) -> Iterator[tuple[Op, float]]:
    """Each op within loops and conditionals, and how often it runs.

    A loop whose length depends on data counts once, and each branch of a conditional is as likely as the others.
    """
    for op in block.ops:
        if op.name == "while":
            trips = trip_count(op)
            for region in op.regions:
                yield from runs(region, times * (1 if trips is None else trips))
        elif op.name == "case":
            for branch in op.regions:
                yield from runs(branch, times / len(op.regions))
        else:
            yield op, times


def trip_count(loop: Op) -> int | None:
    """How often a counted loop runs, or None where that depends on data."""
    condition, body = loop.regions
    test = condition.results[0].op
    if test is None or test.name != "compare" or " LT>" not in test.attrs["comparison_direction"]:
        return None
    counter, limit = test.operands
    if counter not in condition.args or counter.type.is_float:
        return None
    index = condition.args.index(counter)
    update = body.results[index].op
    if update is None or update.name != "add" or body.args[index] not in update.operands:
        return None
    start, stop = splat(loop.operands[index]), splat(limit)
    step = splat(update.operands[update.operands[0] is body.args[index]])
    if start is None or stop is None or step is None or step <= 0:
        return None
    trips = max(0, -int((start - stop) // step))
    bits = int(counter.type.itemsize * 8) - (not counter.type.dtype.startswith("ui"))
    return trips if start + trips * step < 2**bits else None  # a counter that wraps round runs on

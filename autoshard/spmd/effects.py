"""Runs callbacks, and other ops with effects, once: on the first device."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from autoshard.ir import Block, Builder, Op, Type, Value
from autoshard.ir.nodes import TOKEN
from autoshard.ops import record_of
from autoshard.ops.device import INDEX, DeviceBuilder
from autoshard.ops.record import without_annotations
from autoshard.ops.structure import Hint

_RELAY = "autoshard.relay"


class Status(enum.IntEnum):
    """Of a callback. The devices that do not run it say ``DONE``, and so add nothing to the sum."""

    DONE = 0
    NOT_RUN = 1
    FAILED = 2


def runs_once(op: Op) -> bool:
    if op.regions or not (op.has_effects or "_python_" in op.target):
        return False
    record = record_of(op)
    return not record.is_elementwise and not isinstance(record, Hint)


def run_once(b: DeviceBuilder, op: Op, operands: list[Value]) -> list[Value]:
    """The other devices make zeros instead, and a sum then gives everyone the first device's results."""
    index = b.elementwise("minimum", b.offset(b.grid.axes), b.full(1, INDEX))
    types, attrs = [v.type for v in op.results], without_annotations(op.attrs)
    if b.target.aborts_long_waits and "_python_" in op.target:
        outputs = _relayed(b, op, operands, index)
    else:
        first, others = b.nested(), b.nested()
        results = first.add(op.name, operands, types, attrs), _blanks(others, types, operands)
        branches = [Block([], inner.ops, own) for inner, own in zip((first, others), results)]
        outputs = b.add("case", [index], types, regions=branches)
    return [_share(b, v) if v.type.is_tensor and v.type.size else v for v in outputs]


def _relayed(b: DeviceBuilder, op: Op, operands: list[Value], index: Value) -> list[Value]:
    """The first device runs the callback while the others wait on the host, and then tells them its ``Status``.

    If it failed, they all raise in a second trip of the loop. A loop with a collective in it is also one op to the
    runtime, which therefore starts no other collective meanwhile.
    """
    types = [*(v.type for v in op.results), INDEX]
    test, body = b.nested(), b.nested()
    before, carried = ([Value(type) for type in types] for _ in range(2))
    goes_on = test.compare("NE", before[-1], test.full(Status.DONE, INDEX))
    tokens = [v for v in carried if v.type == TOKEN]
    asking, waiting, failing = (body.nested() for _ in range(3))
    given = [tokens[0] if v.type == TOKEN and tokens else v for v in operands]
    attrs = without_annotations(op.attrs) | {"has_side_effect": "true", "result_layouts": _layouts(types)}
    results = [
        asking.add(op.name, given, types, attrs),
        _blanks(waiting, types[:-1], tokens) + call_python(waiting, 0, [], [INDEX]),
        _blanks(failing, types, tokens) + call_python(failing, 0, [], []),
    ]
    branches = [Block([], inner.ops, own) for inner, own in zip((asking, waiting, failing), results)]
    has_failed = body.compare("EQ", carried[-1], body.full(Status.FAILED, INDEX))
    *after, status = body.add(
        "case", [body.elementwise("select", has_failed, body.full(2, INDEX), index)], types, regions=branches
    )
    regions = [
        Block(before, test.ops, [goes_on]),
        Block(carried, body.ops, [*after, body.all_reduce(status, b.grid.axes)]),
    ]
    starts = [*_blanks(b, types[:-1], operands), b.full(Status.NOT_RUN, INDEX)]
    return b.add("while", starts, types, {_RELAY: "unit"}, regions)[:-1]


def is_relay(op: Op) -> bool:
    return _RELAY in op.attrs


def relays_in(block: Block) -> list[list[Op]]:
    """For each relayed callback, the ops that run it, wait for it, and raise its error."""
    loops = filter(is_relay, block.walk())
    return [[op for op in loop.regions[1].walk() if "_python_" in op.target] for loop in loops]


def call_python(b: Builder, index: int, operands: Sequence[Value], types: Sequence[Type]) -> list[Value]:
    """Calls the host's callback of this number, on the CPU."""
    attrs = {
        "call_target_name": '"xla_ffi_python_cpu_callback"',
        "has_side_effect": "true",
        "backend_config": '""',
        "mhlo.backend_config": f"{{index = {index} : ui64}}",
        "operand_layouts": _layouts([v.type for v in operands]),
        "result_layouts": _layouts(types),
    }
    return b.add("custom_call", operands, types, attrs)


def _layouts(types: Sequence[Type]) -> str:
    """Row-major."""
    orders = [f"dense<{list(reversed(range(type.rank))) or ''}> : tensor<{type.rank}xindex>" for type in types]
    return f"[{', '.join(orders)}]"


def _blanks(b: Builder, types: Sequence[Type], given: Sequence[Value]) -> list[Value]:
    tokens = [v for v in given if v.type == TOKEN]
    return [
        b.full(0, type) if type.is_tensor else tokens[0] if tokens else b.value("after_all", [], TOKEN)
        for type in types
    ]


def _share(b: DeviceBuilder, x: Value) -> Value:
    """Sums bits rather than numbers, which keeps signed zeros, NaNs and denormals as they are."""
    if x.type.is_complex:
        part = x.type.with_dtype(x.type.dtype[len("complex<") : -1])
        return b.value("complex", [_share(b, b.value(name, [x], part)) for name in ("real", "imag")], x.type)
    if x.type.dtype == "i1":
        return b.convert(b.all_reduce(b.convert(x, "ui8"), b.grid.axes), "i1")
    width = int(x.type.itemsize * 8)
    bits = b.value("bitcast_convert", [x], Type(x.shape, f"ui{width}"))
    total = b.all_reduce(b.convert(bits, f"ui{max(width, 8)}"), b.grid.axes)
    return b.value("bitcast_convert", [b.convert(total, bits.type.dtype)], x.type)

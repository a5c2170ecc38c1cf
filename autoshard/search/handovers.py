"""The ops that stand, in the module of one pipeline stage, for its dealings with the other stages."""

from __future__ import annotations

import json

from autoshard.ir import Op
from autoshard.layout import Pin

#: Each has one result, whose layout is the one in which the tensor travels.
SEND, RECEIVE = TRANSFERS = ("autoshard.send", "autoshard.receive")


def transfer_attrs(number: int, bandwidth: float, pin: Pin | None = None) -> dict[str, str]:
    return {"number": str(number), "bandwidth": f'"{bandwidth}"'} | ({"pin": json.dumps(pin.dims)} if pin else {})


def transfer_number(op: Op) -> int:
    return int(op.attrs["number"])


def transfer_bandwidth(op: Op) -> float:
    return float(op.attrs["bandwidth"].strip('"'))


def transfer_pin(op: Op) -> Pin | None:
    return Pin(tuple(map(tuple, json.loads(op.attrs["pin"])))) if "pin" in op.attrs else None


def pause_attrs(in_flight: int = 1) -> dict[str, str]:
    """For the barrier at which one of a stage's programs ends. Its operands wait there, once per microbatch."""
    return {"autoshard.in_flight": str(in_flight)}


def in_flight(op: Op) -> int:
    """Zero unless the op is such a barrier."""
    return int(op.attrs.get("autoshard.in_flight", 0))

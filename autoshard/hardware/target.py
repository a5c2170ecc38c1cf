"""The platforms that plans are made for, and what XLA's compiler for each does to a program."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from autoshard.ir import Type


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """The planner asks this, and never the host, what will become of a program.

    Attributes:
        platform: What JAX lowers for.
        runs_depth_first: It puts off what nothing waits for. Other compilers search for a lean order.
        widens_halves: It holds 16-bit floats as float32 while it reduces, convolves or sends them.
        widens_shorts: It sends 16-bit integers as 32-bit ones while it sums them across devices.
        skips_padding: Some of its convolutions pass over padding, where others multiply by zeros.
        aborts_long_waits: It ends the process if a device is missing from a collective for some time.
        narrows_gathers: It gathers float32 as bfloat16 where only matrix multiplies of default precision read it.
        fuses_into_matmuls: Elementwise work on a matrix multiply's operands needs no memory of its own.
        tile: What it pads the two innermost dimensions of an array to.
        groups_ragged_dots: It multiplies each row by its own group's matrix, and not by every group's.
        passes: How many times as long a float32 matrix multiply takes at each precision.
        options: What the compiler has to be told for the above to hold.
    """

    platform: str
    runs_depth_first: bool = False
    widens_halves: bool = False
    widens_shorts: bool = False
    skips_padding: bool = False
    aborts_long_waits: bool = False
    narrows_gathers: bool = False
    fuses_into_matmuls: bool = False
    tile: tuple[int, int] | None = None
    groups_ragged_dots: bool = False
    passes: Mapping[str, float] = dataclasses.field(default_factory=dict)
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def bytes_held(self, type: Type) -> float:
        """With padding. The compiler lays an array out with the dimensions innermost that need the least."""
        if self.tile is None or type.rank < 2 or not type.size:
            return type.nbytes
        rows, columns = self.tile
        pairs = itertools.permutations(type.shape, 2)
        return type.nbytes * min((_padding(a, rows) if a > rows else 1) * _padding(b, columns) for a, b in pairs)

    def slowdown(self, dtype: str, precision: str) -> float:
        return self.passes.get(precision, 1.0) if dtype in ("f32", "complex<f32>") else 1.0


def _padding(size: int, multiple: int) -> float:
    return math.ceil(size / multiple) * multiple / size


TARGETS = {
    target.platform: target
    for target in (
        Target(
            "cpu",
            runs_depth_first=True,
            widens_halves=True,
            skips_padding=True,
            aborts_long_waits=True,
            options={"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
        ),
        # Full float32 cannot use the tensor cores, which are 7.4 times as fast on an H100 and 8 times on an A100.
        Target("cuda", widens_shorts=True, passes={"HIGHEST": 7.5}),
        Target("rocm", widens_shorts=True, passes={"HIGHEST": 4.0}),
        Target(
            "tpu",
            narrows_gathers=True,
            fuses_into_matmuls=True,
            tile=(8, 128),
            groups_ragged_dots=True,
            passes={"HIGH": 3.0, "HIGHEST": 6.0},
        ),
    )
}
#: For figures that name no platform, and no devices: the most portable lowering, and nothing assumed of the compiler.
UNNAMED = Target("cpu")


def platform_of(device: Any) -> str:
    """JAX calls the platform of all GPUs "gpu", but lowers for their vendors."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def target_named(platform: str) -> Target:
    return TARGETS.get(platform) or Target(platform)

"""Gets one device's program out of XLA, as it stands right after partitioning.

Later passes combine collectives and fuse ops in ways that depend on the backend, so strategies are compared here.
"""

from __future__ import annotations

import pathlib
import tempfile
import uuid
from typing import Any

from autoshard.errors import AutoshardError

#: A program for one device is not partitioned: the second pass stands in the first one's place.
_PASSES = ("spmd-partitioning", "sharding-remover")


def compile_with_dump(lowered: Any, **options: Any) -> tuple[Any, str]:
    """The executable, and its module's text. Options apply to this compilation alone, so any thread may call this."""
    with tempfile.TemporaryDirectory(prefix="autoshard-") as folder:
        compiled = lowered.compile(
            compiler_options=options
            | {
                "xla_dump_to": folder,
                "xla_dump_hlo_as_text": True,
                "xla_dump_hlo_pass_re": "|".join(_PASSES),
                "xla_dump_large_constants": True,  # tables of offsets have an entry per device
                # A hit in the persistent cache dumps nothing. Its key leaves out the options above, but not this one.
                "xla_dump_emitter_re": uuid.uuid4().hex,
            }
        )
        for name in _PASSES:
            if dumps := sorted(pathlib.Path(folder).glob(f"*.after_{name}.*.txt")):
                return compiled, dumps[0].read_text(encoding="utf-8", errors="replace")
    raise AutoshardError(
        "XLA wrote no partitioned module, so the compiled program cannot be read. That happens when the backend "
        "compiles on another machine. Simulate the mesh with JAX_PLATFORMS=cpu and jax_num_cpu_devices."
    )

"""Says which options a parallelized function loses inside someone else's transformation."""

from __future__ import annotations

import inspect
import itertools
import traceback
import warnings
from collections.abc import Sequence
from types import FrameType

import jax


def warn_of_dropped(name: str, options: Sequence[str]) -> None:
    """Not where the user has asked for nothing to be compiled: under ``jax.disable_jit`` or ``jax.eval_shape``."""
    if not options or jax.config.jax_disable_jit:
        return
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if any(frame.f_code.co_name == "eval_shape" and _package_of(frame) == "jax" for frame in frames):
        return
    inner = list(itertools.takewhile(lambda frame: _package_of(frame) in ("autoshard", "jax"), frames))
    warnings.warn(
        f"{name} is called under jit, grad, vmap or the like, where it is an ordinary jax.jit and is not planned, so "
        f"these options are dropped: {', '.join(options)}. Put parallelize outermost, as in "
        "parallelize(jax.grad(fn), ...).",
        stacklevel=len(inner) + 1,
    )


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]

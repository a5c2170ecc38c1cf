"""Automatic SPMD sharding for JAX. The names here are the whole public API."""

from autoshard.api import parallelize
from autoshard.cache import cache_info, clear_cache
from autoshard.errors import AutoshardError, MemoryLimitError
from autoshard.hardware import Hardware
from autoshard.kernels.splittable import splittable
from autoshard.mesh import DeviceMesh
from autoshard.microbatches import grad, value_and_grad
from autoshard.plan import Plan
from autoshard.stages.marker import stage_boundary
from autoshard.version import __version__

__all__ = [
    "AutoshardError",
    "DeviceMesh",
    "Hardware",
    "MemoryLimitError",
    "Plan",
    "__version__",
    "cache_info",
    "clear_cache",
    "grad",
    "parallelize",
    "splittable",
    "stage_boundary",
    "value_and_grad",
]

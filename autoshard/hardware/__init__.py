"""Chips, links and compilers."""

from autoshard.hardware.figures import COLLECTIVES, OPS, Hardware, collective_key
from autoshard.hardware.target import Target

__all__ = ["COLLECTIVES", "OPS", "Hardware", "Target", "collective_key"]

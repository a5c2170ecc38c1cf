"""The kinds of kernel, each of which says how its calls can be split and what they cost. See ``ops/kernel.py``."""

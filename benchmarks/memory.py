"""Predicted peak memory beside XLA's, and how a plan changes as its limit falls.

    python benchmarks/memory.py

Plans are for modelled H100s. They are compiled for simulated CPU devices, and nothing is run. The script exits with 1
if a program needs more than its limit.
"""

import dataclasses
import sys

import jax

import autoshard
from autoshard.bench import models

FLOAT32 = {"dtype": "float32", "sequence": 2048}
#: The model, its settings and the mesh's shape.
CASES = [
    ("mlp-1b", {"dtype": "float32"}, (8,)),
    ("gpt-1b", FLOAT32, (2, 8)),
    ("gpt-1b", FLOAT32 | {"layers": 4, "scan": False, "remat": False}, (2, 8)),
    ("llama-8b", FLOAT32, (8, 8)),
    ("llama-8b", {"dtype": "bfloat16"}, (8, 8)),
    ("llama-70b", FLOAT32, (32, 8)),
    ("moe-47b", FLOAT32, (8, 8)),
    ("wide-resnet-1b", {}, (2, 8)),
    ("unet-1b", {}, (2, 8)),
    ("decode-1b", {"dtype": "float32"}, (8,)),
]
LIMITS = [80e9, 20e9, 16e9, 12e9, 9e9, 6e9]


def compile_plan(model, shape, limit=None):
    """The plan, and the bytes per device that XLA says it needs."""
    figures = autoshard.DeviceMesh(shape, hardware="h100").hardware
    mesh = autoshard.DeviceMesh(shape, hardware=dataclasses.replace(figures, platform="cpu"))
    step = autoshard.parallelize(model.step, mesh, donate_argnums=0, memory_limit=limit)
    return step.plan(*model.args), step.audit(*model.args).compiled.peak_memory


def accuracy():
    print("| Model | Mesh | Predicted GB | XLA's GB | Ratio |\n|---|---|---|---|---|")
    for name, settings, shape in CASES:
        plan, needed = compile_plan(models.build(name, **settings), shape)
        label = (
            name + ", bfloat16" * (settings.get("dtype") == "bfloat16") + ", 4 layers unrolled" * ("scan" in settings)
        )
        figures = f"{plan.peak_memory / 1e9:.1f} | {needed / 1e9:.1f} | {plan.peak_memory / needed:.2f}"
        print(f"| {label} | {'x'.join(map(str, shape))} | {figures} |", flush=True)
        yield needed <= plan.memory_limit


def progression():
    print("\n| Limit GB | Predicted GB | XLA's GB | Modelled step ms | Sent GB |\n|---|---|---|---|---|")
    model = models.build("llama-8b", **FLOAT32)
    for limit in LIMITS:
        try:
            plan, needed = compile_plan(model, (8, 8), limit)
        except autoshard.MemoryLimitError:
            print(f"| {limit / 1e9:.0f} | `MemoryLimitError` | | | |")
            return
        figures = f"{plan.peak_memory / 1e9:.1f} | {needed / 1e9:.1f} | {plan.step_time * 1e3:.0f}"
        print(f"| {limit / 1e9:.0f} | {figures} | {plan.bytes_sent / 1e9:.0f} |", flush=True)
        yield needed <= limit


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 256)
    print(f"jax {jax.__version__}\n")
    return int(not all([*accuracy(), *progression()]))


if __name__ == "__main__":
    sys.exit(main())

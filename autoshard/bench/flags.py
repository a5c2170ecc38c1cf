"""The command line's flags."""

from __future__ import annotations

import argparse
import os
import pathlib
import re

from autoshard.errors import AutoshardError
from autoshard.hardware.presets import PRESETS
from autoshard.units import parse_bytes

DEFAULT_MODELS = ("mlp", "gpt")

_EXAMPLES = """examples:
  python -m autoshard.bench
  python -m autoshard.bench gpt-small moe-small --calibrate profile.toml --html report.html
  python -m autoshard.bench llama-8b --mesh 4x8 --hardware h100 --memory-limit "60 GB"
  python -m autoshard.bench llama-70b --search 256 --hardware h100
  python -m autoshard.bench train.py:benchmark     # benchmark() returns (step, args)
"""


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        prog="python -m autoshard.bench",
        description="Compares autoshard with data parallel, ZeRO-1, FSDP, tensor and expert parallel, and their mixes.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = flags.add_argument
    add(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"built-in names or module:function (default: {' '.join(DEFAULT_MODELS)})",
    )
    add("--list", action="store_true", help="list the built-in models")

    add = flags.add_argument_group("the machine").add_argument
    add("--mesh", type=_shape, metavar="2x4", help="default: all accelerators, or 2x4 simulated CPU devices")
    add("--hardware", metavar="NAME|FILE", help=f"a profile, or one of {', '.join(PRESETS)} (default: detected)")
    add(
        "--calibrate",
        nargs="?",
        const=True,
        type=_profile,
        metavar="FILE",
        help="measure the hardware first, and save its profile; with FILE and no MODEL, stop there",
    )
    add("--memory-limit", type=_size, metavar="SIZE", help='per device, as in "40 GB" (default: the hardware\'s)')

    add = flags.add_argument_group("what to compare").add_argument
    add(
        "--microbatches", type=_positive, default=1, metavar="K", help="accumulate gradients over K slices of the batch"
    )
    add("--stages", type=_stages, default=(), metavar="2,4,auto", help="add rows with these numbers of pipeline stages")
    add("--no-mixes", action="store_true", help="only baselines that give every axis the same role")
    add("--search", type=_positive, metavar="N", help="rank the mesh shapes for N devices instead")
    add("--max-axes", type=_positive, default=2, metavar="K", help="the most axes that --search tries (default: 2)")

    add = flags.add_argument_group("timing").add_argument
    add("--rounds", type=_positive, default=7, metavar="N", help="timed turns; clear losers stop early (default: 7)")
    add("--measure", action=argparse.BooleanOptionalAction, help="default: where the hardware is the one described")

    add = flags.add_argument_group("output").add_argument
    add("--json", type=_output, metavar="FILE", help="write the results as JSON; - is standard output")
    add("--html", type=_output, metavar="FILE", help="write the results as a page")
    add("--quiet", action="store_true", help="show no progress")

    add = flags.add_argument_group("several processes: run the same command in each").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", type=_positive, default=1, metavar="N", help="how many there are")
    add("--process-id", type=int, default=0, metavar="I", help="which one this is, from 0")
    add(
        "--transfer-address",
        metavar="HOST:PORT",
        help="where this process sends stages' tensors from, if its devices cannot (default: a free port, on loopback)",
    )
    return flags


def parse(arguments: list[str] | None) -> argparse.Namespace:
    flags = parser()
    options = flags.parse_intermixed_args(arguments)
    for first, second in (
        ("search", "mesh"),
        ("search", "calibrate"),
        ("search", "measure"),
        ("calibrate", "hardware"),
    ):
        if getattr(options, first) and getattr(options, second):
            flags.error(f"--{first} and --{second} do not go together")
    if options.json and options.json == options.html:
        flags.error(f"only one of --json and --html can write to {options.json}")
    for name in ("coordinator", "transfer_address"):
        if (address := getattr(options, name)) and not re.fullmatch(r".+:[1-9]\d{0,4}", address):
            flags.error(f"--{name.replace('_', '-')} {address} is not HOST:PORT, as in 127.0.0.1:7700")
    if (options.processes > 1) != bool(options.coordinator) or not 0 <= options.process_id < options.processes:
        flags.error("several processes need --coordinator, --processes N, and a --process-id from 0 to N - 1")
    return options


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(_positive, re.split(r"[xX,*\N{MULTIPLICATION SIGN}]", text.strip("()[], "))))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 8 or 2x4") from None


def _stages(text: str) -> tuple[int | str, ...]:
    return tuple("auto" if part.strip() == "auto" else _positive(part) for part in text.split(","))


def _size(text: str) -> float:
    try:
        return parse_bytes(text, "SIZE")
    except AutoshardError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _output(text: str) -> str:
    """Checked now, so that a long run does not end with nowhere to write."""
    path = pathlib.Path(text).expanduser()
    if text != "-" and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write {text}: name a file in a folder that exists and is writable")
    return text


def _profile(text: str) -> str:
    """The file is optional, so a model that follows the flag must not be taken for it."""
    if pathlib.Path(text).suffix.lower() not in (".toml", ".json"):
        raise argparse.ArgumentTypeError(f"{text!r} should end in .toml or .json. If it is a model, put it first")
    return _output(text)

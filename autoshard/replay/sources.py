"""Reads the files that can be replayed, telling them apart by their contents. No JAX backend is started."""

from __future__ import annotations

import codecs
import contextlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
from jax.extend.mlir import deserialize_portable_artifact, ir
from jax.interpreters import mlir

from autoshard.errors import AutoshardError
from autoshard.replay import modules
from autoshard.replay.command import LimitError
from autoshard.storage.snapshot import MAX_PROGRAM_BYTES, Snapshot
from autoshard.units import format_bytes

_KINDS = "a snapshot, StableHLO or a serialised jax.export"
_BYTECODE = b"ML\xefR"


class Source(NamedTuple):
    """An MLIR module, the snapshot that it came from, if any, and the platform that it was lowered for, if known."""

    module: Any
    snapshot: Snapshot | None = None
    platform: str | None = None


@contextlib.contextmanager
def read(path: Path) -> Iterator[Source]:
    """The file stays open meanwhile, since a snapshot's arguments are read last."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise AutoshardError(
                f"{path} is a pipe or a device, whose size cannot be checked. Save it to a file first."
            )
        file = path.open("rb")
    except OSError as error:
        raise AutoshardError(f"cannot read {path}: {error.strerror}.") from None
    with file:
        yield _source(file, path)


def _source(file: IO[bytes], path: Path) -> Source:
    head = file.read(4096)
    file.seek(0)
    if head.startswith(b"PK\x03\x04"):
        snapshot = Snapshot(file, path)
        return Source(snapshot.module(), snapshot, snapshot.manifest.platform)
    if (size := path.stat().st_size) > MAX_PROGRAM_BYTES:
        raise LimitError(f"{path} is {format_bytes(size)}, and a program's limit is {format_bytes(MAX_PROGRAM_BYTES)}.")
    if not head.strip():
        raise AutoshardError(f"{path} is empty. Give {_KINDS}.")
    if b"autoshard-plan" in head and b"{" in head[:8]:
        raise AutoshardError(f"{path} is a plan, which holds no program. Write a snapshot with step.snapshot().")
    data = file.read()
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        with mlir.make_ir_context():
            if head.startswith(_BYTECODE):
                is_portable = b"StableHLO_v" in head[:32]
                return Source(deserialize_portable_artifact(data) if is_portable else ir.Module.parse(data))
            if is_wide or b"\0" not in head:
                return Source(ir.Module.parse(data.decode("utf-16" if is_wide else "utf-8-sig")))
    except (ir.MLIRError, RuntimeError, UnicodeError) as error:
        raise _unreadable(path, error) from None
    if _BYTECODE not in data:  # an export embeds its module as bytecode
        raise AutoshardError(f"{path} is not {_KINDS}, or is truncated.")
    return _export(data, path)


def _export(data: bytes, path: Path) -> Source:
    if importlib.util.find_spec("flatbuffers") is None:
        raise AutoshardError(f"{path} looks like a jax.export, which needs: pip install flatbuffers.")
    try:
        exported = _deserialize(data)
        with mlir.make_ir_context():
            module = deserialize_portable_artifact(exported.mlir_module_serialized)
    except Exception as error:  # a flatbuffer has no checks, so a damaged one fails in any way
        raise _unreadable(path, error) from None
    platforms = exported.platforms
    platform = "cpu" if "cpu" in platforms else platforms[0]
    if len(platforms) > 1:
        modules.fix_first_argument(module, platforms.index(platform))
    return Source(module, None, "gpu" if platform in ("cuda", "rocm") else platform)


def _deserialize(data: bytes) -> Any:
    """The user's pytree classes are not here, so each one that JAX asks for is read as a tuple, its data unopened."""
    while True:
        try:
            return jax.export.deserialize(bytearray(data))
        except ValueError as error:
            if not (missing := re.search("unregistered type `(.*?)`", str(error))):
                raise
        jax.export.register_pytree_node_serialization(
            type("StandIn", (), {}),
            serialized_name=missing[1],
            serialize_auxdata=lambda _: b"",
            deserialize_auxdata=lambda _: None,
            from_children=lambda _, children: tuple(children),
        )


def _unreadable(path: Path, error: Exception) -> AutoshardError:
    reason = " ".join(str(error).split())[:300] or type(error).__name__
    return AutoshardError(f"{path} is not {_KINDS} that jax {jax.__version__} can read, or is truncated: {reason}")

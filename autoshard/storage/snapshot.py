"""Snapshots: a ZIP archive of a program, its plan and its arguments, which holds no Python."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
from jax.extend.mlir import deserialize_portable_artifact, ir
from jax.interpreters import mlir

from autoshard import compat
from autoshard.errors import AutoshardError
from autoshard.mesh import MAX_DEVICES
from autoshard.plan import Plan
from autoshard.program import Leaf, Program
from autoshard.storage import documents, files, plan_file, portable, records
from autoshard.units import format_bytes

VERSION = 1
MAX_PROGRAM_BYTES = 2 * 10**9
_MANIFEST, _PLAN, _PORTABLE, _EXACT = "snapshot.json", "plan.json", "program.stablehlo", "program.mlirbc"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a reader needs before it starts a JAX backend. ``donated`` numbers arguments."""

    jax: str
    platform: str
    devices: int
    donated: tuple[int, ...]
    has_arguments: bool


def write(path: str | os.PathLike[str], program: Program, plan: Plan, leaves: Sequence[Any] | None) -> None:
    """With several processes, all of them call this, and the one that has the mesh's first device writes."""
    if plan.parts:
        raise AutoshardError(
            "snapshots do not cover plans with pipeline stages. Take the snapshot of the step without stages, or keep "
            "only the plan with plan.save()."
        )
    for leaf, described in zip(leaves or (), program.arguments):
        if isinstance(leaf, jax.ShapeDtypeStruct) or (isinstance(leaf, jax.Array) and leaf.is_deleted()):
            state = "is only a shape" if isinstance(leaf, jax.ShapeDtypeStruct) else "has been deleted or donated"
            raise AutoshardError(f"argument {described.path} {state}. Pass an array, or include_args=False.")
    first = (plan.mesh.devices or jax.local_devices())[0]
    donated = tuple(i for i, leaf in enumerate(program.arguments) if leaf.donated)
    platform = "gpu" if program.target.platform in ("cuda", "rocm") else program.target.platform
    manifest = Manifest(jax.__version__, platform, plan.mesh.size, donated, leaves is not None)
    arrays = map(_on_host, leaves or (), program.arguments)  # one at a time, so that the host never holds them all
    try:
        if first.process_index == jax.process_index():
            with files.replacing(path) as file:
                _write_archive(file, manifest, program, plan, arrays)
    except OSError as error:
        raise AutoshardError(
            f"cannot write a snapshot to {path}: {error.strerror}. Choose a file in a folder that can be written."
        ) from None
    finally:
        for _ in arrays if jax.process_count() > 1 else ():  # gathering takes every process, even after an error
            pass


def _write_archive(file: IO[bytes], manifest: Manifest, program: Program, plan: Plan, arrays: Iterator[Any]) -> None:
    exact = io.BytesIO()
    program.mlir.operation.write_bytecode(exact)
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: Any) -> None:
            member = zipfile.ZipInfo(name)  # undated, so that equal snapshots are equal files
            member.external_attr = 0o644 << 16
            archive.writestr(member, data)

        add(_MANIFEST, documents.write("snapshot", VERSION, records.to_data(manifest)))
        add(_PLAN, plan_file.dumps(plan))
        add(_PORTABLE, portable.write(exact.getvalue()))
        add(_EXACT, exact.getvalue())
        for index, array in enumerate(arrays):
            add(f"arguments/{index}.bin", array.reshape(-1).view(np.uint8).data)


def _on_host(leaf: Any, described: Leaf) -> np.ndarray:
    """The leaf as the module sees it: a typed key as its bits, and a Python number in the dtype it was traced in."""
    if described.dtype == jax.dtypes.float0:
        return np.zeros(described.shape, bool)
    dtype = described.dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        leaf, dtype = jax.random.key_data(leaf), np.uint32
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        leaf = compat.process_allgather(leaf, tiled=True)
    return np.asarray(leaf, dtype, order="C")


class Snapshot:
    """Reads a snapshot's members on demand. Each one's size is checked before it is read, and its CRC after."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._path = path
        try:
            self._archive = zipfile.ZipFile(file)
        except _ZIP_ERRORS:
            raise self.damaged("its table of contents is missing, as in a truncated file") from None
        body = documents.read("snapshot", VERSION, self._member(_MANIFEST, plan_file.MAX_BYTES), str(path))
        try:
            self.manifest: Manifest = records.from_data(Manifest, body, "")
        except records.FieldError as error:
            raise self.damaged(f"in {_MANIFEST}, {error}") from None
        if self.manifest.devices > MAX_DEVICES:
            raise self.damaged(f"in {_MANIFEST}, devices is too large a number: the limit is {MAX_DEVICES:,}")

    def plan(self) -> Plan:
        plan = plan_file.loads(self._member(_PLAN, plan_file.MAX_BYTES), f"{_PLAN} in {self._path}")
        if plan.mesh.size != self.manifest.devices or plan.parts:
            raise self.damaged(f"{_PLAN} and {_MANIFEST} describe different meshes")
        return plan

    def module(self) -> Any:
        """Under the JAX that wrote it, the very module that was planned; else its portable, rewritten form."""
        context = mlir.make_ir_context()
        if self.manifest.jax == jax.__version__:
            with contextlib.suppress(ir.MLIRError):  # another build of jaxlib
                return ir.Module.parse(self._member(_EXACT, MAX_PROGRAM_BYTES), context=context)
        artifact = self._member(_PORTABLE, MAX_PROGRAM_BYTES)
        try:
            with context:
                return deserialize_portable_artifact(artifact)
        except RuntimeError as error:
            raise AutoshardError(
                f"jax {jax.__version__} cannot read the program in {self._path}, which jax {self.manifest.jax} wrote: "
                f"{error}. Replay it with that version."
            ) from None

    def argument(self, index: int, leaf: Leaf) -> np.ndarray:
        name, size = f"arguments/{index}.bin", leaf.dtype.itemsize * math.prod(leaf.shape)
        data = self._member(name, size)
        if len(data) != size:
            raise self.damaged(f"{name} has {len(data)} bytes, but {leaf.path} takes {size}")
        return np.frombuffer(data, leaf.dtype).reshape(leaf.shape)

    def damaged(self, why: str) -> AutoshardError:
        return AutoshardError(f"{self._path} is damaged, or is not a snapshot: {why}. Copy or write it again.")

    def _member(self, name: str, limit: int) -> bytes:
        try:
            if (size := self._archive.getinfo(name).file_size) > limit:
                raise self.damaged(f"{name} is {format_bytes(size)}, over its limit of {format_bytes(limit)}")
            if self._archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise self.damaged(f"{name} is compressed in a way that cannot be unpacked within a limit")
            with self._archive.open(name) as member:
                return member.read(size)
        except KeyError:
            raise self.damaged(f"it has no {name}") from None
        except _ZIP_ERRORS as error:
            raise self.damaged(f"cannot read {name} ({error})") from None

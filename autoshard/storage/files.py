"""Reads files up to a limit, and writes them so that a reader sees the old contents or the new, if the writer dies."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

#: What a killed writer leaves behind, beside the file that it meant to write.
DRAFTS = ".autoshard-*.draft"


def read_at_most(path: str | os.PathLike[str], limit: int) -> bytes | None:
    """None for a file, pipe or device that holds more than ``limit`` bytes. Raises ``OSError``."""
    with Path(path).expanduser().open("rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            return None
        data = file.read(limit + 1)
    return data if len(data) <= limit else None


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` if the block ends without an error. Raises ``OSError``."""
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():  # a pipe or a device must not be renamed over
        with target.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(target))
    draft = target.with_name(DRAFTS.replace("*", secrets.token_hex(8)))
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Raises ``OSError``, and then leaves ``path`` as it was."""
    with replacing(path) as file:
        file.write(data)

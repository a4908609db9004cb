"""Write a file whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bnfold.errors import InputError


def require_writable(path: Path) -> None:
    """Fail before the work starts, rather than after it."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    with scratch_beside(path):
        pass


@contextmanager
def scratch_beside(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A file that can be renamed to `path`, and that is removed if it has not been."""
    scratch = path.with_name(f".bnfold-{os.urandom(6).hex()}.tmp")
    try:
        stream = scratch.open("xb")
        try:
            with stream:
                yield scratch, stream
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    require_writable(path)
    with scratch_beside(path) as (scratch, stream):
        yield stream
        stream.close()
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)

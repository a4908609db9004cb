"""Write a file whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bnfold.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the output in whatever the system refuses on the way to it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def is_same_place(a: Path, b: Path) -> bool:
    # Unlike Path.resolve, this accepts a loop of links.
    return os.path.realpath(a) == os.path.realpath(b)


def require_writable(path: Path) -> None:
    """Fail before the work starts, rather than after it."""
    with writing(path):
        if not path.parent.is_dir():
            raise OSError(f"the folder {path.parent} does not exist")
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
    with scratch_beside(path):
        pass


@contextmanager
def scratch_beside(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A file that can be renamed to `path`, and that is removed if it has not been."""
    scratch = path.with_name(f".bnfold-{os.urandom(6).hex()}.tmp")
    with writing(path):
        stream = scratch.open("xb")
        try:
            with stream:
                yield scratch, stream
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    require_writable(path)
    with scratch_beside(path) as (scratch, stream):
        yield stream
        stream.close()
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)

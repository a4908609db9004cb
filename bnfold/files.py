"""Write a file whole or not at all."""

import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bnfold.errors import os_errors_as


def is_same_place(a: Path, b: Path) -> bool:
    # Unlike Path.resolve, this accepts a loop of links.
    return os.path.realpath(a) == os.path.realpath(b)


def require_writable(path: Path) -> None:
    """Fail before the work starts, rather than after it."""
    with os_errors_as(f"cannot write {path}"):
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
    with os_errors_as(f"cannot write {path}"):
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


@contextmanager
def turn_in(folder: Path) -> Iterator[None]:
    """Wait for other writers to the folder. The lock needs no file, and ends with the process."""
    with ExitStack() as stack:
        # Windows and some network file systems cannot lock a folder.
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def is_torchscript(path: Path) -> bool:
    """By its content, since it goes by many suffixes."""
    with suppress(OSError, ValueError, zipfile.BadZipFile):
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False

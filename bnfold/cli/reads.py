"""Which files a command has read, so that no output replaces one.

A model's own code and its libraries open files that no argument names: the shards of a
checkpoint, a configuration, a helper module. Python's audit events show them all.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

# Each is the absolute paths that have been opened since its `record_reads` began.
_recordings: list[set[str]] = []


@contextmanager
def record_reads() -> Iterator[set[str]]:
    _install_hook()
    _recordings.append(set())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def was_read(path: Path, opened: set[str]) -> bool:
    # A module that Python imports from its bytecode is never opened itself.
    sources = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    return path.exists() and any(_is_same_file(path, other) for other in {*opened, *sources})


def is_foreign_safetensors(path: Path) -> bool:
    """The safetensors library reads without an audit event, so any such file may have been read.

    Those that bnfold wrote can be made again. Trained weights cannot.
    """
    with suppress(OSError), path.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        if size < path.stat().st_size:
            header = stream.read(size)
            return header.startswith(b'{"') and b'"bnfold":' not in header
    return False


def _is_same_file(path: Path, other: object) -> bool:
    with suppress(OSError, ValueError):
        return isinstance(other, str) and path.samefile(other)
    return False


@cache
def _install_hook() -> None:
    """A hook cannot be removed, so one serves every recording."""
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _recordings:
        path, _, flags = arguments
        if not isinstance(path, int) and not flags & os.O_WRONLY:
            with suppress(OSError):
                _recordings[-1].add(str(Path(os.fsdecode(path)).absolute()))

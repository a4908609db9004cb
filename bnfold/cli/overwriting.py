"""No output or report may replace a file that the command reads.

A model's own code and its libraries open files that no argument names: the shards of a
checkpoint, a configuration, a helper module. Python's audit events show those.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.errors import InputError
from bnfold.files import is_same_place, require_writable
from bnfold.report.messages import Refuse

if TYPE_CHECKING:
    from bnfold.api.sources import NamedModel

# Each is the absolute paths that have been opened since its recording began.
_recordings: list[set[str]] = []


class OverwriteGuard:
    def __init__(
        self,
        sources: Sequence[NamedModel],
        inputs: Path | None,
        model_path: Path | None,
        report_path: Path | None,
    ) -> None:
        """What the arguments themselves name is refused at once."""
        named = [inputs, *(path for source in sources for path in source.named_files())]
        if model_path:
            from bnfold.api.jobs import require_destination

            require_destination(model_path)
            # A model may be folded in place, since the result computes the same.
            in_place = [Path(s.text) for s in sources if s.can_be_replaced_by(model_path)]
            _require_other_file(model_path, [path for path in named if path not in in_place])
            if _is_foreign_safetensors(model_path):
                raise InputError(Refuse.TRAINED_WEIGHTS(path=model_path))
            if any(is_same_place(model_path, path) for path in in_place):
                model_path = None
        self._at_stake = [path for path in (model_path, report_path) if path and path.exists()]
        if report_path:
            _require_other_file(report_path, [*named, model_path])
        if report_path in self._at_stake:
            # onnxruntime opens these unseen. Saving a model refuses them by itself.
            data_files = [file for source in sources for file in source.data_files()]
            _require_other_file(self._at_stake[-1], data_files)
        self._opened: set[str] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self._at_stake:
            _install_hook()
        _recordings.append(self._opened)
        try:
            yield
        finally:
            _recordings.pop()

    def require_unread(self) -> None:
        for path in self._at_stake:
            # A module that Python imports from its bytecode is never opened itself.
            modules = [
                vars(module).get("__file__") for module in list(sys.modules.values()) if module
            ]
            if any(_is_same_file(path, other) for other in {*self._opened, *modules}):
                raise InputError(Refuse.ALSO_READ(path=path))


def _require_other_file(path: Path, others: Sequence[Path | None]) -> None:
    require_writable(path)
    if any(other and is_same_place(other, path) for other in others):
        raise InputError(Refuse.ALSO_READ(path=path))


def _is_foreign_safetensors(path: Path) -> bool:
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

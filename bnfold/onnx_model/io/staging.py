"""Write a result once, under a temporary name beside its destination, and check it there."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bnfold.errors import InputError, os_errors_as
from bnfold.onnx_model.io.loading import load, load_in_place
from bnfold.onnx_model.io.saving import save
from bnfold.onnx_model.model import OnnxModel


class Stage:
    def __init__(self, destination: Path, cleanup: ExitStack) -> None:
        self._destination, self._cleanup = destination, cleanup
        # The model that was written last, and its file.
        self._written: tuple[OnnxModel, Path] | None = None

    def write(self, model: OnnxModel, *, may_point_to_file: bool) -> OnnxModel:
        """Returns the model as the file has it. The model itself must not change afterwards."""
        with os_errors_as(f"cannot write {self._destination}"):
            made = tempfile.TemporaryDirectory(".tmp", ".bnfold-", self._destination.parent)
            path = Path(self._cleanup.enter_context(made)) / self._destination.name
        try:
            save(model, path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), str(self._destination))) from error
        self._written = model, path
        is_in_place = may_point_to_file and not model.needs_data_file and path.name.isascii()
        return load_in_place(path) if is_in_place else load(path)

    def file_of(self, model: OnnxModel, destination: Path) -> Path | None:
        if self._written and self._written[0] is model and destination == self._destination:
            return self._written[1]
        return None


@contextmanager
def staging(destination: Path) -> Iterator[Stage]:
    """What has not been moved to the destination by the end is removed."""
    with ExitStack() as cleanup:
        yield Stage(destination, cleanup)

"""What `bnfold.fold` returns."""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeAlias

from onnx import ModelProto

from bnfold.engine.outcome import Outcome
from bnfold.errors import InputError
from bnfold.files import is_same_place
from bnfold.onnx_model.io.saving import save
from bnfold.onnx_model.io.staging import Stage
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.entries import WeightRange
from bnfold.report.messages import Refuse
from bnfold.report.records import Report

if TYPE_CHECKING:
    from torch import nn
    from typing_extensions import TypeVar

    # A path gives an ONNX model.
    Model = TypeVar("Model", ModelProto, nn.Module, default=ModelProto)
else:
    from typing import TypeVar

    Model = TypeVar("Model")

StrPath: TypeAlias = "str | os.PathLike[str]"

log = logging.getLogger(__name__)


class FoldResult(ABC, Generic[Model]):
    """A folded model, and the report of what was done to it."""

    def __init__(self, report: Report, outcome: Outcome) -> None:
        self.report = report
        self._outcome = outcome

    @property
    @abstractmethod
    def model(self) -> Model:
        """An `onnx.ModelProto` or an `nn.Module`. Any external data is read in on first use."""

    @abstractmethod
    def save(self, path: StrPath) -> Report:
        """Write it whole or not at all, and return the report of what was written.

        A PyTorch model goes to .pt2, .safetensors or .onnx. The last is an export of the original,
        with a check and a report of its own.
        """


class OnnxResult(FoldResult[ModelProto]):
    def __init__(
        self, report: Report, outcome: Outcome, model: OnnxModel, stage: Stage | None = None
    ) -> None:
        super().__init__(report, outcome)
        self.file, self._stage = model, stage

    @property
    def model(self) -> ModelProto:
        self.file.had_data_file |= bool(self.file.folder)
        return self.file.native()

    def save(self, path: StrPath) -> Report:
        if self.report.float16:
            require_other_than_sources(Path(path), self.file.source_files[:1])
        log.info("Writing %s", path)
        staged = self._stage.file_of(self.file, Path(path)) if self._stage else None
        save(self.file, Path(path), staged)
        return self.report


def require_other_than_sources(path: Path, sources: Sequence[Path]) -> None:
    """For a result that has lost digits."""
    if any(is_same_place(path, source) for source in sources):
        raise InputError(Refuse.LOSSY_IN_PLACE(path=path))


def weight_ranges(result: FoldResult[Model]) -> list[WeightRange]:
    """For the HTML page. It is no method, because those are promised to users."""
    return result._outcome.weight_ranges()

"""Turn whatever names a model into the model."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from onnx import ModelProto

from bnfold.errors import InputError
from bnfold.files import is_torchscript
from bnfold.onnx_model.io import loading
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import LoadOptions

if TYPE_CHECKING:
    from bnfold.torch_model.model import SourceModule

log = logging.getLogger(__name__)

# An ONNX model that is ours to change, or a PyTorch module that is not.
Source: TypeAlias = "OnnxModel | SourceModule"

_TORCH_SUFFIXES = (".pt2", ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".torchscript", ".ts")


@dataclass(frozen=True)
class NamedModel:
    """A MODEL of the command line. Only this runs code or downloads; a plain path never does."""

    text: str
    options: LoadOptions = field(default_factory=LoadOptions)

    @property
    def is_pytorch(self) -> bool:
        path = Path(self.text)
        if path.is_file() and (path.suffix.lower() in _TORCH_SUFFIXES or is_torchscript(path)):
            return True
        return ":" in self.text[2:] and path.suffix.lower() != ".onnx" and not path.exists()

    def open(self) -> Source:
        if not self.is_pytorch:
            return open_model(self.text)
        from bnfold.torch_model.load.finding import find

        return find(self.text, self.options)

    def named_files(self) -> list[Path | None]:
        """The model's own file or that of its factory, and its weights."""
        factory_file = Path(self.text.rpartition(":")[0]) if self.is_pytorch else None
        return [Path(self.text), factory_file, self.options.weights]

    def data_files(self) -> tuple[Path, ...]:
        return () if self.is_pytorch else loading.load(Path(self.text)).source_files[1:]

    def can_be_replaced_by(self, output: Path) -> bool:
        """The output would be a model of the same format."""
        return not self.is_pytorch or Path(self.text).suffix == output.suffix == ".pt2"


def open_model(model: object) -> Source:
    if isinstance(model, ModelProto):
        return loading.adopt(model)
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if path.suffix.lower() == ".py":
            raise InputError(f"{path}: name the function that builds the model, as in {path}:build")
        if is_torchscript(path):
            raise InputError(f"{path} is TorchScript: open it with torch.jit.load, and pass that")
        log.info("Loading %s", path)
        return loading.load(path)
    # Whoever has a module has imported torch, and an ONNX user never should.
    if torch := sys.modules.get("torch"):
        from bnfold.torch_model.model import SourceModule

        if isinstance(model, torch.nn.Module):
            return SourceModule(model)
        if isinstance(model, torch.export.ExportedProgram):
            return SourceModule.of_program(model)
    raise InputError(
        "a model is a torch.nn.Module, an ExportedProgram, an onnx.ModelProto or a path, "
        f"not a {type(model).__name__}"
    )


def exclusive_if(models: Sequence[object]) -> AbstractContextManager[None]:
    """Work on a PyTorch model changes settings of the whole process, so threads take turns."""
    if all(isinstance(model, OnnxModel) for model in models):
        return nullcontext()
    from bnfold.torch_model.compat.process import exclusive

    return exclusive()

"""Turn whatever names a model into the model."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from bnfold.errors import InputError
from bnfold.onnx_model.io import loading
from bnfold.onnx_model.model import OnnxModel

if TYPE_CHECKING:
    from bnfold.torch_model.model import SourceModule

log = logging.getLogger(__name__)

_TORCH_SUFFIXES = (".pt2", ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".torchscript", ".ts")


@dataclass(frozen=True)
class Named:
    """A MODEL of the command line. Only this runs code or downloads; a plain path never does."""

    text: str
    weights: Path | None = None
    trust: bool = False
    weights_key: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def data_files(self) -> tuple[Path, ...]:
        return () if self.is_pytorch else loading.load(Path(self.text)).source_files[1:]

    @property
    def is_pytorch(self) -> bool:
        path = Path(self.text)
        if path.suffix.lower() in _TORCH_SUFFIXES and path.is_file():
            return True
        return ":" in self.text[2:] and path.suffix.lower() != ".onnx" and not path.exists()


def open_model(model: Any) -> OnnxModel | SourceModule:
    """An ONNX model that is ours to change, or a PyTorch module that is not."""
    if isinstance(model, ModelProto):
        return loading.adopt(model)
    if isinstance(model, Named) and model.is_pytorch:
        from bnfold.torch_model.load.finding import find

        return find(
            model.text,
            model.weights,
            trust=model.trust,
            key=model.weights_key,
            arguments=model.arguments,
        )
    if isinstance(model, Named | str | os.PathLike):
        path = Path(model.text if isinstance(model, Named) else model)
        if path.suffix.lower() == ".py":
            raise InputError(f"{path}: name the function that builds the model, as in {path}:build")
        log.info("Loading %s", path)
        return loading.load(path)
    # Whoever has a module has imported torch, and an ONNX user never should.
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from bnfold.torch_model.model import SourceModule

        return SourceModule(model)
    raise InputError(
        f"a model is a torch.nn.Module, an onnx.ModelProto or a path, not a {type(model).__name__}"
    )


def exclusive_if(models: Sequence[object]) -> AbstractContextManager[None]:
    """Work on a PyTorch model changes settings of the whole process, so threads take turns."""
    if all(isinstance(model, OnnxModel) for model in models):
        return nullcontext()
    from bnfold.torch_model.compat.process import exclusive

    return exclusive()

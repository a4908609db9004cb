"""A fine-tuning step after `freeze`, as a ratio to one with torch's BatchNorms in eval mode."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torchvision import models

from benchmarks.models.architectures import calibrated
from benchmarks.tools import print_table
from bnfold.nn import freeze
from bnfold.runtime.timing import time_interleaved

_TURNS = 9
_BOXES = {"boxes": torch.tensor([[20.0, 30, 120, 200]]), "labels": torch.tensor([1])}
MODELS: dict[str, Callable[[], nn.Module]] = {
    "ResNet-50": models.resnet50,
    "MobileNetV2": models.mobilenet_v2,
    "SSDLite, at its 320 pixels": partial(
        models.detection.ssdlite320_mobilenet_v3_large, weights_backbone=None, num_classes=3
    ),
}


def _loss(model: nn.Module, x: Tensor) -> Tensor:
    if isinstance(model, models.detection.ssd.SSD):
        return sum(model(list(x), [_BOXES] * len(x)).values())
    return model(x).square().mean()


def _step(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    _loss(model, x).backward()


def _saved_bytes(model: nn.Module, x: Tensor) -> int:
    """Each block of memory counts once, and the parameters do not."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, id):
        _loss(model, x)
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


def _row(name: str) -> list[str]:
    torch.manual_seed(0)
    x = torch.rand(8, 3, 224, 224)
    plain = calibrated(MODELS[name](), x)
    frozen = freeze(copy.deepcopy(plain), x).train()
    for module in plain.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)
    ours = time_interleaved([partial(_step, model, x) for model in (plain, frozen)], _TURNS)[1]
    share = _saved_bytes(frozen, x) / _saved_bytes(plain, x)
    return [name, f"{share:.2f}", f"{1 / ours.speedup:.2f}"]


if __name__ == "__main__":
    print_table(["Model", "Bytes saved for backward", "Time of a step"], map(_row, MODELS))

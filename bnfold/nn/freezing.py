"""Fine-tuning with frozen statistics, in which a layer and its BN are computed as one."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from bnfold.nn.conversion import Model, require_module
from bnfold.torch_model.compat.internals import unwrapped
from bnfold.torch_model.compat.process import exclusive
from bnfold.torch_model.frozen import (
    FusedForward,
    RequireOpened,
    UsedApart,
    freeze_statistics,
    keeps_statistics,
    thaw,
    unfuse,
)
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.seals import Pair
from bnfold.torch_model.trace.recording import record
from bnfold.torch_model.trace.state import repeatable


def freeze(model: Model, example_inputs: Any = None) -> Model:
    """Freeze the statistics of every BatchNorm, in place, so that `train()` does not undo it.

    Gamma and beta still learn. The model keeps its class, its parameters and its state dict.

    Args:
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. With these,
            a layer whose result only its BatchNorm reads is computed with it as one layer. That
            has the same gradients, and keeps one tensor less for them.

    Example:
        >>> import bnfold, torch
        >>> from torch import nn
        >>> model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), torch.randn(2, 3, 8, 8)
        >>> bnfold.nn.freeze(model, x).train()(x).sum().backward()
        >>> model[1].running_mean.any().item(), model[1].bias.grad.any().item()
        (False, True)
    """
    require_module(model)
    if example_inputs is not None:
        with exclusive():
            pairs = _safe_pairs(TorchModel.of(model, example_inputs))
        _fuse(unwrapped(model), pairs)
    freeze_statistics(model)
    return model


def unfreeze(model: Model) -> Model:
    """Undo `freeze`, in place. Each BatchNorm is then in the mode that it was last asked for.

    Example:
        >>> import bnfold
        >>> from torch import nn
        >>> bnfold.nn.unfreeze(bnfold.nn.freeze(nn.BatchNorm2d(8))).training
        True
    """
    require_module(model)
    thaw(model)
    return model


def _safe_pairs(copy: TorchModel) -> list[Pair]:
    """Those that a kept class would fold, and that every call in the example uses together."""
    model = copy.flat.model
    pairs = [
        (first, second)
        for first, second in sorted(record(copy).pairs)
        if FusedForward.suits(model.get_submodule(first))
        and keeps_statistics(model.get_submodule(second))
    ]
    while True:
        _fuse(model, pairs)
        try:
            with repeatable(model), torch.enable_grad():
                copy.flat(*(tensor.clone() for tensor in copy.example))
        except UsedApart as error:
            pairs = [pair for pair in pairs if pair[0] != error.pair[0]]
        else:
            return pairs


def _fuse(model: nn.Module, pairs: list[Pair]) -> None:
    unfuse(model)
    for pair in pairs:
        layer, norm = (_submodule(model, path) for path in pair)
        vars(layer)["forward"] = FusedForward(layer, norm, pair)
    if pairs:
        model.register_forward_hook(RequireOpened())


def _submodule(model: nn.Module, path: str) -> nn.Module:
    """By a path without the wrappers for compilation and parallelism."""
    for name in path.split("."):
        model = unwrapped(model.get_submodule(name))
    return model

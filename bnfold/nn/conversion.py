"""Between torch's BatchNorm layers and ours.

A layer changes its class and stays the same object, with the same tensors. So whatever refers to
it holds: a second parent, an optimizer, a hook and its handle, or the caller's own variable.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from bnfold.errors import InputError
from bnfold.nn.layers import BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d
from bnfold.torch_model.compat.internals import TorchBatchNorm, slots

Model = TypeVar("Model", bound=nn.Module)

_CLASSES_FROM_TORCH: dict[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: BatchNorm,
}
_CLASSES_TO_TORCH = {ours: theirs for theirs, ours in _CLASSES_FROM_TORCH.items()}
_TENSORS = ("weight", "bias", "running_mean", "running_var")


def convert(
    model: Model, *, sync: bool = False, process_group: dist.ProcessGroup | None = None
) -> Model:
    """Turn torch's BatchNorms into ours, in place, so that training continues identically.

    `sync=True` makes all our layers in the model share statistics over `process_group`; a
    SyncBatchNorm keeps doing so either way. Layers with behaviour of their own, or with
    `track_running_stats=False`, are left alone.

    Example:
        >>> import bnfold
        >>> from torch import nn
        >>> model = bnfold.nn.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
        >>> isinstance(model[1], bnfold.nn.BatchNorm2d), model[1].decay
        (True, 0.9)
    """
    for layer in _modules_of(model):
        base = _plain_base(layer, _CLASSES_FROM_TORCH)
        if base is None or not layer.track_running_stats:
            continue
        momentum = layer.momentum
        del layer.momentum
        layer.__class__ = _CLASSES_FROM_TORCH[base]
        layer.momentum = momentum
        layer.unbiased = True
        layer.sync = base is nn.SyncBatchNorm
        layer.process_group = getattr(layer, "process_group", None)
    if sync:
        _synchronize(model, process_group)
    return model


def revert(model: Model) -> Model:
    """Turn our BatchNorms into torch's, in place: a SyncBatchNorm for one with `sync=True`.

    Outputs and gradients stay the same. From here on the variance is tracked unbiased.

    Example:
        >>> import bnfold
        >>> from torch import nn
        >>> layer = bnfold.nn.revert(bnfold.nn.BatchNorm2d(8, decay=0.99))
        >>> type(layer) is nn.BatchNorm2d, layer.momentum
        (True, 0.01)
    """
    for layer in _modules_of(model):
        base = _plain_base(layer, _CLASSES_TO_TORCH)
        if base is None:
            continue
        target = nn.SyncBatchNorm if layer.sync else _CLASSES_TO_TORCH[base]
        momentum, is_tracking = layer.momentum, layer.track_running_stats
        del layer.decay, layer.unbiased, layer.sync
        if target is not nn.SyncBatchNorm:
            del layer.process_group
        layer.__class__ = target
        layer.momentum, layer.track_running_stats = momentum, is_tracking
    return model


def _synchronize(model: nn.Module, group: dist.ProcessGroup | None) -> None:
    unsynchronized = []
    for name, layer in model.named_modules():
        if isinstance(layer, BatchNorm):
            layer.sync, layer.process_group = True, group
        elif isinstance(layer, TorchBatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            unsynchronized.append(name or "the model")
    if unsynchronized:
        warnings.warn(
            "these BatchNorms cannot be converted, so each rank will use its own statistics "
            f"in them: {', '.join(unsynchronized)}",
            stacklevel=3,
        )


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, but got {type(model).__name__}")


def _modules_of(model: nn.Module) -> list[Any]:
    require_module(model)
    return list(model.modules())


def _plain_base(layer: nn.Module, bases: Collection[type]) -> type | None:
    """The class among `bases` that `layer` behaves exactly as, if any."""
    ancestors = type(layer).__mro__
    base = next((cls for cls in ancestors if cls in bases), None)
    if base is None or "forward" in vars(layer):
        return None
    if any(_adds_behaviour(cls) for cls in ancestors if cls not in base.__mro__):
        return None
    # Pruning and weight normalization replace a parameter by a value that a hook computes.
    if not all(name in slots(layer, "parameters") | slots(layer, "buffers") for name in _TENSORS):
        return None
    return base


def _adds_behaviour(cls: type) -> bool:
    """A subclass that only chooses constructor arguments adds none."""
    return any(
        name != "__init__" and (callable(value) or not name.startswith("__"))
        for name, value in vars(cls).items()
    )

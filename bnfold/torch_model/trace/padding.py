"""Refuse a model whose outputs depend on how a TransformerEncoder fills its padding.

Without gradients it packs a padded batch into a nested tensor, and returns zeros at the padded
positions. With gradients, and in any trace, it computes values there. No graph can do both.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from bnfold.report.messages import Refuse, some
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import NotTraceable, run_example


def require_unseen_padding(model: TorchModel) -> None:
    encoders = {
        name or "the model": module
        for name, module in model.flat.model.named_modules()
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)
    }
    if not encoders:
        return
    _, packed = run_example(model.flat, model.example)
    with _unpacked(list(encoders.values())):
        _, traced = run_example(model.flat, model.example)
    for ours, theirs in zip(packed, traced, strict=True):
        # The two paths round differently, which is far less than what padding changes.
        if ours.is_floating_point() and ours.shape == theirs.shape:
            limit = torch.finfo(ours.dtype).eps ** 0.5 * theirs.norm()
            if (ours - theirs).norm() > limit:
                raise NotTraceable(Refuse.NESTED_PADDING(names=some(list(encoders))))


@contextmanager
def _unpacked(encoders: list[nn.TransformerEncoder]) -> Iterator[None]:
    for encoder in encoders:
        encoder.use_nested_tensor = False
    try:
        yield
    finally:
        for encoder in encoders:
            encoder.use_nested_tensor = True

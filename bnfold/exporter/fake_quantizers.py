"""Freeze the fake quantizers of a model that was prepared for quantization-aware training."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.report.messages import Message, Warn, some
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.copies import eval_copy


class FrozenQuantizer(nn.Module):
    """What a fake quantizer computes once it has stopped observing, in a form that exports."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        observer = quantizer.activation_post_process
        self.limits = observer.quant_min, observer.quant_max
        self.axis = quantizer.ch_axis
        self.scales = quantizer.scale.detach().clone()
        self.zero_points = quantizer.zero_point.int()
        self.per_tensor: tuple[float, int] | None = None
        if not quantizer.is_per_channel:
            self.per_tensor = float(self.scales), int(self.zero_points)

    def forward(self, x: Tensor) -> Tensor:
        low, high = self.limits
        # ONNX has only the whole range of a byte, so a narrower one is clipped to beforehand.
        whole = (-128, 127) if low < 0 else (0, 255)
        limits = whole if whole[0] <= low and high <= whole[1] else self.limits
        if limits != self.limits:
            shape = [-1 if axis == self.axis % x.dim() else 1 for axis in range(x.dim())]
            floor, ceiling = (
                ((n - self.zero_points) * self.scales).view(shape) for n in self.limits
            )
            x = x.maximum(floor).minimum(ceiling)
        if self.per_tensor:
            return torch.fake_quantize_per_tensor_affine(x, *self.per_tensor, *limits)
        return torch.fake_quantize_per_channel_affine(
            x, self.scales, self.zero_points, self.axis, *limits
        )


def with_frozen_quantizers(model: TorchModel) -> tuple[TorchModel, list[Message]]:
    """Also returns a warning if any quantizer was still observing."""
    if not any(map(_is_fake_quantizer, model.flat.modules())):
        return model, []
    module = eval_copy(model.flat.model)
    observing = []
    for path, inner in list(module.named_modules(remove_duplicate=False)):
        quantizer: Any = inner
        if path and _is_fake_quantizer(inner):
            if quantizer.observer_enabled[0]:
                observing.append(path)
            frozen = (
                FrozenQuantizer(quantizer) if quantizer.fake_quant_enabled[0] else nn.Identity()
            )
            module.set_submodule(path, frozen.eval())
    warnings = [Warn.STILL_OBSERVING(quantizers=some(observing, most=1))] if observing else []
    return replace(model, flat=Flat(module, model.flat.calling)), warnings


def _is_fake_quantizer(module: nn.Module) -> bool:
    return hasattr(module, "fake_quant_enabled") and hasattr(module, "is_per_channel")

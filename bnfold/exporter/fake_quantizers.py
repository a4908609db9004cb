"""Freeze the fake quantizers of a model that was prepared for quantization-aware training."""

from typing import Any

import torch
from torch import Tensor, nn

from bnfold.report.messages import Message, Warn, some
from bnfold.torch_model.model import TorchModel


class FrozenQuantizer(nn.Module):
    """What a fake quantizer computes once it has stopped observing, in a form that exports."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        observer = quantizer.activation_post_process
        self.limits = observer.quant_min, observer.quant_max
        self.axis = quantizer.ch_axis
        self.scales = quantizer.scale.detach().clone()
        self.zero_points = quantizer.zero_point.detach().clone()
        # ONNX has no zero point between two integers.
        self.is_arithmetic = bool((self.zero_points != self.zero_points.int()).any())
        if not self.is_arithmetic:
            self.zero_points = self.zero_points.int()
        self.per_tensor: tuple[float, int] | None = None
        if not quantizer.is_per_channel:
            self.per_tensor = float(self.scales), int(self.zero_points)

    def forward(self, x: Tensor) -> Tensor:
        low, high = self.limits
        shape = [-1 if axis == self.axis % x.dim() else 1 for axis in range(x.dim())]
        if self.is_arithmetic:
            scales, zero_points = self.scales.view(shape), self.zero_points.view(shape)
            return ((x / scales + zero_points).round().clamp(low, high) - zero_points) * scales
        # ONNX has only the whole range of a byte, so a narrower one is clipped to beforehand.
        whole = (-128, 127) if low < 0 else (0, 255)
        limits = whole if whole[0] <= low and high <= whole[1] else self.limits
        if limits != self.limits:
            floor, ceiling = (
                ((n - self.zero_points) * self.scales).view(shape) for n in self.limits
            )
            x = x.maximum(floor).minimum(ceiling)
        if self.per_tensor:
            return torch.fake_quantize_per_tensor_affine(x, *self.per_tensor, *limits)
        return torch.fake_quantize_per_channel_affine(
            x, self.scales, self.zero_points, self.axis, *limits
        )


def without_observing(model: TorchModel) -> tuple[TorchModel, list[Message]]:
    """The module with its observers off, and a warning if any was on."""
    if not any(map(_is_fake_quantizer, model.flat.modules())):
        return model, []
    model, observing = model.copy(), []
    for path, quantizer in _quantizers(model.flat.model):
        if quantizer.observer_enabled[0]:
            observing.append(path)
            quantizer.disable_observer()
    warnings = [Warn.STILL_OBSERVING(quantizers=some(observing, most=1))] if observing else []
    return model, warnings


def with_frozen_quantizers(model: TorchModel) -> TorchModel:
    if not any(map(_is_fake_quantizer, model.flat.modules())):
        return model
    model = model.copy()
    module, frozen = model.flat.model, dict[nn.Module, nn.Module]()

    def freeze(quantizer: Any, *_: object) -> None:
        is_on = quantizer.fake_quant_enabled[0]
        frozen[quantizer] = FrozenQuantizer(quantizer) if is_on else nn.Identity()

    # A fused quantizer only computes its scales from the observed range when it runs.
    for _, quantizer in _quantizers(module):
        freeze(quantizer)
        quantizer.register_forward_hook(freeze)
    model.run()
    for path, quantizer in _quantizers(module):
        module.set_submodule(path, frozen[quantizer].eval())
    return model


def _quantizers(module: nn.Module) -> list[tuple[str, Any]]:
    inner = module.named_modules(remove_duplicate=False)
    return [(path, each) for path, each in inner if path and _is_fake_quantizer(each)]


def _is_fake_quantizer(module: nn.Module) -> bool:
    return hasattr(module, "fake_quant_enabled") and hasattr(module, "is_per_channel")

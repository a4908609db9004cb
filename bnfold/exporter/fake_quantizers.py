"""Fix the grids of a model that was prepared for quantization-aware training."""

from typing import Any

import torch
from torch import Tensor, nn


class FrozenQuantizer(nn.Module):
    """What a fake quantizer computes once it has stopped observing, in a form that exports."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        observer = quantizer.activation_post_process
        self.limits, self.axis = (observer.quant_min, observer.quant_max), quantizer.ch_axis
        self.steps, self.zero_points = quantizer.scale.detach().clone(), quantizer.zero_point.int()
        self.grid = () if quantizer.is_per_channel else (float(self.steps), int(self.zero_points))

    def forward(self, x: Tensor) -> Tensor:
        low, high = self.limits
        # ONNX has only the whole range of a byte, so a narrower one is clipped to beforehand.
        whole = (-128, 127) if low < 0 else (0, 255)
        limits = whole if whole[0] <= low and high <= whole[1] else self.limits
        if limits != self.limits:
            shape = [-1 if axis == self.axis % x.dim() else 1 for axis in range(x.dim())]
            ends = (((end - self.zero_points) * self.steps).view(shape) for end in self.limits)
            x = x.maximum(next(ends)).minimum(next(ends))
        if self.grid:
            return torch.fake_quantize_per_tensor_affine(x, *self.grid, *limits)
        return torch.fake_quantize_per_channel_affine(
            x, self.steps, self.zero_points, self.axis, *limits
        )


def freeze_quantizers(model: nn.Module) -> list[str]:
    """In place. Returns a warning if any quantizer was still observing."""
    observing = []
    for path, module in list(model.named_modules(remove_duplicate=False)):
        quantizer: Any = module
        if path and all(hasattr(module, name) for name in ("fake_quant_enabled", "is_per_channel")):
            observing += [path] * bool(quantizer.observer_enabled[0])
            is_on = bool(quantizer.fake_quant_enabled[0])
            model.set_submodule(
                path, (FrozenQuantizer(quantizer) if is_on else nn.Identity()).eval()
            )
    others = f" and {len(observing) - 1} more" if observing[1:] else ""
    return [
        f"{path}{others} still observed; the export keeps the steps that they have now"
        for path in observing[:1]
    ]

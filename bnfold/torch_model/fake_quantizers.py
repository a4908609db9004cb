"""Fix the grids of a model that was prepared for quantization-aware training."""

from typing import Any

import torch
from torch import Tensor, nn


class FixedGrid(nn.Module):
    """What a fake quantizer computes once it has stopped observing, in a form that exports."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        observer = quantizer.activation_post_process
        self.limits = observer.quant_min, observer.quant_max
        self.axis = quantizer.ch_axis
        self.steps, self.zero_points = (
            quantizer.scale.detach().clone(),
            quantizer.zero_point.detach().int(),
        )
        self.grid = () if quantizer.is_per_channel else (float(self.steps), int(self.zero_points))

    def forward(self, x: Tensor) -> Tensor:
        if self.grid:
            return torch.fake_quantize_per_tensor_affine(x, *self.grid, *self.limits)
        grid = self.steps, self.zero_points, self.axis
        return torch.fake_quantize_per_channel_affine(x, *grid, *self.limits)


def fix_grids(model: nn.Module) -> list[str]:
    """In place. Returns a warning if any quantizer was still observing."""
    observing = []
    for path, module in list(model.named_modules(remove_duplicate=False)):
        quantizer: Any = module
        if path and all(hasattr(module, name) for name in ("fake_quant_enabled", "is_per_channel")):
            observing += [path] * bool(quantizer.observer_enabled[0])
            is_on = bool(quantizer.fake_quant_enabled[0])
            model.set_submodule(path, (FixedGrid(quantizer) if is_on else nn.Identity()).eval())
    others = f" and {len(observing) - 1} more" if observing[1:] else ""
    return [
        f"{path}{others} still observed; the export keeps the steps that they have now"
        for path in observing[:1]
    ]

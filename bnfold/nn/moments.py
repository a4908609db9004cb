"""The mean and biased variance of each channel: of one batch, and of several pooled."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Differentiable, in float32 or wider, and zero for an empty batch."""
    return _ChannelMoments.apply(x)


def pool_moments(counts: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of joined batches, from one row for each batch.

    Adds the variance within batches to that between them, since `E[x²] - E[x]²` cancels when
    the mean is far from zero.
    """
    shares = (counts / counts.sum().clamp(min=1)).unsqueeze(1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0)


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


class _ChannelMoments(torch.autograd.Function):
    """Keeps only `x` for backward, where autograd would keep a centred float32 copy too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        axes = [0, *range(2, x.dim())]
        count = max(values_per_channel(x), 1)
        mean = x.sum(axes, dtype=torch.promote_types(x.dtype, torch.float32)) / count
        var = (x - _along_channels(mean, x)).square_().sum(axes) / count
        ctx.save_for_backward(x, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count = max(values_per_channel(x), 1)
        return torch.addcmul(
            _along_channels(grad_mean / count, x),
            x - _along_channels(mean, x),
            _along_channels(2 * grad_var / count, x),
        ).to(x.dtype)

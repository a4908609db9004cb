"""Normalization by the statistics of all ranks' batches, on any `torch.distributed` backend."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bnfold.nn.moments import channel_moments, pool_moments, values_per_channel


def count_ranks(group: dist.ProcessGroup | None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def normalize_across_ranks(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    group: dist.ProcessGroup | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, and the joined batch's mean, biased variance and values per channel.

    The fused kernel can only differentiate through statistics that it takes itself, so it
    normalizes by this rank's, and its scale and shift turn those into the shared ones:

        (x - mean) / std = (x - own_mean) / own_std * (own_std / std) + (own_mean - mean) / std
    """
    own_mean, own_var = channel_moments(x)
    own_count = torch.full_like(own_mean, values_per_channel(x))
    counts, means, variances = _gather(torch.stack([own_count, own_mean, own_var]), group).unbind(1)
    counts = counts[:, 0].detach()
    mean, var = pool_moments(counts, means, variances)

    factor = (var + eps).rsqrt()
    if gamma is not None:
        factor = factor * gamma
    scale = factor * (own_var + eps).sqrt()
    shift = factor * (own_mean - mean)
    if beta is not None:
        shift = shift + beta
    # Not F.batch_norm, which refuses one value per channel even if other ranks hold more.
    y = torch.batch_norm(x, scale, shift, None, None, True, 0.0, eps, torch.backends.cudnn.enabled)
    return y, mean.detach(), var.detach(), counts.sum()


def _gather(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Every rank's tensor, stacked. Built on a sum, whose gradient every backend can compute."""
    rank = dist.get_rank(group)
    later_ranks = dist.get_world_size(group) - rank - 1
    rows = torch.nn.functional.pad(own.unsqueeze(0), (0, 0, 0, 0, rank, later_ranks))
    return _SumOverRanks.apply(rows, group)


class _SumOverRanks(torch.autograd.Function):
    """Its own adjoint, so it can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        total = own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None

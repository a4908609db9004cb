"""Batch normalization as a function, on torch's fused kernels."""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from bnfold.errors import InputError
from bnfold.nn.distributed import count_ranks, normalize_across_ranks
from bnfold.nn.moments import values_per_channel


def batch_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    moving_mean: Tensor,
    moving_var: Tensor,
    *,
    training: bool,
    eps: float = 1e-5,
    decay: float | Tensor = 0.9,
    unbiased: bool = False,
    sync: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Return `gamma * (x - mean) / sqrt(var + eps) + beta`, with the channels on axis 1.

    In training, `mean` and the biased `var` are those of the batch, and the moving statistics
    are updated in place: `moving = decay * moving + (1 - decay) * batch`. Otherwise the moving
    statistics are used. The options are those of the layers.

    Example:
        >>> import bnfold, torch
        >>> x, mean, var = torch.tensor([[1.0], [3.0]]), torch.zeros(1), torch.ones(1)
        >>> y = bnfold.nn.batch_norm(x, None, None, mean, var, training=True)
        >>> y.flatten().round(), mean
        (tensor([-1.,  1.]), tensor([0.2000]))
    """
    _check_shapes(x, gamma, beta, moving_mean, moving_var)
    if not training:
        return F.batch_norm(x, moving_mean, moving_var, gamma, beta, False, 0.0, eps)
    check_settings(eps, decay)

    count = values_per_channel(x)
    if sync and count_ranks(process_group) > 1:
        y, mean, var, total = normalize_across_ranks(x, gamma, beta, eps, process_group)
        if count < 2:  # Only then: reading the total waits for the device.
            count = int(total)
            _check_enough_values(count, x)
        if unbiased:
            var = var * (total / (total - 1))
    else:
        _check_enough_values(count, x)
        # With momentum 1 the kernel leaves the batch's statistics here, which spares a pass.
        mean, var = torch.zeros_like(moving_mean), torch.zeros_like(moving_var)
        y = F.batch_norm(x, mean, var, gamma, beta, True, 1.0, eps)
        if not unbiased and count > 0:
            var = var * ((count - 1) / count)

    if count > 0:
        with torch.no_grad():
            moving_mean.lerp_(mean.to(moving_mean.dtype), 1 - decay)
            moving_var.lerp_(var.to(moving_var.dtype), 1 - decay)
    return y


def check_settings(eps: float, decay: float | Tensor | None) -> None:
    if not eps > 0:
        raise InputError(f"eps must be positive, but is {eps}")
    if isinstance(decay, (int, float)) and not 0 <= decay <= 1:
        raise InputError(f"decay must be between 0 and 1, but is {decay}")


def _check_shapes(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, moving_mean: Tensor, moving_var: Tensor
) -> None:
    if x.dim() < 2:
        raise InputError(f"expected an input of shape (N, C, ...), but got {tuple(x.shape)}")
    named = {"moving_mean": moving_mean, "moving_var": moving_var, "gamma": gamma, "beta": beta}
    for name, values in named.items():
        if values is not None and values.shape != (x.shape[1],):
            raise InputError(
                f"the input {tuple(x.shape)} has {x.shape[1]} channels on axis 1, "
                f"but {name} has shape {tuple(values.shape)}"
            )


def _check_enough_values(count: int, x: Tensor) -> None:
    if count == 1:
        raise InputError(
            f"training needs more than one value per channel, but the input is {tuple(x.shape)}: "
            "use a larger batch (drop_last=True in a DataLoader), or call eval()"
        )

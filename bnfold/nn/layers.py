"""The BatchNorm modules."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.nn.functional import batch_norm, check_settings

NAMES_FROM_TORCH = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_var",
}


class BatchNorm(nn.Module):
    """`gamma * (x - mean) / sqrt(var + eps) + beta` for each channel of an `(N, C, ...)` input.

    Training uses the batch's mean and biased variance, and eval mode `moving_mean` and
    `moving_var`. This base takes any rank, as torch's SyncBatchNorm does.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        decay: The share of the moving statistics that a step keeps: ONNX's and Keras's
            momentum, and 1 minus PyTorch's. `None` averages all batches equally.
        affine: Whether there are a `gamma` and a `beta`.
        unbiased: Track the variance with Bessel's correction, as PyTorch does.
        sync: In training, use the statistics of all ranks' batches together.
        process_group: The ranks that `sync` spans; all by default.
    """

    layouts: ClassVar[dict[int, str]] = {}

    gamma: nn.Parameter | None
    beta: nn.Parameter | None
    moving_mean: Tensor
    moving_var: Tensor
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        decay: float | None = 0.9,
        *,
        affine: bool = True,
        unbiased: bool = False,
        sync: bool = False,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_features < 1:
            raise InputError(f"num_features must be at least 1, but is {num_features}")
        check_settings(eps, decay)
        self.num_features = num_features
        self.eps = eps
        self.decay = decay
        self.affine = affine
        self.unbiased = unbiased
        self.sync = sync
        self.process_group = process_group

        blank = torch.empty(num_features, device=device, dtype=dtype)
        for name in ("gamma", "beta"):
            self.register_parameter(name, nn.Parameter(blank.clone()) if affine else None)
        for name in ("moving_mean", "moving_var"):
            self.register_buffer(name, blank.clone())
        counter = blank.new_zeros((), dtype=torch.long) if decay is None else None
        self.register_buffer("num_batches_tracked", counter)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        self.moving_mean.zero_()
        self.moving_var.fill_(1)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.gamma is not None:
            nn.init.ones_(self.gamma)
        if self.beta is not None:
            nn.init.zeros_(self.beta)

    def forward(self, input: Tensor) -> Tensor:
        if self.layouts and input.dim() not in self.layouts:
            raise InputError(
                f"{type(self).__name__} expects an input of shape "
                f"{' or '.join(self.layouts.values())}, but got {tuple(input.shape)}"
            )
        y = batch_norm(
            input,
            self.gamma,
            self.beta,
            self.moving_mean,
            self.moving_var,
            training=self.training,
            eps=self.eps,
            decay=self._decay_of_step() if self.training else 1.0,
            unbiased=self.unbiased,
            sync=self.sync,
            process_group=self.process_group,
        )
        if self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        return y

    def _decay_of_step(self) -> float | Tensor:
        if self.decay is not None:
            return self.decay
        if self.num_batches_tracked is None:
            raise InputError("decay=None needs a count of batches: pass it to the constructor")
        # Stays a tensor, since reading it would break a compiled graph.
        dtype = torch.promote_types(self.moving_mean.dtype, torch.float32)
        seen = self.num_batches_tracked.to(dtype)
        return seen / (seen + 1)

    # torch's names, read-only, so that hooks and model code keep working after `convert`.

    @property
    def weight(self) -> nn.Parameter | None:
        return self.gamma

    @property
    def bias(self) -> nn.Parameter | None:
        return self.beta

    @property
    def running_mean(self) -> Tensor:
        return self.moving_mean

    @property
    def running_var(self) -> Tensor:
        return self.moving_var

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, decay={self.decay}, affine={self.affine}, "
            f"unbiased={self.unbiased}, sync={self.sync}"
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # `load_state_dict` passes a copy, so the caller's dictionary is not changed.
        for torch_name, name in NAMES_FROM_TORCH.items():
            key = prefix + name
            if key not in state_dict and prefix + torch_name in state_dict:
                state_dict[key] = state_dict.pop(prefix + torch_name)
            values = state_dict.get(key)
            if isinstance(values, Tensor) and self._is_broadcast_shape(values.shape):
                state_dict[key] = values.flatten()
        if self.num_batches_tracked is None:
            state_dict.pop(prefix + "num_batches_tracked", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _is_broadcast_shape(self, shape: torch.Size) -> bool:
        return shape == (1, self.num_features, *[1] * (len(shape) - 2))


class BatchNorm1d(BatchNorm):
    """`BatchNorm` for `(N, C)` or `(N, C, L)` inputs."""

    layouts: ClassVar[dict[int, str]] = {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(BatchNorm):
    """`BatchNorm` for `(N, C, H, W)` inputs."""

    layouts: ClassVar[dict[int, str]] = {4: "(N, C, H, W)"}


class BatchNorm3d(BatchNorm):
    """`BatchNorm` for `(N, C, D, H, W)` inputs."""

    layouts: ClassVar[dict[int, str]] = {5: "(N, C, D, H, W)"}

"""The BatchNorm modules."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.nn.functional import batch_norm, check_settings
from bnfold.torch_model.compat.internals import TorchBatchNorm, load_own_state, slots

_ALIASES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_var": "running_var",
}


class BatchNorm(TorchBatchNorm):
    """`gamma * (x - mean) / sqrt(var + eps) + beta` for each channel of an `(N, C, ...)` input.

    Training uses the batch's mean and biased variance, and eval mode `moving_mean` and
    `moving_var`. This base takes any rank, as torch's SyncBatchNorm does.

    It is one of torch's BatchNorms to other tools, and stores its tensors under torch's names.
    `gamma`, `beta`, `moving_mean` and `moving_var` are other names for them, `momentum` is
    `1 - decay`, and `track_running_stats` is heeded.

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

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    track_running_stats = True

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
        if num_features < 1:
            raise InputError(f"num_features must be at least 1, but is {num_features}")
        check_settings(eps, decay)
        super().__init__(num_features, eps, affine=affine, device=device, dtype=dtype)
        self.decay = decay
        self.unbiased = unbiased
        self.sync = sync
        self.process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        if self.layouts and input.dim() not in self.layouts:
            raise InputError(
                f"{type(self).__name__} expects an input of shape "
                f"{' or '.join(self.layouts.values())}, but got {tuple(input.shape)}"
            )
        mean, var = self.moving_mean, self.moving_var
        uses_batch = self.training or mean is None
        is_tracking = self.training and self.track_running_stats and mean is not None
        if uses_batch and not is_tracking:
            like = input if self.gamma is None else self.gamma
            mean, var = like.new_zeros(2, self.num_features)
        y = batch_norm(
            input,
            self.gamma,
            self.beta,
            mean,
            var,
            training=uses_batch,
            eps=self.eps,
            decay=self._decay_of_step() if is_tracking else 1.0,
            unbiased=self.unbiased,
            sync=self.sync,
            process_group=self.process_group,
        )
        if is_tracking:
            self.num_batches_tracked.add_(1)
        return y

    def _decay_of_step(self) -> float | Tensor:
        if self.decay is not None:
            return self.decay
        # Stays a tensor, since reading it would break a compiled graph.
        dtype = torch.promote_types(self.moving_mean.dtype, torch.float32)
        seen = self.num_batches_tracked.to(dtype)
        return seen / (seen + 1)

    @property
    def gamma(self) -> Tensor | None:
        return self.weight

    @property
    def beta(self) -> Tensor | None:
        return self.bias

    @property
    def moving_mean(self) -> Tensor:
        return self.running_mean

    @property
    def moving_var(self) -> Tensor:
        return self.running_var

    @property
    def momentum(self) -> float | None:  # type: ignore[override]
        # Rounded so that a momentum of 0.1 comes back as 0.1, not 0.09999999999999998.
        return None if self.decay is None else round(1 - self.decay, 15)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "momentum":
            name, value = "decay", None if value is None else 1 - value
        super().__setattr__(_ALIASES.get(name, name), value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles before 0.3 have the tensors under their aliases, and may lack the counter."""
        super().__setstate__(state)
        # The order is kept, since an optimizer's checkpoint finds parameters by position.
        for held in slots(self, "parameters"), slots(self, "buffers"):
            held.update([(_ALIASES.get(name, name), held.pop(name)) for name in list(held)])
        count = self.num_batches_tracked
        if count is None and self.running_mean is not None:
            count = self.running_mean.new_zeros((), dtype=torch.long)
        self.register_buffer("num_batches_tracked", count)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, decay={self.decay}, affine={self.affine}, "
            f"unbiased={self.unbiased}, sync={self.sync}"
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # `load_state_dict` passes a copy, so the caller's dictionary is not changed.
        for alias, name in _ALIASES.items():
            key = prefix + name
            if key not in state_dict and prefix + alias in state_dict:
                state_dict[key] = state_dict.pop(prefix + alias)
            values = state_dict.get(key)
            if isinstance(values, Tensor) and self._is_broadcast_shape(values.shape):
                state_dict[key] = values.flatten()
        if self.decay is not None:
            state_dict.setdefault(prefix + "num_batches_tracked", self.num_batches_tracked)
        load_own_state(self, state_dict, prefix, *args, **kwargs)

    def _is_broadcast_shape(self, shape: torch.Size) -> bool:
        return shape == (1, self.num_features, *[1] * (len(shape) - 2))


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """`BatchNorm` for `(N, C)` or `(N, C, L)` inputs."""

    layouts: ClassVar[dict[int, str]] = {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """`BatchNorm` for `(N, C, H, W)` inputs."""

    layouts: ClassVar[dict[int, str]] = {4: "(N, C, H, W)"}


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """`BatchNorm` for `(N, C, D, H, W)` inputs."""

    layouts: ClassVar[dict[int, str]] = {5: "(N, C, D, H, W)"}

"""What `bnfold.nn.freeze` puts into a model. Pickles name what is here, so it must stay here.

With frozen statistics, `bn(layer(x))` is `layer(x)` with the weight `W * s` and the bias
`beta + s * (b - mean)`, where `s = gamma / sqrt(var + eps)`. Computed so in each step, it has the
same gradients, and need not keep the layer's result for them.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnfold.errors import GuardError
from bnfold.report.messages import Refuse
from bnfold.torch_model.compat.internals import (
    TorchBatchNorm,
    convolve,
    hook_tables,
    hooks_of,
    is_in_reentrant_checkpoint,
    is_plain_convolution,
)
from bnfold.torch_model.seals import Pair, RequireUnsealed, Sealed

_TRANSPOSED = {
    nn.ConvTranspose1d.forward: F.conv_transpose1d,
    nn.ConvTranspose2d.forward: F.conv_transpose2d,
    nn.ConvTranspose3d.forward: F.conv_transpose3d,
}


class UsedApart(GuardError):
    pair: Pair


class StaysInEval:
    """The `train` of a frozen BN. Its children, such as a Dropout, follow the mode."""

    def __init__(self, norm: nn.Module, is_wanted: bool) -> None:
        self.norm, self.is_wanted = norm, is_wanted

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.norm).train(self.norm, mode)
        self.norm.training, self.is_wanted = False, mode
        return self.norm


class FreezesSuccessors:
    """The `train` of a frozen BN's parent. `convert_sync_batchnorm` puts in a new, unfrozen BN."""

    def __init__(self, parent: nn.Module) -> None:
        self.parent = parent
        self.norms = {name: x for name, x in parent.named_children() if is_frozen(x)}

    def __call__(self, mode: bool = True) -> nn.Module:
        for name, old in self.norms.items():
            new = getattr(self.parent, name, None)
            if isinstance(new, nn.SyncBatchNorm) and new is not old and is_frozen(old):
                self.norms[name] = _freeze(new)
                for fused in (vars(module).get("forward") for module in self.parent.modules()):
                    if isinstance(fused, FusedForward) and fused.norm is old:
                        fused.norm = new
        return type(self.parent).train(self.parent, mode)


def keep_statistics() -> None:
    """The `reset_running_stats` of a frozen BN, which `swa_utils.update_bn` calls."""


def refuse_scripting() -> NoReturn:
    raise GuardError(Refuse.FROZEN_SCRIPT())


_OVERRIDES = {"reset_running_stats": keep_statistics, "__prepare_scriptable__": refuse_scripting}


class Normalized(Sealed):
    """A layer's result with its BN applied already. That BN's `F.batch_norm` alone can open it."""

    def __init__(self, tensor: Tensor, pair: Pair, norm: Any) -> None:
        super().__init__(tensor, pair)
        self.norm = norm

    def refuse(self) -> NoReturn:
        error = UsedApart(Refuse.FROZEN_APART(first=self.pair[0], second=self.pair[1]))
        error.pair = self.pair
        raise error

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and args[0].is_opened_by(*args[1:], **(kwargs or {})):
            return args[0].tensor
        return super().__torch_function__(func, types, args, kwargs)

    def is_opened_by(
        self,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: Any = None,
        eps: float = 1e-5,
    ) -> bool:
        norm = self.norm
        has_its_statistics = running_mean is norm.running_mean and running_var is norm.running_var
        has_its_parameters = weight is norm.weight and bias is norm.bias
        return has_its_statistics and has_its_parameters and eps == norm.eps and not training


class FusedForward:
    """The `forward` of a layer that computes its frozen BN too."""

    def __init__(self, layer: Any, norm: Any, pair: Pair) -> None:
        self.layer, self.norm, self.pair = layer, norm, pair

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        is_known = type(layer).forward in (nn.Linear.forward, *_TRANSPOSED)
        return "forward" not in vars(layer) and (is_known or is_plain_convolution(layer))

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | Normalized:
        layer, norm = self.layer, self.norm
        if args or kwargs or not self._is_due(input):
            return type(layer).forward(layer, input, *args, **kwargs)
        scale = (norm.running_var + norm.eps).rsqrt()
        if norm.weight is not None:
            scale = scale * norm.weight
        # Each read of a parametrized tensor computes it anew, and steps a spectral norm.
        weight, bias = layer.weight, layer.bias
        bias = scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
        if norm.bias is not None:
            bias = bias + norm.bias
        result = self._compute(input, weight, scale.to(weight.dtype), bias.to(weight.dtype))
        return Normalized(result, self.pair, norm)

    def _is_due(self, x: Tensor) -> bool:
        """Without a backward there is nothing to save, and a hook must see the real tensors."""
        layer, norm = self.layer, self.norm
        # The BN's channels are on the second axis.
        has_channels_there = x.dim() == 2 + len(getattr(layer, "kernel_size", ()))
        if not (torch.is_grad_enabled() and has_channels_there) or is_in_reentrant_checkpoint():
            return False
        return not (norm.training or hooks_of(layer) or hooks_of(norm))

    def _compute(self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        layer, ones = self.layer, [1] * (weight.dim() - 2)
        if isinstance(layer, nn.Linear):
            return F.linear(x, weight * scale[:, None], bias)
        if not layer.transposed:
            return convolve(layer, x, weight * scale.view(-1, 1, *ones), bias)
        by_group = weight.unflatten(0, (layer.groups, -1)) * scale.view(layer.groups, 1, -1, *ones)
        settings = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
        return _TRANSPOSED[type(layer).forward](x, by_group.flatten(0, 1), bias, *settings)


class RequireOpened(RequireUnsealed):
    """As a kept class's hook, under a name of its own so that `thaw` can tell the two apart."""


def is_frozen(module: nn.Module) -> bool:
    return isinstance(vars(module).get("train"), StaysInEval)


def keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, TorchBatchNorm) and module.running_mean is not None


def freeze_statistics(model: nn.Module) -> None:
    for norm in filter(keeps_statistics, model.modules()):
        _freeze(norm)
    for parent in model.modules():
        is_free = isinstance(vars(parent).get("train"), FreezesSuccessors | None)
        if is_free and any(map(is_frozen, parent.children())):
            vars(parent)["train"] = FreezesSuccessors(parent)


def _freeze(norm: nn.Module) -> nn.Module:
    if not is_frozen(norm):
        vars(norm)["train"] = StaysInEval(norm, is_wanted=norm.training)
    vars(norm).update(_OVERRIDES, training=False)
    return norm


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), FusedForward):
            del module.forward
        for table in hook_tables(module):
            for key in [key for key, hook in table.items() if isinstance(hook, RequireOpened)]:
                del table[key]


def thaw(model: nn.Module) -> None:
    unfuse(model)
    for module in model.modules():
        if is_frozen(module):
            module.training = vars(module).pop("train").is_wanted
            for name in _OVERRIDES:
                vars(module).pop(name, None)
        elif isinstance(vars(module).get("train"), FreezesSuccessors):
            del module.train

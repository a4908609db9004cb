"""What the check changes in a module's operations: their random numbers, and their rounding."""

from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor

from bnfold.errors import pass_on
from bnfold.runtime.onnx_draws import PERIOD, STEP, UNIT_SPREAD
from bnfold.torch_model.compat.internals import TorchDispatchMode, pytree, schema

# Runtimes compute these as sums with the term 1, however small the result is.
_AROUND_ONE = ("sigmoid", "tanh", "erf", "elu", "mkldnn_rnn_layer", "_cudnn_rnn")
_GATED = ("silu", "gelu", "mish", "glu")


class FixedDraws(TorchDispatchMode):
    """PyTorch's side of the fixed pattern."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = pass_on(func, args, kwargs)
        op = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        if op not in ("randn", "normal", "rand", "uniform") or result.is_complex():
            return result
        names = (argument.name for argument in schema(func).arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        low, high = given.get("from", 0.0), given.get("to", 1.0)
        if op in ("randn", "normal"):
            mean, spread = given.get("mean", 0.0), given.get("std", 1.0) * UNIT_SPREAD
            low, high = mean - spread, mean + spread
        steps = torch.arange(result.numel(), device=result.device) * STEP % PERIOD
        return result.copy_(low + (high - low) * (steps.view(result.shape) + 0.5) / PERIOD)


class Jitter(TorchDispatchMode):
    """Moves by about `step` what another runtime computes otherwise, whatever the constants are."""

    def __init__(self, step: float, rng: Generator) -> None:
        super().__init__()
        self._step, self._rng = step, rng

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, args = func.overloadpacket.__name__.removesuffix("_"), list(args)
        at = 1 if op == "nms" else 0
        if op in ("topk", "sort", "nms") and args[at].is_floating_point():
            # Each runtime puts equal scores in an order of its own.
            noise = args[at].new_tensor(self._rng.standard_normal(args[at].shape))
            args[at] = args[at] + 4 * self._step * noise * args[at].abs().clamp(1e-30, 1e30)
        if op in _GATED:
            # The gate's error is multiplied by the input, or by its first half.
            halves = args[0].chunk(2, args[1] if args[1:] else -1) if op == "glu" else args
            shift = self._step * halves[0]
            return pass_on(func, args, kwargs).add_(shift)
        returned = pass_on(func, args, kwargs)
        for result in pytree.tree_leaves(returned) if op in _AROUND_ONE else ():
            if isinstance(result, Tensor) and result.is_floating_point():
                result.add_(self._step)
        return returned


class FewerDigits(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = pass_on(func, args, kwargs)
        for result in () if func.is_view else pytree.tree_leaves(returned):
            round_to_digits_of_float16(result)
        return returned


def round_to_digits_of_float16(x: object) -> None:
    """In place, and with float32's range."""
    if isinstance(x, Tensor) and x.dtype == torch.float32 and x.layout == torch.strided:
        mantissa, exponent = torch.frexp(x)
        x.copy_(torch.ldexp(mantissa.half().float(), exponent))

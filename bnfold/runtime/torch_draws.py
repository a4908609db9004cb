"""PyTorch's side of the fixed pattern that stands in for random numbers in a check."""

from typing import Any

import torch
from torch import Tensor

from bnfold.errors import pass_on
from bnfold.runtime.onnx_draws import PERIOD, STEP, UNIT_SPREAD
from bnfold.torch_model.compat.internals import TorchDispatchMode, schema
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import run_example
from bnfold.torch_model.trace.state import same_randomness


class FixedDraws(TorchDispatchMode):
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


def is_random(model: TorchModel) -> bool:
    """Two runs differ, also with the pattern in place of the draws that it can replace."""
    runs: list[list[Tensor]] = []
    with same_randomness(model.flat), FixedDraws():
        for seed in 0, 1:
            torch.default_generator.manual_seed(seed)
            runs.append(run_example(model.flat, model.example)[1])
    try:
        torch.testing.assert_close(runs[0], runs[1], equal_nan=True)
    except AssertionError:
        return True
    return False

"""Private copies of a user's module, so that the module itself is never touched."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError, first_line
from bnfold.torch_model.internals import forget_compilation, unwrapped

TORCHSCRIPT_ADVICE = (
    "TorchScript cannot be captured. Pass the Python model (FILE.py:FACTORY with --weights), "
    "or write ONNX with torch.onnx.export(..., dynamo=False) and fold that"
)


def eval_copy(module: nn.Module) -> nn.Module:
    """A deep copy in eval mode, without the wrappers for parallelism and compilation."""
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(TORCHSCRIPT_ADVICE)
    module = unwrapped(module)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{name} has no values: it is lazy, or on the meta device")
    memo: dict[int, Any] = {}
    for inner in module.modules():
        # weight_norm and pruning cache computed weights, which deepcopy refuses.
        for value in (*vars(inner).values(), *inner.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        if group := getattr(inner, "process_group", None):
            memo[id(group)] = group
    try:
        for inner in reversed(list(module.modules())):
            if (wrapped := unwrapped(inner)) is not inner:
                memo[id(inner)] = copy.deepcopy(wrapped, memo)
        duplicate = copy.deepcopy(module, memo)
    except Exception as error:
        raise InputError(f"the module cannot be copied: {first_line(error)}") from error
    for inner in duplicate.modules():
        forget_compilation(inner)
    try:
        duplicate.eval()
    except NotImplementedError:
        # A module from torch.export has its mode built in, and refuses to be told one.
        for inner in duplicate.modules():
            inner.training = False
    return duplicate


def typical_tensor(module: nn.Module) -> Tensor:
    """A tensor with the float type and the device that the module computes in."""
    tensors = [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
    return max(tensors, key=Tensor.numel, default=torch.empty(0))

"""Private copies of a user's module, so that the module itself is never touched."""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn

from bnfold.errors import InputError, failing_with, first_line, reraise_own_bug
from bnfold.torch_model.compat.internals import forget_compilation, unwrapped
from bnfold.torch_model.compat.recurrent import flatten_recurrent_weights
from bnfold.torch_model.frozen import thaw
from bnfold.torch_model.trace.objects import CONTAINERS, reachable
from bnfold.torch_model.trace.rebinding import rebind_functions


def eval_copy(module: nn.Module, device: torch.device | None = None) -> nn.Module:
    """A deep copy in eval mode, without the wrappers for parallelism and compilation."""
    if isinstance(module, torch.jit.ScriptModule):
        return copy.deepcopy(module).eval().to(device)
    module = unwrapped(module)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{name} has no values: it is lazy, or on the meta device")
    memo: dict[int, Any] = {}
    seen: set[int] = set()
    for inner in module.modules():
        for value in reachable(vars(inner).values(), seen):
            _share_if_uncopyable(value, memo)
        if group := getattr(inner, "process_group", None):
            memo[id(group)] = group
    with failing_with(lambda e: InputError(f"the module cannot be copied: {first_line(e)}")):
        for inner in reversed(list(module.modules())):
            if (wrapped := unwrapped(inner)) is not inner:
                memo[id(inner)] = copy.deepcopy(wrapped, memo)
        duplicate = copy.deepcopy(module, memo)
    for inner in duplicate.modules():
        forget_compilation(inner)
        _restore_parameters(inner)
    thaw(duplicate)
    rebind_functions(duplicate, memo)
    _set_eval_mode(duplicate)
    if device:
        _move(duplicate, device)
    flatten_recurrent_weights(duplicate)
    return duplicate


def _move(module: nn.Module, device: torch.device) -> None:
    """Also what `to` leaves: plain tensors, and the devices that a graph from a .pt2 names."""
    old = typical_tensor(module).device
    for inner in module.to(device).modules():
        plain = {name: x for name, x in vars(inner).items() if isinstance(x, Tensor)}
        vars(inner).update({name: x.to(device) for name, x in plain.items() if x.device == old})
        if isinstance(inner, fx.GraphModule):
            for node in inner.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate(
                    (node.args, node.kwargs),
                    lambda x: device if isinstance(x, torch.device) and x == old else x,
                )
            inner.recompile()


def _restore_parameters(module: nn.Module) -> None:
    """The copy of a TorchScript child holds plain tensors, which torch.export refuses."""
    if isinstance(module, torch.jit.ScriptModule):
        for name, tensor in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(tensor.detach(), tensor.requires_grad))


def _set_eval_mode(module: nn.Module) -> None:
    try:
        module.eval()
    except NotImplementedError:
        # A module from torch.export has its mode built in, and refuses to be told one.
        for inner in module.modules():
            inner.training = False


def _share_if_uncopyable(value: Any, memo: dict[int, Any]) -> None:
    """A lock or an open file is shared with the copy, and a stored activation loses its history."""
    if isinstance(value, Tensor):
        if not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    elif not isinstance(value, (*CONTAINERS, nn.Module)):
        try:
            copy.copy(value)
        except Exception as error:
            reraise_own_bug(error)
            memo[id(value)] = value


def typical_tensor(module: nn.Module) -> Tensor:
    """A tensor with the float type and the device that the module computes in."""
    tensors = [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
    sized = (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))
    return max(sized, key=Tensor.numel, default=torch.empty(0))

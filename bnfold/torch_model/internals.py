"""Every use of a name that torch keeps private. A new release of torch may need changes here."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor, nn
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.nn.modules.batchnorm import _BatchNorm as TorchBatchNorm
from torch.utils import _pytree as pytree

__all__ = ["OpOverload", "TorchBatchNorm", "pytree"]

# Where torch.compile keeps the module that it wraps.
COMPILED_CHILD = "_orig_mod"


def schema(operation: OpOverload) -> Any:
    return operation._schema


def slots(module: nn.Module, kind: str) -> dict[str, Any]:
    """The module's own "parameters", "buffers" or "modules", to read or to change."""
    held = vars(module)[f"_{kind}"]
    # TorchScript keeps them in C++.
    return held if isinstance(held, dict) else dict(held.items())


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers for parallelism and compilation."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = module._modules.get(COMPILED_CHILD)
    return module if compiled is None else unwrapped(compiled)


def hooks_of(module: nn.Module) -> list[Any]:
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return [hook for kind in kinds for hook in getattr(module, f"_{kind}_hooks").values()]


def forget_compilation(module: nn.Module) -> None:
    """Module.compile() leaves a function that stays bound to the original in a copy."""
    module._compiled_call_impl = None


def version(tensor: Tensor) -> int:
    """It grows with every change in place."""
    return tensor._version


def guards_of(module: nn.Module) -> Callable[..., None] | None:
    """In a module from torch.export, what raises AssertionError for shapes it was not made for."""
    return getattr(module._modules.get("_guards_fn"), "forward", None)


def recorded_conditions(program: ExportedProgram) -> list[str]:
    """What a trace of flat inputs assumed of their sizes, in terms of `shapes[input][axis]`."""
    place = r"L\['\w+'\]\[(\d+)\]\.size\(\)"
    sources = (re.sub(place, r"shapes[\1]", source) for source in program._guards_code)
    # The others are about strides, which a graph of ATen operations does not depend on.
    return [source for source in sources if "L[" not in source]


def get_precision(backend: str, operation: str) -> str:
    """A float32 switch. The public attributes do not reach every level of them."""
    return torch._C._get_fp32_precision_getter(backend, operation)


def set_precision(backend: str, operation: str, value: str) -> None:
    torch._C._set_fp32_precision_setter(backend, operation, value)


def conditions_so_far(size: SymInt) -> list[Any]:
    """What a trace has assumed of its sizes."""
    return getattr(size.node.shape_env, "guards", [])

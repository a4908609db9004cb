"""Every use of a name that torch keeps private. A new release of torch may need changes here."""

from collections.abc import Callable
from typing import Any

from torch import SymInt, Tensor, nn
from torch._ops import OpOverload
from torch.nn.modules.batchnorm import _BatchNorm as TorchBatchNorm
from torch.utils import _pytree as pytree

__all__ = ["OpOverload", "TorchBatchNorm", "pytree"]

# Where torch.compile keeps the module that it wraps.
COMPILED_CHILD = "_orig_mod"


def schema(operation: OpOverload) -> Any:
    return operation._schema


def slots(module: nn.Module, kind: str) -> dict[str, Any]:
    """The module's own "parameters", "buffers" or "modules", to read or to change."""
    return vars(module)[f"_{kind}"]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers for parallelism and compilation."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = module._modules.get(COMPILED_CHILD)
    return module if compiled is None else unwrapped(compiled)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forget_compilation(module: nn.Module) -> None:
    """Module.compile() leaves a function that stays bound to the original in a copy."""
    module._compiled_call_impl = None


def version(tensor: Tensor) -> int:
    """It grows with every change in place."""
    return tensor._version


def guards_of(module: nn.Module) -> Callable[..., None] | None:
    """In a module from torch.export, what raises AssertionError for shapes it was not made for."""
    return getattr(module._modules.get("_guards_fn"), "forward", None)


def conditions_so_far(size: SymInt) -> list[Any]:
    """What a trace has assumed of its sizes."""
    return getattr(size.node.shape_env, "guards", [])

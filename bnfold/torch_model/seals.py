"""In a kept class, a folded pair of modules is only right if one runs straight into the other.

Where the model's code could use them apart, the first returns its result sealed, and only the
second opens it. Their weights are sealed too, for code that goes around the call of a module.
Pickles name these classes, so each must stay where it is.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from bnfold.errors import GuardError, InputError
from bnfold.report.messages import Refuse
from bnfold.torch_model.compat.internals import (
    hooks_of,
    is_a_module_running,
    pytree,
    set_slots,
    slots,
)
from bnfold.torch_model.write_back import Copy

# The paths of two modules, in running order.
Pair = tuple[str, str]

# A fold leaves these as they were.
METADATA = frozenset(
    ["device", "dim", "dtype", "is_cuda", "ndim", "numel", "requires_grad", "shape", "size"]
)


def _refuse(pair: Pair) -> NoReturn:
    raise GuardError(Refuse.USED_APART(first=pair[0], second=pair[1]))


class Sealed:
    def __init__(self, tensor: Tensor, pair: Pair) -> None:
        self.tensor, self.pair = tensor, pair

    def refuse(self) -> NoReturn:
        _refuse(self.pair)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in METADATA:
            self.refuse()
        return getattr(self.tensor, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, Sealed)).refuse()

    def _use(self, *_: object) -> NoReturn:
        self.refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _use
    __rtruediv__ = __matmul__ = __pow__ = __neg__ = __lt__ = __gt__ = __le__ = __ge__ = _use
    __getitem__ = __array__ = __bool__ = _use


@dataclass(frozen=True)
class Seal:
    pair: Pair

    def __call__(self, module: nn.Module, args: Any, result: Tensor) -> Sealed:
        return Sealed(result, self.pair)


@dataclass(frozen=True)
class Unseal:
    pair: Pair

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (args and isinstance(args[0], Sealed) and args[0].pair == self.pair):
            _refuse(self.pair)
        return args[0].tensor, *args[1:]


class RequireUnsealed:
    def __call__(self, module: nn.Module, args: Any, result: Any) -> None:
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Sealed):
                leaf.refuse()


class CheckedMethod:
    """A method that could return a sealed result. It raises instead, if its user has called it."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        if not (torch.compiler.is_dynamo_compiling() or is_a_module_running()):
            RequireUnsealed()(self.module, args, result)
        return result


class SealedWeights(dict[str, Any]):
    """The parameters or buffers of one of a pair."""

    pair: Pair

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        if tensor is not None and _is_bypassed(self.pair):
            return Sealed(tensor, self.pair)
        return tensor


@dataclass(frozen=True)
class SealedIdentity:
    """The `forward` of a BN's replacement, which has no weights to seal."""

    pair: Pair
    copies: bool

    def __call__(self, input: Tensor) -> Tensor:
        if _is_bypassed(self.pair):
            _refuse(self.pair)
        return input.clone() if self.copies else input


class _Entered(threading.local):
    """The pair of which this thread is calling a module."""

    pair: Pair | None = None


_entered = _Entered()


@dataclass(frozen=True)
class Enter:
    """A hook before the call of a module, and with None one after it."""

    pair: Pair | None

    def __call__(self, *_: object) -> None:
        _entered.pair = self.pair


def _is_bypassed(pair: Pair) -> bool:
    """Outside of any call, the weights are the user's to read."""
    if _entered.pair == pair:
        return False
    return torch.compiler.is_dynamo_compiling() or is_a_module_running()


def _sealed_member(module: nn.Module, pair: Pair) -> nn.Module:
    # A BN that has an activation is replaced by a sequence, which starts with its identity.
    member = dict(module.named_children()).get("folded", module)
    if isinstance(member, nn.Identity):
        member.forward = SealedIdentity(pair, copies=isinstance(member, Copy))  # type: ignore[method-assign]
    for kind in "parameters", "buffers":
        weights = SealedWeights(slots(member, kind).items())
        weights.pair = pair
        set_slots(member, kind, weights)
    member.register_forward_pre_hook(Enter(pair))
    member.register_forward_hook(Enter(None), always_call=True)
    return member


def seal(model: nn.Module, pairs: Iterable[Pair], methods: Iterable[str]) -> None:
    """`methods` are dotted paths."""
    for method in methods:
        path, _, name = method.rpartition(".")
        owner = model.get_submodule(path)
        if not inspect.isfunction(getattr(type(owner), name, None)):
            raise InputError(f"it does not fit the model, which has no method {method}")
        vars(owner)[name] = CheckedMethod(owner, name)
    for pair in pairs:
        first, second = (_sealed_member(model.get_submodule(path), pair) for path in pair)
        first.register_forward_hook(Seal(pair))
        second.register_forward_pre_hook(Unseal(pair))
    has_root_hook = any(isinstance(hook, RequireUnsealed) for hook in hooks_of(model))
    if sealed_pairs(model) and not has_root_hook:
        model.register_forward_hook(RequireUnsealed())


def sealed_pairs(model: nn.Module) -> list[Pair]:
    return [h.pair for module in model.modules() for h in hooks_of(module) if isinstance(h, Seal)]


def checked_methods(model: nn.Module) -> list[str]:
    return [
        f"{path}.{name}".removeprefix(".")
        for path, module in model.named_modules()
        for name, member in vars(module).items()
        if isinstance(member, CheckedMethod)
    ]

"""Have the functions that a module's copy holds refer to that copy.

`copy.deepcopy` shares functions and weak references, so a `forward` that was wrapped in a closure
would go on running the original's layers, in the original's mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnfold.errors import InputError, pass_on
from bnfold.report.messages import Refuse
from bnfold.torch_model.compat.internals import hook_tables, hooks_of, pytree
from bnfold.torch_model.trace.objects import CONTAINERS, MAX_DEPTH, reachable, references


def rebind_functions(duplicate: nn.Module, copies: Mapping[int, Any]) -> None:
    """`copies` is the memo of the deep copy."""
    for module in duplicate.modules():
        tables: list[dict[Any, Any]] = [vars(module), *hook_tables(module)]
        for table in tables:
            table.update({key: _rebound(x, copies, MAX_DEPTH) for key, x in table.items()})


def users_hooks(module: nn.Module) -> list[Any]:
    """torch's own compute a weight or a quantization, which a trace does as well."""
    libraries = ("torch.", "bnfold.")
    return [
        h for h in hooks_of(module) if not str(getattr(h, "__module__", "")).startswith(libraries)
    ]


def share_hooks(duplicate: nn.Module, original: nn.Module) -> None:
    """A hook that collects into an object of the user's must reach that, and not a copy of it.

    One that collects into the model itself, as timm's feature hooks do, stays with the copy.
    """
    modules = list(original.modules())
    tables = {id(table) for module in modules for table in hook_tables(module)}
    attributes = [x for module in modules for x in vars(module).values() if id(x) not in tables]
    of_the_model = _holders([*modules, *attributes])
    theirs = {key: hook for m in modules for table in hook_tables(m) for key, hook in table.items()}
    for table in (table for module in duplicate.modules() for table in hook_tables(module)):
        for key in table.keys() & theirs.keys():
            if of_the_model.isdisjoint(_holders([theirs[key]])):
                table[key] = theirs[key]


def _holders(values: list[Any]) -> set[int]:
    """The objects that can hold state, among these and within them."""
    kinds = nn.Module, Tensor, *CONTAINERS
    return {id(value) for value in reachable(values, set()) if isinstance(value, kinds)}


class OriginalUntouched(TorchFunctionMode):
    """Stops an operation on one of the original's tensors before it can change that."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        stored = *original.named_parameters(), *original.named_buffers()
        self._names = {id(tensor): name for name, tensor in stored}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for operand in pytree.tree_leaves((args, kwargs)):
            if name := self._names.get(id(operand)):
                raise InputError(Refuse.USES_ORIGINAL(name=name))
        return pass_on(func, args, kwargs)


def _rebound(value: Any, copies: Mapping[int, Any], depth: int) -> Any:
    """The value itself if it refers to nothing that was copied."""
    if id(value) in copies:
        return copies[id(value)]
    old = references(value) if depth else []
    new = [_rebound(item, copies, depth - 1) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, weakref.ref):
        return weakref.ref(new[0])
    if isinstance(value, MethodType):
        return MethodType(*new)
    if isinstance(value, partial):
        count = 1 + len(value.args)
        keywords = dict(zip(value.keywords, new[count:], strict=True))
        again = partial(new[0], *new[1:count], **keywords)
        vars(again).update(vars(value))
        return again
    cells = value.__closure__ or ()
    # A cell that stays is shared, since it may hold the user's own counter or list.
    changed = zip(cells, old, new, strict=False)
    closure = tuple(cell if a is b else CellType(b) for cell, a, b in changed)
    function = FunctionType(
        value.__code__, value.__globals__, None, tuple(new[len(cells) :]), closure
    )
    function.__kwdefaults__ = value.__kwdefaults__
    return update_wrapper(function, value)

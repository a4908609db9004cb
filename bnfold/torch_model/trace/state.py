"""What a call leaves behind in a module: undo it, or find out whether it matters."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnfold.errors import reraise_own_bug
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.compat.internals import slots, version
from bnfold.torch_model.trace.rebinding import references, users_hooks

_CONTAINERS = (list, dict, set, deque)
# What nn.Module keeps for itself: hooks, children and flags.
_BOOKKEEPING = frozenset(vars(nn.Module()))
_MAX_DEPTH = 3
_SMALL = 2**12
# It is a multiple of every number up to 16, of 1,000 and of 1,024, and fits into 32 bits.
_MANY_CALLS = 720720 * 25 * 64
# State that shows on every tenth call shows within these.
_NEXT_CALLS = 10
_LATE_CALLS = 4


class Snapshot:
    """Attributes, buffers, what hooks hold, and the contents of containers and plain objects."""

    def __init__(self, model: nn.Module) -> None:
        # Each container with a copy of it, and each tensor with its version and values.
        self._containers: list[tuple[str, Any, Any]] = []
        self._tensors: list[tuple[str, Tensor, int, Tensor]] = []
        self._seen: set[int] = set()
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                self._tensors += [(path, x, version(x), x.clone()) for x in module.buffers(False)]
                continue
            prefix = f"{path}." if path else ""
            for held in (vars(module), slots(module, "buffers"), slots(module, "parameters")):
                self._containers.append((prefix, held, dict(held)))
                for name in held.keys() - _BOOKKEEPING:
                    self._remember(prefix + name, held[name], _MAX_DEPTH)
            for hook in users_hooks(module):
                for held in (getattr(hook, "__dict__", None), *references(hook)):
                    self._remember(f"a hook of {path or 'the model'}", held, _MAX_DEPTH)

    def changed(self) -> list[str]:
        names = [
            name
            for name, tensor, seen, values in self._tensors
            if self._has_changed(tensor, seen, values)
        ]
        for name, now, then in self._containers:
            if not name or name.endswith("."):
                keys = (now.keys() | then.keys()) - _BOOKKEEPING
                names += [name + key for key in keys if now.get(key) is not then.get(key)]
            elif list(map(id, _items(now))) != list(map(id, _items(then))):
                names.append(name)
        return sorted(set(names))

    def restore(self) -> None:
        for _, now, then in self._containers:
            if len(now) != len(then) or any(
                a is not b for a, b in zip(_items(now), _items(then), strict=True)
            ):
                now.clear()
                if isinstance(now, list | deque):
                    now.extend(then)
                else:
                    now.update(then)
        for _, tensor, seen, values in self._tensors:
            if self._has_changed(tensor, seen, values):
                tensor.copy_(values)

    def skip_ahead(self, calls_so_far: int) -> None:
        """Move each counter to just before where it would be after very many calls."""
        for _, now, then in self._containers:
            if not isinstance(now, dict):
                continue
            for key, value in now.items():
                if type(value) is int and type(then.get(key)) is int and value != then[key]:
                    now[key] = (value - then[key]) // calls_so_far * (_MANY_CALLS - 2)
        for _, tensor, seen, values in self._tensors:
            is_counter = tensor.numel() == 1 and tensor.dtype != torch.bool
            if is_counter and self._has_changed(tensor, seen, values):
                tensor.copy_((tensor - values).double() / calls_so_far * (_MANY_CALLS - 2))

    @staticmethod
    def _has_changed(tensor: Tensor, seen: int, values: Tensor) -> bool:
        # A change by way of .data or NumPy leaves the version as it was.
        is_small = (
            tensor.numel() <= _SMALL
            and tensor.layout == torch.strided
            and not tensor.is_meta
            and tensor.shape == values.shape
        )
        return version(tensor) != seen or (
            is_small and not torch.equal(tensor, values) and bool(values.isfinite().all())
        )

    def _remember(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, nn.Module) or callable(value):
            return
        self._seen.add(id(value))
        if (
            isinstance(value, np.ndarray)
            and value.dtype.kind in "fi"
            and value.flags.writeable
            and value.flags.c_contiguous
        ):
            value = torch.from_numpy(value)
        if isinstance(value, nn.Parameter) and value.numel() > _SMALL:
            return
        if isinstance(value, Tensor):
            self._tensors.append((name, value, version(value), value.detach().clone()))
        elif depth and isinstance(value, (*_CONTAINERS, tuple)):
            if not isinstance(value, tuple):
                self._containers.append((name, value, copy.copy(value)))
            for item in _items(value):
                self._remember(name, item, depth - 1)
        elif depth and hasattr(value, "__dict__") and not isinstance(value, ModuleType | Logger):
            self._remember(name, vars(value), depth - 1)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


@contextmanager
def repeatable(module: nn.Module) -> Iterator[Snapshot]:
    """A run without gradients that leaves no trace in the module, or in the random state."""
    snapshot = Snapshot(module)
    with torch.no_grad(), same_randomness(module):
        try:
            yield snapshot
        finally:
            snapshot.restore()


def same_randomness(module: nn.Module) -> Any:
    gpus = {t.device for t in (*module.parameters(), *module.buffers()) if t.is_cuda}
    return torch.random.fork_rng(gpus)


def warm_up(flat: Flat, tensors: Sequence[Tensor]) -> None:
    """The two calls before a later one: on other values, and then on these."""
    _results(flat, [x * 0.5 + 0.25 if x.is_floating_point() else x for x in tensors])
    _results(flat, tensors)


def carried_state(flat: Flat, example: Sequence[Tensor]) -> list[str]:
    """What forward changes, if that changes what it returns later. A cache does not."""
    names: list[str] = []
    try:
        with repeatable(flat.model) as snapshot:
            first = _results(flat, example)
            names = snapshot.changed()
            if names:
                warm_up(flat, example)
                later = Snapshot(flat.model)
                _require_the_same(flat, example, first, calls=1)
                if later.changed():
                    _require_the_same(flat, example, first, _NEXT_CALLS)
                    snapshot.skip_ahead(calls_so_far=4 + _NEXT_CALLS)
                    _require_the_same(flat, example, first, _LATE_CALLS)
    except Exception as error:
        reraise_own_bug(error)
        return names
    return []


def _require_the_same(
    flat: Flat, example: Sequence[Tensor], first: list[Tensor], calls: int
) -> None:
    for _ in range(calls):
        torch.testing.assert_close(_results(flat, example), first, equal_nan=True)


def _results(flat: Flat, example: Sequence[Tensor]) -> list[Tensor]:
    with same_randomness(flat):
        return [torch.as_tensor(y).clone() for y in flat(*(x.clone() for x in example))]

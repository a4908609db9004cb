"""What a call leaves behind in a module, and how to undo it."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnfold.torch_model.calling import PLAIN, Flat
from bnfold.torch_model.compat.internals import pytree, slots, version
from bnfold.torch_model.trace.objects import CONTAINERS, items, reachable, references
from bnfold.torch_model.trace.rebinding import users_hooks

# What nn.Module keeps for itself: hooks, children and flags.
_BOOKKEEPING = frozenset(vars(nn.Module()))
# A pickle of these needs none of the user's code.
_DATA = (*PLAIN, bytes, PurePath, Tensor, np.ndarray, np.generic)
_MAX_DEPTH = 4
_SMALL = 2**12
# It is a multiple of every number up to 16, of 1,000 and of 1,024, and fits into 32 bits.
_MANY_CALLS = 720720 * 25 * 64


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
                    self._remember(prefix + name, held[name])
            for hook in users_hooks(module):
                holds = [getattr(hook, "__dict__", None), *references(hook)]
                self._remember(f"a hook of {path or 'the model'}", *holds)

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
            elif list(map(id, items(now))) != list(map(id, items(then))):
                names.append(name)
        return sorted(set(names))

    def restore(self) -> None:
        for _, now, then in self._containers:
            if len(now) != len(then) or any(
                a is not b for a, b in zip(items(now), items(then), strict=True)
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

    def _remember(self, name: str, *held: Any) -> None:
        for value in reachable(held, self._seen, _MAX_DEPTH, in_functions=False):
            is_array = isinstance(value, np.ndarray) and value.dtype.kind in "fi"
            if is_array and value.flags.writeable and value.flags.c_contiguous:
                value = torch.from_numpy(value)
            if isinstance(value, nn.Parameter) and value.numel() > _SMALL:
                continue
            if isinstance(value, Tensor):
                self._tensors.append((name, value, version(value), value.detach().clone()))
            elif isinstance(value, CONTAINERS):
                self._containers.append((name, value, copy.copy(value)))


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


def plain_attributes(flat: Flat, example: list[Tensor]) -> dict[str, Any]:
    """The model's own public numbers, texts and tensors, apart from those that a call changes."""
    with repeatable(flat.model) as snapshot:
        flat(*(tensor.clone() for tensor in example))
        others = _BOOKKEEPING.union(snapshot.changed())
    return {
        name: value
        for name, value in vars(flat.model).items()
        if name not in others
        and not name.startswith("_")
        and all(isinstance(leaf, _DATA) for leaf in pytree.tree_leaves(value))
    }

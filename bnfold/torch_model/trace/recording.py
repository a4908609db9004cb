"""Run a module once, and record what its submodules are called with and what its code does."""

import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnfold.torch_model.calling import Call, Flat
from bnfold.torch_model.compat.internals import pytree
from bnfold.torch_model.names import is_batch_norm
from bnfold.torch_model.trace.capture import run_example

_CHOOSING = {"topk", "sort", "argsort", "nms", "nonzero", "argwhere", "unique", "masked_select"}
_TO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"}


@dataclass
class Recording:
    # The arguments of each call of each module, and the modules that were running at the time.
    calls: dict[str, list[tuple[Call, tuple[str, ...]]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # For each BN, the layer whose result went to it and was let go, so that no branch can use it.
    sole_sources: dict[str, str] = field(default_factory=dict)
    # The lines that turn a tensor's values into Python's.
    value_lines: set[tuple[str, int]] = field(default_factory=set)
    chooses: bool = False


def record(flat: Flat, example: list[Tensor]) -> Recording:
    recorder = _Recorder()
    with ExitStack() as stack:
        for path, module in flat.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter, leave = recorder.hooks(path)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave))
        stack.enter_context(recorder)
        run_example(flat, example)
    return recorder.found


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found = Recording()
        self._running: list[str] = []
        # The layer that has just returned, with no operation since, and its result.
        self._latest: tuple[str, weakref.ref[Tensor]] | None = None
        # A BN that got such a result.
        self._pair: tuple[str, str, weakref.ref[Tensor]] | None = None

    def hooks(self, path: str) -> tuple[Callable[..., None], Callable[..., None]]:
        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            latest = self._latest
            self._settle()
            if is_batch_norm(module) and latest and len(args) == 1 and args[0] is latest[1]():
                self._pair = path, *latest
            self._running.append(path)
            # Only a module that holds a BN, or may stand before one, can become a part.
            is_wanted = any(map(is_batch_norm, module.modules())) or hasattr(module, "weight")
            call = Call((), {})
            if is_wanted:
                call = Call(*pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs)))
            self.found.calls[path].append((call, tuple(self._running[:-1])))

        def leave(module: nn.Module, args: Any, result: Any) -> None:
            self._running.pop()
            if isinstance(result, Tensor) and hasattr(module, "weight"):
                self._latest = path, weakref.ref(result)

        return enter, leave

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._settle()
        name = getattr(func, "__name__", "")
        self.found.chooses |= name in _CHOOSING or (name == "where" and len(args) == 1)
        if name in _TO_PYTHON:
            frames = traceback.extract_stack(limit=8)[-2::-1]
            own = (f for f in frames if not Path(f.filename).is_relative_to(torch.__path__[0]))
            self.found.value_lines.update((f.filename, f.lineno or 0) for f in islice(own, 1))
        return func(*args, **(kwargs or {}))

    def _settle(self) -> None:
        self._latest = None
        if self._pair and self._pair[0] not in self._running:
            norm, layer, result = self._pair
            self._pair = None
            if result() is None:
                self.found.sole_sources[norm] = layer

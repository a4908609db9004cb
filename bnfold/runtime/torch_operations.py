"""Record each operation of one run of a module, with its result."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bnfold.errors import pass_on
from bnfold.runtime.runner import Operation
from bnfold.torch_model.arrays import real_array
from bnfold.torch_model.compat.internals import pytree
from bnfold.torch_model.trace.capture import users_line


class OperationRecorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._operations: list[Operation] = []
        self._running: list[tuple[str, nn.Module]] = []
        # For each tensor that follows from the inputs, the operations that it is the result of.
        self._sources = WeakIdKeyDictionary()
        for tensor in inputs:
            self._sources[tensor] = ()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        paths = {module: path for path, module in model.named_modules()}

        def enter(module: nn.Module, *_: object) -> None:
            self._running.append((paths[module], module))

        def leave(*_: object) -> None:
            self._running.pop()

        with ExitStack() as stack:
            for module in (m for m in paths if not isinstance(m, torch.jit.ScriptModule)):
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            stack.enter_context(self)
            yield

    def leading_to(self, outputs: Sequence[Any]) -> list[Operation]:
        needed = set(self._sources_of(outputs))
        for index in reversed(range(len(self._operations))):
            needed.update(self._operations[index].operands if index in needed else ())
        places = {index: place for place, index in enumerate(sorted(needed))}
        chosen = (self._operations[index] for index in places)
        return [replace(x, operands=tuple(places[i] for i in x.operands)) for x in chosen]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = pass_on(func, args, kwargs)
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(operand in self._sources for operand in operands):
            op, sources = getattr(func, "__name__", ""), self._sources_of(operands)
            for result in pytree.tree_leaves(args[0] if op == "__setitem__" else returned):
                if isinstance(result, Tensor) and result.layout == torch.strided:
                    self._add(op.strip("_"), result, sources)
        return returned

    def _add(self, op: str, result: Tensor, sources: tuple[int, ...]) -> None:
        path, module = self._running[-1] if self._running else ("", None)
        is_torchs = type(module).__module__.startswith("torch.")
        line = "" if is_torchs else users_line(traceback.extract_stack())
        self._sources[result] = (len(self._operations),)
        self._operations.append(Operation(path, op, line, real_array(result), sources))

    def _sources_of(self, values: Sequence[Any]) -> tuple[int, ...]:
        tensors = (value for value in values if isinstance(value, Tensor))
        return tuple(index for tensor in tensors for index in self._sources.get(tensor, ()))

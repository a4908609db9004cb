"""Run a module once, and record what its submodules are called with and what its code does."""

from __future__ import annotations

import inspect
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bnfold.errors import pass_on
from bnfold.torch_model.calling import Call
from bnfold.torch_model.compat.internals import is_models_own, pytree
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import is_batch_norm
from bnfold.torch_model.seals import METADATA, Pair
from bnfold.torch_model.trace.capture import run_example
from bnfold.torch_model.trace.watching import Watcher

_TYPE_READERS = {"dtype", "element_size", "is_complex", "is_floating_point", "type"}
_SIZE_READERS = {"__len__", "nelement", "numel", "shape", "size"}
_DISPATCH = {"__len__", "__torch_function__", "handle_torch_function", "pass_on"}


@dataclass
class Recording:
    # The arguments of each call of each module, and the modules that were running at the time.
    calls: dict[str, list[tuple[Call, tuple[str, ...]]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # Layers and BNs with one caller, of which the second is all that sees the first's result.
    pairs: set[Pair] = field(default_factory=set)
    # The model's own code has looked at the type of a tensor, or at its sizes.
    reads_types: bool = False
    reads_sizes: bool = False
    # Each operation with its plain arguments, apart from types.
    operations: list[str] = field(default_factory=list)


def record(model: TorchModel, *, with_arguments: bool = False) -> Recording:
    recorder = _Recorder(with_arguments)
    with recorder.watching(model.flat.model):
        run_example(model.flat, model.example, recorder)
    return recorder.found


@dataclass
class _Result:
    """What a layer or a BN has returned."""

    path: str
    callers: tuple[str, ...]
    tensor: weakref.ref[Tensor]
    # The modules that were called with it, and "" if anything else has read it.
    readers: list[str] = field(default_factory=list)


class _Recorder(Watcher):
    def __init__(self, with_arguments: bool) -> None:
        super().__init__()
        self.found = Recording()
        self._with_arguments = with_arguments
        self._results: list[_Result] = []
        self._by_tensor = WeakIdKeyDictionary()
        self._is_in_hook = False

    @property
    def _callers(self) -> tuple[str, ...]:
        return tuple(map(self.paths.__getitem__, self.running))

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        path, callers = self.paths[module], self._callers
        for index, operand in enumerate(pytree.tree_leaves((args, kwargs))):
            result = self._result_of(operand)
            if result and not self._is_inside_reader(result):
                is_direct = bool(args) and args[0] is operand and index == 0
                is_pair = is_direct and callers == result.callers and _is_layer(module)
                result.readers.append(path if is_pair else "")
        super().enter(module, args, kwargs)
        self.found.calls[path].append((self._call(module, args, kwargs), callers))

    def leave(self, module: nn.Module, args: Any, returned: Any) -> None:
        super().leave(module, args, returned)
        if not self.running:
            self._find_pairs()
        elif isinstance(returned, Tensor) and _is_layer(module):
            result = _Result(self.paths[module], self._callers, weakref.ref(returned))
            self._by_tensor[returned] = result
            self._results.append(result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_in_hook:
            self._note(_name_of(func), pytree.tree_leaves((args, kwargs)))
        return pass_on(func, args, kwargs)

    def _note(self, name: str, operands: list[Any]) -> None:
        if name in _TYPE_READERS:
            self.found.reads_types |= _is_called_by_the_model()
        elif name in _SIZE_READERS:
            self.found.reads_sizes |= _is_called_by_the_model()
        elif name not in METADATA:
            plain = [x for x in operands if isinstance(x, int | float | str | slice)]
            self.found.operations.append(f"{name}{plain}")
            for result in filter(None, map(self._result_of, operands)):
                if not self._is_inside_reader(result):
                    result.readers.append("")

    def _result_of(self, operand: Any) -> _Result | None:
        return self._by_tensor.get(operand) if isinstance(operand, Tensor) else None

    def _is_inside_reader(self, result: _Result) -> bool:
        return any(reader and reader in self._callers for reader in result.readers)

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Call:
        # Only a module that holds a BN, or may stand before one, can become a part.
        is_wanted = any(map(is_batch_norm, module.modules())) or hasattr(module, "weight")
        if not (self._with_arguments and is_wanted):
            return Call((), {})
        self._is_in_hook = True
        try:
            return Call(*pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs)))
        finally:
            self._is_in_hook = False

    def _find_pairs(self) -> None:
        """A result that is still alive has been stored or returned."""
        for result in self._results:
            if result.tensor() is None and len(result.readers) == 1 and result.readers[0]:
                self.found.pairs.add((result.path, result.readers[0]))


def _is_called_by_the_model() -> bool:
    """Rather than by one of torch's own layers."""
    frame: Any = inspect.currentframe()
    while frame.f_code.co_filename == __file__ or frame.f_code.co_name in _DISPATCH:
        frame = frame.f_back
    return is_models_own(frame.f_code.co_filename)


def _is_layer(module: nn.Module) -> bool:
    return is_batch_norm(module) or hasattr(module, "weight")


def _name_of(func: Any) -> str:
    """A property comes as the `__get__` of its descriptor."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name

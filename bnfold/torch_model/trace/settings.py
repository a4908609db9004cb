"""The plain attributes and globals that a model's code reads, such as `if self.raw:`.

A trace holds for the values that they have now, and a kept class lets its user change them.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

_LIBRARIES = (torch.__path__[0], str(Path(__file__).parents[2]))
_BOOKKEEPING = frozenset([*vars(nn.Module()), "__dict__"])


def is_models_own(frame: FrameType) -> bool:
    """Rather than torch's code, or bnfold's."""
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def variables_from_outside(frame: FrameType) -> dict[str, Any]:
    """The globals that a function names, and what its closure holds."""
    code, scope = frame.f_code, frame.f_globals
    found = {name: scope[name] for name in code.co_names if name in scope}
    return found | {name: frame.f_locals.get(name) for name in code.co_freevars}


@contextmanager
def settings_read_by(model: nn.Module) -> Iterator[set[str]]:
    """Only a module with children can call them in another way."""
    parents = {id(module) for module in model.modules() if list(module.children())}
    # One that is None here and a child elsewhere, as ResNet's `downsample`, is part of the layout.
    children = {path.rpartition(".")[2] for path, _ in model.named_modules()}
    names: set[str] = set()

    def read(module: nn.Module, name: str) -> Any:
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        if not (id(module) in parents and caller and is_models_own(caller)):
            return object.__getattribute__(module, name)
        outside = variables_from_outside(caller)
        names.update(key for key, value in outside.items() if _is_setting(value))
        value = object.__getattribute__(module, name)
        is_absent_child = value is None and name in children
        if _is_setting(value) and name not in _BOOKKEEPING and not is_absent_child:
            names.add(name)
        return value

    with mock.patch.object(nn.Module, "__getattribute__", read):
        yield names


def _is_setting(value: Any) -> bool:
    return not (callable(value) or isinstance(value, Tensor | ModuleType))

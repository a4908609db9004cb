"""The Python objects that a module's attributes and hooks hold."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from logging import Logger
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

MAX_DEPTH = 8
CONTAINERS = (list, dict, set, deque)
_PLAIN = (type(None), bool, int, float, str, bytes, type)
_OPAQUE = (nn.Module, Tensor, ModuleType, Logger)


def reachable(
    values: Iterable[Any], seen: set[int], depth: int = MAX_DEPTH, *, in_functions: bool = True
) -> Iterator[Any]:
    """These and all within them, unless `seen` has them. It does not look into a module."""
    for value in values if depth else ():
        if id(value) in seen or isinstance(value, _PLAIN):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, (*CONTAINERS, tuple)):
            inner = list(items(value))
        elif isinstance(value, _OPAQUE) or (callable(value) and not in_functions):
            continue
        else:
            inner = [*references(value), getattr(value, "__dict__", None)]
        yield from reachable(inner, seen, depth - 1, in_functions=in_functions)


def items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def references(value: Any) -> list[Any]:
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        return [*map(_contents, value.__closure__ or ()), *(value.__defaults__ or ())]
    return []


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None

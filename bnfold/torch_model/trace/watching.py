"""Follow the calls of a model's modules while it runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class Watcher(TorchFunctionMode):
    """A mode that knows in which modules each operation runs."""

    def __init__(self) -> None:
        super().__init__()
        self.paths: dict[nn.Module, str] = {}
        # From the outermost.
        self.running: list[nn.Module] = []

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        self.paths = {module: path for path, module in model.named_modules()}
        with ExitStack() as stack:
            for module in (m for m in self.paths if not isinstance(m, torch.jit.ScriptModule)):
                enter, leave = _hook(self.enter, module), _hook(self.leave, module)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.running.append(module)

    def leave(self, module: nn.Module, args: Any, returned: Any) -> None:
        self.running.pop()


def _hook(method: Callable[..., None], module: nn.Module) -> Callable[..., None]:
    """A shallow copy of the module shares its hooks, and counts as the module itself."""
    return lambda _, *given: method(module, *given)

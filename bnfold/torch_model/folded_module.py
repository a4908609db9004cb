"""What folding a PyTorch module returns.

Pickles name these classes, `Calling`, `Nest` and `Conditions`, so each must stay where it is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from bnfold.errors import GuardError, InputError
from bnfold.report.messages import Refuse
from bnfold.torch_model.calling import Calling, Nest
from bnfold.torch_model.conditions import Conditions, Sizes

_FORMAT = 2
# An empty buffer that follows the module's .to(), and tells the graph its type and device.
ANCHOR = "_anchor"


class Retracer(fx.Tracer):
    """Unpickling traces a graph's code again. Its own tracer would run what reads only buffers."""

    proxy_buffer_attributes = True


class FoldedModule(nn.Module):
    """Runs the folded graph. It is called like the original, and computes as in eval mode."""

    _conditions: Conditions
    _holds: Callable[[Sizes], Any]

    def __init__(
        self,
        graph: fx.GraphModule,
        calling: Calling,
        returns: Nest,
        conditions: Conditions,
        types: tuple[tuple[torch.dtype, ...], ...],
        without_autocast: set[str],
    ) -> None:
        """`types` are those that each input may have.

        Where the original turns autocast off for some layers, this does for all: a fold has moved
        the borders.
        """
        super().__init__()
        self.folded = graph
        self._calling, self._returns = calling, returns
        self._types, self._without_autocast = types, sorted(without_autocast)
        hold_for(self, conditions)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._calling.gather(args, kwargs)
        for name, tensor, types in zip(
            self._calling.nest.names, tensors, self._types, strict=False
        ):
            if tensor.dtype not in types:
                wanted = " or ".join(map(str, types))
                raise GuardError(
                    Refuse.OTHER_INPUT_TYPE(name=name, wanted=wanted, found=tensor.dtype)
                )
        if not torch.jit.is_tracing() and not self._takes(tensors):
            shapes = [tuple(tensor.shape) for tensor in tensors]
            listed, broken = ", ".join(map(str, shapes)), self._conditions.broken_by(shapes)
            raise GuardError(Refuse.OTHER_INPUT_SHAPE(shapes=listed, condition=broken[0]))
        return self._returns.filled(self._run(tensors, self._without_autocast))

    def _run(self, tensors: list[Tensor], devices: list[str]) -> Any:
        if not devices:
            return self.folded(*tensors)
        with torch.autocast(devices[0], enabled=False):
            return self._run(tensors, devices[1:])

    def train(self, mode: bool = True) -> FoldedModule:
        """It stays in eval mode, since its dropout and its BNs are gone for good."""
        return super().train(False)

    def _takes(self, tensors: list[Tensor]) -> bool:
        try:
            return bool(self._holds([tensor.shape for tensor in tensors]))
        except ArithmeticError:
            return False

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name != "_holds"}
        return state | {"_format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_format"] > _FORMAT:
            raise InputError("this folded model was pickled by a later release of bnfold")
        # Format 1 has no types, and takes any.
        super().__setstate__({"_types": (), "_without_autocast": []} | state)
        self.eval()
        # torch 2.9 puts every buffer of a copied graph into the state dict.
        if (anchor := getattr(self.folded, ANCHOR, None)) is not None:
            self.folded.register_buffer(ANCHOR, anchor, persistent=False)
        hold_for(self, self._conditions)


def hold_for(module: FoldedModule, conditions: Conditions) -> None:
    module._conditions, module._holds = conditions, conditions.all_at_once()

"""What folding a PyTorch module returns.

Pickles name this class, `Calling`, `Nest` and `Conditions`, so each must stay where it is.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn

from bnfold.errors import InputError
from bnfold.torch_model.calling import Calling, Nest
from bnfold.torch_model.conditions import Conditions

_FORMAT = 1
# An empty buffer that follows the module's .to(), and tells the graph its type and device.
ANCHOR = "_anchor"


class FoldedModule(nn.Module):
    """Runs the folded graph. It is called like the original, and computes as in eval mode."""

    def __init__(
        self, graph: fx.GraphModule, calling: Calling, returns: Nest, conditions: Conditions
    ) -> None:
        super().__init__()
        self.folded = graph
        self._calling, self._returns, self._conditions = calling, returns, conditions
        self._holds = conditions.all_at_once()
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._calling.gather(args, kwargs)
        if not torch.jit.is_tracing() and not self.takes(tensors):
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise InputError(
                f"this model was not captured for the shape {', '.join(map(str, shapes))}, which "
                f"breaks {self._conditions.broken_by(shapes)[0]}; "
                "fold it again with an example of that shape"
            )
        return self._returns.filled(self.folded(*tensors))

    def takes(self, tensors: list[Tensor]) -> bool:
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
        super().__setstate__(state)
        # torch 2.9 puts every buffer of a copied graph into the state dict.
        if (anchor := getattr(self.folded, ANCHOR, None)) is not None:
            self.folded.register_buffer(ANCHOR, anchor, persistent=False)
        self._holds = self._conditions.all_at_once()

"""What folding a PyTorch module returns."""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn

from bnfold.errors import InputError
from bnfold.torch_model.calling import Calling, Nest
from bnfold.torch_model.conditions import Conditions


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

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise InputError(
            "a folded graph cannot be pickled: use result.save('model.pt2'), or keep_class=True"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        graph = copy.deepcopy(self.folded, memo)
        return FoldedModule(graph, self._calling, self._returns, self._conditions)

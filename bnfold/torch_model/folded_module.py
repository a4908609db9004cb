"""What folding a PyTorch module returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, fx, nn

from bnfold.errors import InputError
from bnfold.torch_model.calling import Calling, Nest


class _Guards:
    """torch generates this function at run time, so it can be shared but not pickled."""

    def __init__(self, check: Callable[..., None]) -> None:
        self.check = check

    def __deepcopy__(self, memo: dict[int, Any]) -> _Guards:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a folded graph cannot be pickled: use result.save('model.pt2'), or keep_class=True"
        )


class FoldedModule(nn.Module):
    """Runs the folded graph. It is called like the original, and computes as in eval mode."""

    def __init__(
        self,
        graph: fx.GraphModule,
        calling: Calling,
        returns: Nest,
        ranks: list[int],
        guards: Callable[..., None],
    ) -> None:
        super().__init__()
        self.folded = graph
        self._calling, self._returns, self._ranks = calling, returns, ranks
        self._guards = _Guards(guards)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._calling.gather(args, kwargs)
        self.require_captured(tensors)
        return self._returns.filled(self.folded(*tensors))

    def require_captured(self, tensors: list[Tensor]) -> None:
        try:
            if [tensor.dim() for tensor in tensors] != self._ranks:
                raise AssertionError(f"the ranks must be {self._ranks}")
            self._guards.check(*tensors)
        except AssertionError as error:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise InputError(
                f"this model was not captured for the shape {shapes} ({error}); "
                "fold it again with an example of that shape"
            ) from None

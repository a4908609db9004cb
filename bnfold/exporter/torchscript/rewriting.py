"""Calls that the TorchScript exporter writes wrongly or not at all, traced as others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bnfold.errors import pass_on
from bnfold.exporter.decompositions import atan2, log_sigmoid

_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    # torch.distributions validates its arguments with this.
    "_is_all_true": torch.all,
    "atan2": atan2,
    "arctan2": atan2,
    "log_sigmoid": log_sigmoid,
}


def _truth_values(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.bool, torch.uint8) else x != 0


def _summands(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.long()


# What these calls first do to their operand, and the exporter leaves out.
_CONVERSIONS = {"all": _truth_values, "any": _truth_values, "cumsum": _summands}


class Rewriting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # The tensor whose size was last asked for, and the answer.
        self._last_size: tuple[Any, Any] = None, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _CONVERSIONS and args:
            args = _CONVERSIONS[name](args[0]), *args[1:]
        result = pass_on(func if kwargs else _REPLACEMENTS.get(name, func), args, kwargs)
        if name == "size":
            self._last_size = args[0], result
        return self._trimmed(*result, *args) if name == "_pad_packed_sequence" else result

    def _trimmed(self, padded: Tensor, lengths: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        """Without `total_length`, torch pads to the longest sequence. The file would not."""
        _, batch_sizes, batch_first, _, length = arguments
        # The file has them in 32 bits, though the trace says 64.
        lengths = lengths.int().long()
        measured, size = self._last_size
        if measured is batch_sizes and size is length:
            padded = torch.narrow(padded, int(batch_first), 0, lengths.max())  # type: ignore[call-overload]
        return padded, lengths

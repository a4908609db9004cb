"""A PyTorch module that is ours to run, with the tensors of an example call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from bnfold.torch_model.arrays import from_numpy
from bnfold.torch_model.calling import Calling, Flat
from bnfold.torch_model.internals import pytree
from bnfold.torch_model.preparing import eval_copy, typical_tensor

# Runs a model on flat inputs, and returns its inner tensors by name.
Taps = Callable[[Sequence[Tensor]], dict[str, Tensor]]


@dataclass(frozen=True)
class TorchModel:
    flat: Flat
    example: list[Tensor]
    # Names mark the dynamic sizes. Without shapes, any size may be tried.
    shapes: Sequence[tuple[int | str, ...]] | None = None
    # Raises AssertionError for shapes that it was not made for.
    guards: Callable[..., None] | None = None
    taps: Taps | None = None

    @staticmethod
    def of(module: nn.Module, example: Any) -> TorchModel:
        """A private copy in eval mode. Arrays in the example become tensors that suit it."""
        module = eval_copy(module)
        typical = typical_tensor(module)

        def as_tensor(array: Any) -> Tensor:
            tensor = from_numpy(array).to(typical.device)
            return tensor.to(typical.dtype) if tensor.is_floating_point() else tensor

        example = dict(example) if isinstance(example, Mapping) else example
        calling, tensors = Calling.of(module, pytree.tree_map_only(np.ndarray, as_tensor, example))
        return TorchModel(Flat(module, calling), tensors)

    def native(self) -> nn.Module:
        return self.flat.model

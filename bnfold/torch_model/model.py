"""A PyTorch module that is ours to run, with the tensors of an example call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, fx, nn

from bnfold.torch_model.arrays import from_numpy
from bnfold.torch_model.calling import Calling, Flat
from bnfold.torch_model.internals import pytree
from bnfold.torch_model.preparing import eval_copy, typical_tensor


@dataclass(frozen=True)
class Trace:
    """A graph that can be run, with the user's names for its nodes. One name has one meaning."""

    module: fx.GraphModule
    labels: dict[str, str]
    outputs: list[str]


@dataclass(frozen=True)
class TorchModel:
    flat: Flat
    example: list[Tensor]
    # Names mark the dynamic sizes. Without shapes, any size may be tried.
    shapes: Sequence[tuple[int | str, ...]] | None = None
    # Made on demand, for the check.
    trace: Callable[[], Trace | None] | None = None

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

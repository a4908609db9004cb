"""ONNX has no complex numbers, so it takes a last axis of two floats for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bnfold.torch_model.calling import Calling, Flat
from bnfold.torch_model.model import TorchModel


@dataclass(frozen=True)
class _CallingWithPairs(Calling):
    is_complex: tuple[bool, ...]

    def unflatten(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pairs = zip(tensors, self.is_complex, strict=True)
        return super().unflatten([torch.view_as_complex(x) if wanted else x for x, wanted in pairs])


def with_complex_inputs_as_pairs(model: TorchModel) -> TorchModel:
    is_complex = tuple(tensor.is_complex() for tensor in model.example)
    if not any(is_complex):
        return model
    calling = _CallingWithPairs(**vars(model.flat.calling), is_complex=is_complex)
    example = [
        torch.view_as_real(x.resolve_conj()).contiguous() if x.is_complex() else x
        for x in model.example
    ]
    return TorchModel(Flat(model.flat.model, calling), example)

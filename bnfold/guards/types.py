"""The types of input for which a trace holds. A branch on a type leaves no mark in it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch

from bnfold.errors import InputError
from bnfold.guards.assumptions import Assumption
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.trace.recording import record

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INDICES = (torch.int32, torch.int64)


def assumed_types(model: TorchModel, *, reads_types: bool) -> list[Assumption]:
    """One for each input. `reads_types` says that the model's code looks at types at all."""
    kinds = [_alike_floats(model)] if reads_types else [_FLOATS, _INDICES]
    allowed = (next((k for k in kinds if x.dtype in k), (x.dtype,)) for x in model.example)
    return [Assumption("type", " or ".join(map(str, each)), dtypes=each) for each in allowed]


def _alike_floats(model: TorchModel) -> tuple[torch.dtype, ...]:
    """Those in which the model runs the same operations."""
    # The meta device costs little, but has no values for code that reads some.
    for device in torch.device("meta"), model.example[0].device:
        if (own := _operations(model, device, None)) is not None:
            return tuple(dtype for dtype in _FLOATS if _operations(model, device, dtype) == own)
    return ()


def _operations(
    model: TorchModel, device: torch.device, dtype: torch.dtype | None
) -> list[str] | None:
    with suppress(InputError):
        module = eval_copy(model.flat.model, device).to(dtype=dtype)
        example = [x.to(device, dtype if x.is_floating_point() else None) for x in model.example]
        with device:
            return record(replace(model.with_module(module), example=example)).operations
    return None

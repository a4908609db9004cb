"""What a TransformerEncoder returns at padded positions.

Without gradients it packs a padded batch into a nested tensor, and returns zeros there. With
gradients, and in any trace, it computes values.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.inputs.padding import padded_versions
from bnfold.torch_model.arrays import like, to_numpy
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import ModelFails, run_example
from bnfold.torch_model.trace.copies import eval_copy


def encoders_whose_padding_shows(model: TorchModel) -> list[str]:
    """The paths of all that pack, if that changes the model's outputs."""
    paths = list(_packing_encoders(model.flat.model))
    if not paths:
        return []
    unpacked = _unpacked(model).flat
    for tensors in _with_padding(model.example):
        with suppress(ModelFails):
            model.require_valid_indices(tensors)
            ours, theirs = (run_example(flat, tensors)[1] for flat in (model.flat, unpacked))
            if any(map(_differ, ours, theirs)):
                return paths
    return []


def with_zeroed_padding(model: TorchModel) -> TorchModel:
    """A model whose trace has the zeros that inference gives."""
    paths = encoders_whose_padding_shows(model)
    if not paths:
        return model
    model = _unpacked(model)
    for path in paths:
        encoder: Any = model.flat.model.get_submodule(path)
        encoder.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True)
    return model


def _zero_padding(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    """torch packs a batch only if it has no other mask, and all padding comes last."""
    mask = kwargs["src_key_padding_mask"]
    if mask is None or kwargs["src_mask"] is not None or output.dim() != 3:
        return output
    is_padding = mask != 0
    has_gaps = ((is_padding.cumsum(1) > 0) & ~is_padding).any()
    return output.masked_fill((is_padding & ~has_gaps)[..., None], 0)


def _packing_encoders(module: nn.Module) -> dict[str, nn.TransformerEncoder]:
    return {
        path: inner
        for path, inner in module.named_modules()
        if isinstance(inner, nn.TransformerEncoder) and getattr(inner, "use_nested_tensor", False)
    }


def _unpacked(model: TorchModel) -> TorchModel:
    module = eval_copy(model.flat.model)
    for encoder in _packing_encoders(module).values():
        encoder.use_nested_tensor = False
    return replace(model, flat=Flat(module, model.flat.calling))


def _with_padding(example: list[Tensor]) -> Iterator[list[Tensor]]:
    yield example
    for _, feed in padded_versions({str(index): to_numpy(x) for index, x in enumerate(example)}):
        yield list(map(like, feed.values(), example))


def _differ(ours: Tensor, theirs: Tensor) -> bool:
    """By more than the two paths round."""
    if not ours.is_floating_point() or ours.shape != theirs.shape:
        return not torch.equal(ours, theirs)
    return bool((ours - theirs).norm() > torch.finfo(ours.dtype).eps ** 0.5 * theirs.norm())

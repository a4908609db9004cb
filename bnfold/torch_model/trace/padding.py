"""What a TransformerEncoder returns at padded positions.

Without gradients it packs a padded batch into a nested tensor, and returns zeros there. With
gradients, and in any trace, it computes values.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.inputs.padding import padded_versions
from bnfold.torch_model.arrays import all_agree, like, to_numpy
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import ModelFails


def with_zeroed_padding(model: TorchModel) -> TorchModel:
    """A model whose trace has the zeros that inference gives."""
    paths = _packing_encoders(model)
    if not paths:
        return model
    model = _unpacked(model)
    for path in paths:
        _encoder(model, path).layers[-1].register_forward_hook(_zero_padding, with_kwargs=True)
    return model


def encoders_whose_padding_may_show(model: TorchModel) -> list[str]:
    """The paths of all that pack, but for those whose zeros were seen not to reach the outputs."""
    paths = _packing_encoders(model)
    if not paths:
        return []
    unpacked, had_padding = _unpacked(model), set[str]()

    def watch(path: str, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        if not _zero_padding(layer, args, kwargs, torch.ones_like(output)).all():
            had_padding.add(path)

    for path in paths:
        # With a hook, a layer computes as in a trace. Its fast path gives NaN for an empty row.
        for layer in _encoder(unpacked, path).layers:
            layer.register_forward_hook(partial(watch, path), with_kwargs=True)
    for tensors in _with_padding(model.example):
        with suppress(ModelFails):
            model.require_valid_indices(tensors)
            ours, theirs = (each.run(tensors)[1] for each in (model, unpacked))
            if not all_agree(ours, theirs):
                return paths
    return [path for path in paths if path not in had_padding]


def _zero_padding(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    """torch packs a batch only if it has no other mask, and all padding comes last."""
    mask = kwargs["src_key_padding_mask"]
    if mask is None or kwargs["src_mask"] is not None or output.dim() != 3:
        return output
    is_padding = mask != 0
    has_gaps = ((is_padding.cumsum(1) > 0) & ~is_padding).any()
    return output.masked_fill((is_padding & ~has_gaps)[..., None], 0)


def _packing_encoders(model: TorchModel) -> list[str]:
    return [path for path in _encoders_that_may_pack(model.flat.model) if _packs(model, path)]


def _packs(model: TorchModel, path: str) -> bool:
    """torch packs whenever it is given a padding mask, even one that marks nothing."""
    model, inputs = _unpacked(model), list[object]()
    encoder = _encoder(model, path)
    # Without its check of the mask, it also packs an example that is padded on the left.
    encoder.use_nested_tensor, encoder.mask_check = True, False
    encoder.layers[0].register_forward_pre_hook(lambda _, args: inputs.extend(args))
    with suppress(ModelFails):
        model.run()
    return any(isinstance(x, Tensor) and x.is_nested for x in inputs)


def _encoders_that_may_pack(module: nn.Module) -> dict[str, nn.TransformerEncoder]:
    return {
        path: inner
        for path, inner in module.named_modules()
        if isinstance(inner, nn.TransformerEncoder)
        and getattr(inner, "use_nested_tensor", False)
        and inner.layers
    }


def _encoder(model: TorchModel, path: str) -> Any:
    return model.flat.model.get_submodule(path)


def _unpacked(model: TorchModel) -> TorchModel:
    model = model.copy()
    for encoder in _encoders_that_may_pack(model.flat.model).values():
        encoder.use_nested_tensor = False
    return model


def _with_padding(example: list[Tensor]) -> Iterator[list[Tensor]]:
    yield example
    for _, feed in padded_versions({str(index): to_numpy(x) for index, x in enumerate(example)}):
        yield list(map(like, feed.values(), example))

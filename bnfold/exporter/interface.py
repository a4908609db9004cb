"""The names of an exported file's inputs and outputs, and which of their axes are dynamic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from bnfold.engine.outcome import LayerStatus
from bnfold.errors import InputError
from bnfold.guards.assumptions import Assumption
from bnfold.guards.sizes import ShapeGuards
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import Dynamic, ExportOptions
from bnfold.report.messages import Refuse
from bnfold.torch_model.calling import output_names
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import (
    Axes,
    all_axes,
    no_axes,
    with_double_batch,
)


@dataclass(frozen=True)
class Interface:
    inputs: list[str]
    # A name for every tensor that the module returns, and those that the file is to have.
    returned: list[str]
    outputs: list[str]

    @staticmethod
    def of(model: TorchModel, options: ExportOptions) -> Interface:
        inputs = _names(options.input_names, model.flat.calling.nest.names, "input")
        returns = model.returns or model.run()[0]
        defaults, wanted = output_names(returns), list(dict.fromkeys(options.outputs))
        if wanted and set(wanted) <= set(defaults):
            # Given names are then for the outputs that are left.
            outputs = _names(options.output_names, wanted, "output", inputs)
            renamed = dict(zip(wanted, outputs, strict=True))
            returned = [renamed.get(name, f"unused_{i}") for i, name in enumerate(defaults)]
            return Interface(inputs, returned, outputs)
        returned = _names(options.output_names, defaults, "output", inputs)
        if unknown := [name for name in wanted if name not in returned]:
            raise InputError(f"the model has no output {unknown[0]}; it has {', '.join(returned)}")
        return Interface(inputs, returned, wanted or returned)


@dataclass(kw_only=True)
class Unfolded:
    """What either of torch's exporters gives."""

    model: OnnxModel
    shape_guards: ShapeGuards
    # Apart from those on sizes.
    assumptions: list[Assumption]
    # Normalizations that torch writes as plain arithmetic.
    decomposed_norms: list[LayerStatus]


def dynamic_axes(model: TorchModel, dynamic: Dynamic, names: list[str]) -> list[Axes]:
    """The dynamic axes of each input, and any choices to fall back on."""
    tensors = model.example
    if dynamic == "batch":
        return [model_batch_axes(model), no_axes(tensors)]
    if dynamic == "all":
        return [all_axes(tensors)]
    if dynamic == "none":
        return [no_axes(tensors)]
    if isinstance(dynamic, str):
        raise InputError(Refuse.BAD_DYNAMIC(given=dynamic))
    wanted = dynamic if isinstance(dynamic, Mapping) else dict.fromkeys(names, dynamic)
    for name, axes in wanted.items():
        if name not in names or not set(axes) <= set(range(tensors[names.index(name)].dim())):
            raise InputError(
                f"no input {name} has the axes {list(axes)}; the inputs are {', '.join(names)}"
            )
    return [[wanted.get(name, ()) for name in names]]


def model_batch_axes(model: TorchModel) -> Axes:
    """Where images come in a list, as for a detector, their first axis holds the colours."""
    tensors, names = model.example, model.flat.calling.nest.names
    are_listed = all(name[-1].isdecimal() and "." in name for name in names)
    are_images = all(x.dim() == 3 and len(x) == 3 for x in tensors)
    return no_axes(tensors) if are_listed and are_images else model.batch_axes


def is_free_axis(model: TorchModel, index: int, axis: int) -> bool:
    """The model takes twice the example along it, alone or with the other axes of that size."""
    size = model.example[index].shape[axis]
    alone = [torch.cat([x, x], axis) if i == index else x for i, x in enumerate(model.example)]
    alike = [
        torch.cat([x, x], axis) if x.shape[axis : axis + 1] == (size,) else x for x in model.example
    ]
    examples, batch = [alike, alone][: len(model.example)], model_batch_axes(model)
    if axis in batch[index] and model.example[0].shape[:1] == (size,):
        examples[0] = with_double_batch(model.example, batch)
    return any(map(model.takes, examples))


def _names(
    given: Sequence[str], defaults: Sequence[str], what: str, taken: Sequence[str] = ()
) -> list[str]:
    if len(given) > len(defaults):
        raise InputError(f"{len(given)} {what} names were given for {len(defaults)} {what}s")
    names = [*given, *(f"{n}_out" if n in taken else n for n in defaults[len(given) :])]
    if len({*names, *taken}) < len(names) + len(taken) or not all(names):
        raise InputError(
            f"inputs and outputs need different names, not {', '.join([*taken, *names])}"
        )
    return names

"""An export: to ONNX, then the ONNX fold, with the PyTorch model as the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from bnfold import protos
from bnfold.engine.operators import Unfoldable
from bnfold.engine.outcome import Fate
from bnfold.engine.planner import Options
from bnfold.engine.reasons import Cause
from bnfold.errors import InputError
from bnfold.folded import Folded
from bnfold.onnx_model import folding, saving
from bnfold.onnx_model.downgrading import downgrade
from bnfold.onnx_model.model import OnnxModel
from bnfold.torch_model.assumptions import Assumptions
from bnfold.torch_model.calling import output_names
from bnfold.torch_model.capture import (
    Capture,
    all_axes,
    batch_axes,
    capture,
    fixed_batch_warning,
    no_axes,
)
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.program import Program
from bnfold.torch_model.reader import read
from bnfold.torch_model.to_onnx import drop_node_names, finish, to_onnx

Dynamic = str | Sequence[int] | Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Exporting:
    fold: bool = True
    opset: int | None = None
    dynamic: Dynamic = "batch"
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


def export(model: TorchModel, options: Options, how: Exporting) -> Folded:
    inputs = _names(how.input_names, model.flat.calling.nest.names, "input")
    captured = _capture(model, how.dynamic, inputs)
    scope = read(Program(captured))
    outputs = _names(how.output_names, output_names(captured.returns), "output", taken=inputs)
    exported = OnnxModel(to_onnx(captured, how.opset, inputs, outputs))
    folded = folding.fold(
        exported, options if how.fold else Options(("*",)), checked=True, fresh=True
    )
    drop_node_names((unfolded := folded.original).proto)
    proto = finish(exported.native())
    if how.opset and how.opset < protos.opset_of(proto):
        proto = downgrade(proto, how.opset)

    fates = [fate for fate in folded.fates if fate.kind != "run_time_norm"]
    fates = fates if how.fold else [replace(fate, reason=Cause("folding_off")) for fate in fates]
    # torch writes some normalizations as plain arithmetic, so those are read off its own graph.
    listed = {fate.name for fate in fates if fate.kind == "batch_norm"}
    norms = (n for n in scope.view.remaining(Unfoldable) if n.name not in listed)
    fates = scope.names.by_module(fates + [Fate(n.name, n.kind, n.reason) for n in norms])

    is_batch_fixed = how.dynamic == "batch" and captured.batch_warnings()
    warnings = scope.names.untrained_warnings() + (is_batch_fixed or [])
    warnings += _fixed_axes_warnings(captured, inputs) if how.dynamic == "all" else []
    state = dict.fromkeys(scope.program.state + captured.state)
    warnings += [f"forward changes {name}, which ONNX holds constant" for name in state]
    traced = [tuple(tensor.shape) for tensor in captured.traced]
    tolerates: Any = "wide_batches" if how.dynamic == "batch" else "bounds"
    assumed = Assumptions(captured.conditions, traced, inputs, tolerates)

    def with_fixed_batch() -> Folded:
        """ONNX has no guards, so code that treats some batch sizes differently needs this."""
        fixed = export(model, options, replace(how, dynamic="none"))
        fixed.warnings += fixed_batch_warning(model.example, assumed.notable())
        return fixed

    result = OnnxModel(proto)
    narrower = with_fixed_batch if how.dynamic == "batch" and not is_batch_fixed else None
    sizes, save = (unfolded.size(), result.size()), partial(saving.save, result)
    return Folded(
        model, result, save, folded.outcome, fates, sizes, warnings, unfolded, assumed, narrower
    )


def _fixed_axes_warnings(captured: Capture, names: list[str]) -> list[str]:
    """Weights fix the channels of a picture, which nobody means by "all"."""
    warnings = []
    for name, shape, tensor in zip(names, captured.shapes, captured.example, strict=True):
        fixed = [axis for axis, size in enumerate(shape) if isinstance(size, int)]
        has_channels = tensor.is_floating_point() or tensor.dtype == torch.uint8
        if len(fixed) > has_channels or fixed == [0]:
            sizes = "x".join("?" if isinstance(size, str) else str(size) for size in shape)
            warnings.append(
                f"not all axes of {name} can be dynamic: the model's code, a value that it has "
                f"cached, or an example size of one fixes its shape at {sizes}"
            )
    return warnings


def _names(
    given: Sequence[str], defaults: Sequence[str], what: str, taken: Sequence[str] = ()
) -> list[str]:
    given = [given] if isinstance(given, str) else list(given or ())
    if len(given) > len(defaults):
        raise InputError(f"{len(given)} {what} names were given for {len(defaults)} {what}s")
    names = given + [f"{name}_out" if name in taken else name for name in defaults[len(given) :]]
    if len({*names, *taken}) < len(names) + len(taken) or not all(names):
        raise InputError(
            f"inputs and outputs need different names, not {', '.join([*taken, *names])}"
        )
    return names


def _capture(model: TorchModel, dynamic: Dynamic, names: list[str]) -> Capture:
    flat, tensors = model.flat, model.example
    presets = {"batch": (batch_axes, no_axes), "all": (all_axes,), "none": (no_axes,)}
    if isinstance(dynamic, str):
        if dynamic not in presets:
            raise InputError(f"dynamic is batch, all, none or a list of axes, not {dynamic!r}")
        return capture(flat, tensors, [axes(tensors) for axes in presets[dynamic]])
    wanted = dynamic if isinstance(dynamic, Mapping) else dict.fromkeys(names, dynamic)
    for name, axes in wanted.items():
        if name not in names or not set(axes) <= set(range(tensors[names.index(name)].dim())):
            raise InputError(
                f"no input {name} has the axes {list(axes)}; the inputs are {', '.join(names)}"
            )
    captured = capture(flat, tensors, [[wanted.get(n, ()) for n in names]])
    for name, shape in zip(names, captured.shapes, strict=True):
        if fixed := [axis for axis in wanted.get(name, ()) if isinstance(shape[axis], int)]:
            raise InputError(
                f"axis {fixed[0]} of {name} cannot be dynamic: the model, or an example size of "
                f"one, fixes it at {shape[fixed[0]]}"
            )
    return captured

"""An export: to ONNX, then the ONNX fold, with the PyTorch model as the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from onnx import ModelProto, helper
from torch import nn

from bnfold.engine.ir.reasons import Cause
from bnfold.engine.ops.operators import Unfoldable
from bnfold.engine.outcome import LayerStatus
from bnfold.engine.passes.schedule import Options
from bnfold.errors import InputError
from bnfold.exporter.dynamo import drop_node_names, finish, prepare, to_onnx
from bnfold.exporter.fake_quantizers import freeze_quantizers
from bnfold.exporter.preprocessing import RawInput
from bnfold.exporter.torchscript import export_traced, free_axes
from bnfold.folded import Folded
from bnfold.onnx_model import protos
from bnfold.onnx_model.io import saving
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes import schedule as folding
from bnfold.onnx_model.passes.downgrading import downgrade
from bnfold.provenance import Provenance
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.calling import Flat, output_names
from bnfold.torch_model.conditions import Conditions
from bnfold.torch_model.fold.reader import read
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names
from bnfold.torch_model.trace.capture import (
    Axes,
    NotTraceable,
    all_axes,
    batch_axes,
    capture,
    fixed_batch_warning,
    no_axes,
    run_example,
)
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.trace.program import Program
from bnfold.torch_model.trace.shape_guards import ShapeGuards
from bnfold.torch_model.trace.state import carried_state

Dynamic = str | Sequence[int] | Mapping[str, Sequence[int]]


NEWER, OLDER = "torch.export", "TorchScript"
# Opsets that the older exporter writes itself, where onnx's converter fails.
_OLDER_OPSETS = range(11, 18)


@dataclass(frozen=True)
class Exporting:
    fold: bool = True
    opset: int | None = None
    dynamic: Dynamic = "batch"
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    outputs: Sequence[str] = ()
    metadata: Mapping[str, str] | None = None
    raw_input: str | Sequence[str] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


class _FixesLength(NotTraceable):
    """The newer exporter could write the model, but only for the example's length."""


@dataclass
class _Unfolded:
    """What either exporter gives."""

    proto: ModelProto
    conditions: Conditions
    traced: list[tuple[int, ...]]
    state: list[str]
    # Normalizations that torch writes as plain arithmetic, and what the trace has dropped.
    norms: list[LayerStatus]
    dropped: list[str]


def export(model: TorchModel, options: Options, how: Exporting) -> Folded:
    """Through torch's newer exporter or, where that fails, its older one."""
    warnings = []
    if any(hasattr(inner, "fake_quant_enabled") for inner in model.flat.modules()):
        model = replace(model, flat=Flat(eval_copy(model.flat.model), model.flat.calling))
        warnings = freeze_quantizers(model.flat.model)
    folded = _by_either(model, options, how)
    folded.warnings += warnings
    return folded


def _by_either(model: TorchModel, options: Options, how: Exporting) -> Folded:
    if isinstance(model.flat.model, torch.jit.ScriptModule):
        return _export(model, options, how, OLDER)
    try:
        return _export(model, options, how, NEWER)
    except NotTraceable as newer:
        try:
            return _export(model, options, how, OLDER)
        except InputError as older:
            if isinstance(newer, _FixesLength) and how.dynamic == "all":
                return _export(model, options, how, NEWER, may_give_up=False)
            raise InputError(f"{newer}\ntorch's older exporter fails too: {older}") from newer


def _export(
    model: TorchModel, options: Options, how: Exporting, exporter: str, may_give_up: bool = True
) -> Folded:
    names, first = Names(model.flat.model), to_numpy(model.example[0])
    inputs = _names(how.input_names, model.flat.calling.nest.names, "input")
    outputs, wanted = _outputs(how, output_names(run_example(model.flat, model.example)[0]), inputs)
    mean, std = (default if x is None else x for x, default in ((how.mean, 0), (how.std, 1)))
    raw = RawInput.of(how.raw_input, mean, std, first) if how.raw_input else None
    by: Any = partial(_by_newer, may_give_up=may_give_up) if exporter == NEWER else _by_older
    made = by(model, how, inputs, outputs)
    made.proto = prepare(made.proto, wanted, optimize=exporter == NEWER)
    if raw:
        raw.add_to(made.proto)
    exported, options = OnnxModel(made.proto), options if how.fold else Options(("*",))
    folded = folding.fold(
        exported, options, checked=True, fresh=exporter == NEWER, will_be_lowered_to=how.opset
    )
    drop_node_names((unfolded := folded.original).proto)
    proto = _at_opset(finish(exported.native(), optimize=exporter == NEWER), how.opset)
    helper.set_model_props(proto, {str(k): str(v) for k, v in (how.metadata or {}).items()})

    statuses = [
        status for status in folded.statuses if status.kind != "run_time_norm" or exporter == OLDER
    ]
    statuses = (
        statuses
        if how.fold
        else [replace(status, reason=Cause("folding_off")) for status in statuses]
    )
    listed = {status.name for status in statuses if status.kind == "batch_norm"}
    statuses = names.by_module(statuses + [norm for norm in made.norms if norm.name not in listed])

    is_batch_fixed = isinstance(next(iter(made.conditions.shapes[0]), None), int)
    warnings = names.untrained_warnings() + made.dropped + folded.warnings
    if how.dynamic == "batch" and is_batch_fixed and _batch_axes(model)[0]:
        warnings += fixed_batch_warning(model.example)
    warnings += _fixed_axes_warnings(model, made.conditions, inputs) * (how.dynamic == "all")
    warnings += [f"forward changes {name}, which ONNX holds constant" for name in made.state]
    tolerates: Any = "wide_batches" if how.dynamic == "batch" else "bounds"
    assumed = ShapeGuards(made.conditions, made.traced, inputs, tolerates)

    def with_fixed_batch() -> Folded:
        """ONNX has no guards, so code that treats some batch sizes differently needs this."""
        fixed = _export(model, options, replace(how, dynamic="none"), exporter)
        fixed.warnings += fixed_batch_warning(model.example, assumed.notable())
        return fixed

    result = OnnxModel(proto)
    return Folded(
        replace(model, output_names=[name if name in wanted else None for name in outputs]),
        result,
        partial(saving.save, result),
        folded.outcome,
        statuses,
        (unfolded.size(), result.size()),
        warnings,
        Provenance(unfolded, raw, assumed, suspicions=made.dropped),
        exporter,
        with_fixed_batch if how.dynamic == "batch" and not is_batch_fixed else None,
    )


def _by_newer(
    model: TorchModel, how: Exporting, inputs: list[str], outputs: list[str], may_give_up: bool
) -> _Unfolded:
    choices = _axes(model, how.dynamic, inputs)
    captured = capture(model.flat, model.example, choices)
    is_recurrent = any(isinstance(inner, nn.RNNBase) for inner in model.flat.modules())
    for index, (name, shape) in enumerate(zip(inputs, captured.shapes, strict=True)):
        fixed = [axis for axis in choices[0][index] if isinstance(shape[axis], int)]
        if is_recurrent and may_give_up and set(fixed) & set(free_axes(model, index)) - {0}:
            raise _FixesLength("torch's exporter fixes the length of a recurrent layer")
        if fixed and not isinstance(how.dynamic, str):
            raise InputError(
                f"axis {fixed[0]} of {name} cannot be dynamic: the model, or an example size of "
                f"one, fixes it at {shape[fixed[0]]}"
            )
    scope = read(Program(captured))
    return _Unfolded(
        to_onnx(captured, how.opset, inputs, outputs),
        captured.conditions,
        [tuple(tensor.shape) for tensor in captured.traced],
        list(dict.fromkeys(scope.program.state + captured.state)),
        [
            LayerStatus(norm.name, norm.kind, norm.reason)
            for norm in scope.view.remaining(Unfoldable)
        ],
        [],
    )


def _by_older(
    model: TorchModel, how: Exporting, inputs: list[str], outputs: list[str]
) -> _Unfolded:
    axes, traced = _axes(model, how.dynamic, inputs)[0], [tuple(x.shape) for x in model.example]
    if how.dynamic == "all":
        axes = [free_axes(model, index) for index in range(len(inputs))]
    proto, dropped = export_traced(model, axes, how.opset, inputs, outputs)
    if len(proto.graph.input) < len(inputs):
        unused = set(inputs) - {value.name for value in proto.graph.input}
        raise InputError(f"it drops the input {min(unused)}, which the example's path does not use")
    shapes = [
        tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in proto.graph.input
    ]
    state = carried_state(model.flat, model.example)
    return _Unfolded(proto, Conditions.of(shapes, ()), traced, state, [], dropped)


def _at_opset(proto: ModelProto, opset: int | None) -> ModelProto:
    try:
        is_lower = opset and opset < protos.opset_of(proto)
        return downgrade(proto, opset) if opset and is_lower else proto
    except InputError as error:
        if opset in _OLDER_OPSETS:
            raise NotTraceable(str(error)) from error
        raise


def _outputs(how: Exporting, defaults: list[str], inputs: list[str]) -> tuple[list[str], list[str]]:
    """A name for every output, and those that are wanted."""
    wanted = (
        [how.outputs] if isinstance(how.outputs, str) else list(dict.fromkeys(how.outputs or ()))
    )
    if wanted and set(wanted) <= set(defaults):
        # Given names are then for the outputs that are left.
        renamed = dict(zip(wanted, _names(how.output_names, wanted, "output", inputs), strict=True))
        unused = (f"unused_{index}" for index in range(len(defaults)))
        return [renamed.get(name) or next(unused) for name in defaults], list(renamed.values())
    names = _names(how.output_names, defaults, "output", inputs)
    if unknown := [name for name in wanted if name not in names]:
        raise InputError(f"the model has no output {unknown[0]}; it has {', '.join(names)}")
    return names, wanted or names


def _fixed_axes_warnings(model: TorchModel, conditions: Conditions, names: list[str]) -> list[str]:
    """Weights fix the channels of a picture, which nobody means by "all"."""
    warnings = []
    for name, shape, tensor in zip(names, conditions.shapes, model.example, strict=True):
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


def _axes(model: TorchModel, dynamic: Dynamic, names: list[str]) -> list[Axes]:
    """The dynamic axes of each input, and any choices to fall back on."""
    tensors = model.example
    if isinstance(dynamic, str):
        none = no_axes(tensors)
        presets = {"batch": [_batch_axes(model), none], "all": [all_axes(tensors)], "none": [none]}
        if dynamic not in presets:
            raise InputError(f"dynamic is batch, all, none or a list of axes, not {dynamic!r}")
        return presets[dynamic]
    wanted = dynamic if isinstance(dynamic, Mapping) else dict.fromkeys(names, dynamic)
    for name, axes in wanted.items():
        if name not in names or not set(axes) <= set(range(tensors[names.index(name)].dim())):
            raise InputError(
                f"no input {name} has the axes {list(axes)}; the inputs are {', '.join(names)}"
            )
    return [[wanted.get(name, ()) for name in names]]


def _batch_axes(model: TorchModel) -> Axes:
    """Where pictures come in a list, as for a detector, their first axis holds the colours."""
    tensors, names = model.example, model.flat.calling.nest.names
    are_listed = all(name[-1].isdecimal() and "." in name for name in names)
    are_pictures = all(x.dim() == 3 and len(x) == 3 for x in tensors)
    return no_axes(tensors) if are_listed and are_pictures else batch_axes(tensors)

"""Export through TorchScript's tracer. It is deprecated, but takes what dynamo refuses.

It follows one path through any branch, and says so only in a warning.
"""

import linecache
import logging
import re
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import ModelProto, NodeProto

from bnfold.errors import InputError, reraise_own_bug
from bnfold.exporter.interface import Interface, Unfolded, dynamic_axes
from bnfold.onnx_model import protos
from bnfold.options import ExportOptions
from bnfold.report.messages import Message, Warn
from bnfold.torch_model.compat.internals import torchscript_log_on_stderr
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.conditions import Conditions
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names, user_path
from bnfold.torch_model.trace.capture import Axes, NotTraceable, explain, run_example
from bnfold.torch_model.trace.recording import record
from bnfold.torch_model.trace.state import carried_state, repeatable

log = logging.getLogger(__name__)

_OPSET = 17


def export_with_torchscript(
    model: TorchModel, interface: Interface, options: ExportOptions
) -> Unfolded:
    log.info("Exporting to ONNX with the TorchScript exporter")
    axes = dynamic_axes(model, options.dynamic, interface.inputs)[0]
    if options.dynamic == "all":
        axes = [free_axes(model, index) for index in range(len(axes))]
    with quietly(), repeatable(model.flat.model), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        proto = _trace(model, interface, axes, options.opset or _OPSET)
    if unused := set(interface.inputs) - {value.name for value in proto.graph.input}:
        raise NotTraceable(
            f"it drops the input {min(unused)}, which the traced branch does not use"
        )
    _name_nodes(proto, Names(model.flat.model))
    shapes = [
        tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in proto.graph.input
    ]
    return Unfolded(
        proto=proto,
        conditions=Conditions.of(shapes, ()),
        traced_shapes=[tuple(x.shape) for x in model.example],
        state=carried_state(model.flat, model.example),
        decomposed_norms=[],
        dropped=_dropped_branches(model, caught, has_free_axes=any(axes)),
    )


def _trace(model: TorchModel, interface: Interface, axes: Axes, opset: int) -> ModelProto:
    flat, example = model.flat, [tensor.clone() for tensor in model.example]
    root: Any = flat
    arguments = tuple(example)
    if isinstance(flat.model, torch.jit.ScriptModule):
        args, kwargs = flat.calling.unflatten(example)
        root, arguments = flat.model, (*args, *kwargs.values())
    dynamic = {
        name: {axis: f"{name}_dim{axis}" if axis else "batch" for axis in chosen}
        for name, chosen in zip(interface.inputs, axes, strict=True)
    }
    with tempfile.TemporaryDirectory(prefix="bnfold-") as folder, torchscript_log_on_stderr():
        path = Path(folder) / "model.onnx"
        try:
            torch.onnx.export(
                root,
                arguments,
                path,
                dynamo=False,
                # That would fold BNs too, without the guards.
                do_constant_folding=False,
                opset_version=opset,
                input_names=interface.inputs,
                output_names=interface.returned,
                dynamic_axes=dynamic,
            )
        except Exception as error:
            reraise_own_bug(error)
            raise NotTraceable(explain(error)) from error
        return onnx.load(path)


def _dropped_branches(
    model: TorchModel, caught: list[warnings.WarningMessage], *, has_free_axes: bool
) -> list[Message]:
    recording = record(model.flat, model.example)
    # Each line that turned a traced value into Python's, and whether it was to take a branch.
    lines = {
        (warning.filename, warning.lineno): "boolean" in str(warning.message)
        for warning in caught
        if warning.category is torch.jit.TracerWarning and "Converting" in str(warning.message)
    }
    on_values = [line for line in lines if line in recording.value_lines]
    found = [Warn.BRANCH_ON_VALUES(line=_quote(line)) for line in on_values]
    on_sizes = [
        line for line in lines if lines[line] and line not in on_values and _is_decision(line)
    ]
    if on_sizes and (has_free_axes or recording.chooses):
        found.append(
            Warn.BRANCH_ON_SIZES(lines="".join(f"\n  {_quote(line)}" for line in on_sizes))
        )
    return found


def free_axes(model: TorchModel, index: int) -> list[int]:
    """The axes of an input along which the model takes twice the example."""
    x = model.example[index]
    free = []
    for axis in range(x.dim()):
        # The inputs share their batch.
        others = [
            torch.cat([y, y]) if not axis and y.shape[:1] == x.shape[:1] else y
            for y in model.example
        ]
        with suppress(InputError):
            run_example(
                model.flat, [*others[:index], torch.cat([x, x], axis), *others[index + 1 :]]
            )
            free.append(axis)
    return free


def _quote(line: tuple[str, int]) -> str:
    return f"{line[0]}:{line[1]}: {linecache.getline(*line).strip()}"


def _is_decision(line: tuple[str, int]) -> bool:
    """A test that only guards against bad input decides nothing."""
    text = linecache.getline(*line).strip() + linecache.getline(line[0], line[1] + 1)
    is_torchs = Path(line[0]).is_relative_to(torch.__path__[0])
    return not is_torchs and not re.search(r"assert|raise ", text)


def _name_nodes(model: ModelProto, names: Names) -> None:
    stored = {tensor.name for tensor in model.graph.initializer}
    stored |= {node.output[0] for node in protos.nodes(model) if node.op_type == "Identity"}
    by_scope: dict[str, list[str]] = {}
    for path in names.modules:
        # A scope is a module's own name, and any numbers that follow it.
        by_scope.setdefault(re.sub(r"^.*\.(?=\D)", "", path), []).append(path)
    for node in protos.nodes(model):
        path = _path_by_parameter(node, stored, names) or _path_by_scope(node.name, by_scope)
        node.name = names.of(path, node.name.rpartition("/")[2])


def _path_by_parameter(node: NodeProto, stored: set[str], names: Names) -> str | None:
    if node.op_type == "BatchNormalization":
        paths = (user_path(name).rpartition(".")[0] for name in node.input[:0:-1] if name in stored)
        return next((path for path in paths if path in names.modules), None)
    return None


def _path_by_scope(name: str, by_scope: dict[str, list[str]]) -> str:
    path = ""
    for scope in name.split("/")[1:-1]:
        scope = user_path(scope) if not path else scope
        # A second call adds a number.
        known = by_scope.get(scope) or by_scope.get(re.sub(r"_\d+$", "", scope), [])
        path = next((p for p in known if not path or p.startswith(f"{path}.")), path)
    return path

"""Trace a module with TorchScript, and have torch write it as ONNX.

It follows one path through any branch, so each decision that matters leaves the graph as a further
output, which is true where the code would decide the same.
"""

from __future__ import annotations

import logging
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import ModelProto, helper

from bnfold.errors import reraise_own_bug
from bnfold.exporter.failures import translation_failure
from bnfold.exporter.interface import (
    Interface,
    Unfolded,
    dynamic_axes,
    is_free_axis,
)
from bnfold.exporter.naming import name_norms
from bnfold.exporter.torchscript.attention import zero_fully_masked_weights
from bnfold.exporter.torchscript.conditions import WithConditions, assumed_decisions
from bnfold.exporter.torchscript.probing import numbers_read
from bnfold.exporter.torchscript.sums import require_right_sums
from bnfold.guards.assumptions import Assumption
from bnfold.guards.state import carried_state
from bnfold.onnx_model import protos
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import ExportOptions
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.compat.internals import torchscript_log_off
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.conditions import Conditions
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names, user_path
from bnfold.torch_model.trace.capture import Axes, NotTraceable, batch_axes
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.trace.state import repeatable, same_randomness

log = logging.getLogger(__name__)

_OPSET = 17
# For each input, the name of each dynamic axis.
DynamicNames = dict[str, dict[int, str]]


def export_with_torchscript(
    model: TorchModel, interface: Interface, options: ExportOptions
) -> Unfolded:
    log.info("Exporting to ONNX with the TorchScript exporter")
    axes = dynamic_axes(model, options.dynamic, interface.inputs)[0]
    if options.dynamic == "all":
        axes = [[a for a in each if is_free_axis(model, i, a)] for i, each in enumerate(axes)]
    opset, state = options.opset or _OPSET, carried_state(model.flat, model.example)
    with quietly():
        root = None
        if not isinstance(model.flat.model, torch.jit.ScriptModule):
            model = model if state else _with_useful_caches(model)
            root = WithConditions(model.flat, opset)
        try:
            proto = _trace(model, root, interface, axes, opset)
        except NotTraceable:
            # It may be only the condition of an assert that cannot be exported.
            if not (root and root.leave_out_harmless(model)):
                raise
            proto = _trace(model, root, interface, axes, opset)
    zero_fully_masked_weights(proto)
    _name_nodes(proto, Names(model.flat.model))
    shapes = [
        tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in proto.graph.input
    ]
    assumptions = [Assumption("state", name) for name in state]
    if root and root.decisions:
        with quietly():
            assumptions += assumed_decisions(proto, root, model)
    return Unfolded(
        model=OnnxModel(proto),
        conditions=Conditions.of(shapes, ()),
        traced_shapes=[tuple(x.shape) for x in model.example],
        assumptions=assumptions,
        decomposed_norms=[],
    )


def _with_useful_caches(model: TorchModel) -> TorchModel:
    """A number that only the first call reads is one that the module itself keeps from then on."""
    first = numbers_read(model)
    if not first:
        return model
    warm = replace(model, flat=Flat(eval_copy(model.flat.model), model.flat.calling))
    with torch.no_grad(), same_randomness(warm.flat):
        warm.flat(*(tensor.clone() for tensor in model.example))
    return warm if numbers_read(warm).keys() < first.keys() else model


def _trace(
    model: TorchModel, root: Any, interface: Interface, axes: Axes, opset: int
) -> ModelProto:
    """A TorchScript model has no `root` around it."""
    flat, example = model.flat, [tensor.clone() for tensor in model.example]
    arguments = tuple(example)
    if root is None:
        args, kwargs = flat.calling.unflatten(example)
        root, arguments = flat.model, (*args, *kwargs.values())
        require_right_sums(root, opset)
    dynamic = _dynamic_names(model, interface, axes)
    with (
        tempfile.TemporaryDirectory(prefix="bnfold-") as folder,
        torchscript_log_off(),
        repeatable(flat.model),
    ):
        path = Path(folder) / "model.onnx"
        try:
            torch.onnx.export(
                root,
                arguments,
                path,
                dynamo=False,
                # That would fold BNs too, also where it is not safe.
                do_constant_folding=False,
                opset_version=opset,
                input_names=interface.inputs,
                output_names=interface.returned,
                dynamic_axes=dynamic,
            )
        except NotTraceable:
            raise
        except Exception as error:
            reraise_own_bug(error)
            raise translation_failure(error) from error
        proto = onnx.load(path)
    _restore_unused_inputs(proto, model, dynamic)
    return proto


def _restore_unused_inputs(proto: ModelProto, model: TorchModel, dynamic: DynamicNames) -> None:
    """torch drops them, and a caller passes them all the same."""
    kept = {value.name: value for value in proto.graph.input}
    del proto.graph.input[:]
    for (name, axes), tensor in zip(dynamic.items(), model.example, strict=True):
        elem_type = helper.np_dtype_to_tensor_dtype(to_numpy(tensor).dtype)
        shape = [axes.get(axis, size) for axis, size in enumerate(tensor.shape)]
        proto.graph.input.append(
            kept.get(name) or helper.make_tensor_value_info(name, elem_type, shape)
        )


def _dynamic_names(model: TorchModel, interface: Interface, axes: Axes) -> DynamicNames:
    """Inputs that are as long as the first share its batch."""
    batch = model.example[0].shape[:1]
    inputs = zip(
        interface.inputs, model.example, axes, batch_axes(model.flat, model.example), strict=True
    )
    return {
        name: {
            axis: "batch" if axis in own and (x.shape[axis],) == batch else f"{name}_dim{axis}"
            for axis in chosen
        }
        for name, x, chosen, own in inputs
    }


def _name_nodes(model: ModelProto, names: Names) -> None:
    by_scope: dict[str, list[str]] = {}
    for path in names.modules:
        # A scope is a module's own name, and any numbers that follow it.
        by_scope.setdefault(re.sub(r"^.*\.(?=\D)", "", path), []).append(path)
    for node in protos.nodes(model):
        node.name = names.of(_path_by_scope(node.name, by_scope), node.name.rpartition("/")[2])
    name_norms(model, names)


def _path_by_scope(name: str, by_scope: dict[str, list[str]]) -> str:
    path = ""
    for scope in name.split("/")[1:-1]:
        scope = user_path(scope) if not path else scope
        # A second call adds a number.
        known = by_scope.get(scope) or by_scope.get(re.sub(r"_\d+$", "", scope), [])
        path = next((p for p in known if not path or p.startswith(f"{path}.")), path)
    return path

"""Trace a module with TorchScript, and have torch write it as ONNX.

It follows one path through any branch, so each decision that matters leaves the graph as a further
output, which is true where the code would decide the same.
"""

from __future__ import annotations

import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import ModelProto, helper

from bnfold.errors import failing_with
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
from bnfold.exporter.torchscript.rewriting import require_right_sums
from bnfold.guards.assumptions import Assumption
from bnfold.guards.sizes import ShapeGuards
from bnfold.guards.state import carried_state
from bnfold.onnx_model import protos
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import ExportOptions
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.compat.internals import torchscript_log_off
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.conditions import Conditions, Sizes
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names, user_path
from bnfold.torch_model.trace.capture import NotTraceable
from bnfold.torch_model.trace.state import repeatable, same_randomness

log = logging.getLogger(__name__)

_OPSET = 17


def export_with_torchscript(
    model: TorchModel, interface: Interface, options: ExportOptions
) -> Unfolded:
    log.info("Exporting to ONNX with the TorchScript exporter")
    axes = dynamic_axes(model, options.dynamic, interface.inputs)[0]
    if options.dynamic == "all":
        axes = [[a for a in each if is_free_axis(model, i, a)] for i, each in enumerate(axes)]
    shapes = model.free_shapes(axes, interface.inputs)
    opset, state = options.opset or _OPSET, carried_state(model.flat, model.example)
    with quietly():
        root = None
        if not isinstance(model.flat.model, torch.jit.ScriptModule):
            model = model if state else _with_useful_caches(model)
            root = WithConditions(model.flat, opset)
        try:
            proto = _trace(model, root, interface, shapes, opset)
        except NotTraceable:
            # It may be only the condition of an assert that cannot be exported.
            if not (root and root.leave_out_harmless(model)):
                raise
            proto = _trace(model, root, interface, shapes, opset)
    zero_fully_masked_weights(proto)
    _name_nodes(proto, Names(model.flat.model))
    assumptions = [Assumption("state", name) for name in state]
    if root and root.decisions:
        with quietly():
            assumptions += assumed_decisions(proto, root, model)
    example = [tuple(x.shape) for x in model.example]
    return Unfolded(
        model=OnnxModel(proto),
        shape_guards=ShapeGuards(Conditions.of(shapes, ()), example, interface.inputs),
        assumptions=assumptions,
        decomposed_norms=[],
    )


def _with_useful_caches(model: TorchModel) -> TorchModel:
    """A number that only the first call reads is one that the module itself keeps from then on."""
    first = numbers_read(model)
    if not first:
        return model
    warm = model.copy()
    with torch.no_grad(), same_randomness(warm.flat):
        warm.flat(*(tensor.clone() for tensor in model.example))
    return warm if numbers_read(warm).keys() < first.keys() else model


def _trace(
    model: TorchModel, root: Any, interface: Interface, shapes: Sizes, opset: int
) -> ModelProto:
    """A TorchScript model has no `root` around it."""
    flat, example = model.flat, [tensor.clone() for tensor in model.example]
    arguments = tuple(example)
    if root is None:
        args, kwargs = flat.calling.unflatten(example)
        root, arguments = flat.model, (*args, *kwargs.values())
        require_right_sums(root, opset)
    named = dict(zip(interface.inputs, shapes, strict=True))
    dynamic = {
        name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for name, shape in named.items()
    }
    with (
        tempfile.TemporaryDirectory(prefix="bnfold-") as folder,
        torchscript_log_off(),
        repeatable(flat.model),
    ):
        path = Path(folder) / "model.onnx"
        with failing_with(translation_failure, NotTraceable):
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
        proto = onnx.load(path)
    # torch drops those that are not used, and a caller passes them all the same.
    del proto.graph.input[:]
    for (name, shape), tensor in zip(named.items(), model.example, strict=True):
        elem_type = helper.np_dtype_to_tensor_dtype(to_numpy(tensor).dtype)
        proto.graph.input.append(helper.make_tensor_value_info(name, elem_type, shape))
    return proto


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

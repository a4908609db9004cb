"""Export through `torch.export`, with every BN still in place."""

import ast
import logging

import onnx
import torch
from onnx import ModelProto
from onnxscript import ir
from torch import nn

from bnfold.engine.ops.operators import Unfoldable
from bnfold.engine.outcome import LayerStatus
from bnfold.errors import InputError, first_line, reraise_own_bug
from bnfold.exporter.interface import Interface, Unfolded, dynamic_axes
from bnfold.exporter.torchscript import free_axes
from bnfold.options import ExportOptions
from bnfold.report.messages import Refuse
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.fold.context import arguments
from bnfold.torch_model.fold.reader import read
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names, user_path
from bnfold.torch_model.trace.capture import Axes, Capture, NotTraceable, capture
from bnfold.torch_model.trace.program import Program

log = logging.getLogger(__name__)

# torch writes nothing older. Lower opsets are reached by converting afterwards.
OLDEST_NATIVE_OPSET = 18


class FixesLength(NotTraceable):
    """The model could be written, but only for the example's length."""


def export_with_dynamo(
    model: TorchModel, interface: Interface, options: ExportOptions, *, may_fix_length: bool
) -> Unfolded:
    choices = dynamic_axes(model, options.dynamic, interface.inputs)
    captured = capture(model.flat, model.example, choices)
    fixed = _axes_that_came_out_fixed(captured, choices[0])
    if not may_fix_length and _fixes_a_recurrent_length(model, fixed):
        raise FixesLength("torch's exporter fixes the length of a recurrent layer")
    for name, axes, shape in zip(interface.inputs, fixed, captured.shapes, strict=True):
        if axes and not isinstance(options.dynamic, str):
            raise InputError(
                f"axis {axes[0]} of {name} cannot be dynamic: the model, or an example size of "
                f"one, fixes it at {shape[axes[0]]}"
            )
    scope = read(Program(captured))
    norms = scope.view.remaining(Unfoldable)
    return Unfolded(
        proto=_to_onnx(captured, options.opset, interface),
        conditions=captured.conditions,
        traced_shapes=captured.traced_shapes,
        state=captured.state,
        decomposed_norms=[LayerStatus(norm.name, norm.kind, norm.reason) for norm in norms],
    )


def instance_norms_to_batch_norms(program: torch.export.ExportedProgram) -> None:
    """With running statistics they are the same, but torch would tile them over the batch."""
    aten = torch.ops.aten
    for node in program.graph.find_nodes(op="call_function", target=aten.instance_norm.default):
        if not arguments(node)["use_input_stats"]:
            node.target = aten.batch_norm.default


# Each changes the program in place, before torch translates it.
PROGRAM_PASSES = (instance_norms_to_batch_norms,)


def _axes_that_came_out_fixed(captured: Capture, wanted: Axes) -> list[list[int]]:
    pairs = zip(wanted, captured.shapes, strict=True)
    return [[axis for axis in axes if isinstance(shape[axis], int)] for axes, shape in pairs]


def _fixes_a_recurrent_length(model: TorchModel, fixed: list[list[int]]) -> bool:
    if not any(isinstance(inner, nn.RNNBase) for inner in model.flat.modules()):
        return False
    return any(set(axes) & set(free_axes(model, index)) - {0} for index, axes in enumerate(fixed))


def _to_onnx(captured: Capture, opset: int | None, interface: Interface) -> ModelProto:
    """Nodes are named after their modules, so several may share a name for now."""
    log.info("Exporting to ONNX")
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not 7 <= opset <= newest:
        cause = f"choose one from 7 to {newest}"
        raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=cause))
    for run_pass in PROGRAM_PASSES:
        run_pass(captured.program)
    captured.program.graph_module.recompile()
    try:
        with quietly():
            program = torch.onnx.export(
                captured.program,
                dynamo=True,
                optimize=False,
                verbose=False,
                opset_version=opset and max(opset, OLDEST_NATIVE_OPSET),
                input_names=interface.inputs,
                output_names=interface.returned,
            )
    except Exception as error:
        reraise_own_bug(error)
        raise NotTraceable(
            f"torch cannot export the model to ONNX: {_root_cause(error)}"
        ) from error
    assert program
    if opset and program.model.opset_imports[""] < opset:
        cause = "torch's exporter does not reach it"
        raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=cause))
    names = Names(captured.flat.model)
    for node in program.model.graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) > 1:
            node.name = names.of(user_path(scopes[-2]), scopes[-1])
    return ir.to_proto(program.model)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return first_line(error)

"""Export through `torch.export`, with every BN still in place."""

import ast
import logging

import onnx
import torch

from bnfold.engine.ops.operators import Unfoldable
from bnfold.engine.outcome import LayerStatus
from bnfold.errors import InputError, failing_with
from bnfold.exporter.decompositions import with_mended_operators
from bnfold.exporter.failures import FixesSizes, translation_failure
from bnfold.exporter.interface import Interface, Unfolded, dynamic_axes, is_free_axis
from bnfold.exporter.naming import name_ends, name_norms
from bnfold.exporter.plain_networks import decomposed_if_plain
from bnfold.exporter.program_passes import PROGRAM_PASSES
from bnfold.exporter.weights import from_ir
from bnfold.guards.assumptions import Assumption
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import ExportOptions
from bnfold.report.messages import Refuse
from bnfold.torch_model.compat.internals import free_recurrent_lengths
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.fold.reader import read
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names, user_path
from bnfold.torch_model.trace.capture import Capture, capture
from bnfold.torch_model.trace.program import Program

log = logging.getLogger(__name__)

# torch writes nothing older. Lower opsets are reached by converting afterwards.
OLDEST_NATIVE_OPSET = 18


def export_with_dynamo(
    model: TorchModel,
    interface: Interface,
    options: ExportOptions,
    *,
    is_strict: bool,
    may_fix_sizes: bool,
) -> Unfolded:
    choices = dynamic_axes(model, options.dynamic, interface.inputs)
    captured = capture(model.flat, model.example, choices, is_strict=is_strict)
    are_named = not isinstance(options.dynamic, str)
    for index, shape in enumerate(captured.conditions.shapes):
        for axis in (axis for axis in choices[0][index] if isinstance(shape[axis], int)):
            refusal = Refuse.FIXED_AXIS(axis=axis, name=interface.inputs[index], size=shape[axis])
            if (are_named or not may_fix_sizes) and is_free_axis(model, index, axis):
                raise FixesSizes(refusal)
            if are_named:
                raise InputError(refusal)
    scope = read(Program(captured))
    unfoldable = scope.view.remaining(Unfoldable)
    return Unfolded(
        model=_to_onnx(captured, options.opset, interface),
        shape_guards=captured.shape_guards(interface.inputs),
        assumptions=[Assumption("state", name) for name in captured.state],
        decomposed_norms=[LayerStatus(norm.name, norm.kind, norm.reason) for norm in unfoldable],
    )


def _to_onnx(captured: Capture, opset: int | None, interface: Interface) -> OnnxModel:
    """Nodes are named after their modules, so several may share a name for now."""
    log.info("Exporting to ONNX")
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not 7 <= opset <= newest:
        cause = f"choose one from 7 to {newest}"
        raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=cause))
    for run_pass in PROGRAM_PASSES:
        run_pass(captured.program)
    captured.program.graph_module.recompile()
    with failing_with(translation_failure), quietly(), free_recurrent_lengths():
        program = torch.onnx.export(
            decomposed_if_plain(with_mended_operators(captured.program)),
            dynamo=True,
            optimize=False,
            verbose=False,
            opset_version=opset and max(opset, OLDEST_NATIVE_OPSET),
        )
    assert program
    if opset and program.model.opset_imports[""] < opset:
        cause = "torch's exporter does not reach it"
        raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=cause))
    name_ends(program.model, interface.inputs, interface.returned)
    names = Names(captured.flat.model)
    for node in program.model.graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) > 1:
            node.name = names.of(user_path(scopes[-2]), scopes[-1])
    model = from_ir(program.model)
    name_norms(model.proto, names)
    return model

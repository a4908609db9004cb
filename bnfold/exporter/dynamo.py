"""Turn a captured module into a tidy ONNX model with every BN still in place."""

import ast
import logging
import re
from collections.abc import Sequence

import onnx
import onnxscript
import torch
from onnx import ModelProto
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnxscript import ir
from onnxscript.rewriter import onnx_fusions

from bnfold.errors import InputError, first_line
from bnfold.onnx_model import protos
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.fold.context import arguments
from bnfold.torch_model.names import Names, user_path
from bnfold.torch_model.trace.capture import Capture, NotTraceable

log = logging.getLogger(__name__)

# torch writes nothing older. Lower opsets are reached by converting afterwards.
_OLDEST_NATIVE_OPSET = 18
_HIDDEN = "bnfold.hidden"
_MODULE = "bnfold.module"


def to_onnx(
    capture: Capture, opset: int | None, inputs: Sequence[str], outputs: Sequence[str]
) -> ModelProto:
    """Nodes are named after their modules, so several may share a name until `finish`."""
    log.info("Exporting to ONNX")
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not 7 <= opset <= newest:
        raise InputError(f"opset {opset} cannot be written: choose one from 7 to {newest}")
    _spell_instance_norms_as_batch_norms(capture.program)
    try:
        with quietly():
            program = torch.onnx.export(
                capture.program,
                dynamo=True,
                optimize=False,
                verbose=False,
                opset_version=opset and max(opset, _OLDEST_NATIVE_OPSET),
                input_names=inputs,
                output_names=outputs,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise NotTraceable(f"torch cannot export the model to ONNX: {first_line(cause)}") from error
    assert program
    if opset and program.model.opset_imports[""] < opset:
        raise InputError(f"opset {opset} cannot be written: torch's exporter does not reach it")
    names = Names(capture.flat.model)
    for node in program.model.graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) > 1:
            node.name = names.of(user_path(scopes[-2]), scopes[-1])
    return ir.to_proto(program.model)


def prepare(model: ModelProto, outputs: Sequence[str], *, optimize: bool) -> ModelProto:
    """What either exporter wrote, tidy, with only these outputs and with short names for sizes."""
    by_name = {value.name: value for value in model.graph.output}
    del model.graph.output[:]
    model.graph.output.extend(by_name[name] for name in outputs)
    # Tidying makes names unique, but the report needs the modules' own.
    for node in protos.nodes(model):
        node.metadata_props.add(key=_MODULE, value=node.name)
    with quietly():
        tidied = ir.from_proto(model)
    _tidy(tidied, optimize)
    for inner in tidied.graph.all_nodes():
        inner.name = inner.metadata_props.get(_MODULE, inner.name)
    model = ir.to_proto(tidied)
    _name_dimensions(model)
    return model


def finish(model: ModelProto, *, optimize: bool) -> ModelProto:
    """Tidy what the fold left, and remove what tells of the user's machine."""
    tidied = ir.from_proto(model)
    _tidy(tidied, optimize)
    model = ir.to_proto(tidied)
    for graph in protos.graphs(model.graph):
        values = *graph.input, *graph.output, *graph.value_info
        for item in (graph, *graph.node, *graph.initializer, *values):
            item.ClearField("metadata_props")
            item.ClearField("doc_string")
    return model


def _spell_instance_norms_as_batch_norms(program: torch.export.ExportedProgram) -> None:
    """With running statistics they are the same, but torch would tile them over the batch."""
    aten = torch.ops.aten
    for node in program.graph.find_nodes(op="call_function", target=aten.instance_norm.default):
        if not arguments(node)["use_input_stats"]:
            node.target = aten.batch_norm.default
    program.graph_module.recompile()


def drop_node_names(model: ModelProto) -> None:
    """onnxruntime refuses nodes that share a name."""
    for node in protos.nodes(model):
        node.ClearField("name")


def _tidy(model: ir.Model, optimize: bool) -> None:
    """torch's own clean-up, with the BNs out of its sight: its rules for them are not safe.

    Nor are they for what the older exporter writes, whose declared shapes are the example's.
    """
    if not optimize:
        RemoveUnusedNodesPass()(model)
        NameFixPass()(model)
        return
    norms = [node for node in model.graph.all_nodes() if node.op_type == "BatchNormalization"]
    model.opset_imports[_HIDDEN] = 1
    for node in norms:
        node.domain = _HIDDEN
    with quietly():
        onnxscript.optimizer.optimize_ir(model)
        onnx_fusions.fuse(model)
    for node in norms:
        node.domain = ""
    # One of its rules can give a new constant the name of an older one, which is then lost.
    for value in (value for node in model.graph.all_nodes() for value in node.inputs if value):
        if value.const_value is not None and not (value.producer() or value.is_initializer()):
            while value.name in model.graph.initializers:
                value.name += "_"
            model.graph.register_initializer(value)
    model.opset_imports.pop(_HIDDEN, None)
    model.opset_imports.setdefault("", _OLDEST_NATIVE_OPSET)


def _name_dimensions(model: ModelProto) -> None:
    """`batch`, rather than the tracer's `s77`."""
    names: dict[str, str] = {}
    outputs = {value.name for value in model.graph.output}
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param.isidentifier():
                is_batch = axis == 0 and "batch" not in names.values()
                stem = re.sub(r"\W", "_", value.name)
                names.setdefault(dim.dim_param, "batch" if is_batch else f"{stem}_dim{axis}")
    for graph in protos.graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            stem = re.sub(r"\W", "_", value.name) if value.name in outputs else ""
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if dim.dim_param.isdecimal():
                    dim.dim_value = int(dim.dim_param)
                elif dim.dim_param:
                    # Whatever follows from the inputs would be a formula that can run to lines.
                    fresh = f"{stem}_dim{axis}" if stem else f"dim{len(names)}"
                    dim.dim_param = names.setdefault(dim.dim_param, fresh)

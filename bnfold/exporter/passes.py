"""The rewrites of an exported model before the fold, and after it."""

import re
from contextlib import suppress
from dataclasses import dataclass

import onnxscript
from onnx import ModelProto, helper
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass
from onnxscript import ir
from onnxscript.rewriter import onnx_fusions

from bnfold.errors import InputError, failing_with, root_cause
from bnfold.exporter.dynamo import OLDEST_NATIVE_OPSET
from bnfold.exporter.failures import BadFile
from bnfold.exporter.naming import name_ends
from bnfold.exporter.weights import from_ir, to_ir
from bnfold.inputs.raw import RawInput
from bnfold.onnx_model import protos
from bnfold.onnx_model.deploy.preprocessing import prepend_preprocessing
from bnfold.onnx_model.deploy.simplifying import CannotSimplify, is_untidy, simplified
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.downgrading import downgraded, lowest_portable
from bnfold.onnx_model.passes.spelling import (
    drop_inner_shapes,
    name_kernel_shapes,
    respell_hard_sigmoids,
    unshare_zero_points,
)
from bnfold.onnx_model.passes.transposes import transpose_after_products
from bnfold.options import ExportOptions
from bnfold.report.messages import Refuse
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.trace.capture import NotTraceable

_HIDDEN = "bnfold.hidden"
_MODULE = "bnfold.module"
# Opsets that the TorchScript exporter writes itself, where onnx's converter fails.
_TORCHSCRIPT_OPSETS = range(11, 18)


@dataclass(kw_only=True)
class Exporting:
    """What the passes work on. Each changes or replaces `model`."""

    model: OnnxModel
    options: ExportOptions
    raw_input: RawInput | None
    # The user's, and then those that guards will read.
    outputs: list[str]
    # Never after the TorchScript exporter, which declares the example's shapes as true.
    optimizes: bool
    simplifies: bool = False
    is_simplified: bool = False

    @property
    def proto(self) -> ModelProto:
        return self.model.proto


def keep_wanted_outputs(work: Exporting) -> None:
    graph = work.proto.graph
    by_name = {value.name: value for value in graph.output}
    del graph.output[:]
    graph.output.extend(by_name[name] for name in work.outputs)


def clean_up(work: Exporting) -> None:
    """torch's own clean-up, with the BNs out of its sight: its rules for them are not safe."""
    graph = work.proto.graph
    names = [value.name for value in graph.input], [value.name for value in graph.output]
    with quietly():
        model = to_ir(work.model)
        with failing_with(lambda error: BadFile(Refuse.CLEAN_UP_FAILS(cause=root_cause(error)))):
            if work.optimizes:
                _optimize(model)
            else:
                InlinePass()(model)
                _resolve_cast_likes(model)
                RemoveUnusedNodesPass()(model)
        name_ends(model, *names)
    work.model = from_ir(model)


def clean_up_keeping_names(work: Exporting) -> None:
    """Cleaning up makes the names of nodes unique, but the report needs the modules' own."""
    for node in protos.nodes(work.proto):
        node.metadata_props.add(key=_MODULE, value=node.name)
    clean_up(work)
    for node in protos.nodes(work.proto):
        node.name = next((p.value for p in node.metadata_props if p.key == _MODULE), node.name)


def name_dimensions(work: Exporting) -> None:
    """`batch`, rather than the tracer's `s77`."""
    graph = work.proto.graph
    names: dict[str, str] = {}
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param.isidentifier():
                is_batch = axis == 0 and "batch" not in names.values()
                names.setdefault(
                    dim.dim_param, "batch" if is_batch else _dim_name(value.name, axis)
                )
    outputs = {value.name for value in graph.output}
    for value in protos.declared_values(work.proto):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param.isdecimal():
                dim.dim_value = int(dim.dim_param)
            elif dim.dim_param:
                # Whatever follows from the inputs would be a formula that can run to lines.
                fresh = _dim_name(value.name, axis) if value.name in outputs else f"dim{len(names)}"
                dim.dim_param = names.setdefault(dim.dim_param, fresh)


def add_preprocessing(work: Exporting) -> None:
    if work.raw_input:
        prepend_preprocessing(work.model, work.raw_input)


def strip_debug_data(work: Exporting) -> None:
    """It tells of the user's machine."""
    for graph in protos.graphs(work.proto.graph):
        values = *graph.input, *graph.output, *graph.value_info
        for item in (graph, *graph.node, *graph.initializer, *values):
            item.ClearField("metadata_props")
            item.ClearField("doc_string")


def simplify(work: Exporting) -> None:
    """torch's clean-up leaves large constants to run time, such as an LSTM's reordered weights."""
    if work.simplifies and is_untidy(work.proto):
        with suppress(CannotSimplify):
            work.model, work.is_simplified = simplified(work.model), True
            work.model.had_data_file = False


def move_transposes(work: Exporting) -> None:
    """Whoever converts the file to float16 would otherwise make it crash onnxruntime."""
    transpose_after_products(work.proto)


def lower_opset(work: Exporting) -> None:
    opset = work.options.opset
    try:
        if not opset:
            work.model = lowest_portable(work.model)
        elif opset <= protos.opset_of(work.proto):
            work.model = downgraded(work.model, opset)
    except InputError as error:
        if opset in _TORCHSCRIPT_OPSETS:
            raise NotTraceable(*error.args) from error
        raise


def respell_for_other_runtimes(work: Exporting) -> None:
    respell_hard_sigmoids(work.proto)
    name_kernel_shapes(work.proto)
    unshare_zero_points(work.proto)
    drop_inner_shapes(work.proto)


def set_metadata(work: Exporting) -> None:
    helper.set_model_props(work.proto, {str(k): str(v) for k, v in work.options.metadata.items()})


BEFORE_FOLD = (
    keep_wanted_outputs,
    clean_up_keeping_names,
    strip_debug_data,
    name_dimensions,
    add_preprocessing,
)
AFTER_FOLD = (
    clean_up,
    simplify,
    move_transposes,
    strip_debug_data,
    lower_opset,
    respell_for_other_runtimes,
    set_metadata,
)


def _optimize(model: ir.Model) -> None:
    norms = [node for node in model.graph.all_nodes() if node.op_type == "BatchNormalization"]
    model.opset_imports[_HIDDEN] = 1
    for node in norms:
        node.domain = _HIDDEN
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
    model.opset_imports.setdefault("", OLDEST_NATIVE_OPSET)


def _resolve_cast_likes(model: ir.Model) -> None:
    """torch writes a missing bias as zeros like the input, which would not count as a constant."""
    for node in model.graph.all_nodes():
        if node.op_type == "CastLike" and (like := node.inputs[1]) and like.dtype:
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", like.dtype)
            node.resize_inputs(1)


def _dim_name(tensor: str, axis: int) -> str:
    return re.sub(r"\W", "_", f"{tensor}_dim{axis}")

"""Shapes and types of a model's tensors, inferred on a copy without the large tensors.

What the file declares about its inner tensors is not trusted: it is often stale, and a wrong size
would send a change to the wrong channels.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from bnfold.errors import BadGraph, first_line
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.reshapes import solve_sizes
from bnfold.onnx_model.building import set_attributes
from bnfold.onnx_model.model import OnnxModel

_REJECTIONS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)
_MAX_KEPT_VALUES = 64
_USUAL_SIZE = 256
# Inference needs the values of these operators' later inputs, and cannot compute most of them.
_SHAPED_BY_OPERANDS = {
    "Expand", "Pad", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Reshape", "Resize",
    "Slice", "Split", "Squeeze", "Tile", "Unsqueeze", "Upsample",
}  # fmt: skip


@dataclass(frozen=True)
class TensorType:
    elem_type: int = TensorProto.UNDEFINED
    shape: tuple[int | str | None, ...] | None = None


def infer(
    model: OnnxModel, constants: Constants | None = None, *, trust_declared: bool = False
) -> GraphProto:
    """A graph with the model's structure, and with the inferred types in its value_info."""
    skeleton = _skeleton(model, constants, trust_declared=trust_declared)
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    except _REJECTIONS as error:
        raise BadGraph(f"the graph is malformed: {first_line(error)}") from error
    solve_sizes(inferred)
    return inferred


def inferred_types(model: OnnxModel) -> dict[str, TensorType]:
    """Of the tensors in all of its graphs."""
    graphs = reversed(list(protos.graphs(infer(model))))
    return {name: kind for graph in graphs for name, kind in types_in(graph).items()}


def usual_shapes(model: OnnxModel, constants: Constants) -> dict[str, TensorType]:
    """Those that an input of an ordinary size would give. They serve only to estimate costs."""
    skeleton = _skeleton(model, constants)
    for value in skeleton.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.dim_value = dim.dim_value or (_USUAL_SIZE if axis else 1)
    try:
        return types_in(onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph)
    except _REJECTIONS:
        return {}


def element_types(model: OnnxModel) -> dict[str, int]:
    """Of the tensors in all of its graphs, where they are known."""
    found: dict[str, int] = {}
    for graph in (*protos.graphs(model.proto.graph), *protos.graphs(infer(model))):
        found |= {name: kind.elem_type for name, kind in types_in(graph).items() if kind.elem_type}
        found |= {name: t.data_type for name, t in protos.stored_tensors(graph).items()}
    return found


def type_conflict(model: OnnxModel) -> str | None:
    """What onnx has against the types that the model's nodes are given, if anything."""
    skeleton = _skeleton(model, None, checks_types=True)
    try:
        onnx.shape_inference.infer_shapes(skeleton, check_type=True)
    except _REJECTIONS as error:
        return first_line(error)
    return None


def node_flaw(
    node: NodeProto, opset: int, types: dict[str, TensorType], constants: Constants
) -> str | None:
    """What onnx has against one node, with the operands that it is given."""
    operand_types, values = {}, {}
    for name in filter(None, node.input):
        if name in constants:
            header = constants.header(name)
            known = TensorType(helper.np_dtype_to_tensor_dtype(header.dtype), header.shape)
            if math.prod(header.shape) <= _MAX_KEPT_VALUES:
                values[name] = numpy_helper.from_array(constants[name], name)
        else:
            known = types.get(name, TensorType())
        elem_type = known.elem_type or TensorProto.FLOAT
        operand_types[name] = helper.make_tensor_type_proto(elem_type, known.shape)
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        opsets = [helper.make_opsetid("", opset)]
        onnx.shape_inference.infer_node_outputs(
            schema, node, operand_types, values, opset_imports=opsets
        )
    except (*_REJECTIONS, onnx.defs.SchemaError) as error:
        return first_line(error)
    return None


def _skeleton(
    model: OnnxModel,
    constants: Constants | None,
    *,
    trust_declared: bool = False,
    checks_types: bool = False,
) -> onnx.ModelProto:
    source, constants = model.proto, constants or Constants(model, model.proto.graph)
    skeleton = onnx.ModelProto(
        ir_version=max(source.ir_version, 4),
        opset_import=source.opset_import,
        functions=source.functions,
    )
    for entry in skeleton.opset_import:
        # Opset 14 changes no shape, and is the first that follows computed sizes into a Reshape.
        if entry.domain in protos.STANDARD_DOMAINS and entry.version == 13 and not checks_types:
            entry.version = 14
    _SkeletonBuilder(model, trust_declared).fill(skeleton.graph, source.graph, constants)
    del skeleton.graph.output[:]
    return skeleton


def types_in(graph: GraphProto) -> dict[str, TensorType]:
    types = {}
    for info in (*graph.output, *graph.value_info, *graph.input):
        tensor = info.type.tensor_type
        dims = (
            d.dim_value if d.HasField("dim_value") else d.dim_param or None
            for d in tensor.shape.dim
        )
        types[info.name] = TensorType(
            tensor.elem_type, tuple(dims) if tensor.HasField("shape") else None
        )
    return types


class _SkeletonBuilder:
    def __init__(self, model: OnnxModel, trust_declared: bool) -> None:
        self._model = model
        self._trust_declared = trust_declared
        self._symbols = (f"bnfold_{number}" for number in itertools.count())

    def fill(self, skeleton: GraphProto, graph: GraphProto, constants: Constants) -> None:
        skeleton.input.extend(self._declared(v) for v in graph.input if v.name not in constants)
        skeleton.initializer.extend(_light(t) for t in graph.initializer if t.name in constants)
        skeleton.output.extend(ValueInfoProto(name=value.name) for value in graph.output)
        declared = {info.name: info for info in (*graph.value_info, *graph.output)}
        hints: dict[str, ValueInfoProto] = {}
        for node in graph.node:
            self._copy(node, skeleton, constants)
            if self._trust_declared or node.domain not in protos.STANDARD_DOMAINS:
                hints |= {n: self._declared(declared[n]) for n in node.output if n in declared}
            else:
                hints |= {info.name: info for info in _layer_hints(node, constants)}
        written = {name for node in graph.node for name in node.output}
        skeleton.value_info.extend(info for name, info in hints.items() if name in written)

    def _copy(self, node: NodeProto, skeleton: GraphProto, constants: Constants) -> None:
        if protos.op_of(node) == "GroupNormalization":
            # onnx 1.19 infers nothing for it.
            skeleton.node.add(op_type="Identity", input=node.input[:1], output=node.output)
            return
        domain = "" if node.domain in protos.STANDARD_DOMAINS else node.domain
        copy = skeleton.node.add(
            op_type=node.op_type, domain=domain, input=node.input, output=node.output
        )
        if node.overload:
            copy.overload = node.overload
        for item in node.attribute:
            if item.type == item.GRAPH:
                body = copy.attribute.add(name=item.name, type=item.type).g
                self.fill(body, item.g, Constants(self._model, item.g, constants))
            elif item.type == item.TENSOR:
                copy.attribute.add(name=item.name, type=item.type, t=_light(item.t))
            else:
                copy.attribute.append(item)
        if protos.op_of(node).endswith("Pool") and protos.attributes(node).get("ceil_mode"):
            _round_down_instead(copy)
        if protos.op_of(node) in _SHAPED_BY_OPERANDS:
            for index, name in enumerate(node.input):
                if index and name in constants:
                    copy.input[index] = next(self._symbols)
                    tensor = numpy_helper.from_array(constants[name], copy.input[index])
                    skeleton.initializer.append(tensor)

    def _declared(self, info: ValueInfoProto) -> ValueInfoProto:
        copy = ValueInfoProto(name=info.name, type=info.type)
        if not self._trust_declared:
            # Exporters give different sizes one name, such as "?", or write them as -1.
            for dim in copy.type.tensor_type.shape.dim:
                if dim.dim_value <= 0:
                    dim.dim_param = next(self._symbols)
        return copy


def _round_down_instead(pool: NodeProto) -> None:
    """Runtimes drop a window that starts in the padding, which onnx counts before opset 22."""
    given = protos.attributes(pool)
    count = len(given.get("kernel_shape", ()))
    pads = list(given.get("pads", [0] * 2 * count))
    strides, dilations = (given.get(name, [1] * count) for name in ("strides", "dilations"))
    is_well_formed = len(pads) == 2 * count and len(strides) == len(dilations) == count > 0
    if not is_well_formed or given.get("auto_pad", b"").startswith(b"SAME"):
        return
    for axis, taps in enumerate(given["kernel_shape"]):
        end = count + axis
        pads[end] = min(pads[end] + strides[axis] - 1, (taps - 1) * dilations[axis])
    protos.remove_named(pool.attribute, {"auto_pad", "ceil_mode"})
    set_attributes(pool, pads=pads)


def _light(tensor: TensorProto) -> TensorProto:
    if math.prod(tensor.dims) <= _MAX_KEPT_VALUES:
        return tensor
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)


def _layer_hints(node: NodeProto, constants: Constants) -> Iterator[ValueInfoProto]:
    """A layer gives the type and rank of its tensors, and a Conv their channels."""
    op = protos.op_of(node)
    if op not in ("Conv", "Gemm") or len(node.input) < 2 or node.input[1] not in constants:
        return
    weight = constants.header(node.input[1])
    elem_type = helper.np_dtype_to_tensor_dtype(weight.dtype)
    if op == "Gemm":
        yield helper.make_tensor_value_info(node.input[0], elem_type, [None, None])
    if op == "Gemm" or len(weight.shape) < 3:
        return
    groups = protos.attributes(node).get("group", 1)
    ends = {node.input[0]: weight.shape[1] * groups, node.output[0]: weight.shape[0]}
    for name, channels in ends.items():
        dims = [None, channels] + [None] * (len(weight.shape) - 2)
        yield helper.make_tensor_value_info(name, elem_type, dims)

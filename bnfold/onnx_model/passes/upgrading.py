"""Raise a model's opset, in place.

onnx's converter rewrites a whole model, weights and all, and drops what it does not know. So it is
shown only the nodes whose operators have changed, and its answers are put in their places.
"""

from collections.abc import Iterator

import onnx
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    defs,
    helper,
    version_converter,
)

from bnfold.errors import InputError, first_line, reraise_own_bug
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis import shapes
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.functions import Functions
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.building import replace_nodes
from bnfold.onnx_model.io.validation import validate
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.old_operators import Rewriter
from bnfold.report.messages import Refuse

# Marks the end of each node's answer.
_MARK = "bnfold.end"
_LEFT_IN_OPSET_10 = {
    "ATen", "Affine", "ConstantFill", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill",
    "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh",
}  # fmt: skip


def raise_opset(model: OnnxModel, opset: int) -> None:
    current, newest = protos.opset_of(model.proto), defs.onnx_opset_version()
    if opset <= current:
        return
    if opset > newest:
        cause = f"onnx {onnx.__version__} ends at {newest}"
        raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=cause))
    # A function's body has an opset of its own.
    model.proto = proto = Functions(model.proto).inlined(everything=True)
    validate(proto)
    for op in map(protos.op_of, protos.nodes(proto)):
        if op in _LEFT_IN_OPSET_10 and opset >= 10:
            cause = f"the model has {op}, which left the standard in opset 10"
            raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=cause))
    # A Softmax of unknown rank gets reshapes around it. Newer opsets know more ranks, so it waits.
    for of_softmax in (False, True):
        constants = Constants(model, proto.graph)
        inferred = shapes.infer(model, constants)
        _Upgrader(model, current, opset, of_softmax).upgrade(proto.graph, inferred, constants, {})
        for entry in proto.opset_import:
            entry.version = opset if entry.domain in protos.STANDARD_DOMAINS else entry.version
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    if needed >= 4:
        protos.leave_ir_version_3(proto)
    proto.ir_version = max(proto.ir_version, needed)


def converted(model: ModelProto, opset: int) -> ModelProto:
    """By onnx's converter."""
    try:
        return version_converter.convert_version(model, opset)
    except Exception as error:
        reraise_own_bug(error)
        cause = first_line(error).rpartition("failed: ")[2]
        raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=cause)) from error


class _Upgrader:
    def __init__(self, model: OnnxModel, current: int, opset: int, of_softmax: bool) -> None:
        self._model, self._current, self._opset = model, current, opset
        self._of_softmax = of_softmax
        self._fresh = FreshNames(model.proto)

    def upgrade(
        self,
        graph: GraphProto,
        inferred: GraphProto,
        constants: Constants,
        outer_types: dict[str, shapes.TensorType],
    ) -> None:
        types = outer_types | shapes.types_in(inferred)
        types |= {t.name: shapes.TensorType(t.data_type, tuple(t.dims)) for t in graph.initializer}
        for node, twin in zip(graph.node, inferred.node, strict=True):
            for body, typed in zip(protos.bodies(node), protos.bodies(twin), strict=True):
                self.upgrade(body, typed, Constants(self._model, body, constants), types)
        places = [index for index, node in enumerate(graph.node) if self._has_changed(node)]
        rewriter = Rewriter(types, constants, self._fresh, self._current, self._opset)
        answers = {i: own for i in places if (own := rewriter.instead_of_converter(graph.node[i]))}
        shown = [index for index in places if index not in answers]
        answers |= zip(shown, self._convert([graph.node[i] for i in shown], types), strict=True)
        for index in places:
            old, answer = graph.node[index], answers[index]
            rewriter.after_converter(answer[-1], old)
            if list(map(_meaning, answer)) == [_meaning(old)]:
                del answers[index]
            elif all(node.name != old.name for node in answer):
                answer[-1].name = old.name
        replace_nodes(graph, answers)

    def _has_changed(self, node: NodeProto) -> bool:
        op = protos.op_of(node)
        is_standard = node.domain in protos.STANDARD_DOMAINS and defs.has(op, self._current)
        if not is_standard or op.endswith("Softmax") != self._of_softmax:
            return False
        return protos.version_of(op, self._current) != protos.version_of(op, self._opset)

    def _convert(
        self, nodes: list[NodeProto], types: dict[str, shapes.TensorType]
    ) -> Iterator[list[NodeProto]]:
        """For each node, those that compute the same in the new opset."""
        shown = _model_of(nodes, types, self._current)
        graph = converted(shown, self._opset).graph
        added = protos.defined_names(graph) - protos.defined_names(shown.graph)
        names = {name: self._fresh(f"opset{self._opset}") for name in sorted(added)}
        stored = {tensor.name: tensor for tensor in graph.initializer}
        answer: list[NodeProto] = []
        for node in graph.node:
            if node.name == _MARK:
                protos.rename(answer, names, writes=True)
                yield answer
                answer = []
            else:
                read = (name for name in node.input if name in stored)
                answer += [helper.make_node("Constant", [], [n], value=stored[n]) for n in read]
                answer.append(node)


def _model_of(
    nodes: list[NodeProto], types: dict[str, shapes.TensorType], opset: int
) -> ModelProto:
    def described(name: str) -> onnx.ValueInfoProto:
        known = types.get(name, shapes.TensorType())
        return helper.make_tensor_value_info(
            name, known.elem_type or TensorProto.FLOAT, known.shape
        )

    written = dict.fromkeys(name for node in nodes for name in node.output if name)
    read = dict.fromkeys(n for node in nodes for n in node.input if n and n not in written)
    graph = helper.make_graph([], "nodes", [*map(described, read)], [*map(described, written)])
    for index, node in enumerate(nodes):
        graph.node.append(node)
        graph.node[-1].domain = ""
        first = next(filter(None, node.output), "")
        graph.node.add(op_type="Identity", name=_MARK, input=[first], output=[f"{_MARK}{index}"])
    return helper.make_model(graph, ir_version=4, opset_imports=[helper.make_opsetid("", opset)])


def _meaning(node: NodeProto) -> object:
    return node.op_type, list(node.input), list(node.output), protos.attributes(node)

"""A float16 model as a float32 one that rounds where it would.

onnxruntime's CPU computes float16 nodes in float32, and drops the casts between them. So it shows
neither the rounding nor an overflow that a GPU would.
"""

from onnx import GraphProto, NodeProto, TensorProto, helper

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.functions import Functions
from bnfold.onnx_model.analysis.shapes import element_types
from bnfold.onnx_model.model import OnnxModel

HALF, SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT


def unrounded(name: str) -> str:
    """The name of a float16 tensor's value as it was computed."""
    return f"{name} before rounding"


def rounded(name: str) -> str:
    """The name of a float16 input's value as the nodes get it."""
    return f"{name} after rounding"


def with_real_rounding(model: OnnxModel) -> OnnxModel:
    inlined = Functions(model.proto).inlined(everything=True)
    source = OnnxModel(inlined, model.folder, pending=model.pending)
    halves = {name for name, kind in element_types(source).items() if kind == HALF}
    copy = source.copy()
    for graph in reversed(list(protos.graphs(copy.proto.graph))):
        _widen(graph, halves, source, copy)
    return copy


def _widen(graph: GraphProto, halves: set[str], source: OnnxModel, copy: OnnxModel) -> None:
    stored = protos.stored_tensors(graph)
    given = [v.name for v in graph.input if v.name in halves and v.name not in stored]
    protos.rename(graph.node, {name: rounded(name) for name in given})
    nodes = [cast for name in given for cast in _rounding(name, rounded(name))]
    for node in graph.node:
        for item in node.attribute:
            if item.name in ("to", "dtype") and item.i == HALF:
                item.i = SINGLE
            elif item.t.data_type == HALF:
                copy.retype(item.t, source, SINGLE, item.t.name)
        results = [name for name in node.output if name in halves and name not in stored]
        node.output[:] = [unrounded(name) if name in results else name for name in node.output]
        nodes += [node, *(cast for name in results for cast in _rounding(unrounded(name), name))]
    del graph.node[:]
    graph.node.extend(nodes)
    for tensor in graph.initializer:
        if tensor.data_type == HALF:
            copy.retype(tensor, source, SINGLE, tensor.name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == HALF:
            value.type.tensor_type.elem_type = SINGLE


def _rounding(x: str, y: str) -> list[NodeProto]:
    half = f"{y} as float16"
    return [
        helper.make_node("Cast", [x], [half], to=HALF),
        helper.make_node("Cast", [half], [y], to=SINGLE),
    ]

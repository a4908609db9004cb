"""Float32 models that round as float16 does.

onnxruntime's CPU computes float16 nodes in float32, and drops the casts between them. So it shows
neither the rounding nor an overflow that a GPU would.
"""

import math
from collections.abc import Callable
from functools import partial

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.analysis.shapes import element_types
from bnfold.onnx_model.building import Builder
from bnfold.onnx_model.model import OnnxModel
from bnfold.runtime.float32 import in_float32

# With this factor, three operations round a float32 to the 11 bits of a float16.
_SPLIT = 2**13 + 1
HALF, SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT


def unrounded(name: str) -> str:
    """The name of a float16 tensor's value as it was computed."""
    return f"{name} before rounding"


def rounded(name: str) -> str:
    """The name of a float16 input's value as the nodes get it."""
    return f"{name} after rounding"


def with_real_rounding(model: OnnxModel) -> OnnxModel:
    """A float16 model in float32, with the rounding and the overflows that it has on a GPU."""
    source = model.inlined()
    halves = {name for name, kind in element_types(source).items() if kind == HALF}
    copy = in_float32(source, [HALF])
    fresh = FreshNames(copy.proto)
    for graph in reversed(list(protos.graphs(copy.proto.graph))):
        stored = protos.stored_tensors(graph)
        inputs = [v.name for v in graph.input if v.name in halves and v.name not in stored]
        _round(graph, inputs, halves, _rounding, partial(_overflowing_sum, fresh=fresh))
    return copy


def _round(
    graph: GraphProto,
    given: list[str],
    results: set[str],
    rounding: Callable[[str, str], list[NodeProto]],
    after: Callable[[NodeProto], list[NodeProto]] = lambda node: [],
) -> None:
    """The `given` tensors before any node reads them, and the `results` as they are written."""
    stored = protos.stored_tensors(graph)
    protos.rename(graph.node, {name: rounded(name) for name in given})
    nodes = [node for node in graph.node if not stored.keys().isdisjoint(node.output)]
    nodes += [each for name in given for each in rounding(name, rounded(name))]
    for node in (node for node in graph.node if stored.keys().isdisjoint(node.output)):
        own = [name for name in node.output if name in results]
        node.output[:] = [unrounded(name) if name in own else name for name in node.output]
        nodes += [node, *(after(node) if own else ())]
        nodes += [each for name in own for each in rounding(unrounded(name), name)]
    del graph.node[:]
    graph.node.extend(nodes)


def _rounding(x: str, y: str) -> list[NodeProto]:
    half = f"{y} as float16"
    return [
        helper.make_node("Cast", [x], [half], to=HALF),
        helper.make_node("Cast", [half], [y], to=SINGLE),
    ]


def _overflowing_sum(node: NodeProto, fresh: FreshNames) -> list[NodeProto]:
    """A GPU holds the sum behind a mean or a norm in float16. Where it cannot, this gives NaN."""
    op, y = protos.op_of(node), node.output[0]
    total = f"the sum in {y.removesuffix(unrounded(''))}"
    plain, add = f"{total}, plain", Builder(fresh, f"{total}, step")
    if op in ("ReduceMean", "GlobalAveragePool"):
        counts = (add("Cast", add("Size", x), to=SINGLE) for x in (node.input[0], plain))
        add("Mul", plain, add("Div", *counts))
    elif op == "AveragePool":
        add("Mul", plain, add.constant(math.prod(protos.attributes(node)["kernel_shape"]), "f"))
    elif op == "ReduceL2":
        add("Mul", plain, plain)
    elif op in ("ReduceLogSum", "ReduceLogSumExp"):
        add("Exp", plain)
    else:
        return []
    node.output[0] = plain
    add.ending_in(unrounded(total)).extend(_rounding(unrounded(total), total))
    add("Add", plain, add("Sub", total, total))
    return add.ending_in(y)


def with_digits_of_float16(model: OnnxModel) -> OnnxModel:
    """A float32 model whose weights and results have float16's digits, and still any range."""
    copy = model.inlined().copy()
    floats = {name for name, kind in element_types(copy).items() if kind == SINGLE}
    exact, fresh = read_exactly(copy.proto), FreshNames(copy.proto)
    for graph in reversed(list(protos.graphs(copy.proto.graph))):
        weights = [n for n in protos.stored_tensors(graph) if n in floats and n not in exact]
        _round(graph, weights, floats, partial(_fewer_digits, fresh=fresh))
    return copy


def read_exactly(model: ModelProto) -> set[str]:
    """The float constants among these set a size, or must stay whole."""
    readers = (
        n for n in protos.nodes(model) if n.op_type in ("Pow", "Range", "Resize", "Upsample")
    )
    return {name for node in readers for name in node.input}


def _fewer_digits(x: str, y: str, fresh: FreshNames) -> list[NodeProto]:
    add = Builder(fresh, f"{y}, step")
    scaled = add("Mul", x, add.constant(_SPLIT, "f"))
    high = add("Sub", scaled, add("Sub", scaled, x))
    # An infinity has become NaN.
    add("Where", add("IsNaN", high), x, high)
    return add.ending_in(y)

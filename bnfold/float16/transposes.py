"""Move the Transposes that would crash onnxruntime in a float16 model.

On x86 it puts a Cast ahead of a float16 MatMul. If a Transpose that moves the first axis behind the
other batch axes comes before that, and the other operand is a matrix, its optimizer leaves a broken
node, and loading ends in a segmentation fault (1.23, 1.32). torch's MultiheadAttention has this.
"""

from onnx import NodeProto, helper

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.model import OnnxModel


def with_transposes_after_products(model: OnnxModel) -> OnnxModel:
    """A product with a matrix acts on one axis, so the others can be put in order afterwards."""
    result = model.copy()
    graph, fresh = result.proto.graph, FreshNames(model.proto)
    matrices = {name for name, t in protos.stored_tensors(graph).items() if len(t.dims) == 2}
    transposes = {node.output[0]: node for node in graph.node if protos.op_of(node) == "Transpose"}
    nodes, bypassed = [], set()
    for node in graph.node:
        steps = [node]
        is_layer = protos.op_of(node) == "MatMul" and node.input[1] in matrices
        source = transposes.get(node.input[0]) if is_layer else None
        if source and _moves_batch(source):
            bypassed.add(source.output[0])
            steps = _transposed_afterwards(source, node, fresh)
        nodes += steps
    needed = {name for node in nodes for name in protos.reads(node)}
    unused = bypassed - needed - {value.name for value in graph.output}
    del graph.node[:]
    graph.node.extend(node for node in nodes if unused.isdisjoint(node.output))
    protos.remove_named(graph.value_info, unused)
    return result


def _moves_batch(transpose: NodeProto) -> bool:
    order = list(protos.attributes(transpose).get("perm", ()))
    return len(order) > 2 and order[:-2] == list(range(1, len(order) - 1))


def _transposed_afterwards(
    transpose: NodeProto, product: NodeProto, fresh: FreshNames
) -> list[NodeProto]:
    order = list(protos.attributes(transpose)["perm"])
    x, y, summed = transpose.input[0], product.output[0], order[-1]
    # Ahead of the product, the axis that it sums over only changes places with the last one.
    swap = list(range(len(order)))
    swap[summed], swap[-1] = swap[-1], swap[summed]
    before = []
    if swap != sorted(swap):
        before = [helper.make_node("Transpose", [x], [fresh(f"{x}_swapped")], perm=swap)]
        x = before[0].output[0]
    product.input[0], product.output[0] = x, fresh(f"{y}_untransposed")
    rest = [swap.index(axis) for axis in order]
    return [*before, product, helper.make_node("Transpose", product.output, [y], perm=rest)]

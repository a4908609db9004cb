"""Move the Transposes that would crash onnxruntime in a float16 model.

On x86 it puts a Cast ahead of a float16 MatMul. If a Transpose that moves the first axis behind the
other batch axes comes before that, and the other operand is a matrix, its optimizer leaves a broken
node, and loading ends in a segmentation fault (1.23, 1.32). torch's MultiheadAttention has this.
"""

from collections.abc import Iterator

from onnx import GraphProto, NodeProto, helper

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names


def with_transposes_after_products(model: OnnxModel) -> OnnxModel:
    """A product with a matrix acts on one axis, so the others can be put in order afterwards."""
    pairs = dict(_crashing_pairs(model.proto.graph))
    if not pairs:
        return model
    result = model.copy()
    graph, fresh = result.proto.graph, FreshNames(model.proto)
    nodes = []
    for position, node in enumerate(graph.node):
        transpose = pairs.get(position)
        nodes += _transposed_afterwards(transpose, node, fresh) if transpose else [node]
    del graph.node[:]
    graph.node.extend(nodes)
    prune(result.proto, used_names(model.proto.graph))
    return result


def _crashing_pairs(graph: GraphProto) -> Iterator[tuple[int, NodeProto]]:
    """The position of each MatMul, and its Transpose."""
    matrices = {name for name, t in protos.stored_tensors(graph).items() if len(t.dims) == 2}
    transposes = {node.output[0]: node for node in graph.node if protos.op_of(node) == "Transpose"}
    for position, node in enumerate(graph.node):
        is_layer = protos.op_of(node) == "MatMul" and node.input[1] in matrices
        if is_layer and (source := transposes.get(node.input[0])) and _moves_batch(source):
            yield position, source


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

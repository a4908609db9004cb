"""The Transposes that crash onnxruntime's optimizer, and a way around them.

If a Transpose moves the first axis behind the other batch axes, and a Cast and a MatMul with a
constant of a lower rank follow, the optimizer leaves a broken node, and loading ends in a
segmentation fault (1.23, 1.32). On x86 it puts such a Cast ahead of any float16 MatMul itself.
torch's MultiheadAttention has this pair.
"""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.analysis.use_def import UseDef
from bnfold.onnx_model.building import Builder, replace_nodes
from bnfold.onnx_model.passes.pruning import prune, used_names


class Pair(NamedTuple):
    graph: GraphProto
    transpose: NodeProto
    product: NodeProto
    weight: TensorProto
    # A Cast lies between the two.
    has_cast: bool

    @property
    def crashes(self) -> bool:
        return self.has_cast or self.weight.data_type == TensorProto.FLOAT16


def transposed_products(model: ModelProto) -> Iterator[Pair]:
    """Those that crash it, or would in float16."""
    graphs = list(protos.graphs(model.graph))
    stored = {name: t for graph in graphs for name, t in protos.stored_tensors(graph).items()}
    for graph in graphs:
        products = [node for node in graph.node if protos.op_of(node) == "MatMul"]
        producers = UseDef(graph).producers if products else {}
        for product in products:
            for x, other in product.input, product.input[::-1]:
                source, weight = producers.get(x), stored.get(other)
                if has_cast := source is not None and source.op_type == "Cast":
                    source = source and producers.get(source.input[0])
                if source and weight and _moves_batch(source, len(weight.dims)):
                    yield Pair(graph, source, product, weight, has_cast)


def transpose_after_products(model: ModelProto) -> None:
    """A product with a matrix acts on one axis, so the others can be put in order afterwards."""
    pairs = [
        pair
        for pair in transposed_products(model)
        if pair.product.input[0] == pair.transpose.output[0] and len(pair.weight.dims) == 2
    ]
    if not pairs:
        return
    used, fresh = used_names(model.graph), FreshNames(model)
    for graph, transpose, product, _, _ in pairs:
        position = list(graph.node).index(product)
        replace_nodes(graph, {position: _transposed_afterwards(transpose, product, fresh)})
    prune(model, used)


def _moves_batch(node: NodeProto, other_rank: int) -> bool:
    order = list(protos.attributes(node).get("perm", ())) if node.op_type == "Transpose" else []
    return len(order) > other_rank > 1 and order[:-2] == list(range(1, len(order) - 1))


def _transposed_afterwards(
    transpose: NodeProto, product: NodeProto, fresh: FreshNames
) -> list[NodeProto]:
    order = list(protos.attributes(transpose)["perm"])
    x, y, summed = transpose.input[0], product.output[0], order[-1]
    # Ahead of the product, the axis that it sums over only changes places with the last one.
    swap = list(range(len(order)))
    swap[summed], swap[-1] = swap[-1], swap[summed]
    add = Builder(fresh, f"{y}_untransposed")
    x = x if swap == sorted(swap) else add("Transpose", x, perm=swap)
    result = add("MatMul", x, product.input[1], name=product.name)
    add("Transpose", result, perm=[swap.index(axis) for axis in order])
    return add.ending_in(y)

"""Attention gives zeros for a query whose keys are all masked. This exporter writes NaN."""

from onnx import ModelProto, NodeProto

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.analysis.use_def import UseDef
from bnfold.onnx_model.building import Builder, replace_nodes


def zero_fully_masked_weights(model: ModelProto) -> None:
    """torch does this for a boolean mask, and not for an additive one."""
    fresh = FreshNames(model)
    for graph in list(protos.graphs(model.graph)):
        producers = UseDef(graph).producers
        tested = {node.input[0] for node in graph.node if node.op_type == "IsNaN"}
        for index, node in reversed(list(enumerate(graph.node))):
            scale = _scale_of_masked_attention(node, producers)
            if scale and (weights := node.output[0]) not in tested:
                add = Builder(fresh, f"{weights}_masked")
                raw = node.output[0] = fresh(f"{weights}_raw")
                # The scale has the type that the zero needs.
                add("Where", add("IsNaN", raw), add("Sub", scale, scale), raw)
                replace_nodes(graph, {index: [node, *add.ending_in(weights)]})


def _scale_of_masked_attention(node: NodeProto, producers: dict[str, NodeProto]) -> str | None:
    """torch writes `Softmax(Add(MatMul(Mul(query, Sqrt(scale)), ...), mask))`."""
    for op, operand in ("Softmax", 0), ("Add", 0), ("MatMul", 0), ("Mul", 1):
        if node.op_type != op or node.input[operand] not in producers:
            return None
        node = producers[node.input[operand]]
    return node.output[0] if node.op_type == "Sqrt" else None

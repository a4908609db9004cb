"""Attention gives zeros for a query whose keys are all masked. This exporter writes NaN."""

from onnx import ModelProto, NodeProto, helper

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.analysis.use_def import UseDef


def zero_fully_masked_weights(model: ModelProto) -> None:
    """torch does this for a boolean mask, and not for an additive one."""
    fresh = FreshNames(model)
    for graph in list(protos.graphs(model.graph)):
        producers = UseDef(graph).producers
        tested = {node.input[0] for node in graph.node if node.op_type == "IsNaN"}
        for index, node in reversed(list(enumerate(graph.node))):
            scale = _scale_of_masked_attention(node, producers)
            if scale and (weights := node.output[0]) not in tested:
                raw, is_nan, zero = (fresh(f"{weights}_{part}") for part in ("raw", "nan", "zero"))
                node.output[0] = raw
                added = [
                    helper.make_node("IsNaN", [raw], [is_nan]),
                    # The scale has the type that this needs.
                    helper.make_node("Sub", [scale, scale], [zero]),
                    helper.make_node("Where", [is_nan, zero, raw], [weights]),
                ]
                for offset, new in enumerate(added, 1):
                    graph.node.insert(index + offset, new)


def _scale_of_masked_attention(node: NodeProto, producers: dict[str, NodeProto]) -> str | None:
    """torch writes `Softmax(Add(MatMul(Mul(query, Sqrt(scale)), ...), mask))`."""
    for op, operand in ("Softmax", 0), ("Add", 0), ("MatMul", 0), ("Mul", 1):
        if node.op_type != op or node.input[operand] not in producers:
            return None
        node = producers[node.input[operand]]
    return node.output[0] if node.op_type == "Sqrt" else None

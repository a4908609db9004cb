"""Attention gives zeros for a query whose keys are all masked. torch writes a mean, or NaN."""

import torch
from onnx import ModelProto, NodeProto, helper
from torch import fx
from torch.export import ExportedProgram

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.torch_model.fold.context import arguments
from bnfold.torch_model.trace.aliasing import op_name

aten = torch.ops.aten


def zero_fully_masked_queries(program: ExportedProgram) -> None:
    """Only where the inputs make the mask: the check sees all that a constant one does."""
    graph, inputs = program.graph, program.graph_signature.user_inputs
    from_inputs: set[fx.Node] = set()
    for node in list(graph.nodes):
        is_computed = op_name(node) != "sym_size" and from_inputs & {*node.all_input_nodes}
        if is_computed or node.name in inputs:
            from_inputs.add(node)
        is_attention = op_name(node) == "scaled_dot_product_attention"
        if is_attention and (mask := arguments(node)["attn_mask"]) in from_inputs:
            users = set(node.users)
            with graph.inserting_before(node.next):
                if mask.meta["val"].dtype != torch.bool:
                    mask = graph.call_function(aten.gt.Scalar, (mask, -torch.inf))
                has_keys = graph.call_function(aten.any.dim, (mask, -1, True))
                result = graph.call_function(aten.where.ScalarOther, (has_keys, node, 0))
            result.meta = dict(node.meta)
            node.replace_all_uses_with(result, users.__contains__)
            from_inputs.add(result)
            program.graph_signature.replace_all_uses(node.name, result.name)


def zero_fully_masked_weights(model: ModelProto) -> None:
    """For the TorchScript exporter, which does this for a boolean mask, and not an additive one."""
    fresh = FreshNames(model)
    for graph in list(protos.graphs(model.graph)):
        producers = {name: node for node in graph.node for name in node.output}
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

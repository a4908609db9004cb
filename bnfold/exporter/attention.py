"""Attention gives zeros for a query whose keys are all masked. torch writes a mean."""

import torch
from torch import fx
from torch.export import ExportedProgram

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

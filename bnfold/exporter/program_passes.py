"""The rewrites of a traced program before torch translates it. Each changes it in place."""

import re

import torch
from torch import fx
from torch.export import ExportedProgram

from bnfold.torch_model.fold.context import arguments, set_arguments
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.editing import add_call, replace_node

aten = torch.ops.aten
_WINDOWED = re.compile(r"(?:conv|conv_transpose|avg_pool|max_pool)([23])d(?:_with_indices)?")
_GLOBAL_POOLS = {
    aten.adaptive_avg_pool2d.default: [-1, -2],
    aten.adaptive_avg_pool3d.default: [-1, -2, -3],
}


def instance_norms_to_batch_norms(program: ExportedProgram) -> None:
    """With running statistics they are the same, but torch would tile them over the batch."""
    for node in program.graph.find_nodes(op="call_function", target=aten.instance_norm.default):
        if not arguments(node)["use_input_stats"]:
            node.target = aten.batch_norm.default


def traced_convolutions_to_plain_ones(program: ExportedProgram) -> None:
    """A child from torch.jit.trace has a form with cuDNN's switches, which torch cannot write."""
    for node in program.graph.nodes:
        if op_name(node) == "_convolution":
            node.target, node.args = aten.convolution.default, node.args[:9]


def spell_out_windows(program: ExportedProgram) -> None:
    """A stride or a kernel size such as `[2]` holds for every side. torch writes it as it is."""
    for node in program.graph.nodes:
        if found := _WINDOWED.fullmatch(op_name(node)):
            for name, sizes in arguments(node).items():
                if isinstance(sizes, list) and len(sizes) == 1:
                    set_arguments(node, {name: [*sizes] * int(found[1])})


def spell_out_axes_of_means(program: ExportedProgram) -> None:
    """For `dim=None`, torch writes a node that lacks an operand."""
    for node in program.graph.find_nodes(op="call_function", target=aten.mean.dim):
        if arguments(node)["dim"] is None:
            set_arguments(node, {"dim": list(range(node.all_input_nodes[0].meta["val"].dim()))})


def global_pools_to_means(program: ExportedProgram) -> None:
    """In channels_last, torch adds ten nodes to the mean that only imitate its result's strides."""
    for pool, axes in _GLOBAL_POOLS.items():
        for node in program.graph.find_nodes(op="call_function", target=pool):
            if arguments(node)["output_size"] == [1] * len(axes):
                with program.graph.inserting_before(node):
                    mean = add_call(aten.mean.dim, (node.args[0], axes, True), like=node)
                replace_node(program, node, mean)


def zero_fully_masked_queries(program: ExportedProgram) -> None:
    """Attention gives zeros for a query whose keys are all masked. torch writes a mean.

    This is only mended where the inputs make the mask: the check sees all that a constant one does.
    """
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


PROGRAM_PASSES = (
    instance_norms_to_batch_norms,
    traced_convolutions_to_plain_ones,
    spell_out_windows,
    spell_out_axes_of_means,
    global_pools_to_means,
    zero_fully_masked_queries,
)

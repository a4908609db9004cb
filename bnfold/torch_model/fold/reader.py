"""Build the engine's view of a captured graph."""

import operator
from collections.abc import Callable

from torch import fx

from bnfold.engine.ir.graph import Capabilities, Node, NoRule, Observer
from bnfold.engine.ir.reasons import Cause, Obstacle
from bnfold.engine.ops.linear import Linear
from bnfold.engine.ops.operators import PLAIN, Unfoldable
from bnfold.torch_model.compat.internals import example_shape
from bnfold.torch_model.compat.recurrent import RECURRENT
from bnfold.torch_model.fold import read_layers as layers
from bnfold.torch_model.fold import read_pass_through
from bnfold.torch_model.fold.context import Op, Scope, is_variable
from bnfold.torch_model.names import Names
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.program import Program

# These read nothing but the shape or the type of their second operand.
_LOOK_AT_OTHER = ("reshape_as", "view_as", "type_as", "expand_as")
_TABLE: dict[str, Callable[[Op], Node]] = {
    "batch_norm instance_norm": layers.batch_norm,
    "layer_norm group_norm rms_norm native_layer_norm native_group_norm": layers.run_time_norm,
    "add sub rsub mul div": layers.arithmetic,
    "linear": layers.linear,
    "matmul mm addmm einsum": layers.product,
    "embedding": layers.embedding,
    layers.DEFORMABLE: layers.deformable,
    " ".join(RECURRENT): layers.recurrent,
    "convolution _convolution conv1d conv2d conv3d": layers.convolution,
    "conv_transpose1d conv_transpose2d conv_transpose3d": layers.convolution,
    "alias clone contiguous detach to type_as dropout feature_dropout": read_pass_through.copy,
    "relu": PLAIN["relu"],
    "leaky_relu": PLAIN["leaky"],
    "prelu": PLAIN["rectifier"],
    "elu gelu hardswish mish sigmoid silu softplus tanh": PLAIN["activation"],
    "clamp clip hardtanh relu6": read_pass_through.clamp,
    "hardsigmoid": read_pass_through.hard_sigmoid,
    "avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d": read_pass_through.pool,
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": read_pass_through.pool,
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d": read_pass_through.pool,
    "mean sum amax amin max min select": read_pass_through.reduce,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": read_pass_through.upsample,
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": read_pass_through.upsample,
    "upsample_bicubic2d": read_pass_through.upsample,
    "pad constant_pad_nd": read_pass_through.pad,
    "permute transpose swapaxes swapdims movedim moveaxis t mT numpy_T": read_pass_through.permute,
    "view _unsafe_view reshape reshape_as view_as": read_pass_through.reshape,
    "flatten unflatten squeeze unsqueeze": read_pass_through.reshape,
    "pixel_shuffle pixel_unshuffle": read_pass_through.pixel_shuffle,
    "neg": PLAIN["negation"],
    "cat concat": read_pass_through.cat,
    "split split_with_sizes chunk": read_pass_through.split,
    "slice": read_pass_through.slice_,
    layers.QUANTIZERS: PLAIN["quantizer"],
    "index index_select": read_pass_through.index,
    "index_add scatter_add scatter_reduce": read_pass_through.scatter,
    "sym_size sym_numel zeros_like new_zeros": PLAIN["observer"],
}
RULES = {op: rule for ops, rule in _TABLE.items() for op in ops.split()}


def read(program: Program) -> Scope:
    scope = Scope(program, Names(program.model))
    scope.view.capabilities = Capabilities(has_any_slope=False)
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    scope.view.usual_shape = lambda name: example_shape(traced.get(name))
    for fx_node in program.graph.nodes:
        if fx_node.op == "call_function" and is_variable(fx_node):
            is_piece = fx_node.target is operator.getitem and scope.value(fx_node).producer
            if not is_piece:
                _add(Op(fx_node, scope))
        elif fx_node.op == "get_attr":
            _report_inner_norms(program.attributes[fx_node.target], scope)
    for fx_node, value in scope.values.items():
        if not value.producer:
            end = "input" if fx_node.op == "placeholder" else f"tensor {value.name}"
            value.fixed = Obstacle(Cause("model_end", end))
        elif fx_node in program.unstable:
            value.fixed = value.producer.obstacle(Cause("in_place"))
    for fx_node in filter(is_variable, program.graph.output_node().all_input_nodes):
        scope.value(fx_node).fixed = Obstacle(Cause("model_end", "output"))
    return scope


def _add(op: Op) -> None:
    scope = op.scope
    try:
        if op.kind not in RULES:
            raise NoRule
        node = RULES[op.kind](op)
    except NoRule as refusal:
        node = Node(op.name, op.kind, [], [op.y], locked=refusal.cause)
    if not scope.program.unstable.isdisjoint([op.node, *op.node.all_input_nodes]):
        # Such a read or write must happen when it did, so this node is not removed or merged.
        if isinstance(node, Linear) and not node.is_rebuilt:
            node.geometry = None
        else:
            node.locked = Cause("in_place")
    node.sources = [op.node]
    scope.view.add(node)
    operands: list[fx.Node] = []
    fx.map_arg((op.node.args, op.node.kwargs), operands.append)
    if others := node.uncarried([scope.value(x) for x in operands if is_variable(x)]):
        if op.kind in _LOOK_AT_OTHER and is_variable(operands[-1]):
            scope.view.add(Observer(node.name, node.op, [others.pop()], []))
        if others:
            scope.view.add(Node(node.name, node.op, others, [], locked=node.locked, part_of=node))


def _report_inner_norms(attribute: object, scope: Scope) -> None:
    if isinstance(attribute, fx.GraphModule):
        reason = Cause("in_body")
        for body in attribute.modules():
            if not isinstance(body, fx.GraphModule):
                continue
            for node in body.graph.nodes:
                if "batch_norm" in op_name(node):
                    name = scope.names.of_node(node)
                    scope.view.add(Unfoldable(name, "batch_norm", [], [], "batch_norm", reason))

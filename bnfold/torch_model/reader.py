"""Build the engine's view of a captured graph."""

import operator

from torch import fx

from bnfold.engine.graph import Dialect, Node, NoRule, Observer
from bnfold.engine.linear import Linear
from bnfold.engine.operators import Unfoldable
from bnfold.engine.reasons import Cause, Obstacle
from bnfold.torch_model.aliasing import op_name
from bnfold.torch_model.context import Op, Scope, is_variable
from bnfold.torch_model.names import Names
from bnfold.torch_model.program import Program
from bnfold.torch_model.rules import RULES

# These read nothing but the shape or the type of their second operand.
_LOOK_AT_OTHER = ("reshape_as", "view_as", "type_as", "expand_as")


def read(program: Program) -> Scope:
    scope = Scope(program, Names(program.model))
    scope.view.dialect = Dialect(has_any_slope=False)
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
        kind = Observer if node.inputs and op.kind in _LOOK_AT_OTHER else Node
        scope.view.add(kind(node.name, node.op, others, [], locked=node.locked))


def _report_inner_norms(attribute: object, scope: Scope) -> None:
    if isinstance(attribute, fx.GraphModule):
        reason = Cause("in_body")
        for body in attribute.modules():
            for node in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
                if "batch_norm" in op_name(node):
                    name = scope.names.of_node(node)
                    scope.view.add(Unfoldable(name, "batch_norm", [], [], "batch_norm", reason))

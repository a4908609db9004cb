"""The rewrites of a traced graph that are not the engine's, after the fold."""

from typing import Any

import torch
from torch import fx

from bnfold.torch_model.compat.internals import OpOverload
from bnfold.torch_model.folded_module import ANCHOR
from bnfold.torch_model.trace.aliasing import Memory
from bnfold.torch_model.trace.copies import typical_tensor
from bnfold.torch_model.trace.program import Program

aten = torch.ops.aten


def copy_before_visible_writes(program: Program) -> None:
    """A removed BN no longer makes a fresh tensor, which the code after it may count on."""
    for node, target in Memory(program.graph).visible_writes().items():
        if node not in program.visible_writes:
            with program.graph.inserting_before(node):
                copy = program.graph.call_function(aten.clone.default, (target,))
            node.replace_input_with(target, copy)


def views_to_reshapes(program: Program) -> None:
    """A tensor that a removed BN used to copy may no longer be contiguous."""
    for node in program.graph.find_nodes(op="call_function", target=aten.view.default):
        if node not in program.unstable:
            node.target = aten.reshape.default


def drop_unused_constants(program: Program) -> None:
    for node in reversed(program.graph.nodes):
        if node.meta.get("is_constant") and not node.users:
            program.graph.erase_node(node)


def follow_the_anchor(program: Program) -> None:
    """Where the graph names the model's type or device, it reads them off a buffer instead."""
    graph, typical = program.graph, typical_tensor(program.model)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    found: dict[str, fx.Node] = {}

    def follow(value: Any) -> Any:
        key = "dtype" if isinstance(value, torch.dtype) else "device"
        if not isinstance(value, torch.dtype | torch.device) or value != getattr(typical, key):
            return value
        if key not in found:
            program.attributes[ANCHOR] = typical.detach().new_empty(0)
            with graph.inserting_before(first):
                found[key] = graph.call_function(getattr, (graph.get_attr(ANCHOR), key))
        return found[key]

    for node in list(graph.nodes):
        if isinstance(node.target, OpOverload):
            node.args = tuple(map(follow, node.args))
            node.kwargs = {key: follow(value) for key, value in node.kwargs.items()}


AFTER_FOLD = (copy_before_visible_writes, views_to_reshapes)
BEFORE_RUNNING = (drop_unused_constants, follow_the_anchor)


def runnable_module(program: Program) -> fx.GraphModule:
    for run_pass in BEFORE_RUNNING:
        run_pass(program)
    return program.to_module()

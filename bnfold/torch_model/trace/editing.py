"""Add and replace nodes of a program from torch.export."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram


def add_call(target: Any, args: tuple[Any, ...], kwargs: Any = None, *, like: fx.Node) -> fx.Node:
    """Where the graph inserts now, with the type, shape and module of `like`."""
    # `relu` rather than `relu_default`, as in a trace: an export's tensors get these names.
    name = target.__name__.partition(".")[0]
    node = like.graph.create_node("call_function", target, args, kwargs, name)
    node.meta.update(like.meta)
    return node


def replace_node(program: ExportedProgram, old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    program.graph_signature.replace_all_uses(old.name, new.name)
    program.graph.erase_node(old)

"""A captured graph that can be edited and run: its tensors by name, and its constants."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from bnfold.torch_model.calling import Flat
from bnfold.torch_model.compat.internals import OpOverload
from bnfold.torch_model.compat.recurrent import flatten_recurrent_weights
from bnfold.torch_model.compat.tf32 import full_precision
from bnfold.torch_model.folded_module import ANCHOR, Retracer
from bnfold.torch_model.trace.aliasing import Memory, op_name
from bnfold.torch_model.trace.capture import Capture


def drop_metadata_assertions(graph: fx.Graph) -> None:
    """They pin the type and the device, which .to() must be free to change."""
    for node in list(graph.nodes):
        if op_name(node) == "_assert_tensor_metadata":
            graph.erase_node(node)


def drop_self_assignments(graph: fx.Graph) -> None:
    """`self.mean = self.mean.to(x.device)` is traced as a write that changes nothing."""
    for node in list(graph.nodes):
        if op_name(node) == "copy" and _unconverted(node.args[1]) is node.args[0]:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


AFTER_CAPTURE = (drop_metadata_assertions, drop_self_assignments)


class Program:
    def __init__(self, capture: Capture) -> None:
        self.model = capture.flat.model
        self.graph = fx.Graph(tracer_cls=Retracer)
        self.attributes: dict[str, Any] = {}
        self._copy_graph(capture)
        for run_pass in AFTER_CAPTURE:
            run_pass(self.graph)
        # The stored tensors at or below each dotted path.
        self.stored_under: dict[str, list[fx.Node]] = defaultdict(list)
        for node in self.graph.find_nodes(op="get_attr"):
            self._index(node)
        memory = Memory(self.graph)
        self.visible_writes = memory.visible_writes()
        # What these hold depends on when one looks.
        self.unstable = {n for target in self.visible_writes.values() for n in memory.group(target)}
        for node in self.graph.nodes:
            node.meta["is_constant"] = node not in self.unstable and _is_constant(node)

    @property
    def state(self) -> list[str]:
        """The buffers that a run changes."""
        return sorted(str(node.target) for node in self.unstable if node.op == "get_attr")

    def evaluate(self, node: fx.Node) -> Any:
        return self.recipe(node)()

    def recipe(self, node: fx.Node) -> Callable[[], Any]:
        """It computes a constant, also after a fold has erased its nodes or reused their names."""
        if node.op == "get_attr":
            stored = self.attributes[str(node.target)]
            return lambda: stored
        target, operands = node.target, (node.args, node.kwargs)
        recipes = {operand: self.recipe(operand) for operand in node.all_input_nodes}

        def compute() -> Any:
            assert callable(target)
            args, kwargs = fx.map_arg(operands, lambda operand: recipes[operand]())
            with torch.no_grad(), full_precision():
                return target(*args, **kwargs)

        return compute

    def is_frozen(self, nodes: Iterable[fx.Node]) -> bool:
        """None of the parameters that these nodes' constants come from is to be trained."""
        pending = [operand for node in nodes for operand in node.all_input_nodes]
        while pending:
            node = pending.pop()
            if node.op == "get_attr" and getattr(self.evaluate(node), "requires_grad", False):
                return False
            if node.meta.get("is_constant"):
                pending += node.all_input_nodes
        return True

    def is_read_once(self, constant: fx.Node) -> bool:
        """It is a stored tensor that one node alone reads, under whichever name."""
        if constant.op != "get_attr":
            return False
        tensor, stored = self.evaluate(constant), self.graph.find_nodes(op="get_attr", sort=False)
        return sum(len(node.users) for node in stored if self.evaluate(node) is tensor) == 1

    def store(self, name: str, tensor: Tensor) -> fx.Node:
        """Add a parameter or a buffer. One that the graph still reads keeps its name."""
        while any(node.users for node in self.stored_under[name]):
            name += "_folded"
        self.attributes[name] = tensor
        return self._index(self.graph.get_attr(name))

    def to_module(self) -> fx.GraphModule:
        used = {str(node.target) for node in self.graph.find_nodes(op="get_attr")}
        module = fx.GraphModule({name: self.attributes[name] for name in sorted(used)}, self.graph)
        if ANCHOR in used:
            module.register_buffer(ANCHOR, self.attributes[ANCHOR], persistent=False)
        flatten_recurrent_weights(module)
        return module.eval()

    def _index(self, stored: fx.Node) -> fx.Node:
        path = str(stored.target)
        while path:
            self.stored_under[path].append(stored)
            path = path.rpartition(".")[0]
        return stored

    def _copy_graph(self, capture: Capture) -> None:
        exported = capture.program
        stored = {**exported.state_dict, **exported.constants}
        targets = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs}
        copies: dict[fx.Node, fx.Node] = {}
        for node in exported.graph.nodes:
            if node.op == "placeholder" and not targets[node.name]:
                copies[node] = self.graph.node_copy(node)
        for node in exported.graph.nodes:
            if node.op == "get_attr":
                self.attributes[node.target] = getattr(exported.graph_module, node.target)
            if node.op == "placeholder" and (target := targets[node.name]):
                name = target.removeprefix(f"{Flat.PREFIX}.")
                self.attributes[name] = stored[target]
                copies[node] = self.graph.create_node("get_attr", name, name=node.name)
                copies[node].meta["val"] = node.meta.get("val")
            elif node.op != "placeholder":
                copies[node] = self.graph.node_copy(node, copies.__getitem__)


def _is_constant(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op == "get_attr"
    is_pure = node.target is operator.getitem or (
        isinstance(node.target, OpOverload)
        and torch.Tag.nondeterministic_seeded not in node.target.tags
        and not op_name(node).startswith(("empty", "_assert"))
    )
    return is_pure and all(operand.meta["is_constant"] for operand in node.all_input_nodes)


def _unconverted(node: Any) -> Any:
    while isinstance(node, fx.Node) and op_name(node) in ("to", "detach", "clone", "alias"):
        source = node.all_input_nodes[0]
        if source.meta["val"].dtype != node.meta["val"].dtype:
            break
        node = source
    return node

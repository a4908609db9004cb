"""Apply edits to the captured graph."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from bnfold.engine.edits import (
    Edit,
    NewNode,
    Parameter,
    Remove,
    Rename,
    Replace,
    Reweigh,
    TensorName,
)
from bnfold.torch_model.arrays import like
from bnfold.torch_model.fold.context import arguments, set_arguments
from bnfold.torch_model.fold.read_layers import input_parameters, is_product, layer_arguments
from bnfold.torch_model.trace.aliasing import Memory, op_name
from bnfold.torch_model.trace.copies import typical_tensor
from bnfold.torch_model.trace.program import Program

aten = torch.ops.aten
_PLAIN = {
    "Mul": aten.mul.Tensor,
    "Add": aten.add.Tensor,
    "Sub": aten.sub.Tensor,
    "Dense": aten.linear.default,
    "HardSigmoid": aten.hardsigmoid.default,
    "HardSwish": aten.hardswish.default,
    "Identity": aten.clone.default,
}
_ROLES = {"gamma": "weight", "beta": "bias", "mean": "running_mean", "variance": "running_var"}


def write(program: Program, edits: list[Edit]) -> dict[TensorName, fx.Node]:
    """Returns the node that now computes each tensor."""
    return _Writer(program).write(edits)


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program, self._graph = program, program.graph
        self._typical = typical_tensor(program.model)
        self._nodes: dict[TensorName, fx.Node] = {}
        # Whether the parameters of the edit at hand were not frozen.
        self._trains = True

    def write(self, edits: list[Edit]) -> dict[TensorName, fx.Node]:
        renamed = {edit.old: edit.new for edit in edits if isinstance(edit, Rename)}
        tensors = {n: renamed.get(n.name, TensorName(n.name)) for n in self._graph.nodes}
        obsolete = {n: None for e in edits if isinstance(e, Remove | Replace) for n in e.sources}
        self._nodes = {tensor: node for node, tensor in tensors.items() if node not in obsolete}
        for edit in edits:
            if isinstance(edit, Reweigh):
                (node,) = edit.sources
                self._trains = not self._program.is_frozen([node])
                with self._graph.inserting_before(node):
                    is_recurrent = "params" in arguments(node)
                    (self._reweigh_recurrent if is_recurrent else self._reweigh)(edit, node)
            elif isinstance(edit, Replace):
                x, templates = self._nodes[edit.x], [s.template for s in edit.steps if s.template]
                self._trains = not self._program.is_frozen([*edit.sources, *templates])
                with self._graph.inserting_before(edit.place):
                    for step in edit.steps:
                        x = self._nodes[edit.y] = self._build(edit.name, step, x)
        for old in obsolete:
            if new := self._nodes.get(tensors[old]):
                old.replace_all_uses_with(new)
        for old in reversed(self._graph.nodes):
            if old in obsolete:
                self._graph.erase_node(old)
        self._keep_memory_apart()
        return self._nodes

    def _keep_memory_apart(self) -> None:
        """A removed BN no longer makes a fresh tensor, which the code after it may count on."""
        for node, target in Memory(self._graph).visible_writes().items():
            if node not in self._program.visible_writes:
                with self._graph.inserting_before(node):
                    node.replace_input_with(target, self._call(aten.clone.default, target))
        for node in self._graph.find_nodes(op="call_function", target=aten.view.default):
            if node not in self._program.unstable:
                node.target = aten.reshape.default

    def _build(self, name: str, step: NewNode, x: fx.Node) -> fx.Node:
        model = self._typical
        if step.template:
            model = self._program.evaluate(layer_arguments(step.template)["weight"])
        operands = [
            self._store(name, _ROLES.get(item.role, item.role), like(item.compute(), model))
            if isinstance(item, Parameter)
            else self._nodes[item]
            for item in step.operands
        ]
        if step.op == "BatchNorm":
            return self._call(aten.batch_norm.default, x, *operands, False, 0.0, step.epsilon, True)
        if not (geometry := step.geometry):
            return self._call(_PLAIN[step.op], x, *operands)
        padding = list(geometry.pads_before)
        if geometry.pads_before != geometry.pads_after:
            sides = zip(geometry.pads_before[::-1], geometry.pads_after[::-1], strict=True)
            x = self._call(aten.pad.default, x, [amount for pair in sides for amount in pair])
            padding = [0] * len(padding)
        settings = list(geometry.strides), padding, list(geometry.dilations), step.groups
        return self._call(getattr(aten, f"conv{len(padding)}d").default, x, *operands, *settings)

    def _reweigh(self, layer: Reweigh, node: fx.Node) -> None:
        given = layer_arguments(node)
        old = self._typical if given["weight"] is None else self._program.evaluate(given["weight"])
        weight, bias = (like(item.compute(), old) for item in (layer.weight, layer.bias))
        # A normalization's gamma is a vector, which the engine holds as a column.
        weight = weight.reshape(-1 if given["weight"] is None else old.shape)
        if is_product(node) and (layer.axis != -1 or op_name(node) == "einsum"):
            node.replace_input_with(given["weight"], self._store(layer.name, "weight", weight))
            if layer.has_bias:
                product, shape = self._graph.node_copy(node), (-1, *[1] * (-1 - layer.axis))
                stored = self._store(layer.name, "bias", bias.reshape(shape))
                node.target, node.args, node.kwargs = aten.add.Tensor, (product, stored), {}
            return
        if is_product(node):
            weight = weight.T.contiguous()
            node.target, node.args, node.kwargs = aten.linear.default, (given["input"],), {}
        new = {"weight": weight} | ({"bias": bias} if given["bias"] or layer.has_bias else {})
        # Letting go of the old parameters first frees their names.
        set_arguments(node, dict.fromkeys(new))
        set_arguments(node, {role: self._store(layer.name, role, x) for role, x in new.items()})

    def _reweigh_recurrent(self, layer: Reweigh, node: fx.Node) -> None:
        parameters = list(arguments(node)["params"])
        folded = layer.weight.compute(), layer.bias.compute()
        for places, values in zip(input_parameters(arguments(node)), folded, strict=True):
            for at, part in zip(places, np.split(values, len(places) or 1), strict=False):
                tensor = like(part, self._program.evaluate(parameters[at]))
                parameters[at] = self._store(layer.name, f"input_{at}", tensor)
        node.update_arg(2, parameters)

    def _store(self, name: str, role: str, tensor: Tensor) -> fx.Node:
        if not role.startswith("running"):
            tensor = nn.Parameter(tensor, self._trains)
        return self._program.store(re.sub(r"[^\w.]", "_", name) + f".{role}", tensor)

    def _call(self, target: Any, *args: Any) -> fx.Node:
        return self._graph.call_function(target, args)

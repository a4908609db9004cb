"""Apply edits to the captured graph."""

import re
from operator import getitem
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
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.copies import typical_tensor
from bnfold.torch_model.trace.passes import AFTER_FOLD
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
        obsolete |= {user: None for n in obsolete for user in n.users if user.target is getitem}
        self._nodes = {tensor: node for node, tensor in tensors.items() if node not in obsolete}
        for edit in edits:
            if isinstance(edit, Reweigh):
                self._apply_reweigh(edit)
            elif isinstance(edit, Replace):
                self._apply_replace(edit)
        for old in obsolete:
            if new := self._nodes.get(tensors[old]):
                old.replace_all_uses_with(new)
        for old in reversed(self._graph.nodes):
            if old in obsolete:
                self._graph.erase_node(old)
        for run_pass in AFTER_FOLD:
            run_pass(self._program)
        return self._nodes

    def _apply_reweigh(self, edit: Reweigh) -> None:
        (node,) = edit.sources
        self._trains = not self._program.is_frozen([node])
        with self._graph.inserting_before(node):
            if "params" in arguments(node):
                self._reweigh_recurrent(edit, node)
            else:
                self._reweigh(edit, node)

    def _apply_replace(self, edit: Replace) -> None:
        templates = [new.template for new in edit.nodes if new.template]
        self._trains = not self._program.is_frozen([*edit.sources, *templates])
        x = self._nodes[edit.x]
        with self._graph.inserting_before(edit.place):
            for new in edit.nodes:
                x = self._build(edit.name, new, x)
        self._nodes[edit.y] = x

    def _build(self, name: str, new: NewNode, x: fx.Node) -> fx.Node:
        if new.op == "Moved":
            return self._graph.call_function(
                new.template.target, (x, *new.template.args[1:]), new.template.kwargs
            )
        if new.op == "Split":
            return self._split(new, x)
        if new.op == "Subsample" and new.geometry:
            for axis, step in enumerate(new.geometry.strides, start=2):
                x = self._call(aten.slice.Tensor, x, axis, None, None, step)
            return x
        model = self._typical
        if new.template:
            model = self._program.evaluate(layer_arguments(new.template)["weight"])
        operands = [
            self._store(name, _ROLES.get(item.role, item.role), like(item.compute(), model))
            if isinstance(item, Parameter)
            else self._nodes[item]
            for item in new.operands
        ]
        if new.op == "Concat":
            return self._call(aten.cat.default, [x, *operands], new.axis)
        if new.op == "BatchNorm":
            return self._call(aten.batch_norm.default, x, *operands, False, 0.0, new.epsilon, True)
        if not (geometry := new.geometry):
            return self._call(_PLAIN[new.op], x, *operands)
        padding = list(geometry.pads_before)
        if geometry.pads_before != geometry.pads_after:
            sides = zip(geometry.pads_before[::-1], geometry.pads_after[::-1], strict=True)
            x = self._call(aten.pad.default, x, [amount for pair in sides for amount in pair])
            padding = [0] * len(padding)
        settings = list(geometry.strides), padding, list(geometry.dilations), new.groups
        return self._call(getattr(aten, f"conv{len(padding)}d").default, x, *operands, *settings)

    def _split(self, new: NewNode, x: fx.Node) -> fx.Node:
        """Returns the first piece."""
        sizes = [size for _, size in new.pieces]
        split = self._call(aten.split_with_sizes.default, x, sizes, new.axis)
        for index, (name, _) in enumerate(new.pieces):
            self._nodes[name] = self._call(getitem, split, index)
        return self._nodes[new.pieces[0][0]]

    def _reweigh(self, layer: Reweigh, node: fx.Node) -> None:
        given = layer_arguments(node)
        old = self._typical if given["weight"] is None else self._program.evaluate(given["weight"])
        weight, bias = (like(item.compute(), old) for item in (layer.weight, layer.bias))
        # A normalization's gamma is a vector, which the engine holds as a column.
        weight = weight.reshape(-1 if given["weight"] is None else old.shape)
        if is_product(node) and (layer.axis != -1 or op_name(node) == "einsum"):
            node.replace_input_with(given["weight"], self._store(layer.name, "weight", weight))
            if layer.has_bias:
                product = self._graph.node_copy(node)
                shape = (-1, *[1] * (-1 - layer.axis))
                stored = self._store(layer.name, "bias", bias.reshape(shape))
                node.target, node.args, node.kwargs = aten.add.Tensor, (product, stored), {}
            return
        if is_product(node):
            weight = weight.T.contiguous()
            node.target, node.args, node.kwargs = aten.linear.default, (given["input"],), {}
        new = {"weight": weight}
        if given["bias"] or layer.has_bias:
            new["bias"] = bias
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

"""Apply a folded view to the captured graph."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from bnfold.engine.affine import Affine
from bnfold.engine.carriers import Sum
from bnfold.engine.change import Part
from bnfold.engine.graph import Node, Value
from bnfold.engine.linear import Linear
from bnfold.torch_model.aliasing import Memory
from bnfold.torch_model.arrays import like
from bnfold.torch_model.context import Scope, arguments
from bnfold.torch_model.preparing import typical_tensor
from bnfold.torch_model.rules import NORM_PARAMETERS, input_parameters, is_matmul, layer_arguments

aten = torch.ops.aten


def write(scope: Scope) -> dict[Value, fx.Node]:
    """Returns the node that now computes each value."""
    return _Writer(scope).write()


class _Writer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._program = scope.program
        self._graph = scope.program.graph
        self._typical = typical_tensor(scope.program.model)
        self._nodes: dict[Value, fx.Node] = {}

    def write(self) -> dict[Value, fx.Node]:
        view, values = self._scope.view.nodes, self._scope.values
        replaced = [n for n in view if n.removed or (n.rewritten and not isinstance(n, Linear))]
        obsolete = dict.fromkeys(source for node in replaced for source in node.sources)
        self._nodes = {v.final: n for n, v in values.items() if n not in obsolete}
        # A merged node has no place of its own, and goes before the sum that it replaces.
        unplaced: list[Node] = []
        for node in view:
            if node.rewritten and not node.removed:
                unplaced.append(node)
            if node.sources:
                with self._graph.inserting_before(node.sources[-1]):
                    for waiting in unplaced:
                        self._nodes[waiting.outputs[0]] = self._build(waiting)
                unplaced = []
        for old in obsolete:
            if new := self._nodes.get(values[old].final):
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

    def _build(self, node: Node) -> fx.Node:
        x = self._nodes[node.inputs[0]]
        if isinstance(node, Linear) and node.no_output_change:
            return self._update_recurrent(node)
        if isinstance(node, Linear):
            return self._update_layer(node) if node.sources else self._convolution(node, x)
        if isinstance(node, Sum):
            for value, sign in zip(node.inputs[1:], node.signs[1:], strict=True):
                x = self._call(
                    aten.add.Tensor if sign > 0 else aten.sub.Tensor, x, self._nodes[value]
                )
            return x
        assert isinstance(node, Affine)
        state = node.state

        def stored(role: str, values: NDArray[Any]) -> fx.Node:
            return self._store(node, role, like(node.precision.round(values), self._typical))

        if state.statistics:
            parameters = map(stored, NORM_PARAMETERS, state.batch_norm_parameters())
            settings = False, 0.0, state.statistics.epsilon, True
            return self._call(aten.batch_norm.default, x, *parameters, *settings)
        if state.has(Part.SCALE) or not state.has(Part.SHIFT):
            x = self._call(aten.mul.Tensor, x, stored("scale", state.scale))
        return (
            self._call(aten.add.Tensor, x, stored("shift", state.shift))
            if state.has(Part.SHIFT)
            else x
        )

    def _update_layer(self, layer: Linear) -> fx.Node:
        (node,) = layer.sources
        given = layer_arguments(node)
        original = self._program.evaluate(given["weight"])
        weight, bias = like(layer.folded_weight(), original), like(layer.folded_bias(), original)
        if is_matmul(node):
            node.target, weight = aten.linear.default, weight.T.contiguous()
        # Letting go of the old parameters first frees their names.
        x, rest = node.args[0], node.args[3:]
        node.args = (x,)
        has_bias = given["bias"] is not None or layer.state.bias.any()
        stored = (
            self._store(layer, "weight", weight),
            self._store(layer, "bias", bias) if has_bias else None,
        )
        node.args = (x, *stored, *rest)
        return node

    def _update_recurrent(self, layer: Linear) -> fx.Node:
        (node,) = layer.sources
        parameters = list(arguments(node)["params"])
        folded = layer.folded_weight(), layer.folded_bias()
        for places, values in zip(input_parameters(arguments(node)), folded, strict=True):
            for at, part in zip(places, np.split(values, len(places) or 1), strict=False):
                tensor = like(part, self._program.evaluate(parameters[at]))
                parameters[at] = self._store(layer, f"input_{at}", tensor)
        node.update_arg(2, parameters)
        return node

    def _convolution(self, layer: Linear, x: fx.Node) -> fx.Node:
        geometry, first = layer.geometry, layer.before_merging
        assert geometry and first
        original = self._program.evaluate(arguments(first.sources[0])["weight"])
        padding = list(geometry.pads_before)
        if geometry.pads_before != geometry.pads_after:
            sides = zip(geometry.pads_before[::-1], geometry.pads_after[::-1], strict=True)
            x = self._call(aten.pad.default, x, [amount for pair in sides for amount in pair])
            padding = [0] * len(padding)
        return self._call(
            getattr(aten, f"conv{len(padding)}d").default,
            x,
            self._store(layer, "weight", like(layer.folded_weight(), original)),
            self._store(layer, "bias", like(layer.folded_bias(), original)),
            list(geometry.strides),
            padding,
            list(geometry.dilations),
            layer.weight.groups,
        )

    def _store(self, node: Node, role: str, tensor: Tensor) -> fx.Node:
        path = re.sub(r"[^\w.]", "_", node.name)
        return self._program.store(f"{path}.{role}", tensor)

    def _call(self, target: Any, *args: Any) -> fx.Node:
        return self._graph.call_function(target, args)

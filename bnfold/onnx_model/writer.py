"""Apply a folded view to the ONNX model, in place. What was not folded is not touched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from bnfold import protos
from bnfold.engine.affine import Affine
from bnfold.engine.carriers import Sum
from bnfold.engine.change import Array, Part, along
from bnfold.engine.graph import Node, Value
from bnfold.engine.linear import Linear
from bnfold.engine.precision import Precision
from bnfold.onnx_model.context import Scope
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.pruning import prune, used_names
from bnfold.onnx_model.read_layers import can_be_gemm


def write(model: OnnxModel, scopes: list[Scope]) -> None:
    used_before = used_names(model.proto.graph)
    additions = _Additions(model)
    # Inner graphs first: editing the outer one moves the nodes that hold them.
    for scope in reversed(scopes):
        _GraphWriter(scope, additions).write()
    prune(model.proto, used_before)


class _Additions:
    """Fresh names, and new initializers. These go into the main graph, which every body sees."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self._taken: set[str] = set()
        for graph in protos.graphs(model.proto.graph):
            self._taken |= protos.defined_names(graph) | {node.name for node in graph.node}

    def name(self, stem: str) -> str:
        name, number = f"{stem}_folded", 1
        while name in self._taken:
            number += 1
            name = f"{stem}_folded{number}"
        self._taken.add(name)
        return name

    def lazy(
        self,
        stem: str,
        shape: tuple[int, ...],
        precision: Precision,
        compute: Callable[[], NDArray[Any]],
    ) -> str:
        name, graph = self.name(stem), self._model.proto.graph
        elem_type = helper.np_dtype_to_tensor_dtype(precision.dtype)
        tensor = graph.initializer.add(name=name, data_type=elem_type, dims=shape)
        if len(shape) > 1:
            self._model.pending[name] = compute
        else:
            tensor.raw_data = compute().tobytes()
        if self._model.proto.ir_version < 4:
            graph.input.append(helper.make_tensor_value_info(name, elem_type, shape))
        return name

    def constant(self, stem: str, values: Array, precision: Precision) -> str:
        return self.lazy(stem, values.shape, precision, lambda: precision.round(values))


class _GraphWriter:
    def __init__(self, scope: Scope, additions: _Additions) -> None:
        self._scope = scope
        self._add = additions
        self._protos = list(scope.proto.node)
        self._fresh: dict[Value, str] = {}
        self._renamed: dict[str, str] = {}

    def write(self) -> None:
        for name, value in self._scope.values.items():
            if value.merged_into or (value.altered and not _is_gone(value)):
                self._renamed[name] = self._name(value)
        # What takes the place of each old node that does not simply stay.
        edits: dict[int, list[NodeProto]] = {}
        unplaced: list[NodeProto] = []
        for node in self._scope.view.nodes:
            if not node.removed and not node.rewritten:
                continue
            if node.removed or not self._edited_in_place(node):
                unplaced += [] if node.removed else self._build(node)
                edits |= {index: [] for index in node.sources}
                if node.sources:
                    edits[node.sources[-1]], unplaced = unplaced, []
            elif extra := self._bias_node(node):
                edits[node.sources[0]] = [self._protos[node.sources[0]], extra]
        self._apply(edits)

    def _apply(self, edits: dict[int, list[NodeProto]]) -> None:
        graph, renamed = self._scope.proto, self._renamed
        for index in sorted(edits, reverse=True):
            del graph.node[index]
            for node in reversed(edits[index]):
                graph.node.insert(index, node)
        for node in graph.node:
            for names in (node.input, node.output):
                if any(name in renamed for name in names):
                    names[:] = [renamed.get(name, name) for name in names]

    def _name(self, value: Value) -> str:
        value = value.final
        if value.altered and value not in self._fresh:
            self._fresh[value] = self._add.name(value.name)
        return self._fresh.get(value, value.name)

    def _edited_in_place(self, node: Node) -> bool:
        """Give a layer its new parameters, and leave the rest of its node as it is."""
        if not isinstance(node, Linear) or not node.sources:
            return False
        proto = self._protos[node.sources[0]]
        at = 0 if node.op == "MatMul" and node.axis == -2 else 1
        if node.is_scaled or (node.op == "Gemm" and _has_alpha(proto)):
            shape = self._scope.constants.header(proto.input[at]).shape
            proto.input[at] = self._add.lazy(
                proto.input[at], shape, node.precision, node.folded_weight
            )
        if node.op == "MatMul":
            self._set_matmul_bias(node, proto)
        elif node.no_output_change:
            self._set_recurrent_bias(node, proto)
        else:
            _drop_attributes(proto, "alpha", "beta")
            if node.state.bias.any() or len(proto.input) > 2:
                proto.input[2:] = [self._bias(node)]
        return True

    def _bias(self, layer: Linear) -> str:
        bias = layer.folded_bias()
        bias = along(layer.axis, bias) if layer.op == "MatMul" else bias
        return self._add.constant(f"{layer.name}.bias", bias, layer.precision)

    def _set_matmul_bias(self, layer: Linear, proto: NodeProto) -> None:
        if len(layer.sources) > 1:
            add, product = self._protos[layer.sources[1]], proto.output[0]
            self._renamed[product] = self._add.name(product)
            add.input[:] = [product, self._bias(layer)]
        elif layer.state.bias.any() and can_be_gemm(layer):
            proto.op_type = "Gemm"
            proto.input.append(self._bias(layer))

    def _set_recurrent_bias(self, layer: Linear, proto: NodeProto) -> None:
        """Its bias holds the input's half, which changes, and then the state's half."""
        constants = self._scope.constants
        proto.input.extend([""] * (4 - len(proto.input)))
        directions = 2 if protos.attributes(proto).get("direction") == b"bidirectional" else 1
        new = layer.folded_bias().reshape(directions, -1)
        old = constants[proto.input[3]][:, new.shape[1] :] if proto.input[3] else np.zeros_like(new)
        bias = np.concatenate([new, old], axis=1)
        proto.input[3] = self._add.constant(f"{layer.name}.bias", bias, layer.precision)

    def _bias_node(self, layer: Node) -> NodeProto | None:
        assert isinstance(layer, Linear)
        if not layer.added_nodes:
            return None
        proto = self._protos[layer.sources[0]]
        output, proto.output[0] = proto.output[0], self._add.name(f"{layer.name}.product")
        name = self._add.name(f"{layer.name}.add")
        return helper.make_node("Add", [proto.output[0], self._bias(layer)], [output], name)

    def _build(self, node: Node) -> list[NodeProto]:
        x, y = self._name(node.inputs[0]), self._name(node.outputs[0])
        if isinstance(node, Linear):
            return [self._convolution(node, x, y)]
        steps: list[tuple[str, list[str], dict[str, Any]]]
        if isinstance(node, Sum):
            operands = zip(node.inputs[1:], node.signs[1:], strict=True)
            steps = [("Add" if sign > 0 else "Sub", [self._name(v)], {}) for v, sign in operands]
        else:
            assert isinstance(node, Affine)
            steps = self._affine_steps(node)
        built = []
        for index, (op, others, settings) in enumerate(steps, start=1):
            output = y if index == len(steps) else self._add.name(y)
            name = self._node_name(node) if index == 1 else self._add.name(node.name)
            built.append(helper.make_node(op, [x, *others], [output], name, **settings))
            x = output
        return built

    def _node_name(self, node: Node) -> str:
        """A rewritten node keeps the name of the one it stands for, and a BN that of its BN."""
        old = [self._protos[index] for index in node.sources]
        old.sort(key=lambda proto: proto.op_type != "BatchNormalization")
        return old[0].name if old else self._add.name(node.name)

    def _affine_steps(self, node: Affine) -> list[tuple[str, list[str], dict[str, Any]]]:
        state = node.state

        def stored(role: str, values: Array) -> str:
            return self._add.constant(f"{node.name}.{role}", values, node.precision)

        if state.statistics:
            roles = "gamma", "beta", "mean", "variance"
            parameters = list(map(stored, roles, state.batch_norm_parameters()))
            settings = {"epsilon": state.statistics.epsilon}
            return [
                (
                    "BatchNormalization",
                    parameters,
                    settings | ({"is_test": 1} if self._scope.opset < 7 else {}),
                )
            ]
        parts = (Part.SCALE, "Mul", state.scale), (Part.SHIFT, "Add", state.shift)
        return [(op, [stored(part.value, a)], {}) for part, op, a in parts if state.has(part)] or [
            ("Identity", [], {})
        ]

    def _convolution(self, layer: Linear, x: str, y: str) -> NodeProto:
        geometry, weight = layer.geometry, layer.weight
        assert geometry
        kernel = self._add.lazy(
            f"{layer.name}.weight", weight.shape, layer.precision, layer.folded_weight
        )
        return helper.make_node(
            "Conv",
            [x, kernel, self._bias(layer)],
            [y],
            self._node_name(layer),
            kernel_shape=weight.shape[2:],
            strides=geometry.strides,
            dilations=geometry.dilations,
            pads=geometry.pads_before + geometry.pads_after,
            group=weight.groups,
        )


def _is_gone(value: Value) -> bool:
    return not value.producer or value.producer.removed


def _has_alpha(proto: NodeProto) -> bool:
    return protos.attributes(proto).get("alpha", 1.0) != 1.0


def _drop_attributes(proto: NodeProto, *names: str) -> None:
    for index in reversed(range(len(proto.attribute))):
        if proto.attribute[index].name in names:
            del proto.attribute[index]

"""Apply edits to an ONNX model, in place. What was not folded is not touched."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from bnfold import protos
from bnfold.engine.edits import Edit, Parameter, Rename, Replace, Reweigh, Step, TensorName
from bnfold.onnx_model.context import Scope
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.pruning import prune, remove_named, used_names
from bnfold.onnx_model.quantized import requantized


def write(model: OnnxModel, edited: list[tuple[Scope, list[Edit]]]) -> None:
    used_before = used_names(model.proto.graph)
    additions = _Additions(model)
    # Inner graphs first: editing the outer one moves the nodes that hold them.
    for scope, edits in reversed(edited):
        _GraphWriter(scope, additions).write(edits)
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

    def array(self, stem: str, values: NDArray[Any]) -> str:
        tensor = numpy_helper.from_array(values, self.name(stem))
        self._model.proto.graph.initializer.append(tensor)
        return tensor.name

    def constant(self, stem: str, values: Parameter) -> str:
        name, graph = self.name(stem), self._model.proto.graph
        elem_type = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = graph.initializer.add(name=name, data_type=elem_type, dims=values.shape)
        if len(values.shape) > 1:
            self._model.pending[name] = values.compute
        else:
            tensor.raw_data = values.compute().tobytes()
        if self._model.proto.ir_version < 4:
            graph.input.append(helper.make_tensor_value_info(name, elem_type, values.shape))
        return name


class _GraphWriter:
    def __init__(self, scope: Scope, additions: _Additions) -> None:
        self._scope, self._graph = scope, scope.proto
        self._constants, self._opset = scope.constants, scope.opset
        self._add = additions
        self._protos = list(scope.proto.node)
        self._fresh: dict[TensorName, str] = {}
        self._renamed: dict[str, str] = {}
        # What takes the place of each old node that does not simply stay.
        self._placed: dict[int, list[NodeProto]] = {}

    def write(self, edits: list[Edit]) -> None:
        for edit in edits:
            if isinstance(edit, Rename):
                self._renamed[edit.old] = self._name(edit.new)
            elif isinstance(edit, Reweigh):
                self._reweigh(edit, self._protos[edit.sources[0]])
            else:
                for index in edit.sources:
                    self._placed.setdefault(index, [])
                if isinstance(edit, Replace):
                    self._placed.setdefault(edit.place, []).extend(self._build(edit))
        for index in sorted(self._placed, reverse=True):
            del self._graph.node[index]
            for node in reversed(self._placed[index]):
                self._graph.node.insert(index, node)
        for names in (names for node in self._graph.node for names in (node.input, node.output)):
            if any(name in self._renamed for name in names):
                names[:] = [self._renamed.get(name, name) for name in names]

    def _name(self, tensor: TensorName) -> str:
        if tensor.version and tensor not in self._fresh:
            self._fresh[tensor] = self._add.name(tensor.name)
        return self._fresh.get(tensor, tensor.name)

    def _reweigh(self, layer: Reweigh, proto: NodeProto) -> None:
        at = 0 if proto.op_type == "MatMul" and proto.input[0] in self._constants else 1
        is_scaled, ahead = layer.is_scaled or protos.attributes(proto).get("alpha", 1.0) != 1.0, []
        if is_scaled and layer.grid and (old := self._scope.quantized(proto.input[at])):
            ahead = requantized(old, layer.grid, self._add.name, self._add.array)
            proto.input[at] = ahead[-1].output[0]
        elif is_scaled:
            weight = layer.weight._replace(shape=self._constants.header(proto.input[at]).shape)
            proto.input[at] = self._add.constant(proto.input[at], weight)
        if proto.op_type == "MatMul":
            self._set_matmul_bias(layer, proto, layer.bias.shape + (1,) * (1 - at))
        elif proto.op_type in ("LSTM", "GRU", "RNN"):
            self._set_recurrent_bias(layer, proto)
        else:
            remove_named(proto.attribute, {"alpha", "beta"})
            if layer.has_bias or len(proto.input) > 2:
                proto.input[2:] = [self._bias(layer)]
        if ahead:
            self._placed[layer.sources[0]] = ahead + self._placed.get(layer.sources[0], [proto])

    def _bias(self, layer: Reweigh, **changes: Any) -> str:
        return self._add.constant(f"{layer.name}.bias", layer.bias._replace(**changes))

    def _set_matmul_bias(self, layer: Reweigh, proto: NodeProto, shape: tuple[int, ...]) -> None:
        product = proto.output[0]
        if len(layer.sources) > 1:
            self._renamed[product] = self._add.name(product)
            self._protos[layer.sources[1]].input[:] = [product, self._bias(layer, shape=shape)]
        elif layer.bias_needs_a_node and not self._flatten_first(layer, proto):
            proto.output[0] = self._add.name(f"{layer.name}.product")
            name, bias = self._add.name(f"{layer.name}.add"), self._bias(layer, shape=shape)
            add = helper.make_node("Add", [proto.output[0], bias], [product], name)
            self._placed[layer.sources[0]] = [proto, add]
        elif layer.has_bias:
            proto.op_type = "Gemm"
            proto.input.append(self._bias(layer))

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        readers = defaultdict(list)
        for index, node in enumerate(self._protos):
            for name in protos.reads(node):
                readers[name].append(index)
        return readers

    def _flatten_first(self, layer: Reweigh, proto: NodeProto) -> bool:
        """Flatten a product's input in place of its result, so that it can be a Gemm.

        A separate Add of the bias is slow once it is quantized.
        """
        x, product, width = proto.input[0], proto.output[0], layer.bias.shape[0]
        readers = {index: self._protos[index] for index in self._readers[product]}
        sizers = {i: n for i, n in readers.items() if n.op_type == "Shape" and not n.attribute}
        others = [(index, node) for index, node in readers.items() if index not in sizers]
        rank = len(self._scope.value(product).shape or ())
        if (
            len(others) != 1
            or x in self._constants
            or self._opset < 15
            or self._scope.value(product).fixed
        ):
            return False
        ((at, flat),) = others
        rows = self._scope.value(flat.output[0]).shape or ()
        if flat.op_type not in ("Flatten", "Reshape") or rows[1:] != (width,) or rank < 3:
            return False
        flatten = helper.make_node("Flatten", [x], [self._add.name(x)], flat.name, axis=-1)
        proto.input[0], proto.output[0] = flatten.output[0], flat.output[0]
        self._placed |= {layer.sources[0]: [flatten, proto], at: []}
        for index, sizer in sizers.items():
            front = helper.make_node(
                "Shape", [x], [self._add.name(x)], self._add.name(sizer.name), end=-1
            )
            last = self._add.array(f"{layer.name}.width", np.array([width], np.int64))
            whole = helper.make_node(
                "Concat", [front.output[0], last], sizer.output, sizer.name, axis=0
            )
            self._placed[index] = [front, whole]
        return True

    def _set_recurrent_bias(self, layer: Reweigh, proto: NodeProto) -> None:
        """Its bias holds the input's half, which changes, and then the state's half."""
        proto.input.extend([""] * (4 - len(proto.input)))
        directions = 2 if protos.attributes(proto).get("direction") == b"bidirectional" else 1
        new, old = layer.bias.compute().reshape(directions, -1), proto.input[3]
        rest = self._constants[old][:, new.shape[1] :] if old else np.zeros_like(new)
        bias = np.concatenate([new, rest], axis=1)
        proto.input[3] = self._bias(layer, shape=bias.shape, compute=lambda: bias)

    def _build(self, edit: Replace) -> list[NodeProto]:
        x, y = self._name(edit.x), self._name(edit.y)
        # The first node keeps the name of the one it stands for, and a BN that of its BN.
        old = [self._protos[index] for index in edit.sources]
        names = [p.name for p in sorted(old, key=lambda p: p.op_type != "BatchNormalization")]
        built: list[NodeProto] = []
        for step in edit.steps:
            operands = [
                self._name(operand)
                if isinstance(operand, TensorName)
                else self._add.constant(f"{edit.name}.{operand.role}", operand)
                for operand in step.operands
            ]
            output = y if step is edit.steps[-1] else self._add.name(y)
            name = names[0] if names and not built else self._add.name(edit.name)
            op = "BatchNormalization" if step.op == "BatchNorm" else step.op
            built.append(
                helper.make_node(op, [x, *operands], [output], name, **self._settings(step))
            )
            x = output
        return built

    def _settings(self, step: Step) -> dict[str, Any]:
        if step.op == "BatchNorm":
            return {"epsilon": step.epsilon} | ({"is_test": 1} if self._opset < 7 else {})
        if not (geometry := step.geometry):
            return {}
        weight: Any = step.operands[0]
        return {
            "kernel_shape": weight.shape[2:],
            "strides": geometry.strides,
            "dilations": geometry.dilations,
            "pads": geometry.pads_before + geometry.pads_after,
            "group": step.groups,
        }

"""Apply edits to an ONNX model, in place. What was not folded is not touched."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bnfold.engine.edits import Edit, NewNode, Parameter, Rename, Replace, Reweigh, TensorName
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.analysis.quantized import requantized
from bnfold.onnx_model.building import list_as_input, replace_nodes
from bnfold.onnx_model.fold.context import WITHOUT_BIAS, Scope
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names
from bnfold.onnx_model.passes.spelling import portable_slope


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
        self._model, self._fresh = model, FreshNames(model.proto)

    def name(self, stem: str) -> str:
        return self._fresh(f"{stem}_folded")

    def array(self, stem: str, values: NDArray[Any]) -> str:
        return self._listed(numpy_helper.from_array(values, self.name(stem)))

    def constant(self, stem: str, values: Parameter) -> str:
        elem_type = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = TensorProto(name=self.name(stem), data_type=elem_type, dims=values.shape)
        if len(values.shape) > 1:
            self._model.pending[tensor.name] = values.compute
        else:
            tensor.raw_data = values.compute().tobytes()
        return self._listed(tensor)

    def _listed(self, tensor: TensorProto) -> str:
        self._model.proto.graph.initializer.append(tensor)
        list_as_input(self._model.proto, tensor)
        return tensor.name


class _GraphWriter:
    def __init__(self, scope: Scope, additions: _Additions) -> None:
        self._scope, self._graph = scope, scope.proto
        self._constants, self._opset = scope.constants, scope.opset
        self._add = additions
        self._protos = scope.use_def.nodes
        self._positions_of = scope.use_def.reader_positions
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
        replace_nodes(self._graph, self._placed)
        protos.rename(self._graph.node, self._renamed, writes=True)

    def _name(self, tensor: TensorName) -> str:
        if tensor.version and tensor not in self._fresh:
            self._fresh[tensor] = self._add.name(tensor.name)
        return self._fresh.get(tensor, tensor.name)

    def _reweigh(self, layer: Reweigh, proto: NodeProto) -> None:
        op = proto.op_type
        ahead = []
        at = 0 if op in (*WITHOUT_BIAS, "Gather") and proto.input[0] in self._constants else 1
        is_new = layer.has_new_weight or protos.attributes(proto).get("alpha", 1.0) != 1.0
        if is_new and layer.quantization and (old := self._scope.quantized(proto.input[at])):
            ahead = requantized(old, layer.quantization, self._add.name, self._add.array)
            proto.input[at] = ahead[-1].output[0]
        elif is_new:
            weight = layer.weight._replace(shape=self._constants.header(proto.input[at]).shape)
            proto.input[at] = self._add.constant(proto.input[at], weight)
        if op in WITHOUT_BIAS:
            self._set_separate_bias(layer, proto)
        elif op in ("LSTM", "GRU", "RNN"):
            self._set_recurrent_bias(layer, proto)
        else:
            protos.remove_named(proto.attribute, {"alpha", "beta"})
            at = 3 if op == "DeformConv" else 2
            if layer.has_bias or any(proto.input[at : at + 1]):
                proto.input.extend([""] * (at + 1 - len(proto.input)))
                proto.input[at] = self._bias(layer)
        if ahead:
            self._placed[layer.sources[0]] = ahead + self._placed.get(layer.sources[0], [proto])

    def _bias(self, layer: Reweigh, **changes: Any) -> str:
        return self._add.constant(f"{layer.name}.bias", layer.bias._replace(**changes))

    def _set_separate_bias(self, layer: Reweigh, proto: NodeProto) -> None:
        product, shape = proto.output[0], layer.bias.shape + (1,) * (-1 - layer.axis)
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

    def _flatten_first(self, layer: Reweigh, proto: NodeProto) -> bool:
        """Flatten a product's input in place of its result, so that it can be a Gemm.

        A separate Add of the bias is slow once it is quantized.
        """
        x, product = proto.input[0], proto.output[0]
        width = layer.bias.shape[0]
        readers = {index: self._protos[index] for index in self._positions_of(product)}
        sizers = {i: n for i, n in readers.items() if n.op_type == "Shape" and not n.attribute}
        others = [(index, node) for index, node in readers.items() if index not in sizers]
        if len(others) != 1 or (proto.op_type, layer.axis) != ("MatMul", -1) or self._opset < 15:
            return False
        ((at, flat),) = others
        if not self._only_flattens(flat, product, width):
            return False
        flatten = helper.make_node("Flatten", [x], [self._add.name(x)], flat.name, axis=-1)
        proto.input[0], proto.output[0] = flatten.output[0], flat.output[0]
        self._placed |= {layer.sources[0]: [flatten, proto], at: []}
        # The product's shape is that of its input, apart from the last size. A Shape with an `end`
        # would do too, but OpenCV 4 cannot load that.
        growth = np.zeros(len(self._scope.value(product).shape or ()), np.int64)
        growth[-1] = width - math.prod(layer.weight.shape) // width
        for index, sizer in sizers.items():
            sizes, more = self._add.name(x), self._add.array(f"{layer.name}.growth", growth)
            self._placed[index] = [
                helper.make_node("Shape", [x], [sizes], self._add.name(sizer.name)),
                helper.make_node("Add", [sizes, more], sizer.output, sizer.name),
            ]
        return True

    def _only_flattens(self, reader: NodeProto, product: str, width: int) -> bool:
        value = self._scope.value(product)
        if value.fixed or any(other.locked for other in value.final.readers):
            return False
        rows = self._scope.value(reader.output[0]).shape or ()
        is_flattening = reader.op_type in ("Flatten", "Reshape") and rows[1:] == (width,)
        return is_flattening and len(value.shape or ()) >= 3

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
        if edit.nodes[0].op == "Moved":
            return self._moved(edit.nodes[0], x, y)
        if edit.nodes[0].op == "Split":
            return [self._split(edit.nodes[0], x, self._add.name(edit.name))]
        # The first node keeps the name of the one it stands for, and a BN that of its BN.
        old = [self._protos[index] for index in edit.sources]
        names = [p.name for p in sorted(old, key=lambda p: p.op_type != "BatchNormalization")]
        built: list[NodeProto] = []
        operators = [spelled for new in edit.nodes for spelled in self._spelled(new)]
        for op, given, settings in operators:
            operands = [
                self._name(operand)
                if isinstance(operand, TensorName)
                else self._add.constant(f"{edit.name}.{operand.role}", operand)
                for operand in given
            ]
            output = y if len(built) == len(operators) - 1 else self._add.name(y)
            name = names[0] if names and not built else self._add.name(edit.name)
            built.append(helper.make_node(op, [x, *operands], [output], name, **settings))
            x = output
        return built

    def _split(self, new: NewNode, x: str, name: str) -> NodeProto:
        results, sizes = [self._name(y) for y, _ in new.pieces], [size for _, size in new.pieces]
        if self._opset < 13:
            return helper.make_node("Split", [x], results, name, axis=new.axis, split=sizes)
        listed = self._add.array(f"{name}.sizes", np.array(sizes, np.int64))
        return helper.make_node("Split", [x, listed], results, name, axis=new.axis)

    def _moved(self, new: NewNode, x: str, y: str) -> list[NodeProto]:
        node = copy.deepcopy(self._protos[new.template])
        rank = len(self._scope.value(node.input[0]).shape or ())
        node.input[0], node.output[0] = x, y
        if not any(node.input[3:]):
            return [node]
        # A Resize's sizes include the channels.
        sizes = node.input[3]
        axes = np.array(protos.attributes(node).get("axes", range(rank))) % rank
        kept, channels = (axes != 1).astype(np.int64), np.where(axes == 1, new.channels, 0)
        if sizes in self._constants:
            node.input[3] = self._add.array(sizes, self._constants[sizes] * kept + channels)
            return [node]
        others, node.input[3] = self._add.name(sizes), self._add.name(sizes)
        return [
            helper.make_node("Mul", [sizes, self._add.array(sizes, kept)], [others]),
            helper.make_node("Add", [others, self._add.array(sizes, channels)], [node.input[3]]),
            node,
        ]

    def _spelled(self, new: NewNode) -> list[tuple[str, Sequence[Any], dict[str, Any]]]:
        """The operators that make up a node, each with its further operands and its attributes."""
        settings: dict[str, Any] = {}
        operands: Any = new.operands
        if new.op == "BatchNorm":
            settings["epsilon"] = new.epsilon
            if self._opset < 7:
                settings["is_test"] = 1
            return [("BatchNormalization", operands, settings)]
        if new.op == "Dense" and new.rank == 2 and len(operands) == 2:
            return [("Gemm", operands, {"transB": 1})]
        if new.op == "Dense":
            weight, *bias = operands
            turned = weight._replace(
                shape=weight.shape[::-1], compute=lambda: weight.compute().T.copy()
            )
            return [("MatMul", [turned], {}), *(("Add", [b], {}) for b in bias)]
        if new.op == "Subsample" and new.geometry:
            # Unlike a Slice, it stays in onnxruntime's blocked layout.
            strides = new.geometry.strides
            return [("MaxPool", (), {"kernel_shape": [1] * len(strides), "strides": strides})]
        if new.op == "Concat":
            settings = {"axis": new.axis}
        elif new.op == "HardSigmoid":
            settings = {"alpha": portable_slope(new.slope), "beta": 0.5}
        elif geometry := new.geometry:
            settings = {
                "kernel_shape": operands[0].shape[2:],
                "strides": geometry.strides,
                "dilations": geometry.dilations,
                "pads": geometry.pads_before + geometry.pads_after,
                "group": new.groups,
            }
        return [(new.op, operands, settings)]

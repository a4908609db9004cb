"""Which tensors of a graph are known before it runs, and their values on demand."""

from __future__ import annotations

import copy
import math
from collections import ChainMap
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from bnfold.errors import InputError, first_line
from bnfold.onnx_model import protos
from bnfold.onnx_model.model import OnnxModel

# All the steps towards one constant may make this many values, and some for each stored one that
# they read: standardizing a large weight takes several copies of it.
MAX_COMPUTED_VALUES = 2**26
_VALUES_PER_STORED = 16
_SMALL = 2**12

# Quantization operators are missing on purpose: evaluating them would undo the quantization.
_EVALUATED = {
    "Abs", "Add", "Cast", "CastLike", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape",
    "Div", "Equal", "Exp", "Expand", "Flatten", "Floor", "Gather", "Gemm", "Greater", "Identity",
    "Less", "Log", "MatMul", "Max", "Min", "Mul", "Neg", "Not", "Pad", "Pow", "Range",
    "Reciprocal", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "ReduceSumSquare", "Relu", "Reshape", "Shape", "Sigmoid", "Sign", "Size", "Slice",
    "Softmax", "Softplus", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tanh", "Tile", "Transpose",
    "Unsqueeze", "Where",
}  # fmt: skip
# Why a tensor is no constant, and the operator at fault.
NotConstant = tuple[Literal["run_time", "overridable", "quantized", "not_evaluated"], str]


@dataclass(frozen=True)
class Header:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Constants:
    """The constants in sight of one graph: its own, and those of the graphs around it."""

    def __init__(self, model: OnnxModel, graph: GraphProto, outer: Constants | None = None) -> None:
        self._model = model
        self._sources: ChainMap[str, TensorProto | NodeProto | None]
        self._sources = outer._sources.new_child() if outer else ChainMap()
        self._small: ChainMap[str, NDArray[Any]] = ChainMap()
        self._obstacles: ChainMap[str, NotConstant]
        self._obstacles = outer._obstacles.new_child() if outer else ChainMap()
        inputs = {value.name for value in graph.input}
        self._sources.update(dict.fromkeys(inputs))
        for tensor in graph.initializer:
            if tensor.name in inputs and model.proto.ir_version >= 4:
                self._obstacles[tensor.name] = ("overridable", "")
            else:
                self._sources[tensor.name] = tensor
        for node in graph.node:
            self._classify(node)

    def __contains__(self, name: str) -> bool:
        return self._sources.get(name) is not None

    def obstacle(self, name: str) -> NotConstant:
        return self._obstacles.get(name, ("run_time", ""))

    def header(self, name: str) -> Header:
        source = self._sources[name]
        if isinstance(source, TensorProto):
            return Header(helper.tensor_dtype_to_np_dtype(source.data_type), tuple(source.dims))
        array = self[name]
        return Header(array.dtype, array.shape)

    def is_stored(self, name: str) -> bool:
        return isinstance(self._sources.get(name), TensorProto)

    def __getitem__(self, name: str) -> NDArray[Any]:
        known: ChainMap[str, NDArray[Any]] = self._small.new_child()
        pending, room = [name], MAX_COMPUTED_VALUES
        while pending:
            wanted = pending.pop()
            if wanted in known:
                continue
            source = self._sources[wanted]
            assert source is not None
            if isinstance(source, TensorProto):
                known[wanted] = self._model.array(source)
                room += _VALUES_PER_STORED * known[wanted].size
            elif missing := [n for n in source.input if n and n not in known]:
                pending += [wanted, *missing]
            else:
                results = self._evaluate(source, {n: known[n] for n in source.input if n}, room)
                room -= sum(array.size for array in results.values())
                known.update(results)
        self._small.update({key: a for key, a in known.maps[0].items() if a.size <= _SMALL})
        return known[name]

    def _classify(self, node: NodeProto) -> None:
        op, operands = protos.op_of(node), [name for name in node.input if name]
        source: TensorProto | NodeProto | None = None
        if op == "Constant" and len(node.attribute) == 1:
            (item,) = node.attribute
            if item.name != "sparse_value":
                source = item.t if item.name == "value" else node
        elif op in _EVALUATED and operands and all(name in self for name in operands):
            # The node is copied, because the writer may rename or drop the original.
            is_alias = op == "Identity" and self.is_stored(operands[0])
            source = self._sources[operands[0]] if is_alias else copy.deepcopy(node)
        elif op == "QuantizeLinear" or (op == "DequantizeLinear" and node.input[0] in self):
            self._obstacles.update(dict.fromkeys(node.output, ("quantized", op)))
        elif operands and all(name in self or name in self._obstacles for name in operands):
            inherited = next((self._obstacles[n] for n in operands if n not in self), None)
            obstacle = inherited or ("not_evaluated", op)
            self._obstacles.update(dict.fromkeys(node.output, obstacle))
        self._sources.update(dict.fromkeys(node.output, source))

    def _evaluate(
        self, node: NodeProto, operands: dict[str, NDArray[Any]], room: int
    ) -> dict[str, NDArray[Any]]:
        # Slow to import, and most models never need it.
        from onnx.reference import ReferenceEvaluator

        opset = protos.opset_of(self._model.proto)
        try:
            if (size := _result_size(node, operands, opset)) > room:
                raise InputError(f"{size:,} values are over the limit, which leaves {room:,}")
            ins, outs = ([ValueInfoProto(name=n) for n in end] for end in (operands, node.output))
            graph = helper.make_graph([node], "constant", ins, outs)
            graph.node[0].domain = ""
            results = _by_own_rule(node, operands, opset)
            results = results or ReferenceEvaluator(graph, opsets={"": opset}).run(None, operands)
        except Exception as error:
            raise InputError(
                f"the constant {node.output[0]} ({node.op_type}) cannot be computed: "
                f"{first_line(error)}"
            ) from error
        return {name: np.asarray(a) for name, a in zip(node.output, results, strict=True)}


def _by_own_rule(node: NodeProto, operands: dict[str, NDArray[Any]], opset: int) -> Any:
    """onnx's evaluator reads every Softmax by the newest opset, and slices as Python does."""
    x, *rest = (operands.get(name) for name in node.input or [""])
    if x is not None and node.op_type == "Softmax" and opset < 13:
        rows = x.reshape(math.prod(x.shape[: protos.attributes(node).get("axis", 1)]), -1)
        powers = np.exp(rows - rows.max(1, keepdims=True))
        return [(powers / powers.sum(1, keepdims=True)).reshape(x.shape)]
    if x is not None and node.op_type == "Slice" and len(rest) == 4 and rest[3] is not None:
        starts, ends, axes, steps = (None if a is None else a.tolist() for a in rest)
        for axis, start, end, step in zip(axes or range(x.ndim), starts, ends, steps, strict=False):  # type: ignore[arg-type]
            cut = protos.slice_of(start, end, step, x.shape[axis]) or slice(start, None, step)
            x = x.take(range(x.shape[axis])[cut], axis)
        return [x]
    return None


def _result_size(node: NodeProto, operands: dict[str, NDArray[Any]], opset: int) -> int:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in operands.items()
    }
    data = {name: numpy_helper.from_array(a, name) for name, a in operands.items() if a.size <= 64}
    schema, node = onnx.defs.get_schema(node.op_type, opset), copy.deepcopy(node)
    node.domain = ""
    results = onnx.shape_inference.infer_node_outputs(
        schema, node, types, data, opset_imports=[helper.make_opsetid("", opset)]
    )
    return sum(math.prod(d.dim_value for d in t.tensor_type.shape.dim) for t in results.values())

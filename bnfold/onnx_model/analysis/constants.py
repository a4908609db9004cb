"""Which tensors of a graph are known before it runs, and their values on demand."""

from __future__ import annotations

import copy
import math
from collections import ChainMap
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.evaluation import evaluate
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
    "Unsqueeze", "Where", "InstanceNormalization", "LayerNormalization", "LpNormalization",
}  # fmt: skip
# Why a tensor is no constant, and the operator at fault.
NotConstant = tuple[Literal["run_time", "overridable", "quantized", "not_evaluated"], str]


@dataclass(frozen=True)
class Header:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def byte_count(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class Constants:
    """The constants in sight of one graph: its own, and those of the graphs around it."""

    def __init__(self, model: OnnxModel, graph: GraphProto, outer: Constants | None = None) -> None:
        self._model = model
        self._sources: ChainMap[str, TensorProto | NodeProto | None]
        self._sources = outer._sources.new_child() if outer else ChainMap()
        self._small: ChainMap[str, NDArray[Any]] = ChainMap()
        self._obstacles: ChainMap[str, NotConstant]
        self._obstacles = outer._obstacles.new_child() if outer else ChainMap()
        self._reshaped = {x for n in graph.node if n.op_type == "Reshape" for x in n.input[:1]}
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
        pending = [name]
        room = MAX_COMPUTED_VALUES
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
                operands = {n: known[n] for n in source.input if n}
                results = evaluate(source, operands, protos.opset_of(self._model.proto), room)
                room -= sum(array.size for array in results.values())
                known.update(results)
        self._small.update({key: a for key, a in known.maps[0].items() if a.size <= _SMALL})
        return known[name]

    def _is_evaluated(self, node: NodeProto) -> bool:
        """A BN and a Reshape are how timm standardizes a weight. Any other BN is a layer."""
        op = protos.op_of(node)
        return op in _EVALUATED or (
            op == "BatchNormalization" and bool(self._reshaped & {*node.output})
        )

    def _classify(self, node: NodeProto) -> None:
        op = protos.op_of(node)
        operands = [name for name in node.input if name]
        source: TensorProto | NodeProto | None = None
        if op == "Constant" and len(node.attribute) == 1:
            (item,) = node.attribute
            if item.name != "sparse_value":
                source = item.t if item.name == "value" else node
        elif self._is_evaluated(node) and operands and all(name in self for name in operands):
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

"""One ONNX node with all that is known about its operands, as the reading rules see it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper

from bnfold.engine.ir.change import Array, Shape
from bnfold.engine.ir.graph import Graph, NoRule, Value
from bnfold.engine.ir.precision import PRECISIONS, Precision
from bnfold.engine.ops.operators import Head
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.quantized import Quantized, find_quantized
from bnfold.onnx_model.analysis.shapes import TensorType
from bnfold.onnx_model.analysis.use_def import UseDef

# Layers whose bias is an Add of its own. The Mul is the gamma of a decomposed LayerNorm.
WITHOUT_BIAS = ("MatMul", "Einsum", "Mul")


@dataclass
class Scope:
    """One graph of the model, and its view."""

    proto: GraphProto
    constants: Constants
    types: dict[str, TensorType]
    opset: int
    view: Graph = field(default_factory=Graph)
    _quantized: dict[str, Quantized | None] = field(default_factory=dict)
    _variables: dict[str, Value | None] = field(default_factory=dict)

    @cached_property
    def use_def(self) -> UseDef:
        return UseDef(self.proto)

    def quantized(self, name: str) -> Quantized | None:
        if name not in self._quantized and name not in self.constants:
            self._quantized[name] = find_quantized(name, self.use_def.producers, self.constants)
        return self._quantized.get(name)

    def is_read_once(self, name: str) -> bool:
        """It is this graph's own, so that no other graph can read it, and one operand alone."""
        return self.owns(name) and len(self.use_def.readers(name)) == 1

    def owns(self, name: str) -> bool:
        return name in self._own_names

    def element_type(self, name: str) -> int:
        return self.types.get(name, TensorType()).elem_type

    @cached_property
    def _own_names(self) -> set[str]:
        return protos.defined_names(self.proto)

    def variable(self, name: str) -> Value | None:
        """None for a constant, or an operand that is left out."""
        if name not in self._variables:
            self._variables[name] = None if not name or name in self.constants else self.value(name)
        return self._variables[name]

    def value(self, name: str) -> Value:
        return self.view.value(name, self.types.get(name, TensorType()).shape)


@dataclass
class Op:
    proto: NodeProto
    scope: Scope

    @cached_property
    def name(self) -> str:
        return self.proto.name or next(filter(None, self.proto.output), self.proto.op_type)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return protos.attributes(self.proto)

    @property
    def x(self) -> Value:
        return self.input(0)

    @property
    def y(self) -> Value:
        return self.scope.value(self.proto.output[0])

    @property
    def outputs(self) -> list[Value]:
        return [self.scope.value(name) for name in self.proto.output if name]

    @property
    def head(self) -> Head:
        """The first arguments of a node that carries its first input to its only output."""
        if len(self.outputs) > 1:
            raise NoRule("second_output")
        return self.name, self.proto.op_type, [self.x], [self.y]

    @property
    def rank(self) -> int:
        if self.x.shape is None:
            raise NoRule("unknown", "input's rank")
        return len(self.x.shape)

    def from_end(self, axis: int) -> int:
        return axis if axis < 0 else axis - self.rank

    def shape_of(self, index: int) -> Shape | None:
        name = self.proto.input[index]
        if name in self.scope.constants:
            return self.scope.constants.header(name).shape
        return self.scope.value(name).shape

    def has(self, index: int) -> bool:
        return index < len(self.proto.input) and bool(self.proto.input[index])

    def is_constant(self, index: int) -> bool:
        return self.has(index) and self.proto.input[index] in self.scope.constants

    def input(self, index: int) -> Value:
        if not (value := self.has(index) and self.scope.variable(self.proto.input[index])):
            raise NoRule("unsupported", "constant")
        return value

    @property
    def inputs(self) -> list[Value]:
        """For a node none of whose operands may be constant."""
        values = list(filter(None, map(self.scope.variable, self.proto.input)))
        if len(values) < len(self.proto.input):
            raise NoRule("unsupported", "constant")
        return values

    def constant_name(self, index: int, role: str) -> str:
        if not self.has(index):
            raise NoRule("missing", role)
        name = self.proto.input[index]
        if name not in self.scope.constants:
            kind, op = self.scope.constants.obstacle(name)
            raise NoRule(kind, role, op)
        return name

    def floats(self, index: int, role: str) -> Array:
        return self.scope.constants[self.constant_name(index, role)].astype(np.float64)

    def bias(self, index: int) -> Array:
        """One that is quantized is written back as floats, which can hold any shift."""
        quantized = self.scope.quantized(self.proto.input[index])
        return quantized.quantization.values() if quantized else self.floats(index, "bias")

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        if self.has(index):
            return self.scope.constants[self.constant_name(index, name)].reshape(-1).tolist()
        return self.attributes.get(name, default)

    def _type_of_result(self) -> int:
        """Where that is its input's."""
        return 0 if self.proto.op_type == "Cast" else self.scope.element_type(self.proto.output[0])

    def precision_of(self, index: int) -> Precision:
        name, constants = self.proto.input[index], self.scope.constants
        if name in constants:
            dtype = constants.header(name).dtype
        elif quantized := self.scope.quantized(name):
            dtype = quantized.float_type
        elif elem_type := self.scope.element_type(name) or self._type_of_result():
            dtype = helper.tensor_dtype_to_np_dtype(elem_type)
        else:
            raise NoRule("unknown", "input's type")
        if dtype.name not in PRECISIONS:
            raise NoRule("unsupported", f"type, {dtype},")
        return PRECISIONS[dtype.name]

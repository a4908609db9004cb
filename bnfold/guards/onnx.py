"""Make a file fail where a condition of its trace does not hold.

onnxruntime raises for an index that is out of range, and quotes the node's name, which is the
message. OpenVINO does not, so the outputs also become NaN, or the lowest integer.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from bnfold.arrays import is_float
from bnfold.errors import GUARD_PREFIX, POISON_PREFIX, InputError
from bnfold.guards.assumptions import Assumption
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.report.messages import Refuse

_OLDEST_OPSET = 11
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow"}
# Each as the operator that the oldest opset has, and whether that is negated.
_COMPARISONS = {
    ast.Eq: ("Equal", False),
    ast.NotEq: ("Equal", True),
    ast.Lt: ("Less", False),
    ast.GtE: ("Less", True),
    ast.Gt: ("Greater", False),
    ast.LtE: ("Greater", True),
}
_FUNCTIONS = {"floor": "Floor", "ceil": "Ceil", "round": "Round", "abs": "Abs", "sqrt": "Sqrt"}


def with_guards(model: ModelProto, guards: Sequence[Assumption], *, is_channels_last: bool) -> None:
    """In place. With `is_channels_last`, the file's first input is NHWC and the traced one NCHW."""
    if protos.opset_of(model) < _OLDEST_OPSET:
        raise InputError(Refuse.GUARD_OPSET(opset=_OLDEST_OPSET, guard=guards[0]))
    graph, build = model.graph, _Builder(model, is_channels_last)
    protos.remove_named(graph.output, {guard.output for guard in guards if guard.output})
    conditions, zeros = [], []
    for index, guard in enumerate(guards):
        if guard.output:
            holds = guard.output
        else:
            try:
                holds = build.expression(ast.parse(str(guard.expression), mode="eval").body)
            except _NoTranslation:
                raise InputError(Refuse.NO_GUARD(guard=guard)) from None
        position = build.node("Cast", build.node("Not", holds), to=TensorProto.INT64)
        name = f"{GUARD_PREFIX} {index + 1}: this model holds only for {guard.words}"
        zeros.append(build.node("Gather", build.constant([0], np.float32), position, name=name))
        conditions.append(holds)
    zero, holds = build.joined("Add", zeros), build.joined("And", conditions)
    poison = build.unless_broken(holds, zero, build.constant(np.nan, np.float32))
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            build.spoil(output, holds, poison)


class _NoTranslation(Exception):
    pass


class _Builder:
    """Sizes are computed as doubles, which hold them exactly and need one kind of division."""

    def __init__(self, model: ModelProto, is_channels_last: bool) -> None:
        self._graph, self._fresh = model.graph, FreshNames(model)
        self._is_channels_last = is_channels_last

    def node(self, op: str, *operands: str, **attributes: Any) -> str:
        result = self._fresh("guard")
        self._graph.node.append(helper.make_node(op, operands, [result], **attributes))
        return result

    def constant(self, values: Any, dtype: Any = np.float64) -> str:
        tensor = numpy_helper.from_array(np.array(values, dtype), self._fresh("guard"))
        self._graph.initializer.append(tensor)
        return tensor.name

    def joined(self, op: str, operands: list[str]) -> str:
        return reduce(lambda a, b: self.node(op, a, b), operands)

    def unless_broken(self, holds: str, usual: str, spoiled: str) -> str:
        return self.node("Where", holds, usual, spoiled, name=self._fresh(POISON_PREFIX))

    def spoil(self, output: ValueInfoProto, holds: str, poison: str) -> None:
        """`poison` is zero where all guards hold, and else NaN. A node writes every output."""
        elem_type = output.type.tensor_type.elem_type
        plain = self._fresh(f"{output.name}_unguarded")
        protos.rename(self._graph.node, {output.name: plain}, writes=True)
        if is_float(helper.tensor_dtype_to_np_dtype(elem_type)):
            self.node("Add", plain, self.node("Cast", poison, to=elem_type))
        else:
            wide, zero = (self.node("Cast", x, to=TensorProto.INT64) for x in (plain, poison))
            lowest = self.constant(np.iinfo(np.int32).min, np.int64)
            chosen = self.unless_broken(holds, self.node("Add", wide, zero), lowest)
            self.node("Cast", chosen, to=elem_type)
        self._graph.node[-1].output[0] = output.name

    def expression(self, tree: ast.expr) -> str:
        match tree:
            case ast.Constant(value=int() | float() as value):
                return self.constant(value)
            case ast.Subscript(ast.Subscript(ast.Name("shapes"), index), axis):
                return self._size(ast.literal_eval(index), ast.literal_eval(axis))
            case ast.UnaryOp(ast.USub() | ast.Not() as op, operand):
                return self.node(
                    "Not" if isinstance(op, ast.Not) else "Neg", self.expression(operand)
                )
            case ast.BoolOp(op, operands):
                name = "And" if isinstance(op, ast.And) else "Or"
                return self.joined(name, list(map(self.expression, operands)))
            case ast.BinOp(left, op, right):
                return self._arithmetic(op, self.expression(left), self.expression(right))
            case ast.Compare(left, ops, others):
                sides = list(map(self.expression, [left, *others]))
                return self.joined("And", list(map(self._comparison, ops, sides, sides[1:])))
            case ast.Call(function, operands, []):
                name = (
                    ast.unparse(function).rpartition(".")[2].removeprefix("_").removeprefix("sym_")
                )
                return self._call(name, list(map(self.expression, operands)))
        raise _NoTranslation

    def _size(self, index: int, axis: int) -> str:
        if index == 0 and self._is_channels_last:
            axis = (0, 3, 1, 2)[axis]
        shape = self.node("Shape", self._graph.input[index].name)
        size = self.node("Gather", shape, self.constant(axis, np.int64))
        return self.node("Cast", size, to=TensorProto.DOUBLE)

    def _arithmetic(self, op: ast.operator, a: str, b: str) -> str:
        if type(op) in _OPERATORS:
            return self.node(_OPERATORS[type(op)], a, b)
        quotient = self._call("floor", [self.node("Div", a, b)])
        if isinstance(op, ast.FloorDiv):
            return quotient
        if isinstance(op, ast.Mod):
            return self.node("Sub", a, self.node("Mul", quotient, b))
        raise _NoTranslation

    def _comparison(self, op: ast.cmpop, a: str, b: str) -> str:
        if type(op) not in _COMPARISONS:
            raise _NoTranslation
        name, is_negated = _COMPARISONS[type(op)]
        result = self.node(name, a, b)
        return self.node("Not", result) if is_negated else result

    def _call(self, name: str, operands: list[str]) -> str:
        if name in ("max", "min"):
            return self.node(name.capitalize(), *operands)
        if name == "float":
            return operands[0]
        if name in ("int", "trunc"):
            whole = self.node("Cast", operands[0], to=TensorProto.INT64)
            return self.node("Cast", whole, to=TensorProto.DOUBLE)
        if name in _FUNCTIONS and len(operands) == 1:
            return self.node(_FUNCTIONS[name], operands[0])
        raise _NoTranslation

"""Make a file fail where a condition of its trace does not hold.

onnxruntime's CPU raises for an index that is out of range, and quotes the node's name, which is the
message. Other runtimes do not. So the outputs also become NaN, or the lowest integer. Those of a
type without such a value are reshaped to a size that does not fit. That is the last resort, since
TensorRT limits shapes that depend on values, and OpenVINO drops any error if it has one thread.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import reduce

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from bnfold.arrays import is_float
from bnfold.errors import GUARD_PREFIX, POISON_NAME, InputError
from bnfold.guards.assumptions import Assumption
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.building import Builder, store_constants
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
    graph, build = model.graph, _Guarding(model, is_channels_last)
    names = protos.defined_names(graph)
    protos.remove_named(graph.output, {guard.output for guard in guards if guard.output})
    counts, zeros = [], []
    for number, guard in enumerate(guards, 1):
        try:
            holds = guard.output or build.expression(
                ast.parse(str(guard.expression), mode="eval").body
            )
        except _NoTranslation:
            raise InputError(Refuse.NO_GUARD(guard=guard)) from None
        counts.append(build("Cast", build("Not", holds), to=TensorProto.INT64))
        name = f"{GUARD_PREFIX} {number}: this model holds only for {guard.words}"
        zeros.append(build("Gather", build.constant([0], "f"), counts[-1], name=name))
    # How many guards fail. It waits for the Gathers, so that their message comes first.
    broken = build("Cast", build.joined("Add", counts), to=TensorProto.FLOAT)
    broken = build(
        "Add",
        build.joined("Add", zeros),
        build("Min", broken, build.constant(1, "f")),
        name=POISON_NAME,
    )
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            build.spoil(output, broken)
    graph.node.extend(build.nodes)
    store_constants(model, kept=names)


class _NoTranslation(Exception):
    pass


class _Guarding(Builder):
    """Sizes are computed as doubles, which hold them exactly and need one kind of division."""

    def __init__(self, model: ModelProto, is_channels_last: bool) -> None:
        super().__init__(FreshNames(model), "guard")
        self._graph, self._is_channels_last = model.graph, is_channels_last

    def joined(self, op: str, operands: list[str]) -> str:
        return reduce(lambda a, b: self(op, a, b), operands)

    def spoil(self, output: ValueInfoProto, broken: str) -> None:
        """`broken` is 0 or 1. A node writes every output."""
        tensor, plain = output.type.tensor_type, self.fresh(f"{output.name}_unguarded")
        protos.rename([*self._graph.node, *self.nodes], {output.name: plain}, writes=True)
        if is_float(dtype := helper.tensor_dtype_to_np_dtype(tensor.elem_type)):
            # The root of -1 is NaN.
            poison = self("Sqrt", self("Neg", broken))
            self("Add", plain, self("Cast", poison, to=tensor.elem_type))
        elif dtype in (np.int32, np.int64):
            flag, lowest = self("Cast", broken, to=tensor.elem_type), np.iinfo(np.int32).min
            kept = self("Mul", plain, self("Sub", self.constant(1, dtype), flag))
            self("Add", kept, self("Mul", flag, self.constant(lowest, dtype)))
        else:
            more = self("Cast", broken, to=TensorProto.INT64)
            # A scalar has no size to change, so it becomes a matrix: optimizers undo a vector.
            sized = plain if tensor.shape.dim else self("Expand", plain, self.constant([2, 2]))
            spoiled = self("Reshape", sized, self("Add", self("Shape", sized), more))
            if sized != plain:
                self("Gather", self("Gather", spoiled, first := self.constant(0)), first)
        self.ending_in(output.name)

    def expression(self, tree: ast.expr) -> str:
        match tree:
            case ast.Constant(value=int() | float() as value):
                return self.constant(value, np.float64)
            case ast.Subscript(ast.Subscript(ast.Name("shapes"), index), axis):
                return self._size(ast.literal_eval(index), ast.literal_eval(axis))
            case ast.UnaryOp(ast.USub() | ast.Not() as op, operand):
                return self("Not" if isinstance(op, ast.Not) else "Neg", self.expression(operand))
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
        shape = self("Shape", self._graph.input[index].name)
        size = self("Gather", shape, self.constant(axis, np.int64))
        return self("Cast", size, to=TensorProto.DOUBLE)

    def _arithmetic(self, op: ast.operator, a: str, b: str) -> str:
        if type(op) in _OPERATORS:
            return self(_OPERATORS[type(op)], a, b)
        quotient = self._call("floor", [self("Div", a, b)])
        if isinstance(op, ast.FloorDiv):
            return quotient
        if isinstance(op, ast.Mod):
            return self("Sub", a, self("Mul", quotient, b))
        raise _NoTranslation

    def _comparison(self, op: ast.cmpop, a: str, b: str) -> str:
        if type(op) not in _COMPARISONS:
            raise _NoTranslation
        name, is_negated = _COMPARISONS[type(op)]
        result = self(name, a, b)
        return self("Not", result) if is_negated else result

    def _call(self, name: str, operands: list[str]) -> str:
        if name in ("max", "min"):
            return self(name.capitalize(), *operands)
        if name == "float":
            return operands[0]
        if name in ("int", "trunc"):
            whole = self("Cast", operands[0], to=TensorProto.INT64)
            return self("Cast", whole, to=TensorProto.DOUBLE)
        if name in _FUNCTIONS and len(operands) == 1:
            return self(_FUNCTIONS[name], operands[0])
        raise _NoTranslation

"""One node of a captured graph with all that is known about it, as the reading rules see it."""

import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, fx

from bnfold.engine.ir.change import Array, Shape
from bnfold.engine.ir.graph import Graph, NoRule, Value
from bnfold.engine.ir.precision import PRECISIONS, Precision
from bnfold.engine.ops.operators import Head
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.compat.internals import OpOverload, schema
from bnfold.torch_model.names import Names
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.capture import dimension
from bnfold.torch_model.trace.program import Program


@dataclass
class Scope:
    program: Program
    names: Names
    view: Graph = field(default_factory=Graph)
    values: dict[fx.Node, Value] = field(default_factory=dict)

    def value(self, node: fx.Node) -> Value:
        if node not in self.values:
            self.values[node] = self.view.value(node.name, _shape(node.meta.get("val")))
        return self.values[node]


def _shape(traced: Any) -> Shape | None:
    return tuple(map(dimension, traced.shape)) if isinstance(traced, Tensor) else None


def arguments(node: fx.Node) -> dict[str, Any]:
    """All arguments of an ATen call by name, defaults included."""
    assert isinstance(node.target, OpOverload)
    declared = schema(node.target).arguments
    given = {argument.name: value for argument, value in zip(declared, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | node.kwargs


def set_arguments(node: fx.Node, changes: dict[str, Any]) -> None:
    assert isinstance(node.target, OpOverload)
    given, declared = arguments(node) | changes, schema(node.target).arguments
    node.args = tuple(given[argument.name] for argument in declared if not argument.kwarg_only)
    node.kwargs = {
        argument.name: given[argument.name] for argument in declared if argument.kwarg_only
    }


def is_variable(operand: Any) -> bool:
    return isinstance(operand, fx.Node) and not operand.meta["is_constant"]


@dataclass
class Op:
    node: fx.Node
    scope: Scope

    @cached_property
    def name(self) -> str:
        return self.scope.names.of_node(self.node)

    @cached_property
    def kind(self) -> str:
        return op_name(self.node)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return arguments(self.node)

    @property
    def x(self) -> Value:
        return self.input(self.node.args[0])

    @property
    def y(self) -> Value:
        return self.scope.value(self.node)

    @property
    def head(self) -> Head:
        return self.name, self.kind, [self.x], [self.y]

    @property
    def rank(self) -> int:
        return len(self.x.shape or ())

    @property
    def pieces(self) -> list[Value]:
        """The results of an operation that returns a list."""
        picks = {user.args[1]: user for user in self.node.users if user.target is operator.getitem}
        if len(picks) < len(self.node.users):
            raise NoRule
        return [
            self.scope.value(picks[index]) if index in picks else Value(self.name, _shape(traced))
            for index, traced in enumerate(self.node.meta["val"])
        ]

    @property
    def precision(self) -> Precision:
        operands = filter(is_variable, self.node.all_input_nodes)
        return self.precision_of([self.node, *operands])

    def precision_of(self, tensors: list[fx.Node]) -> Precision:
        types = {str(getattr(node.meta.get("val"), "dtype", "")) for node in tensors}
        name = types.pop().removeprefix("torch.")
        if types or name not in PRECISIONS:
            raise NoRule("unsupported", "mix of types")
        return PRECISIONS[name]

    def from_end(self, axis: int) -> int:
        return axis if axis < 0 else axis - self.rank

    def input(self, operand: Any) -> Value:
        if not is_variable(operand) or not isinstance(operand.meta.get("val"), Tensor):
            raise NoRule("unsupported", "operand")
        return self.scope.value(operand)

    def constant(self, operand: Any, role: str) -> Any:
        if is_variable(operand):
            raise NoRule("run_time", role)
        return self.scope.program.evaluate(operand) if isinstance(operand, fx.Node) else operand

    def floats(self, operand: Any, role: str) -> Array:
        value = self.constant(operand, role)
        return np.asarray(to_numpy(value) if isinstance(value, Tensor) else value, np.float64)

    def setting(self, name: str) -> Any:
        value = self.arguments.get(name)
        if isinstance(value, list | tuple):
            return [self.constant(item, name) for item in value]
        return self.constant(value, name)

    def each_axis(self, name: str, count: int) -> tuple[int, ...]:
        """A setting that may be given once for all spatial axes."""
        return tuple(np.broadcast_to(self.setting(name), count).tolist())

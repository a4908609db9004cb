"""The graph view: tensors, the nodes between them, and what every node must answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from bnfold.engine.ir.change import Array, Component, Dim, Shape
from bnfold.engine.ir.reasons import Cause, CauseKind, Obstacle


@dataclass(eq=False)
class Value:
    """A tensor that is computed at run time."""

    name: str
    shape: Shape | None = None
    # Why it must stay as it is.
    fixed: Obstacle | None = None
    producer: Node | None = field(default=None, repr=False)
    readers: list[Node] = field(default_factory=list, repr=False)
    # It no longer holds what it held in the original model, so it must not keep its name.
    altered: bool = False
    merged_into: Value | None = field(default=None, repr=False)

    def dim(self, axis: int) -> Dim:
        return self.shape[axis] if self.shape is not None and -axis <= len(self.shape) else None

    def learn_dim(self, axis: int, size: int) -> None:
        """Record a size that a layer's parameters imply."""
        if self.shape is not None and -axis <= len(self.shape):
            dims = list(self.shape)
            dims[axis] = dims[axis] if isinstance(dims[axis], int) else size
            self.shape = tuple(dims)

    @property
    def final(self) -> Value:
        """The value that stands for this one, now that nodes have been removed."""
        value = self
        while value.merged_into:
            value = value.merged_into
        return value

    @property
    def users(self) -> list[Node]:
        return [node for node in self.readers if not isinstance(node, Observer)]

    @property
    def is_private(self) -> bool:
        """Only one operand of one node depends on it."""
        return not self.fixed and len(self.readers) == 1


class Blocked(Exception):
    """A change cannot be made."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class Barrier(Blocked):
    """An obstacle to every change of one tensor, or to every one with a negative entry."""

    def __init__(self, obstacle: Obstacle, value: Value, *, only_negative: bool = False) -> None:
        super().__init__(obstacle)
        self.value = value
        self.only_negative = only_negative


class NoRule(Exception):
    """A reader cannot map a node to a rule."""

    def __init__(self, kind: CauseKind = "no_rule", *details: object) -> None:
        self.cause = Cause(kind, *details)


class Changes(dict[Value, Array]):
    """The tensors that one scale or one shift alters."""

    def __init__(self, component: Component) -> None:
        super().__init__()
        self.component = component

    def __missing__(self, value: Value) -> Array:
        return self.component.neutral


# Further changes that, made together, would satisfy a node.
Alternative = list[tuple[Value, Array]]


@dataclass(eq=False)
class Node:
    """A node with no rule: it blocks every change."""

    name: str
    op: str
    inputs: list[Value]
    outputs: list[Value]
    # The nodes of the original model that this one stands for, in order.
    sources: list[Any] = field(default_factory=list, kw_only=True, repr=False)
    # Why it blocks every change.
    locked: Cause | None = field(default=None, kw_only=True)
    removed: bool = field(default=False, kw_only=True)
    # It has new parameters or operands, so its sources cannot stay as they are.
    rewritten: bool = field(default=False, kw_only=True)
    # It stands for the tensors of that node which its rule does not carry.
    part_of: Node | None = field(default=None, kw_only=True, repr=False)
    # Each result comes from the values at the same position alone, in the same way everywhere.
    is_elementwise: ClassVar[bool] = False

    def alternatives(self, changes: Changes) -> list[Alternative]:
        """The ways to make up for `changes`, best first: none if nothing more has to change."""
        raise self.barrier(changes, self.locked)

    def obstacle(self, cause: Cause | None) -> Obstacle:
        return Obstacle(cause or Cause("no_rule"), self.name, self.op)

    def blocked(self, kind: CauseKind, *details: object) -> Blocked:
        return Blocked(self.obstacle(Cause(kind, *details)))

    def barrier(self, changes: Changes, cause: Cause | None) -> Barrier:
        return Barrier(self.obstacle(cause), next(v for v in self.ports if v in changes))

    def uncarried(self, operands: list[Value]) -> list[Value]:
        """Those of its source's operands that its rule does not answer for."""
        return [] if operands == self.inputs else list(Counter(operands) - Counter(self.inputs))

    @property
    def ports(self) -> list[Value]:
        return self.inputs + self.outputs


class Observer(Node):
    """Reads only the shape or the type of its inputs."""

    def alternatives(self, changes: Changes) -> list[Alternative]:
        return super().alternatives(changes) if any(v in changes for v in self.outputs) else []


NodeType = TypeVar("NodeType", bound=Node)


@dataclass(frozen=True)
class Capabilities:
    """What the target of a fold can hold."""

    # False if it can only give layers other numbers, and remove affine nodes.
    can_rewire: bool = True
    has_hard_swish: bool = True
    # Whether a hard sigmoid can have a slope other than a sixth.
    has_any_slope: bool = True


@dataclass
class Graph:
    """Nodes in the order they run. Removed ones stay in the list, for the edits."""

    nodes: list[Node] = field(default_factory=list)
    # The tensors of the original model.
    values: dict[str, Value] = field(default_factory=dict)
    capabilities: Capabilities = Capabilities()
    # A tensor's shape for an input of an ordinary size, by its name. It only serves to weigh costs.
    usual_shape: Callable[[str], Shape | None] = field(default=lambda name: None)

    def value(self, name: str, shape: Shape | None) -> Value:
        return self.values.get(name) or self.values.setdefault(name, Value(name, shape))

    def add(self, node: NodeType) -> NodeType:
        self.nodes.append(node)
        connect(node)
        return node

    def rewire(self, rule: Callable[[Node], Iterable[Node]]) -> bool:
        """Add the new nodes that the rule gives for each old one, just ahead of that."""
        before, self.nodes = self.nodes, []
        for node in before:
            if not (node.removed or node.locked):
                for new in rule(node):
                    self.add(new)
            self.nodes.append(node)
        return len(self.nodes) > len(before)

    def insert(self, new: Mapping[Node, Iterable[Node]]) -> None:
        """Add nodes just ahead of old ones."""
        before, self.nodes = self.nodes, []
        for node in before:
            for other in new.get(node, ()):
                self.add(other)
            self.nodes.append(node)

    def remaining(self, kind: type[NodeType]) -> Iterator[NodeType]:
        return (node for node in self.nodes if isinstance(node, kind) and not node.removed)


def connect(node: Node) -> None:
    for value in node.inputs:
        value.readers.append(node)
    for value in node.outputs:
        value.producer = node


def remove(node: Node) -> None:
    node.removed = True
    for value in node.inputs:
        value.readers.remove(node)


def merge_values(dropped: Value, kept: Value) -> None:
    dropped.merged_into = kept
    for reader in dropped.readers:
        reader.inputs = [kept if value is dropped else value for value in reader.inputs]
    kept.readers += dropped.readers
    dropped.readers = []


def bypass(node: Node) -> None:
    """Remove a node that now copies its input, keeping whichever name is still true."""
    (x,), (y,) = node.inputs, node.outputs
    remove(node)
    if x.producer and not x.fixed and (y.fixed or not y.altered):
        y.producer = x.producer
        y.producer.outputs = [y if value is x else value for value in y.producer.outputs]
        merge_values(x, y)
    else:
        merge_values(y, x)

"""The graph view: tensors, the nodes between them, and what every node must answer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from bnfold.engine.change import Array, Dim, Part, Shape


@dataclass(eq=False)
class Value:
    """A tensor that is computed at run time."""

    name: str
    shape: Shape | None = None
    # Why it must stay as it is, as in "the graph output y".
    fixed: str | None = None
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
    """A change cannot be made. The message names the obstacle, to follow "blocked by"."""


class Barrier(Blocked):
    """An obstacle to every change of one tensor, or to every one with a negative entry."""

    def __init__(self, obstacle: str, value: Value, *, only_negative: bool = False) -> None:
        super().__init__(obstacle)
        self.value = value
        self.only_negative = only_negative


class NoRule(Exception):
    """A reader cannot map a node to a rule. The message, if any, is a clause that says why."""

    def as_sentence(self) -> str:
        first, _, rest = str(self).partition(" ")
        return f"{'its' if first == 'whose' else 'it'} {rest}"


class Changes(dict[Value, Array]):
    """The tensors that one scale or one shift alters."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.part = part

    def __missing__(self, value: Value) -> Array:
        return self.part.neutral


# Further changes that, made together, would satisfy a node.
Remedy = list[tuple[Value, Array]]


@dataclass(eq=False)
class Node:
    """A node with no rule: it blocks every change."""

    name: str
    op: str
    inputs: list[Value]
    outputs: list[Value]
    # The nodes of the original model that this one stands for, in order.
    sources: list[Any] = field(default_factory=list, kw_only=True, repr=False)
    # A clause that says why it blocks every change, as in "whose weight is computed at run time".
    locked: str | None = field(default=None, kw_only=True)
    removed: bool = field(default=False, kw_only=True)
    # The writer must write it anew rather than keep its sources.
    rewritten: bool = field(default=False, kw_only=True)

    def remedies(self, changes: Changes) -> list[Remedy]:
        """The ways to make up for `changes`, best first: none if nothing more has to change."""
        raise self.barrier(changes, self.locked)

    def describe(self, clause: str | None = None) -> str:
        return f"{self.name}, {clause}" if clause else f"{self.name} ({self.op})"

    def blocked(self, clause: str) -> Blocked:
        return Blocked(self.describe(clause))

    def barrier(self, changes: Changes, clause: str | None) -> Barrier:
        value = next(value for value in self.ports if value in changes)
        return Barrier(self.describe(clause), value)

    @property
    def ports(self) -> list[Value]:
        return self.inputs + self.outputs


class Observer(Node):
    """Reads only the shape or the type of its inputs."""

    def remedies(self, changes: Changes) -> list[Remedy]:
        return super().remedies(changes) if any(v in changes for v in self.outputs) else []


NodeType = TypeVar("NodeType", bound=Node)


@dataclass
class Graph:
    """Nodes in the order they run. Removed ones stay in the list, for the writer."""

    nodes: list[Node] = field(default_factory=list)

    def add(self, node: NodeType) -> NodeType:
        self.nodes.append(node)
        connect(node)
        return node

    def live(self, kind: type[NodeType]) -> Iterator[NodeType]:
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

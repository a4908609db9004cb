"""A graph of either format, as far as the check needs to know it to cut it into regions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bnfold.arrays import Array, Arrays
from bnfold.runtime.runner import Effect, Runner


@dataclass(frozen=True)
class Lookup:
    """The operands of a node that takes rows of a table."""

    table: str
    index: str
    axis: int = 0


@dataclass(eq=False, kw_only=True)
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    # All else that decides what it computes, apart from its bodies.
    settings: Any = None
    source: Any = None
    effect: Effect | None = None
    lookup: Lookup | None = None
    # For control flow: what its bodies read from outside, and their bytes.
    captured: Sequence[str] = ()
    bodies: Sequence[bytes] = ()

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.captured]

    @property
    def signature(self) -> tuple[object, ...]:
        return self.op, len(self.inputs), len(self.outputs), self.settings


class GraphAdapter:
    def __init__(self, inputs: list[str], outputs: list[str], nodes: list[Node]) -> None:
        self.inputs, self.outputs, self.nodes = inputs, outputs, nodes
        self.producers = {name: node for node in nodes for name in node.outputs if name}
        # The tensors that depend on the values of the inputs, in running order.
        self.variables = dict.fromkeys(inputs)
        for node in nodes:
            if self.variables_read_by(node):
                self.variables |= dict.fromkeys(filter(None, node.outputs))

    @cached_property
    def sized(self) -> set[str]:
        """The tensors that depend on the values of the inputs, or on their sizes."""
        found = set(self.inputs)
        for node in self.nodes:
            if not found.isdisjoint(node.reads):
                found.update(node.outputs)
        return found

    def after(self, effects: Iterable[Effect]) -> set[str]:
        """The tensors that depend on a node with one of these effects."""
        wanted, found = set(effects), set[str]()
        for node in self.nodes:
            operands = self.variables_read_by(node)
            if operands and (node.effect in wanted or not found.isdisjoint(operands)):
                found.update(node.outputs)
        return found

    def variables_read_by(self, node: Node) -> list[str]:
        if node.effect == "size":
            return []
        return [name for name in node.reads if name in self.variables]

    def nodes_for(self, names: Iterable[str]) -> list[Node]:
        """The nodes that compute these constants and sizes, in running order."""
        wanted, needed = set(names), []
        for node in reversed(self.nodes) if wanted else ():
            if not wanted.isdisjoint(node.outputs):
                needed.append(node)
                wanted.update(name for name in node.reads if name not in self.variables)
        return needed[::-1]

    def can_cut(self, name: str) -> bool:
        """It is a plain tensor, which can be read off one run and fed to another."""
        raise NotImplementedError

    def stores_the_same(self, name: str, other: Any, other_name: str) -> bool:
        """Whether a constant of this graph has the bytes of one of the other."""
        raise NotImplementedError

    def constant(self, name: str) -> Array | None:
        """The values of a stored tensor."""
        raise NotImplementedError

    def observe(self, feed: Arrays, names: Sequence[str]) -> Arrays:
        """Run the whole graph, and return these tensors."""
        raise NotImplementedError

    def subgraph(self, nodes: list[Node], example: Arrays, writes: Sequence[str]) -> Runner:
        """A model of these nodes. It reads tensors with the names, types and ranks of `example`."""
        raise NotImplementedError

    def scalar(self, name: str) -> float | None:
        """The value of a stored tensor that has just one."""
        return None

    def bounds(self, name: str) -> tuple[float, float]:
        """The lowest and the highest value that a tensor can have."""
        return -math.inf, math.inf

    def synthetic_feeds(self, nodes: list[Node], names: Sequence[str]) -> Iterator[Arrays]:
        """Values that these nodes may accept for these tensors, the likeliest first."""
        return iter(())

    def bodies(self, node: Node, other: Any, twin: Node) -> list[tuple[GraphAdapter, GraphAdapter]]:
        """The bodies of two nodes side by side, or none if they cannot be lined up."""
        return []

    def may_branch(self, node: Node) -> bool:
        """It holds an If that some inputs may take one way, and others the other."""
        return False

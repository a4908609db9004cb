"""One region: the nodes of each graph that lie between the same cuts."""

from dataclasses import dataclass, field
from functools import cached_property

from bnfold.runtime.runner import Effect
from bnfold.verification.regions.graph import GraphAdapter, Node


@dataclass
class Version:
    """One graph's version of a region."""

    graph: GraphAdapter
    nodes: list[Node]
    # The cuts that it reads, and those of them whose values matter rather than only their shapes.
    reads: list[str]
    value_reads: set[str]


@dataclass(eq=False)
class Region:
    writes: list[str]
    reference: Version
    candidate: Version
    # Control flow that is in both versions, and whose bodies are compared as graphs of their own.
    bodies: dict[Node, list[tuple[GraphAdapter, GraphAdapter]]] = field(default_factory=dict)
    paired: set[Node] = field(default_factory=set)

    @property
    def versions(self) -> tuple[Version, Version]:
        return self.reference, self.candidate

    @cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys([*self.reference.reads, *self.candidate.reads]))

    @cached_property
    def key(self) -> tuple[tuple[str, ...], ...]:
        """It stays the same when other regions are cut anew."""
        return tuple(self.writes), tuple(self.reads)

    def has(self, *effects: Effect) -> bool:
        return any(node.effect in effects for version in self.versions for node in version.nodes)

    @property
    def has_other_activations(self) -> bool:
        ours = [node.op for node in self.reference.nodes if node.effect == "clip"]
        return ours != [node.op for node in self.candidate.nodes if node.effect == "clip"]

    @cached_property
    def has_unpaired_branches(self) -> bool:
        """A run takes one branch of an If, so the others go unseen."""
        return any(
            node.bodies and node not in self.paired and version.graph.may_branch(node)
            for version in self.versions
            for node in version.nodes
        )

    @cached_property
    def is_same(self) -> bool:
        """Both versions have the same nodes and constants. Only their inner names may differ."""
        return self._constants is not None and all(map(self._is_same_constant, self._constants))

    @cached_property
    def lone_constant(self) -> tuple[str, str] | None:
        """The one constant in which the versions differ, if nothing could make up for it."""
        if self._constants is None or self.has("normalize"):
            return None
        unlike = [p for p in dict.fromkeys(self._constants) if not self._is_same_constant(p)]
        return unlike[0] if len(unlike) == 1 else None

    def _is_same_constant(self, names: tuple[str, str]) -> bool:
        return self.reference.graph.stores_the_same(names[0], self.candidate.graph, names[1])

    @cached_property
    def _constants(self) -> list[tuple[str, str]] | None:
        """The constants of both versions side by side, if they have the same nodes."""
        if len(self.reference.nodes) != len(self.candidate.nodes):
            return None
        twins = {name: name for name in ("", *self.reads)}
        constants = [(n, n) for n in self.writes if n not in self.reference.graph.producers]
        for ours, theirs in zip(self.reference.nodes, self.candidate.nodes, strict=True):
            operands = self._operands(ours, theirs)
            if operands is None or any(twins[x] != y for x, y in operands if x in twins):
                return None
            constants += [(x, y) for x, y in operands if x not in twins]
            for x, y in zip(ours.outputs, theirs.outputs, strict=True):
                if x != y and (x in self.writes or y in self.writes):
                    return None
                twins.setdefault(x, y)
        return constants

    def _operands(self, ours: Node, theirs: Node) -> list[tuple[str, str]] | None:
        """Side by side, if the two nodes do the same with them."""
        if ours.signature != theirs.signature:
            return None
        if not ours.bodies or ours in self.bodies:
            return list(zip(ours.inputs, theirs.inputs, strict=True))
        if (ours.bodies, ours.captured) != (theirs.bodies, theirs.captured):
            return None
        return list(zip(ours.reads, theirs.reads, strict=True))

"""What became of each layer, read off a folded view."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bnfold.engine.affine import Affine
from bnfold.engine.graph import Graph, Node
from bnfold.engine.linear import Folded, Linear
from bnfold.engine.planner import KEPT_ON_REQUEST, matches
from bnfold.report import Kind, Layer, WeightRange

RUN_TIME_STATISTICS = "it normalizes with statistics of its input at run time"
TRAINING_MODE = f"it is in training mode: {RUN_TIME_STATISTICS}"


@dataclass(eq=False)
class Unfoldable(Node):
    """A normalization that is no affine map, or whose numbers the reader could not get."""

    kind: Kind
    reason: str


@dataclass
class Outcome:
    graphs: list[Graph]

    @property
    def nodes(self) -> Iterable[Node]:
        return (node for graph in self.graphs for node in graph.nodes)

    @property
    def is_changed(self) -> bool:
        return any(node.rewritten or (node.removed and node.sources) for node in self.nodes)

    @property
    def layers(self) -> list[Layer]:
        layers = []
        for node in self.nodes:
            if isinstance(node, Unfoldable):
                layers.append(Layer(node.name, node.kind, "kept", node.reason))
            elif isinstance(node, Affine):
                layers += _affine_layers(node)
        return layers

    @property
    def checkpoints(self) -> list[str]:
        """The first tensors after each fold that kept their meaning, in running order."""
        graph, found, seen = self.graphs[0], set(), set()
        pending = [v.final for n in graph.nodes if n.rewritten and n.outputs for v in n.outputs]
        while pending:
            value = pending.pop()
            if value in seen or not value.producer or value.producer.removed:
                continue
            seen.add(value)
            if value.altered:
                pending += [y for reader in value.users for y in reader.outputs]
            else:
                found.add(value)
        return [v.name for node in graph.live(Node) for v in node.outputs if v in found]

    @property
    def changed_subgraphs(self) -> bool:
        return Outcome(self.graphs[1:]).is_changed

    def unmatched(self, patterns: Iterable[str]) -> list[str]:
        names = [node.name for node in self.nodes]
        names += [layer.name for layer in self.layers]
        return [p for p in patterns if not any(matches(name, p) for name in names)]

    def weight_ranges(self) -> list[WeightRange]:
        ranges = []
        for node in self.nodes:
            if isinstance(node, Linear) and node.rewritten and not node.removed:
                before = node.before_merging or node
                spans = _span(before, Folded()), _span(node, node.state)
                ranges.append(WeightRange(node.name, *spans))
        return ranges


def _span(node: Linear, state: Folded) -> tuple[float, float]:
    peaks = node.channel_peaks(state)
    used = peaks[peaks > 0]
    return (float(np.min(used)), float(np.max(used))) if used.size else (0.0, 0.0)


def _affine_layers(node: Affine) -> list[Layer]:
    order = range(len(node.origins))
    if node.removed:
        kept: Iterable[int] = ()
    elif not node.rewritten:
        kept = order
    else:
        # What is left of a shortened chain counts as its BN, or else as its first nodes.
        wanted = "batch_norm" if node.state.statistics else "arithmetic"
        kept = sorted(order, key=lambda i: node.origins[i].kind != wanted)[: node.node_count]
    reason = "--keep names it" if node.locked == KEPT_ON_REQUEST else node.reason
    return [
        Layer(origin.name, origin.kind, "kept", reason)
        if index in kept
        else Layer(origin.name, origin.kind, "folded")
        for index, origin in enumerate(node.origins)
    ]

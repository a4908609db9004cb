"""What became of each layer, read off a folded view."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bnfold.engine.ir.graph import Graph, Node
from bnfold.engine.ir.reasons import Reason
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.linear import Absorbed, Linear
from bnfold.engine.ops.operators import Unfoldable
from bnfold.engine.passes.hard_swish import Clamp
from bnfold.engine.passes.schedule import matches
from bnfold.report.records import Kind, WeightRange


@dataclass(frozen=True)
class LayerStatus:
    name: str
    kind: Kind
    # Why it stays, or None if it was folded.
    reason: Reason | None = None
    form: str | None = None


@dataclass
class Outcome:
    graphs: list[Graph]

    @property
    def nodes(self) -> Iterable[Node]:
        return (node for graph in self.graphs for node in graph.nodes)

    @property
    def statuses(self) -> list[LayerStatus]:
        statuses = []
        for node in self.nodes:
            if isinstance(node, Unfoldable):
                statuses.append(LayerStatus(node.name, node.kind, node.reason))
            elif isinstance(node, Affine):
                statuses += _affine_statuses(node)
        return statuses

    @property
    def hard_swishes_left(self) -> list[str]:
        """Those that stay written out only because the writer lacks the operator."""
        return [n.name for n in self.nodes if isinstance(n, Clamp) and n.awaits_hard_swish]

    def unmatched(self, patterns: Iterable[str]) -> list[str]:
        names = [node.name for node in self.nodes] + [status.name for status in self.statuses]
        return [p for p in patterns if not any(matches(name, p) for name in names)]

    def weight_ranges(
        self, step: Literal["fold", "merge", "equalize"] = "fold"
    ) -> list[WeightRange]:
        """Of each layer that this step changed, without the step and in the end."""
        ranges = []
        for node in self.nodes:
            if isinstance(node, Linear) and node.rewritten and not node.removed:
                first = node.before_merging
                starts: dict[str, Any] = {
                    "fold": (first or node, Absorbed()),
                    "merge": first and (first, first.state),
                    "equalize": node.before_equalizing and (node, node.before_equalizing),
                }
                if start := starts[step]:
                    ranges.append(WeightRange(node.name, _span(*start), _span(node, node.state)))
        return ranges


def _span(node: Linear, state: Absorbed) -> tuple[float, float]:
    peaks = node.channel_peaks(state)
    used = peaks[peaks > 0]
    return (float(np.min(used)), float(np.max(used))) if used.size else (0.0, 0.0)


def _affine_statuses(node: Affine) -> list[LayerStatus]:
    order = range(len(node.origins))
    if node.removed:
        kept: Iterable[int] = ()
    elif not node.rewritten:
        kept = order
    else:
        # What is left of a shortened chain counts as its BN, or else as its first nodes.
        wanted = "batch_norm" if node.state.statistics else "arithmetic"
        kept = sorted(order, key=lambda i: node.origins[i].kind != wanted)[: node.node_count]
    return [
        LayerStatus(origin.name, origin.kind, *((node.reason, node.form) if index in kept else ()))
        for index, origin in enumerate(node.origins)
    ]

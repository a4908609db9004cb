"""What became of each layer, read off a folded view."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from bnfold.engine.ir.graph import Graph, Node
from bnfold.engine.ir.reasons import Reason
from bnfold.engine.ops.activations import Clamp
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.linear import Absorbed, Linear
from bnfold.engine.ops.operators import Unfoldable
from bnfold.engine.passes.schedule import matches
from bnfold.report.entries import Float16, Kind, Size, WeightRange
from bnfold.report.messages import Message

Stage = Literal["fold", "merge", "equalize"]


@dataclass(frozen=True)
class LayerStatus:
    name: str
    kind: Kind
    # Why it stays, or None if it was folded.
    reason: Reason | None = None
    form: str | None = None
    # It is part of a Mul and an Add with a number for each channel, as Keras writes a BN.
    is_like_a_norm: bool = False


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
        """Those that stay decomposed only because the writer lacks the operator."""
        return [n.name for n in self.nodes if isinstance(n, Clamp) and n.awaits_hard_swish]

    def unmatched(self, patterns: Iterable[str]) -> list[str]:
        names = [node.name for node in self.nodes] + [status.name for status in self.statuses]
        return [p for p in patterns if not any(matches(name, p) for name in names)]

    def weight_ranges(self, stage: Stage = "fold") -> list[WeightRange]:
        """Of each layer that this stage changed, without the stage and in the end."""
        ranges = []
        for node in self.nodes:
            is_changed = node.rewritten and not node.removed
            if isinstance(node, Linear) and is_changed and (start := _start_of(stage, node)):
                ranges.append(WeightRange(node.name, _span(*start), _span(node, node.state)))
        return ranges


@dataclass(kw_only=True)
class Summary:
    """What a fold of either format hands on for the report."""

    outcome: Outcome
    statuses: list[LayerStatus]
    before: Size
    after: Size
    warnings: list[Message]
    # For a module that could not be traced whole, the submodules that were folded.
    parts: tuple[str, ...] | None = None
    # For an export, which of torch's exporters ran.
    exporter: str | None = None
    guards: list[str] = field(default_factory=list)
    float16: Float16 | None = None


def _start_of(stage: Stage, node: Linear) -> tuple[Linear, Absorbed] | None:
    """The layer as it was without this stage, if the stage has changed it."""
    if stage == "fold":
        return node.before_merging or node, Absorbed()
    if stage == "merge" and node.before_merging:
        return node.before_merging, node.before_merging.state
    if stage == "equalize" and node.before_equalizing:
        return node, node.before_equalizing
    return None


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
        # What is left of a shortened chain counts as its BN, or else as its last nodes.
        wanted = "batch_norm" if node.state.statistics else "arithmetic"
        kept = sorted(order, key=lambda i: (node.origins[i].kind != wanted, -i))[: node.node_count]
    is_like_a_norm = len(node.origins) > 1 and bool(node.state.axes)
    return [
        LayerStatus(origin.name, origin.kind, node.reason, node.form, is_like_a_norm)
        if index in kept
        else LayerStatus(origin.name, origin.kind)
        for index, origin in enumerate(node.origins)
    ]

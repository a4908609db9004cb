"""Why a node stays, as records. `bnfold.report.reasons` has the words for them."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from bnfold.engine.ir.change import Component

CauseKind = Literal[
    # What a node does to a change
    "no_rule", "not_linear", "negative_scale", "pads", "counts_padding", "adds_up", "uneven_shift",
    "mixes_channels", "multiplies", "broadcasts", "conflict", "cycle", "other_axis", "no_bias",
    "output_not_linear", "undoes_zero", "hidden_channels",
    # What a node is, or reads
    "unknown", "missing", "run_time", "overridable", "quantized", "not_evaluated", "unsupported",
    "not_per_channel", "second_output", "training", "run_time_norm", "fused", "in_place", "in_body",
    "not_reached", "not_traced", "tied",
    # Numbers
    "not_finite", "zero_scale", "overflow", "underflow", "far_scale", "swamps", "cancels",
    "hurts_quantization", "fixed_scales", "no_opposite",
    # Tensors that are fixed, and folds that do not pay
    "graph_end", "model_end", "captured", "joins", "adds_nodes", "copies_weight",
    # The user's choices
    "kept", "not_adjacent", "folding_off", "in_code", "called_again", "hooked", "recurrent",
    "shared", "as_a_whole", "read_only", "takes_no_bias",
    "crosses_modules", "crosses_branches", "returned", "listed",
]  # fmt: skip


class Cause:
    """A kind of trouble, and the names or numbers that go with it."""

    def __init__(self, kind: CauseKind, *details: object) -> None:
        self.kind, self.details = kind, details


@dataclass(frozen=True)
class Obstacle:
    cause: Cause
    # The node that is in the way and its operator, unless it is a tensor or a guard.
    node: str = ""
    op: str = ""


class Direction(Enum):
    BACK = "behind"
    FORWARD = "ahead"


Move = tuple[Component, Direction]
# What is the matter with the node itself, or what each move ran into.
Reason = Cause | dict[Move, Obstacle]

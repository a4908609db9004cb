"""Whether a fold is worth making: it must keep the model's digits, and leave fewer nodes."""

import numpy as np

from bnfold.engine.affine import Affine, Map
from bnfold.engine.change import Array, Part
from bnfold.engine.draft import Draft, absorbers
from bnfold.engine.graph import Blocked, Changes
from bnfold.engine.reasons import Cause, CauseKind, Move, Obstacle, Way


def require_accuracy(node: Affine, whole: Map, move: Move, change: Array, changes: Changes) -> None:
    """`whole` is the node's map from before any part of it moved."""
    (part, way), precision = move, node.precision
    ends = [(n.inputs[0] in changes, n.outputs[0] in changes) for n in absorbers(changes, node)]
    if way is Way.BACK:
        undone = any(len(value.users) > 1 for value in changes) or (True, False) in ends
    else:
        undone = (False, True) in ends
    kind: CauseKind
    if part is Part.SCALE:
        gain = np.maximum(np.abs(change), 1 / np.abs(change)).max()
        kind, harmful = "far_scale", undone and gain > precision.max_gain
    elif way is Way.BACK:
        room = precision.max_cancellation * np.abs(whole.scale) * whole.input_size
        kind, harmful = "swamps", undone and (np.abs(whole.shift) > room).any()
    else:
        room = precision.max_cancellation * whole.output_size
        kind, harmful = "cancels", (np.abs(whole.shift) > room).any()
    if harmful:
        raise Blocked(Obstacle(Cause(kind, precision.dtype)))


def require_gain(draft: Draft) -> None:
    if draft.affine_growth >= 0 or draft.affine_growth + draft.other_growth > 0:
        raise Blocked(Obstacle(Cause("adds_nodes")))

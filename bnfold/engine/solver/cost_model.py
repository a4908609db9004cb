"""Whether a fold is worth making: it must keep the model's digits, and leave fewer nodes."""

import numpy as np

from bnfold.engine.ir.change import Array, Component
from bnfold.engine.ir.graph import Blocked, Changes
from bnfold.engine.ir.reasons import Cause, CauseKind, Direction, Move, Obstacle
from bnfold.engine.ops.affine import Affine, Map
from bnfold.engine.ops.casts import coarsest_met, is_wrapped_in
from bnfold.engine.ops.linear import Linear
from bnfold.engine.solver.transaction import Transaction, absorbers

# Eight bits leave this much room: for a shift over the values that it is added to, and for one
# channel's scale over or under the median.
INT8_ROOM = 8


def judge_move(node: Affine, whole: Map, move: Move, change: Array, changes: Changes) -> bool:
    """Raise Blocked if it costs the model's own type its digits, and say if it would cost INT8's.

    `whole` is the node's map from before any component of it moved.
    """
    component, direction = move
    precision = coarsest_met(node, changes)
    ends = [(n.inputs[0] in changes, n.outputs[0] in changes) for n in absorbers(changes, node)]
    if direction is Direction.BACK:
        undone = any(len(value.users) > 1 for value in changes) or (True, False) in ends
    else:
        undone = (False, True) in ends
    # A coarser type would have to hold values that were only ever in the node's own.
    undone |= precision != node.precision and not is_wrapped_in(node, precision)
    if component is Component.SCALE:
        if not whole.statistics:
            _require_no_copy(node, changes)
        gains = np.abs(change)
        if undone and np.maximum(gains, 1 / gains).max() > precision.max_gain:
            raise Blocked(Obstacle(Cause("far_scale", precision.dtype)))
        scales = np.abs(whole.scale)
        median = np.median(scales)
        return bool(((scales > INT8_ROOM * median) | (INT8_ROOM * scales < median)).any())
    if direction is Direction.BACK and not undone:
        return False
    kind: CauseKind = "swamps" if direction is Direction.BACK else "cancels"
    size = (
        np.abs(whole.scale) * whole.input_size if direction is Direction.BACK else whole.output_size
    )
    if (np.abs(whole.shift) > precision.max_cancellation * size).any():
        raise Blocked(Obstacle(Cause(kind, precision.dtype)))
    # Without statistics the size is a guess, which is too rough for so little room.
    return bool(whole.statistics and (np.abs(whole.shift) > INT8_ROOM * size).any())


def _require_no_copy(node: Affine, changes: Changes) -> None:
    """One Mul is not worth another copy of a weight, such as a filter bank for each octave."""
    for layer in absorbers(changes, node):
        if isinstance(layer, Linear) and layer.weight.is_shared and not layer.has_new_weight:
            raise layer.blocked("copies_weight")


def require_gain(transaction: Transaction) -> None:
    if transaction.affine_growth >= 0 or transaction.affine_growth + transaction.other_growth > 0:
        raise Blocked(Obstacle(Cause("adds_nodes")))

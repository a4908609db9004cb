"""Move the scale and the shift of one affine node into its neighbours, all or nothing."""

from dataclasses import dataclass, replace

import numpy as np

from bnfold.engine.affine import Affine, Map
from bnfold.engine.barriers import Barriers
from bnfold.engine.change import Array, Part, compact, same
from bnfold.engine.draft import Draft
from bnfold.engine.graph import Blocked, Changes, Value
from bnfold.engine.payoff import judge_move, require_gain
from bnfold.engine.propagation import Propagation
from bnfold.engine.reasons import Cause, Move, Obstacle, Way

Plan = tuple[Move, ...]


@dataclass
class MoveFailed(Exception):
    move: Move
    obstacle: Obstacle
    # The graph is in the way, so the same move need not be tried in another order.
    for_any_values: bool


def attempt(
    node: Affine, plan: Plan, barriers: Barriers, max_visits: int | None, *, spares_int8: bool
) -> None:
    """Make the moves, or raise MoveFailed or TooFar and leave the view as it was."""
    whole, searching, harmful = node.state, True, list[str]()
    try:
        # No search for the first move is worth making if a later one is known to fail.
        for move in plan[1:]:
            barriers.check(move[0], _start(node, move[1]), _split_off(whole, *move)[0])
        searching = False
        with Draft() as draft:
            for move in plan:
                part, way = move
                if not node.state.has(part):
                    continue
                change, rest = _split_off(node.state, part, way)
                if part is Part.SHIFT and not np.isfinite(change).all():
                    raise Blocked(Obstacle(Cause("zero_scale")))
                changes, searching = Changes(part), True
                if not same(change, part.neutral):
                    search = Propagation(node, part, barriers, max_visits)
                    changes = search.run(_start(node, way), change)
                searching = False
                harmful += [part.value] * judge_move(node, whole, move, change, changes)
                draft.apply(changes, node)
                draft.update(node, rest)
            require_gain(draft)
            if not node.state.is_identity:
                node.check()
            # Last of all, since this is the one obstacle that the user can lift.
            if harmful and spares_int8:
                raise Blocked(Obstacle(Cause("hurts_quantization", harmful[0])))
    except Blocked as blocked:
        raise MoveFailed(move, blocked.obstacle, for_any_values=searching) from None


def _start(node: Affine, way: Way) -> Value:
    return node.inputs[0] if way is Way.BACK else node.outputs[0]


def _split_off(state: Map, part: Part, way: Way) -> tuple[Array, Map]:
    """The change that takes one part out of a map, and the map that is left."""
    # Adding zero turns -0.0 into 0.0, which a ReLU lets pass.
    scale, shift = state.scale + 0.0, state.shift
    offset = compact(np.where(shift == 0, 0.0, shift / scale))
    if part is Part.SHIFT:
        change = offset if way is Way.BACK else -shift
        return compact(change), replace(state, shift=Part.SHIFT.neutral)
    if way is Way.BACK:
        return compact(scale), replace(state, scale=Part.SCALE.neutral)
    return compact(1 / scale), replace(state, scale=Part.SCALE.neutral, shift=offset)

"""Move the scale and the shift of one affine node into its neighbours, all or nothing."""

from dataclasses import dataclass, replace

import numpy as np

from bnfold.engine.ir.change import Array, Component, compact, same
from bnfold.engine.ir.graph import Blocked, Changes, Value
from bnfold.engine.ir.reasons import Cause, Direction, Move, Obstacle
from bnfold.engine.ops.affine import Affine, Map
from bnfold.engine.solver.barriers import Barriers
from bnfold.engine.solver.cost_model import judge_move, require_gain
from bnfold.engine.solver.propagation import Propagation
from bnfold.engine.solver.transaction import Transaction

Plan = tuple[Move, ...]


@dataclass
class MoveFailed(Exception):
    move: Move
    obstacle: Obstacle
    # The graph is in the direction, so the same move need not be tried in another order.
    for_any_values: bool


def attempt(
    node: Affine, plan: Plan, barriers: Barriers, max_visits: int | None, *, spares_int8: bool
) -> None:
    """Make the moves, or raise MoveFailed or TooFar and leave the view as it was."""
    whole = node.state
    searching = True
    harmful: list[str] = []
    try:
        # No search for the first move is worth making if a later one is known to fail.
        for move in plan[1:]:
            barriers.check(move[0], _start(node, move[1]), _split_off(whole, *move)[0])
        searching = False
        with Transaction() as transaction:
            for move in plan:
                component, direction = move
                if not node.state.has(component):
                    continue
                change, rest = _split_off(node.state, component, direction)
                if component is Component.SHIFT and not np.isfinite(change).all():
                    raise Blocked(Obstacle(Cause("zero_scale")))
                changes = Changes(component)
                searching = True
                if not same(change, component.neutral):
                    search = Propagation(node, component, barriers, max_visits)
                    changes = search.run(_start(node, direction), change)
                searching = False
                if judge_move(node, whole, move, change, changes):
                    harmful.append(component.value)
                transaction.apply(changes, node)
                transaction.update(node, rest)
            require_gain(transaction)
            if not node.state.is_identity:
                node.check()
            # Last of all, since this is the one obstacle that the user can lift.
            if harmful and spares_int8:
                raise Blocked(Obstacle(Cause("hurts_quantization", harmful[0])))
    except Blocked as blocked:
        raise MoveFailed(move, blocked.obstacle, for_any_values=searching) from None


def _start(node: Affine, direction: Direction) -> Value:
    return node.inputs[0] if direction is Direction.BACK else node.outputs[0]


def _split_off(state: Map, component: Component, direction: Direction) -> tuple[Array, Map]:
    """The change that takes one component out of a map, and the map that is left."""
    # Adding zero turns -0.0 into 0.0, which a ReLU lets pass.
    scale, shift = state.scale + 0.0, state.shift
    offset = compact(np.where(shift == 0, 0.0, shift / scale))
    if component is Component.SHIFT:
        change = offset if direction is Direction.BACK else -shift
        return compact(change), replace(state, shift=Component.SHIFT.neutral)
    if direction is Direction.BACK:
        return compact(scale), replace(state, scale=Component.SCALE.neutral)
    return compact(1 / scale), replace(state, scale=Component.SCALE.neutral, shift=offset)

"""Move the scale and the shift of one affine node into its neighbours, all or nothing."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np

from bnfold.engine.affine import Affine, Map
from bnfold.engine.change import Array, Part, compact, same
from bnfold.engine.graph import Blocked, Changes, Value
from bnfold.engine.linear import Linear
from bnfold.engine.spread import Barriers, Spread


class Way(Enum):
    BACK = "behind"
    FORWARD = "ahead"


Move = tuple[Part, Way]


class MoveFailed(Exception):
    def __init__(self, move: Move, obstacle: Blocked, *, for_any_values: bool) -> None:
        self.move = move
        self.obstacle = str(obstacle)
        # The graph is in the way, so the same move need not be tried in another order.
        self.for_any_values = for_any_values


class Attempt:
    """Applies moves to the view, and takes them all back unless they pay."""

    def __init__(self, node: Affine, barriers: Barriers, max_visits: int | None) -> None:
        self._node = node
        self._original = node.state
        self._barriers = barriers
        self._max_visits = max_visits
        self._earlier: dict[Affine | Linear, tuple[Any, bool]] = {}
        self._altered: list[Value] = []
        self._affine_growth = 0
        self._other_growth = 0

    def run(self, moves: tuple[Move, ...]) -> None:
        """Make the moves, or raise MoveFailed or TooFar and leave the view as it was."""
        try:
            for move in moves:
                if self._node.state.has(move[0]):
                    self._make(move)
            self._require_gain(moves[-1])
        except BaseException:
            for node, (state, rewritten) in self._earlier.items():
                node.state, node.rewritten = state, rewritten
            raise
        for value in self._altered:
            value.altered = True

    def _make(self, move: Move) -> None:
        (part, way), node = move, self._node
        start = node.inputs[0] if way is Way.BACK else node.outputs[0]
        change, rest = _split_off(node.state, part, way)
        searching = False
        try:
            if part is Part.SHIFT and not np.isfinite(change).all():
                raise Blocked("a channel whose scale is zero")
            searching = True
            changes = Changes(part)
            if not same(change, part.neutral):
                changes = Spread(node, part, self._barriers, self._max_visits).run(start, change)
            searching = False
            absorbers = self._absorbers(changes)
            self._guard_accuracy(move, change, changes, absorbers)
            for absorber in absorbers:
                self._update(absorber, absorber.absorbed(changes))
                absorber.check()
        except Blocked as obstacle:
            raise MoveFailed(move, obstacle, for_any_values=searching) from None
        self._update(node, rest)
        self._altered += changes

    def _absorbers(self, changes: Changes) -> list[Affine | Linear]:
        touched = dict.fromkeys(n for v in changes for n in [v.producer, *v.readers])
        return [n for n in touched if isinstance(n, Affine | Linear) and n is not self._node]

    def _guard_accuracy(
        self, move: Move, change: Array, changes: Changes, absorbers: list[Affine | Linear]
    ) -> None:
        (part, way), state, precision = move, self._original, self._node.precision
        if way is Way.BACK:
            undone = any(len(value.users) > 1 for value in changes) or any(
                n.inputs[0] in changes and n.outputs[0] not in changes for n in absorbers
            )
        else:
            undone = any(n.outputs[0] in changes and n.inputs[0] not in changes for n in absorbers)
        limit = precision.max_cancellation
        if part is Part.SCALE:
            gain = np.abs(change)
            harmful = undone and np.maximum(gain, 1 / gain).max() > precision.max_gain
            cause = "a scale too far from one for other layers to undo"
        elif way is Way.BACK:
            room = limit * np.abs(state.scale) * state.input_size
            harmful = undone and (np.abs(state.shift) > room).any()
            cause = "a shift so large that it would swamp a tensor that other layers read"
        else:
            harmful = (np.abs(state.shift) > limit * state.output_size).any()
            cause = "a shift so large that the next layer would lose its digits to it"
        if harmful:
            raise Blocked(f"the accuracy of {precision.dtype}: {cause}")

    def _update(self, node: Affine | Linear, state: Any) -> None:
        if state is node.state:
            return
        self._earlier.setdefault(node, (node.state, node.rewritten))
        self._count(node, -1)
        node.state, node.rewritten = state, True
        self._count(node, +1)

    def _count(self, node: Affine | Linear, sign: int) -> None:
        if isinstance(node, Linear):
            self._other_growth += sign * node.added_nodes
        elif not node.state.is_identity:
            self._affine_growth += sign * node.node_count

    def _require_gain(self, last: Move) -> None:
        try:
            if self._affine_growth >= 0 or self._affine_growth + self._other_growth > 0:
                raise Blocked("the nodes that it would add elsewhere")
            if not self._node.state.is_identity:
                self._node.check()
        except Blocked as obstacle:
            raise MoveFailed(last, obstacle, for_any_values=False) from None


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

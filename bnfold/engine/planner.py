"""Decide which folds to make, in which order, and say why the other nodes stay."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from bnfold.engine.affine import Affine
from bnfold.engine.branches import merge_branches
from bnfold.engine.chains import join_chains, shorten
from bnfold.engine.change import Part
from bnfold.engine.graph import Graph, Node, bypass
from bnfold.engine.linear import Linear
from bnfold.engine.moves import Attempt, Move, MoveFailed, Way
from bnfold.engine.spread import Barriers, TooFar

KEPT_ON_REQUEST = "which --keep names"

_SCALE_BACK, _SCALE_FORWARD = (Part.SCALE, Way.BACK), (Part.SCALE, Way.FORWARD)
_SHIFT_BACK, _SHIFT_FORWARD = (Part.SHIFT, Way.BACK), (Part.SHIFT, Way.FORWARD)
# Within a plan, the order of the moves avoids dividing by the scale wherever that can be done.
_BACK = (_SCALE_BACK, _SHIFT_BACK)
_WHOLE_PLANS: tuple[tuple[Move, ...], ...] = (
    _BACK,
    (_SHIFT_FORWARD, _SCALE_FORWARD),
    (_SHIFT_BACK, _SCALE_FORWARD),
    (_SCALE_BACK, _SHIFT_FORWARD),
)
_HALF_PLANS: tuple[tuple[Move, ...], ...] = (
    (_SCALE_BACK,),
    (_SHIFT_FORWARD,),
    (_SCALE_FORWARD,),
    (_SHIFT_BACK,),
)
# Plans that visit this few nodes come first: they disturb least, and cost the same at any depth.
_NEARBY = 64


@dataclass(frozen=True)
class Options:
    keep: tuple[str, ...] = ()
    adjacent_only: bool = False
    merge: bool = True


def matches(name: str, pattern: str) -> bool:
    """A pattern names a layer, or a module with all the layers in it."""
    return name == pattern or any(fnmatchcase(name, pattern + tail) for tail in ("", "[./]*"))


def fold_graph(graph: Graph, options: Options) -> None:
    """Fold until nothing more folds, so that folding the result again changes nothing."""
    for node in graph.live(Node):
        if any(matches(node.name, pattern) for pattern in options.keep):
            node.locked = KEPT_ON_REQUEST
    # Infinities stand for a division by a zero scale, and are caught where they land.
    with np.errstate(all="ignore"):
        while True:
            _sweep(graph, _fold_adjacent)
            if options.adjacent_only:
                break
            if options.merge and merge_branches(graph):
                continue
            if not _sweep(graph, _fold_whole) and not _sweep(graph, _fold_half):
                break
    for affine in graph.live(Affine):
        if options.adjacent_only and not affine.reason:
            affine.reason = (
                "it is not the only reader of a layer's output, and --adjacent-only is set"
            )


def _sweep(graph: Graph, fold: Callable[[Affine, Barriers], bool]) -> bool:
    join_chains(graph)
    barriers, progress = Barriers(), False
    for node in graph.live(Affine):
        if node.locked:
            continue
        if not node.state.is_identity:
            progress |= fold(node, barriers)
        if node.state.is_identity:
            if node.inputs[0].fixed and node.outputs[0].fixed:
                node.reason = f"it joins {node.inputs[0].fixed} to {node.outputs[0].fixed}"
            else:
                bypass(node)
                progress = True
    return progress


def _fold_adjacent(node: Affine, barriers: Barriers) -> bool:
    (x,) = node.inputs
    if not isinstance(x.producer, Linear) or len(x.users) > 1:
        return False
    return _try(node, (_BACK,), barriers)


def _fold_whole(node: Affine, barriers: Barriers) -> bool:
    return _try(node, _WHOLE_PLANS, barriers)


def _fold_half(node: Affine, barriers: Barriers) -> bool:
    """Leave fewer nodes of a chain that cannot go as a whole."""
    if node.node_count < 2 or node.read_only:
        return False
    if shorten(node):
        return True
    reason = node.reason
    progress = not node.state.statistics and _try(node, _HALF_PLANS, barriers)
    node.reason = reason
    return progress


def _try(node: Affine, plans: tuple[tuple[Move, ...], ...], barriers: Barriers) -> bool:
    failures: dict[Move, MoveFailed] = {}
    untried = list(plans)
    for max_visits in (_NEARBY, None):
        far = []
        for plan in untried:
            if any(move in failures and failures[move].for_any_values for move in plan):
                continue
            try:
                Attempt(node, barriers, max_visits).run(plan)
                return True
            except TooFar:
                far.append(plan)
            except MoveFailed as failure:
                failures[failure.move] = failure
        # A far scale is the costly move, so let the shifts fail first.
        untried = sorted(far, key=lambda plan: plan[0][0] is Part.SCALE)
    node.reason = _explain(failures)
    return False


def _explain(failures: dict[Move, MoveFailed]) -> str:
    for part in (Part.SHIFT, Part.SCALE):
        ahead, behind = (failures.get((part, way)) for way in (Way.FORWARD, Way.BACK))
        if ahead and behind:
            return (
                f"the {part.value} is blocked ahead by {ahead.obstacle}, "
                f"and behind by {behind.obstacle}"
            )
    return "; ".join(
        f"the {part.value} is blocked {way.value} by {failure.obstacle}"
        for (part, way), failure in failures.items()
    )

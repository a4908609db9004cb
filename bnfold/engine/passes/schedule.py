"""Decide which folds to make, in which order, and record why the other nodes stay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from bnfold.engine.edits import Edit, list_edits
from bnfold.engine.ir.change import Component
from bnfold.engine.ir.graph import Graph, Node, bypass
from bnfold.engine.ir.reasons import Cause, Direction, Move
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.casts import Cast, cancel_casts
from bnfold.engine.ops.linear import Linear
from bnfold.engine.passes.branches import merge_branches
from bnfold.engine.passes.chains import join_chains, shorten
from bnfold.engine.passes.equalizing import equalize
from bnfold.engine.passes.hard_swish import rewrite_activations
from bnfold.engine.passes.sequences import merge_sequences
from bnfold.engine.solver.barriers import Barriers
from bnfold.engine.solver.moves import MoveFailed, Plan, attempt
from bnfold.engine.solver.propagation import TooFar
from bnfold.errors import InputError

_SCALE_BACK, _SCALE_FORWARD = (
    (Component.SCALE, Direction.BACK),
    (Component.SCALE, Direction.FORWARD),
)
_SHIFT_BACK, _SHIFT_FORWARD = (
    (Component.SHIFT, Direction.BACK),
    (Component.SHIFT, Direction.FORWARD),
)
# Within a plan, the order of the moves avoids dividing by the scale wherever that can be done.
_BACK = (_SCALE_BACK, _SHIFT_BACK)
_WHOLE_PLANS: tuple[Plan, ...] = (
    _BACK,
    (_SHIFT_FORWARD, _SCALE_FORWARD),
    (_SHIFT_BACK, _SCALE_FORWARD),
    (_SCALE_BACK, _SHIFT_FORWARD),
)
_HALF_PLANS: tuple[Plan, ...] = (
    (_SCALE_BACK,),
    (_SHIFT_FORWARD,),
    (_SCALE_FORWARD,),
    (_SHIFT_BACK,),
)
# Plans that visit this few nodes come first: they disturb least, and cost the same at any depth.
_NEARBY = 64


@dataclass
class Options:
    keep: Sequence[str] = ()
    adjacent_only: bool = False
    merge: bool = True
    fold_all: bool = False
    equalize: bool = False
    kept_as: str | None = None

    def __post_init__(self) -> None:
        self.keep = (self.keep,) if isinstance(self.keep, str) else tuple(self.keep)
        if self.kept_as not in (None, "conv", "arithmetic"):
            raise InputError(f"kept_as is conv or arithmetic, not {self.kept_as!r}")


@dataclass(frozen=True)
class Pass:
    run: Callable[[Graph, Options], bool]
    is_wanted: Callable[[Options], bool]
    starts_over: bool = True
    rewires: bool = False


def matches(name: str, pattern: str) -> bool:
    """A pattern names a layer, or a module with all the layers in it."""
    return name == pattern or any(fnmatchcase(name, pattern + tail) for tail in ("", "[./]*"))


def fold_graph(graph: Graph, options: Options) -> list[Edit]:
    """Fold until nothing more folds, so that folding the result again changes nothing."""
    for node in graph.remaining(Node):
        if any(matches(node.name, pattern) for pattern in options.keep):
            node.locked = Cause("kept")
    possible = (one for one in PASSES if graph.capabilities.can_rewire or not one.rewires)
    passes = [one for one in possible if one.is_wanted(options)]
    # Infinities stand for a division by a zero scale, and are caught where they land.
    with np.errstate(all="ignore"):
        while any(one.run(graph, options) and one.starts_over for one in passes):
            pass
    for affine in graph.remaining(Affine):
        affine.reason = affine.locked or affine.reason or Cause("not_adjacent")
    return list_edits(graph)


def _sweep(fold: Callable[[Affine, Barriers, bool], bool], graph: Graph, options: Options) -> bool:
    join_chains(graph)
    barriers, progress = Barriers(), False
    for node in graph.remaining(Affine):
        if node.locked:
            continue
        if not node.state.is_identity:
            progress |= fold(node, barriers, not options.fold_all)
        if node.state.is_identity:
            if node.inputs[0].fixed and node.outputs[0].fixed:
                node.reason = Cause("joins", node.inputs[0].fixed, node.outputs[0].fixed)
            else:
                (x,) = node.inputs
                bypass(node)
                if graph.capabilities.can_rewire:
                    cancel_casts(x.final)
                progress = True
    return progress


def _fold_adjacent(node: Affine, barriers: Barriers, spares_int8: bool) -> bool:
    (x,) = node.inputs
    if isinstance(x.producer, Cast) and len(x.users) == 1:
        (x,) = x.producer.inputs
    if not isinstance(x.producer, Linear) or len(x.users) > 1:
        return False
    # Every tool makes this one, and a quantizer expects it.
    return _try(node, (_BACK,), barriers, spares_int8=False)


def _fold_whole(node: Affine, barriers: Barriers, spares_int8: bool) -> bool:
    return _try(node, _WHOLE_PLANS, barriers, spares_int8)


def _fold_half(node: Affine, barriers: Barriers, spares_int8: bool) -> bool:
    """Leave fewer nodes of a chain that cannot go as a whole."""
    if node.node_count < 2 or node.read_only:
        return False
    if shorten(node):
        return True
    reason = node.reason
    progress = not node.state.statistics and _try(node, _HALF_PLANS, barriers, spares_int8)
    node.reason = reason
    return progress


def _change_forms(graph: Graph, options: Options) -> bool:
    norms = [n for n in graph.remaining(Affine) if n.state.statistics and not n.locked]
    for node in norms:
        # A convolution has one to three axes besides the batch and the channels.
        fits = len(node.inputs[0].shape or ()) in (3, 4, 5)
        node.form, node.rewritten = options.kept_as if fits else "arithmetic", True
    return bool(norms)


def _try(node: Affine, plans: tuple[Plan, ...], barriers: Barriers, spares_int8: bool) -> bool:
    failures: dict[Move, MoveFailed] = {}
    untried, liftable = list(plans), None
    for max_visits in (_NEARBY, None):
        far = []
        for plan in untried:
            if any(move in failures and failures[move].for_any_values for move in plan):
                continue
            try:
                attempt(node, plan, barriers, max_visits, spares_int8=spares_int8)
                return True
            except TooFar:
                far.append(plan)
            except MoveFailed as failure:
                failures[failure.move] = failure
                if failure.obstacle.cause.kind == "hurts_quantization":
                    liftable = failure.obstacle.cause
        # A far scale is the costly move, so let the shifts fail first.
        untried = sorted(far, key=lambda plan: plan[0][0] is Component.SCALE)
    node.reason = liftable or {move: failure.obstacle for move, failure in failures.items()}
    return False


def _wants_merging(options: Options) -> bool:
    return options.merge and not options.adjacent_only


# Each pass keeps the invariant, and returns whether it made progress. All of them start over when
# one does, so a later pass only gets what no earlier one could take.
PASSES = (
    # A hard-swish or its gate becomes one node, before any of its constants has moved away.
    Pass(
        lambda graph, _: rewrite_activations(graph),
        lambda options: not options.adjacent_only,
        starts_over=False,
        rewires=True,
    ),
    # The classic fold. It opens no way for another of its kind, so it need not start over.
    Pass(partial(_sweep, _fold_adjacent), lambda options: True, starts_over=False),
    # Parallel linear branches become one layer, with no more arithmetic.
    Pass(lambda graph, _: merge_branches(graph), _wants_merging, rewires=True),
    # An affine node goes, its scale and its shift each in whichever direction is open.
    Pass(partial(_sweep, _fold_whole), lambda options: not options.adjacent_only),
    # A chain that cannot go is left as fewer nodes.
    Pass(partial(_sweep, _fold_half), lambda options: not options.adjacent_only),
    # Layers in a row become one. That comes late, since each of them may have a BN to absorb.
    Pass(lambda graph, _: merge_sequences(graph), _wants_merging, rewires=True),
    # Positive scales move between neighbouring layers until their weights' ranges are even.
    Pass(lambda graph, _: equalize(graph), lambda options: options.equalize, starts_over=False),
    # Each BN that stays gets another form.
    Pass(_change_forms, lambda options: bool(options.kept_as), starts_over=False),
)

"""The passes that remove affine nodes, by moving their scales and shifts into other layers."""

from collections.abc import Callable
from dataclasses import replace

from bnfold.engine.ir.change import Component
from bnfold.engine.ir.graph import Graph, bypass
from bnfold.engine.ir.reasons import Cause, Direction, Move
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.casts import Cast, cancel_casts
from bnfold.engine.ops.linear import Linear
from bnfold.engine.passes.chains import cancels, join_chains, shorten
from bnfold.engine.solver.barriers import Barriers
from bnfold.engine.solver.moves import MoveFailed, Plan, attempt
from bnfold.engine.solver.propagation import TooFar
from bnfold.options import FoldOptions

_SCALE_BACK = Component.SCALE, Direction.BACK
_SCALE_FORWARD = Component.SCALE, Direction.FORWARD
_SHIFT_BACK = Component.SHIFT, Direction.BACK
_SHIFT_FORWARD = Component.SHIFT, Direction.FORWARD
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
_SCALE_PLANS: tuple[Plan, ...] = ((_SCALE_BACK,), (_SCALE_FORWARD,))
# Plans that visit this few nodes come first: they disturb least, and cost the same at any depth.
_NEARBY = 64


def fold_adjacent(graph: Graph, options: FoldOptions) -> bool:
    """The classic fold, into the layer just before."""
    return _sweep(_fold_adjacent, graph, options)


def fold_anywhere(graph: Graph, options: FoldOptions) -> bool:
    """An affine node goes, its scale and its shift each in whichever direction is open."""
    return _sweep(_fold_whole, graph, options)


def shorten_chains(graph: Graph, options: FoldOptions) -> bool:
    """A chain that cannot go is left as fewer nodes."""
    return _sweep(_fold_half, graph, options)


def _sweep(
    fold: Callable[[Affine, Barriers, bool], bool], graph: Graph, options: FoldOptions
) -> bool:
    join_chains(graph)
    barriers = Barriers()
    progress = False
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
    reason = node.reason
    if not node.state.statistics:
        progress = shorten(node) or _try(node, _HALF_PLANS, barriers, spares_int8)
    elif _may_end_as_an_add(node) and _try(node, _SCALE_PLANS, barriers, spares_int8):
        node.state, progress = replace(node.state, statistics=None), True
    else:
        progress = shorten(node)
    node.reason = reason
    return progress


def _may_end_as_an_add(node: Affine) -> bool:
    """A chain of a BN and arithmetic, such as a bias, is better left as an Add than as a BN."""
    return any(origin.kind == "arithmetic" for origin in node.origins) and not cancels(node)


def change_forms(graph: Graph, options: FoldOptions) -> bool:
    """Each BN that stays gets the form that `kept_as` names."""
    norms = [n for n in graph.remaining(Affine) if n.state.statistics and not n.locked]
    for node in norms:
        # A convolution has one to three axes besides the batch and the channels.
        fits = len(node.inputs[0].shape or ()) in (3, 4, 5)
        # onnxruntime has no convolution in these types.
        fits &= node.precision.dtype.name not in ("float64", "bfloat16")
        node.form = options.kept_as if fits else "arithmetic"
        node.rewritten = True
    return bool(norms)


def _try(node: Affine, plans: tuple[Plan, ...], barriers: Barriers, spares_int8: bool) -> bool:
    failures: dict[Move, MoveFailed] = {}
    untried = list(plans)
    liftable = None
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

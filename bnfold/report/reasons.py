"""The words for why a layer stays."""

from bnfold.engine.ir.change import Component
from bnfold.engine.ir.reasons import Cause, CauseKind, Direction, Obstacle, Reason
from bnfold.engine.outcome import LayerStatus
from bnfold.report.entries import Layer
from bnfold.report.spelling import spell_options

_STAYS = ", and must stay in a kept class"
# A clause that starts with "which" or "whose" follows the name of a node, and can be turned into
# a sentence about the layer itself. Anything else stands alone.
WORDS: dict[CauseKind, str] = {
    "no_rule": "which has no rule",
    "not_linear": "which is not linear",
    "negative_scale": "which a negative scale cannot cross",
    "pads": "which pads with {}",
    "counts_padding": "which averages over its padding",
    "adds_up": "which would add up a shift",
    "uneven_shift": "which would spread a shift unevenly",
    "mixes_channels": "which mixes channels",
    "multiplies": "which multiplies two tensors",
    "broadcasts": "which broadcasts one value over the channels",
    "conflict": "whose tensors would need different changes",
    "cycle": "which leads back to the layer itself",
    "other_axis": "whose channels lie along another axis",
    "no_bias": "which has no bias",
    "output_not_linear": "whose output is not linear",
    "undoes_zero": "which would have to undo a scale of zero",
    "hidden_channels": "whose run-time sizes hide where the channels go",
    "unknown": "whose {} is not known",
    "missing": "whose {} is missing",
    "run_time": "whose {} is computed at run time",
    "overridable": "whose {} can be overridden by an input; pass <freeze_initializers=True>",
    "quantized": "whose {} is quantized",
    "not_evaluated": "whose {} comes from {}, which bnfold does not evaluate",
    "unsupported": "whose {} is of a form that no fold can use",
    "not_per_channel": "which is no scale or shift for each channel",
    "second_output": "which has a second output",
    "training": "which is in training mode, and so uses {} at run time",
    "run_time_norm": "{}: it normalizes with statistics of its input at run time",
    "fused": "which is part of a decomposed {} that runtimes fuse",
    "in_place": "whose tensor is also changed in place, through a view or another name",
    "in_body": (
        "it is inside torch.cond, an enabled autocast or enable_grad, whose bodies are not folded"
    ),
    "not_reached": "the example never reached it",
    "not_traced": "the code around it cannot be traced",
    "tied": "whose table is read elsewhere too, and would have to be stored twice",
    "not_finite": "whose weights are not finite",
    "zero_scale": "a channel whose scale is zero",
    "overflow": "whose {} would overflow {}",
    "underflow": "whose weights would underflow {}",
    "far_scale": "the accuracy of {}: a scale too far from one for other layers to undo",
    "swamps": "the accuracy of {}: a shift that would swamp a tensor that other layers read",
    "cancels": "the accuracy of {}: a shift so large that the next layer would lose its digits",
    "hurts_quantization": "its uneven {} would spoil a later quantization; "
    "<fold_all=True> folds it",
    "fixed_scales": "whose weight is quantized with scales that cannot take this one",
    "no_opposite": "whose weight is quantized, with an integer that a negative scale cannot flip",
    "adds_nodes": "the nodes that it would add elsewhere",
    "graph_end": "the graph {} {}",
    "model_end": "the model's {}",
    "captured": "whose body reads {}",
    "joins": "it joins {} to {}",
    "kept": "which <keep> names",
    "not_adjacent": "it is not the only reader of a layer's output, and "
    "<adjacent_only=True> is set",
    "folding_off": "folding is off",
    "in_code": "which is written out in a forward method" + _STAYS,
    "called_again": "which is called more than once" + _STAYS,
    "hooked": "which has hooks" + _STAYS,
    "crosses_modules": "its fold would change what other modules of the kept class return; "
    "<fold_all=True> folds it",
    "crosses_branches": "its fold would change what other modules of the kept class return, "
    "which another branch, flag or size may use",
    "returned": "{}, which returns the tensor that its fold would change",
    "listed": "{}, which computes with weights that its fold would change",
    "copies_weight": "whose weight is shared, and would have to be copied",
    "recurrent": "which is recurrent" + _STAYS,
    "shared": "whose {} is shared or computed" + _STAYS,
    "as_a_whole": "which can only be removed as a whole in a kept class",
    "read_only": "whose numbers cannot be rewritten in a kept class",
    "takes_no_bias": "which cannot be given a bias in a kept class",
}  # fmt: skip
_FORMS = {"conv": "a depthwise convolution", "arithmetic": "a Mul and an Add"}


def as_layer(status: LayerStatus) -> Layer:
    if status.reason is None:
        return Layer(status.name, status.kind, "folded")
    form = f"; it stays as {_FORMS[status.form]}" if status.form else ""
    return Layer(
        status.name,
        status.kind,
        "kept",
        reason=_sentence(status.reason, with_names=True) + form,
        cause=_sentence(status.reason, with_names=False) + form,
        form=status.form,
        is_like_a_norm=status.is_like_a_norm,
    )


def _sentence(reason: Reason, with_names: bool) -> str:
    if isinstance(reason, Cause):
        return _about_itself(reason)
    blockers = {move: _obstacle(obstacle, with_names) for move, obstacle in reason.items()}
    for component in (Component.SHIFT, Component.SCALE):
        ahead = blockers.get((component, Direction.FORWARD))
        behind = blockers.get((component, Direction.BACK))
        if ahead and ahead == behind:
            return f"the {component.value} is blocked ahead and behind by {behind}"
        if ahead and behind:
            return f"the {component.value} is blocked ahead by {ahead}, and behind by {behind}"
    return "; ".join(
        f"the {component.value} is blocked {direction.value} by {blocker}"
        for (component, direction), blocker in blockers.items()
    )


def _about_itself(cause: Cause) -> str:
    if cause.kind == "kept":
        return spell_options("<keep> names it")
    clause = _clause(cause)
    first, _, rest = clause.partition(" ")
    return {"which": f"it {rest}", "whose": f"its {rest}"}.get(first, clause)


def _obstacle(obstacle: Obstacle, with_names: bool) -> str:
    cause, op = obstacle.cause, obstacle.op
    if not obstacle.node:
        return _clause(cause)
    subject = obstacle.node if with_names else f"{'an' if op[:1].lower() in 'aeiou' else 'a'} {op}"
    if cause.kind == "no_rule":
        return f"{subject} ({op})" if with_names else subject
    return f"{subject}, {_clause(cause)}"


def _clause(cause: Cause) -> str:
    details = (_obstacle(d, True) if isinstance(d, Obstacle) else d for d in cause.details)
    return spell_options(WORDS[cause.kind]).format(*details)

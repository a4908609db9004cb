"""What each output of a module has been through, seen in one run of it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bnfold.arrays import coarsest
from bnfold.errors import pass_on
from bnfold.runtime.runner import Effect, Lineage
from bnfold.torch_model.arrays import type_name
from bnfold.torch_model.compat.internals import pytree

_LISTED: dict[Effect, str] = {
    "size": "sym_size sym_numel",
    "choose": "topk sort argsort nms nonzero argwhere unique masked_select",
    "jump": "round floor ceil trunc sign remainder fmod threshold hardshrink",
    "quantize": "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
    "fused_moving_avg_obs_fake_quant",
    "clip": "relu relu6 leaky_relu prelu hardtanh clamp clip clamp_min clamp_max sigmoid tanh gelu "
    "hardsigmoid hardswish silu elu softplus where masked_fill maximum minimum",
    "normalize": "softmax log_softmax layer_norm group_norm rms_norm instance_norm",
}
_EFFECTS = {op: effect for effect, ops in _LISTED.items() for op in ops.split()}


def effect_of(op: str, operands: Sequence[Any], results: Sequence[Any]) -> Effect | None:
    if op == "where" and len(operands) == 1:
        return "choose"
    reads_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in operands)
    writes_integers = any(isinstance(y, Tensor) and not y.is_floating_point() for y in results)
    if op not in _EFFECTS and reads_floats and writes_integers:
        return "jump"
    return _EFFECTS.get(op)


class LineageRecorder(TorchFunctionMode):
    """Hands the lineage of each operation's operands on to its results."""

    def __init__(self) -> None:
        super().__init__()
        self._lineages = WeakIdKeyDictionary()

    def lineage(self, tensor: Tensor) -> Lineage:
        return self._lineages.get(tensor, Lineage())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = pass_on(func, args, kwargs)
        op = getattr(func, "__name__", "").partition(".")[0]
        results = _tensors_in(args[0] if op == "__setitem__" else returned)
        operands = _tensors_in((args, kwargs))
        effect = effect_of(op.removesuffix("_"), operands, results)
        precision = coarsest(type_name(y.dtype) for y in results)
        own = Lineage(precision, frozenset([effect] if effect else []))
        for result in results:
            self._lineages[result] = Lineage.merged([own, *map(self.lineage, operands)])
        return returned


class EqualScores(TorchFunctionMode):
    """Notes whether an operation orders floats of which some are equal."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = pass_on(func, args, kwargs)
        op = getattr(func, "__name__", "").partition(".")[0]
        if op in ("topk", "sort", "argsort", "nms"):
            operands = _tensors_in((args, kwargs))
            scores = operands[1 if op == "nms" else 0]
            if op == "topk" and returned[0].numel():
                scores = scores[scores >= returned[0].min()]
            self.found |= scores.is_floating_point() and len(scores.unique()) < scores.numel()
        return returned


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]

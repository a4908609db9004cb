"""What one run of a module shows: each operation, and what each tensor has been through."""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bnfold.arrays import coarsest
from bnfold.errors import pass_on
from bnfold.runtime.runner import Effect, Lineage, Operation
from bnfold.torch_model.arrays import real_array, type_name
from bnfold.torch_model.compat.internals import pytree
from bnfold.torch_model.trace.capture import users_line
from bnfold.torch_model.trace.watching import Watcher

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


class Recorder(Watcher):
    def __init__(self, inputs: Sequence[Tensor] = ()) -> None:
        """It keeps the result of each operation that follows from these `inputs`."""
        super().__init__()
        self._lineages = WeakIdKeyDictionary()
        self._operations: list[Operation] = []
        # For each tensor that follows from the inputs, the operations that it is the result of.
        self._sources = WeakIdKeyDictionary()
        for tensor in inputs:
            self._sources[tensor] = ()

    def lineage(self, tensor: Tensor) -> Lineage:
        return self._lineages.get(tensor, Lineage())

    def leading_to(self, outputs: Sequence[Any]) -> list[Operation]:
        needed = set(self._sources_of(_tensors_in(outputs)))
        for index in reversed(range(len(self._operations))):
            needed.update(self._operations[index].operands if index in needed else ())
        places = {index: place for place, index in enumerate(sorted(needed))}
        chosen = (self._operations[index] for index in places)
        return [replace(x, operands=tuple(places[i] for i in x.operands)) for x in chosen]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = pass_on(func, args, kwargs)
        op = getattr(func, "__name__", "").partition(".")[0].strip("_")
        operands = _tensors_in((args, kwargs))
        results = _tensors_in(args[0] if op == "setitem" else returned)
        effect = effect_of(op, operands, results)
        precision = coarsest(type_name(y.dtype) for y in results)
        own = Lineage(precision, frozenset([effect] if effect else []))
        lineage, sources = (
            Lineage.merged([own, *map(self.lineage, operands)]),
            self._sources_of(operands),
        )
        follows_inputs = any(operand in self._sources for operand in operands)
        for result in results:
            self._lineages[result] = lineage
            if follows_inputs and result.layout == torch.strided:
                self._add(op, result, sources)
        return returned

    def _add(self, op: str, result: Tensor, sources: tuple[int, ...]) -> None:
        module = self.running[-1] if self.running else None
        path = "" if module is None else self.paths[module]
        is_torchs = type(module).__module__.startswith("torch.")
        line = "" if is_torchs else users_line(traceback.extract_stack())
        self._sources[result] = (len(self._operations),)
        self._operations.append(Operation(path, op, line, real_array(result), sources))

    def _sources_of(self, tensors: list[Tensor]) -> tuple[int, ...]:
        return tuple(index for tensor in tensors for index in self._sources.get(tensor, ()))


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]

"""The outline of a traced PyTorch graph, and models made of its parts."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from bnfold.runtime.runner import Run, Runner, Tensors, coarsest, failure
from bnfold.torch_model.arrays import from_numpy, to_numpy
from bnfold.torch_model.compat.tf32 import full_precision
from bnfold.torch_model.model import Trace
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.capture import explain
from bnfold.torch_model.trace.copies import eval_copy, typical_tensor
from bnfold.torch_model.trace.state import repeatable
from bnfold.verification.regions.graph import Effect, Outline, Step

_LISTED: dict[Effect, str] = {
    "size": "sym_size sym_numel",
    "jump": "round floor ceil trunc sign remainder fmod threshold hardshrink "
    "fake_quantize_per_tensor_affine",
    "clip": "relu relu6 hardtanh clamp clamp_min clamp_max sigmoid hardsigmoid hardswish tanh gelu "
    "silu elu softplus where masked_fill maximum minimum",
    "normalize": "softmax log_softmax layer_norm group_norm rms_norm instance_norm",
}
_EFFECTS = {op: effect for effect, ops in _LISTED.items() for op in ops.split()}


class TorchOutline(Outline):
    def __init__(
        self, trace: Trace, inputs: list[str], outputs: list[str], device: torch.device | None
    ) -> None:
        self._module = eval_copy(trace.module, device) if device else trace.module
        self._device = device or typical_tensor(self._module).device
        graph = trace.module.graph
        self._names = {
            node: trace.labels.get(node.name, f"{node.name} (new)") for node in graph.nodes
        }
        self._names |= dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._stored = {
            self._names[node]: attrgetter(str(node.target))(self._module)
            for node in graph.find_nodes(op="get_attr")
        }
        steps = [self._step(node) for node in graph.nodes if node.op == "call_function"]
        returned = filter(_is_tensor, _nodes_in(graph.output_node().args))
        for name, node in zip(outputs, returned, strict=True):
            steps.append(Step("output", [self._names[node]], [name], None, None))
        super().__init__(inputs, outputs, steps)

    def can_cut(self, name: str) -> bool:
        node = getattr(self.producers.get(name), "source", None)
        return node is None or _is_tensor(node)

    def stores_the_same(self, name: str, other: TorchOutline, other_name: str) -> bool:
        ours, theirs = self._stored.get(name), other._stored.get(other_name)
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            return ours is theirs or (ours.dtype == theirs.dtype and torch.equal(ours, theirs))
        # The bodies of torch.cond and its kin.
        return hasattr(ours, "code") and getattr(ours, "code", 0) == getattr(theirs, "code", 1)

    def observe(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        with repeatable(self._module):
            return self.run(self.steps, feed, names)

    def part(
        self, steps: list[Step], example: Tensors, writes: Sequence[str], jitter: Any = None
    ) -> Runner:
        stored = (self._stored.get(name) for step in steps for name in step.inputs)
        types = {str(getattr(x, "dtype", "")) for x in (*stored, *example.values())}
        types = {name.removeprefix("torch.") for name in types}
        return _Part(lambda feed: self.run(steps, feed, writes), coarsest(types))

    def run(self, steps: list[Step], feed: Tensors, writes: Sequence[str]) -> Tensors:
        known: dict[str, Any] = {name: from_numpy(x).to(self._device) for name, x in feed.items()}
        last_reader, wanted, results = {n: s for s in steps for n in s.inputs}, set(writes), {}

        def value(node: fx.Node) -> Any:
            name = self._names[node]
            return known[name] if name in known else self._stored[name]

        try:
            with torch.no_grad(), full_precision():
                for step in steps:
                    if node := step.source:
                        args, kwargs = fx.map_arg((node.args, node.kwargs), value)
                        y = node.target(*args, **kwargs)
                    else:
                        y = (self._stored | known)[step.inputs[0]]
                    (name,) = step.outputs
                    known.setdefault(name, y)
                    if name in wanted:
                        results[name] = to_numpy(real_copy(y))
                    for done in (n for n in step.inputs if last_reader[n] is step):
                        known.pop(done, None)
        except Exception as error:
            raise failure(error, explain(error)) from error
        return results

    def _step(self, node: fx.Node) -> Step:
        op, traced = op_name(node), node.meta.get("val")
        results = traced if isinstance(traced, tuple | list) else [traced]
        is_discrete = any(isinstance(y, Tensor) and not y.is_floating_point() for y in results)
        operands = _nodes_in((node.args, node.kwargs))
        settings = node.target, repr(fx.map_arg((node.args, node.kwargs), lambda operand: "tensor"))
        effect = "jump" if is_discrete else _EFFECTS.get(op)
        return Step(
            op, [self._names[n] for n in operands], [self._names[node]], settings, node, effect
        )


class _Part(Runner):
    def __init__(self, run: Run, precision: str) -> None:
        super().__init__([], precision, "PyTorch")
        self._run = run

    def open(self, inner: Sequence[str] = ()) -> Run:
        return self._run


def real_copy(value: Any) -> Tensor:
    """A result may be a buffer that is about to be restored, or be changed in place later."""
    tensor = torch.as_tensor(value)
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).clone()


def _is_tensor(node: fx.Node) -> bool:
    # The nodes that a fold adds return tensors, and have no traced value.
    return isinstance(node.meta.get("val", torch.empty(0)), Tensor)


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found

"""A traced PyTorch graph for the region check, and models made of some of its nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, fx

from bnfold.arrays import Array, Arrays, coarsest
from bnfold.inputs.perturbations import jittered
from bnfold.runtime.runner import Lineage, Run, Runner
from bnfold.runtime.torch_recording import effect_of
from bnfold.runtime.torch_runner import running_a_model
from bnfold.torch_model.arrays import from_numpy, like, real_array, to_numpy, type_name
from bnfold.torch_model.compat.tf32 import full_precision
from bnfold.torch_model.model import Trace
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.copies import eval_copy, typical_tensor
from bnfold.torch_model.trace.state import repeatable
from bnfold.verification.regions.graph import GraphAdapter, Lookup, Node


class TorchGraph(GraphAdapter):
    def __init__(self, trace: Trace, inputs: list[str], device: torch.device | None) -> None:
        self._module = eval_copy(trace.module, device) if device else trace.module
        graph = trace.module.graph
        names = {node: trace.labels.get(node.name, f"{node.name} (new)") for node in graph.nodes}
        names |= dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._stored = {
            names[node]: attrgetter(str(node.target))(self._module)
            for node in graph.find_nodes(op="get_attr")
        }
        self._names, self._device = names, device or typical_tensor(self._module).device
        nodes = [_node(node, names) for node in graph.nodes if node.op == "call_function"]
        returned = filter(_is_tensor, _nodes_in(graph.output_node().args))
        for name, node in zip(trace.outputs, returned, strict=True):
            nodes.append(Node(op="output", inputs=[names[node]], outputs=[name]))
        super().__init__(inputs, trace.outputs, nodes)

    def can_cut(self, name: str) -> bool:
        node = self.producers.get(name)
        return node is None or node.source is None or _is_tensor(node.source)

    def stores_the_same(self, name: str, other: TorchGraph, other_name: str) -> bool:
        ours, theirs = self._stored.get(name), other._stored.get(other_name)
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            is_alike = ours.dtype == theirs.dtype
            return ours is theirs or (is_alike and torch.equal(ours, theirs.to(ours.device)))
        # The bodies of torch.cond and its kin.
        are_bodies = isinstance(ours, fx.GraphModule) and isinstance(theirs, fx.GraphModule)
        return are_bodies and ours.code == theirs.code  # type: ignore[union-attr]

    def constant(self, name: str) -> Array | None:
        tensor = self._stored.get(name)
        is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        return to_numpy(self._stored[name]) if is_dense else None

    def observe(self, feed: Arrays, names: Sequence[str]) -> Arrays:
        with repeatable(self._module):
            return self._run(self.nodes, names, self._stored, feed)

    def subgraph(self, nodes: list[Node], example: Arrays, writes: Sequence[str]) -> Runner:
        read = (name for node in nodes for name in node.inputs)
        stored = {name: self._stored[name] for name in read if name in self._stored}
        results = [node.source.meta.get("val") for node in nodes if node.source]
        values = (*stored.values(), *example.values(), *results)
        lineage = Lineage(
            coarsest(type_name(getattr(x, "dtype", None)) for x in values),
            frozenset(node.effect for node in nodes if node.effect),
        )
        return _Subgraph(partial(self._run, nodes, writes), stored, list(writes), lineage)

    def _run(
        self, nodes: list[Node], writes: Sequence[str], stored: Mapping[str, Any], feed: Arrays
    ) -> Arrays:
        known: dict[str, Any] = {name: from_numpy(x).to(self._device) for name, x in feed.items()}
        last_reader = {name: node for node in nodes for name in node.inputs}
        wanted, results = set(writes), {}

        def value_of(name: str) -> Any:
            return known[name] if name in known else stored[name]

        with torch.no_grad(), full_precision():
            for node in nodes:
                if call := node.source:
                    args, kwargs = fx.map_arg(
                        (call.args, call.kwargs), lambda n: value_of(self._names[n])
                    )
                    with running_a_model():
                        y = call.target(*args, **kwargs)
                else:
                    y = value_of(node.inputs[0])
                (name,) = node.outputs
                # What it is fed takes the place of what a node of its own computes.
                known.setdefault(name, y)
                if name in wanted:
                    results[name] = real_array(y)
                for operand in node.inputs:
                    if last_reader[operand] is node:
                        known.pop(operand, None)
        return results


class _Subgraph(Runner):
    def __init__(
        self,
        run: Callable[..., Arrays],
        stored: dict[str, Any],
        writes: list[str],
        lineage: Lineage,
    ) -> None:
        """`run` takes the stored tensors, and then an input."""
        super().__init__([], writes, "PyTorch")
        self._run, self._stored, self._lineage = run, stored, lineage

    def open(self, inner: Sequence[str] = ()) -> Run:
        return partial(self._run, self._stored)

    def lineage(self, output: str) -> Lineage:
        return self._lineage

    def open_jittered(self, step: float, rng: Generator) -> Run:
        stored = dict(self._stored)
        for name, x in self._stored.items():
            if isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided:
                stored[name] = like(jittered(to_numpy(x), step, rng), x)
        return partial(self._run, stored)


def _node(call: fx.Node, names: Mapping[fx.Node, str]) -> Node:
    op, traced = op_name(call), call.meta.get("val")
    operands = _nodes_in((call.args, call.kwargs))
    results = traced if isinstance(traced, tuple | list) else [traced]
    inputs = [names[operand] for operand in operands]
    plain_arguments = repr(fx.map_arg((call.args, call.kwargs), lambda operand: "tensor"))
    return Node(
        op=op,
        inputs=inputs,
        outputs=[names[call]],
        settings=(call.target, plain_arguments),
        source=call,
        effect=effect_of(op, [operand.meta.get("val") for operand in operands], results),
        lookup=Lookup(inputs[0], inputs[1]) if op == "embedding" else None,
    )


def _is_tensor(node: fx.Node) -> bool:
    # The nodes that a fold adds return tensors, and have no traced value.
    return isinstance(node.meta.get("val", torch.empty(0)), Tensor)


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found

"""Capture a module, fold its view, and write the result as a graph or into the user's class."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from bnfold.atomic import replacing
from bnfold.engine.graph import Value
from bnfold.engine.outcome import Outcome
from bnfold.engine.planner import Options, fold_graph
from bnfold.errors import InputError
from bnfold.report import Size
from bnfold.torch_model.aliasing import op_name
from bnfold.torch_model.calling import Flat, output_names
from bnfold.torch_model.capture import Capture, explain, quietly
from bnfold.torch_model.context import Scope
from bnfold.torch_model.folded_module import FoldedModule
from bnfold.torch_model.preparing import eval_copy
from bnfold.torch_model.program import Program, Tapped
from bnfold.torch_model.reader import read
from bnfold.torch_model.write_back import WriteBack
from bnfold.torch_model.writer import write

log = logging.getLogger(__name__)

# Runs a model on flat inputs, and returns its inner tensors by name.
Taps = Callable[[Sequence[Tensor]], dict[str, Tensor]]


@dataclass
class Folded:
    model: nn.Module
    outcome: Outcome
    before: Size
    after: Size
    checkpoints: list[str]
    covers_every_fold: bool
    original_taps: Taps
    taps: Taps


def fold_captured(capture: Capture, options: Options, *, keep_class: bool) -> Folded:
    log.info("Folding")
    scope = read(Program(capture))
    before = _size(scope.program, capture.flat.model)
    write_back = WriteBack(scope) if keep_class else None
    if write_back:
        write_back.restrict()
    fold_graph(scope.view, replace(options, merge=options.merge and not keep_class))
    outcome = Outcome([scope.view])
    if write_back:
        return _into_class(capture, write_back, outcome, before)
    return _into_graph(capture, scope, outcome, before)


def _into_graph(capture: Capture, scope: Scope, outcome: Outcome, before: Size) -> Folded:
    names = set(outcome.checkpoints)
    labels: dict[Value, str] = {}
    taken = set(output_names(capture.returns))
    for node, value in scope.values.items():
        if value.name in names:
            label = scope.names.of_node(node)
            labels[value] = f"{label} ({node.name})" if label in taken else label
            taken.add(label)
    nodes = write(scope)
    graph = scope.program.to_module()
    ranks = [tensor.dim() for tensor in capture.example]
    model = FoldedModule(graph, capture.flat.calling, capture.returns, ranks, capture.guards)
    original = Tapped(Program(capture).to_module(), {v.name: label for v, label in labels.items()})
    taps = Tapped(graph, {nodes[value].name: label for value, label in labels.items()})
    after = _size(scope.program, model)
    return Folded(model, outcome, before, after, list(labels.values()), True, original, taps)


def _into_class(capture: Capture, write_back: WriteBack, outcome: Outcome, before: Size) -> Folded:
    model = eval_copy(capture.flat.model)
    write_back.write(model)
    found = [write_back.observable(name) for name in outcome.checkpoints]
    paths = [p for p in dict.fromkeys(found) if p and p not in output_names(capture.returns)]
    removed = sum(
        len(node.sources) - node.rewritten * (not node.removed)
        for node in outcome.nodes
        if node.removed or node.rewritten
    )
    after = replace(before, nodes=before.nodes - removed, bytes=_byte_count(model))
    taps = [_hooked(flat, paths) for flat in (capture.flat, Flat(model, capture.flat.calling))]
    return Folded(model, outcome, before, after, paths, all(found), *taps)


def _hooked(flat: Flat, paths: list[str]) -> Taps:
    def run(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        taps: dict[str, Tensor] = {}

        def keep(path: str) -> Callable[..., None]:
            return lambda module, args, out: taps.update(
                {path: out.clone()} if isinstance(out, Tensor) else {}
            )

        hooks = [flat.model.get_submodule(p).register_forward_hook(keep(p)) for p in paths]
        try:
            flat(*tensors)
        finally:
            for hook in hooks:
                hook.remove()
        return taps

    return run


def _size(program: Program, module: nn.Module) -> Size:
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    ops = [op_name(n) for n in calls if n.target is not getattr and not n.meta.get("is_constant")]
    return Size(len(ops), sum(op.startswith("conv") for op in ops), _byte_count(module))


def _byte_count(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def save_program(model: nn.Module, capture: Capture, path: Path) -> None:
    """Write a .pt2 that is called like the example, with the dimensions that were dynamic."""
    dynamic = ShapesCollection()
    for tensor, shape in zip(capture.traced, capture.shapes, strict=True):
        dynamic[tensor] = {axis: Dim.AUTO for axis, n in enumerate(shape) if isinstance(n, str)}
    args, kwargs = capture.flat.calling.spread(capture.traced)
    try:
        with torch.no_grad(), quietly():
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic, strict=False)
    except Exception as error:
        raise InputError(f"the model cannot be saved as .pt2: {explain(error)}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with replacing(path) as stream, quietly():
        torch.export.save(program, stream)

"""Capture a module, fold its view, and write the result as a graph or into the user's class."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim, ShapesCollection

from bnfold.atomic import replacing
from bnfold.engine.edits import Remove, Replace
from bnfold.engine.outcome import Outcome
from bnfold.engine.planner import Options, fold_graph
from bnfold.errors import InputError
from bnfold.folded import Folded
from bnfold.report import Size
from bnfold.torch_model.aliasing import op_name
from bnfold.torch_model.assumptions import Assumptions
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.capture import (
    Capture,
    all_axes,
    batch_axes,
    capture,
    explain,
    no_axes,
)
from bnfold.torch_model.class_writer import ClassWriter
from bnfold.torch_model.folded_module import FoldedModule
from bnfold.torch_model.labels import Labels
from bnfold.torch_model.model import TorchModel, Trace
from bnfold.torch_model.preparing import eval_copy
from bnfold.torch_model.process import quietly
from bnfold.torch_model.program import Program
from bnfold.torch_model.reader import read
from bnfold.torch_model.writer import write

log = logging.getLogger(__name__)


def fold(model: TorchModel, options: Options, *, keep_class: bool) -> Folded:
    flat, example = model.flat, model.example
    captured = capture(flat, example, [axes(example) for axes in (all_axes, batch_axes, no_axes)])
    log.info("Folding")
    scope = read(Program(captured))
    before, labels = _size(scope.program, flat.model), Labels(captured, scope.names)
    if class_writer := keep_class and ClassWriter(scope):
        class_writer.restrict()
    elif lost := [name for name in captured.state if name not in scope.program.state]:
        raise InputError(
            f"forward keeps state in {', '.join(lost)}, which a captured graph would hold "
            "constant: pass keep_class=True"
        )
    edits = fold_graph(scope.view, replace(options, merge=options.merge and not keep_class))
    outcome, warnings = Outcome([scope.view]), scope.names.untrained_warnings()
    module: nn.Module
    trace: Callable[[], Trace | None]
    if class_writer:
        class_writer.write(module := eval_copy(flat.model), edits)
        gone = [edit for edit in edits if isinstance(edit, Remove | Replace)]
        fewer = sum(len(edit.sources) - isinstance(edit, Replace) for edit in gone)
        after = replace(before, nodes=before.nodes - fewer, bytes=_byte_count(module))
        if changed := class_writer.changed_returns(edits):
            warnings.append(
                f"only the whole model computes the same: {', '.join(changed)} now return "
                "something else; name those that you use with keep="
            )
        trace = partial(labels.of_class, module, edits)
    else:
        nodes, graph = write(scope.program, edits), scope.program.to_module()
        module = FoldedModule(graph, flat.calling, captured.returns, captured.conditions)
        after, trace = _size(scope.program, module), partial(labels.of_graph, graph, nodes)
        warnings += captured.batch_warnings()
    original = TorchModel(flat, example, captured.shapes, labels.of_original)
    result = TorchModel(Flat(module, flat.calling), example, captured.shapes, trace)
    fates, save = scope.names.by_module(outcome.fates), partial(_save, module, captured)
    folded = Folded(original, result, save, outcome, fates, (before, after), warnings)
    if keep_class:
        traced = [tuple(tensor.shape) for tensor in captured.traced]
        names = flat.calling.nest.names
        folded.assumptions = Assumptions(captured.conditions, traced, names, "anything")
    return folded


def _size(program: Program, module: nn.Module) -> Size:
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    ops = [op_name(n) for n in calls if n.target is not getattr and not n.meta.get("is_constant")]
    return Size(len(ops), sum(op.startswith("conv") for op in ops), _byte_count(module))


def _byte_count(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _save(model: nn.Module, capture: Capture, path: Path) -> None:
    """Write a .pt2 that is called like the example, with the dimensions that were dynamic."""
    if path.suffix.lower() != ".pt2":
        raise InputError(f"cannot write {path}: a PyTorch model is saved as .pt2 or .onnx")
    dynamic = ShapesCollection()
    for tensor, shape in zip(capture.traced, capture.shapes, strict=True):
        dynamic[tensor] = {axis: Dim.AUTO for axis, n in enumerate(shape) if isinstance(n, str)}
    args, kwargs = capture.flat.calling.unflatten(capture.traced)
    try:
        with torch.no_grad(), quietly():
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic, strict=False)
    except Exception as error:
        raise InputError(f"the model cannot be saved as .pt2: {explain(error)}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with replacing(path) as stream, quietly():
        torch.export.save(program, stream)

"""Capture a module, fold its view, and write the result as a graph or into the user's class."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import nn

from bnfold.engine.edits import Remove, Replace
from bnfold.engine.outcome import Outcome
from bnfold.engine.passes.schedule import Options, fold_graph
from bnfold.errors import InputError
from bnfold.folded import Folded
from bnfold.report.records import Size
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.fold.class_writer import ClassWriter
from bnfold.torch_model.fold.reader import read
from bnfold.torch_model.fold.writer import write
from bnfold.torch_model.folded_module import FoldedModule
from bnfold.torch_model.model import TorchModel, Trace
from bnfold.torch_model.save.program import save_module
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.capture import (
    all_axes,
    batch_axes,
    capture,
    no_axes,
)
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.trace.labels import Labels
from bnfold.torch_model.trace.program import Program
from bnfold.torch_model.trace.shape_guards import ShapeGuards

log = logging.getLogger(__name__)


def fold_whole(model: TorchModel, options: Options, *, keep_class: bool) -> Folded:
    if keep_class and options.kept_as:
        raise InputError("kept_as needs a graph, and this model keeps its class: export it instead")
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
    edits = fold_graph(scope.view, options)
    outcome, warnings = Outcome([scope.view]), list[str]()
    module: nn.Module
    trace: Callable[[], Trace | None]
    if class_writer:
        class_writer.write(module := eval_copy(flat.model), edits)
        gone = [edit for edit in edits if isinstance(edit, Remove | Replace)]
        fewer = sum(len(edit.sources) - isinstance(edit, Replace) for edit in gone)
        after = replace(before, nodes=before.nodes - fewer, bytes=byte_count(module))
        if changed := class_writer.changed_returns(edits):
            warnings.append(
                f"only the whole model computes the same: {', '.join(changed)} now return "
                "something else; name those that you use with keep="
            )
        trace = partial(labels.of_class, module, edits)
    else:
        nodes, graph = write(scope.program, edits), scope.program.to_module()
        module = FoldedModule(graph, flat.calling, captured.traced_returns, captured.conditions)
        after, trace = _size(scope.program, module), partial(labels.of_graph, graph, nodes)
        warnings += captured.batch_warnings() + scope.names.lost_hook_warnings()
    original = TorchModel(flat, example, captured.shapes, labels.of_original)
    result = TorchModel(Flat(module, flat.calling), example, captured.shapes, trace)
    statuses = scope.names.by_module(outcome.statuses)
    save = partial(save_module, flat.model if keep_class else None, module, captured)
    folded = Folded(original, result, save, outcome, statuses, (before, after), warnings)
    if keep_class:
        traced = [tuple(tensor.shape) for tensor in captured.traced]
        names = flat.calling.nest.names
        folded.provenance.assumptions = ShapeGuards(captured.conditions, traced, names, "anything")
    return folded


def _size(program: Program, module: nn.Module) -> Size:
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    ops = [op_name(n) for n in calls if n.target is not getattr and not n.meta.get("is_constant")]
    return Size(len(ops), sum(op.startswith("conv") for op in ops), byte_count(module))


def byte_count(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))

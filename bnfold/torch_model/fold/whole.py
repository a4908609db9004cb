"""Capture a module, fold its view, and write the result as a graph or into the user's class."""

import inspect
import logging
from dataclasses import replace

from torch import nn

from bnfold.engine.edits import Remove, Replace
from bnfold.engine.ir.reasons import Cause, Obstacle
from bnfold.engine.outcome import LayerStatus, Outcome, Summary
from bnfold.engine.passes.schedule import fold_graph
from bnfold.errors import InputError
from bnfold.guards.types import assumed_types
from bnfold.options import FoldOptions
from bnfold.report.entries import Size
from bnfold.report.messages import Refuse, Warn, some
from bnfold.torch_model.fold.class_writer import ClassWriter
from bnfold.torch_model.fold.context import Scope
from bnfold.torch_model.fold.reader import read
from bnfold.torch_model.fold.result import ModuleFold
from bnfold.torch_model.fold.writer import write
from bnfold.torch_model.folded_module import FoldedModule
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.seals import seal
from bnfold.torch_model.source.pairs import Source, methods_of
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.capture import (
    Capture,
    NotTraceable,
    all_axes,
    capture,
    no_axes,
)
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.trace.padding import encoders_whose_padding_may_show, with_zeroed_padding
from bnfold.torch_model.trace.passes import runnable_module
from bnfold.torch_model.trace.program import Program
from bnfold.torch_model.trace.recording import Recording, record
from bnfold.torch_model.trace.state import plain_attributes

log = logging.getLogger(__name__)


def fold_into_graph(model: TorchModel, options: FoldOptions) -> ModuleFold:
    if paths := encoders_whose_padding_may_show(model):
        raise NotTraceable(Refuse.NESTED_PADDING(names=some(paths) or "the model"))
    # A sequence that is shorter than any tried may still show its padding.
    captured, scope = _read(with_zeroed_padding(model))
    program, before = scope.program, _size(scope.program, model.flat.model)
    if lost := [name for name in captured.state if name not in program.state]:
        raise InputError(Refuse.STATE_IN_GRAPH(names=", ".join(lost)))
    reads_types = record(model).reads_types
    edits = fold_graph(scope.view, options)
    nodes = write(program, edits)
    module = FoldedModule(
        runnable_module(program),
        model.flat.calling,
        captured.traced_returns,
        captured.conditions,
        tuple(each.dtypes for each in assumed_types(model, reads_types=reads_types)),
        captured.without_autocast,
    )
    attributes = plain_attributes(model.flat, model.example)
    vars(module).update({name: x for name, x in attributes.items() if not hasattr(module, name)})
    summary = _summary(scope, before, _size(program, module))
    if captured.conditions.has_fixed_batch:
        summary.warnings.append(Warn.FIXED_BATCH(batch=len(model.example[0])))
    return replace(
        _result(model, module, captured, summary), graph_nodes=nodes, reads_types=reads_types
    )


def fold_into_class(
    model: TorchModel, options: FoldOptions, whole: Source | None = None
) -> ModuleFold:
    """Only neighbours are folded, so that all other modules return what they did.

    `fold_all` and `equalize` lift that, unless the model has flags, tests a size, or is only a part
    of the `whole` that has this source.
    """
    if options.kept_as:
        raise InputError(Refuse.KEPT_AS_IN_CLASS())
    captured, scope = _read(model)
    before = _size(scope.program, model.flat.model)
    recording = record(model)
    has_branches = bool(whole) or _has_flags(model) or _tests_sizes(captured, recording)
    may_cross = (options.fold_all or options.equalize) and not has_branches

    writer, source = ClassWriter(scope), whole or Source(model.flat.model)
    between = writer.between(recording.pairs)
    apart = {pair: found for pair in between if (found := source.apart(pair))}
    if not may_cross:
        writer.fix_borders(between.values())
    fixed = {between[p].name: Cause(x.stays, x.function) for p, x in apart.items() if x.stays}
    _fix(scope, fixed)
    writer.restrict()
    edits = fold_graph(scope.view, options)
    module = eval_copy(model.flat.model)
    writer.write(module, edits)
    seals = {pair: found for pair, found in apart.items() if between[pair].altered}
    # A part's methods are checked once it is back in the whole.
    seal(module, seals, [] if whole else methods_of(seals.values()))

    removed = sum(len(edit.sources) for edit in edits if isinstance(edit, Remove | Replace))
    added = sum(isinstance(edit, Replace) for edit in edits)
    after = replace(before, nodes=before.nodes - removed + added, bytes=byte_count(module))
    summary = _summary(scope, before, after)
    if not may_cross and any(status.reason for status in summary.statuses):
        cause = Cause("crosses_branches" if has_branches else "crosses_modules")
        summary.statuses = _with_true_reasons(summary.statuses, captured, options, cause, fixed)
    if may_cross and (changed := writer.changed_returns(edits)):
        summary.warnings.append(Warn.CHANGED_RETURNS(modules=", ".join(changed)))
    result = _result(model, module, captured, summary)
    return replace(result, edits=edits, reads_types=recording.reads_types, seals=seals)


def _has_flags(model: TorchModel) -> bool:
    """`forward` takes more than the example's tensors."""
    calling, declared = model.flat.calling, inspect.signature(model.flat.model.forward).parameters
    return bool(calling.nest.plain) or not declared.keys() <= set(calling.arguments)


def _tests_sizes(captured: Capture, recording: Recording) -> bool:
    return recording.reads_sizes and bool(captured.shape_guards().notable())


def _fix(scope: Scope, causes: dict[str, Cause]) -> None:
    for name, cause in causes.items():
        scope.view.values[name].fixed = Obstacle(cause)


def _with_true_reasons(
    statuses: list[LayerStatus],
    captured: Capture,
    options: FoldOptions,
    cause: Cause,
    fixed: dict[str, Cause],
) -> list[LayerStatus]:
    """A border is only the reason where a fold across borders would have done better."""
    scope = read(Program(captured))
    _fix(scope, fixed)
    ClassWriter(scope).restrict()
    fold_graph(scope.view, options)
    freely = scope.names.by_module(Outcome([scope.view]).statuses)
    reasons = {status.name: status.reason for status in freely}
    return [
        replace(status, reason=reasons.get(status.name) or cause) if status.reason else status
        for status in statuses
    ]


def byte_count(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _read(model: TorchModel) -> tuple[Capture, Scope]:
    choices = [all_axes(model.example), model.batch_axes, no_axes(model.example)]
    captured = capture(model.flat, model.example, choices)
    log.info("Folding")
    return captured, read(Program(captured))


def _summary(scope: Scope, before: Size, after: Size) -> Summary:
    outcome = Outcome([scope.view])
    statuses = scope.names.by_module(outcome.statuses)
    return Summary(outcome=outcome, statuses=statuses, before=before, after=after, warnings=[])


def _result(
    model: TorchModel, module: nn.Module, captured: Capture, summary: Summary
) -> ModuleFold:
    original = replace(model, shapes=captured.conditions.shapes)
    result = original.with_module(module)
    return ModuleFold(original=original, result=result, summary=summary, capture=captured)


def _size(program: Program, module: nn.Module) -> Size:
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    ops = [op_name(n) for n in calls if n.target is not getattr and not n.meta.get("is_constant")]
    return Size(len(ops), sum(op.startswith("conv") for op in ops), byte_count(module))

"""The comparisons that each job needs. The judge is told nothing else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from bnfold.arrays import Arrays
from bnfold.inputs.plan import InputPlan
from bnfold.inputs.samples import Sample
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import ends, rename_ends
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import CheckOptions, InputOptions
from bnfold.report.messages import Differs, Note, Undecided
from bnfold.report.records import Check
from bnfold.runtime.float16_runner import Float16Runner
from bnfold.runtime.float32 import float_types
from bnfold.runtime.onnx_draws import has_draws, with_fixed_draws
from bnfold.runtime.pairing import Model, device_of, onnx_runner, paired_runners
from bnfold.runtime.providers import SessionSettings, resolve_provider
from bnfold.runtime.raw_input_runner import RawInputRunner
from bnfold.runtime.rounding import with_real_rounding
from bnfold.runtime.runner import Runner
from bnfold.verification.comparing import differing_input
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import combined, judge
from bnfold.verification.numerics.tolerances import UserTolerance
from bnfold.verification.origin import first_unmatched

if TYPE_CHECKING:
    from bnfold.exporter.stages import Export
    from bnfold.torch_model.fold.result import ModuleFold
    from bnfold.torch_model.trace.shape_guards import ShapeGuards

_OLDEST_OPSET = 7


def require_onnx_providers(options: CheckOptions) -> None:
    """Fail before the work starts."""
    resolve_provider(options.provider_of_reference)
    resolve_provider(options.provider)
    SessionSettings.of(options)


def check_pair(
    reference: Model,
    candidate: Model,
    inputs: InputOptions,
    options: CheckOptions,
    *,
    by_position: bool = False,
    allows_float16: bool = False,
) -> Check:
    """Any two models, such as an ONNX file and its fold."""
    if by_position and isinstance(reference, OnnxModel) and isinstance(candidate, OnnxModel):
        rename_ends(candidate.proto.graph, *ends(reference.proto.graph))
        candidate.content = None
    tolerance = replace(_tolerance(options), allows_float16=allows_float16)
    if isinstance(candidate, OnnxModel) and _has_float16(candidate) and not _has_float16(reference):
        models = [reference, with_real_rounding(candidate)]
        with paired_runners(models, inputs, options, by_position) as (runners, plan):
            rounded = Comparison(runners[0], runners[1], plan)
            return _judge_float16(rounded, candidate, options, tolerance)
    models = [reference, candidate]
    with paired_runners(models, inputs, options, by_position) as (runners, plan):
        check = judge([Comparison(runners[0], runners[1], plan)], tolerance)
    return _with_old_opset_named(check, models)


def check_float16(
    source: OnnxModel, result: OnnxModel, samples: Sequence[Sample], options: CheckOptions
) -> Check:
    """A float32 model against its conversion, on the inputs that the conversion was made for."""
    source, result = with_fixed_draws(source), with_fixed_draws(result)
    with paired_runners([source, with_real_rounding(result)], InputOptions(), options) as opened:
        (reference, rounded), plan = opened
        comparison = Comparison(reference, rounded, replace(plan, samples=samples))
        tolerance = replace(_tolerance(options), allows_float16=True)
        return _judge_float16(comparison, result, options, tolerance)


def _judge_float16(
    rounded: Comparison, file: OnnxModel, options: CheckOptions, tolerance: UserTolerance
) -> Check:
    """A copy with float16's real rounding is judged by its values. Then the file itself runs."""
    check = judge([rounded], tolerance)
    if not check:
        return check
    with onnx_runner(file, options.provider, options) as runner:
        itself = replace(rounded, candidate=Float16Runner(runner), purpose="wiring")
        as_run = judge([itself], tolerance)
    return combined([as_run, check] if as_run else [check, as_run])


def _with_old_opset_named(check: Check, models: Sequence[Model]) -> Check:
    opsets = [protos.opset_of(model.proto) for model in models if isinstance(model, OnnxModel)]
    if check.verdict != "undecided" or min(opsets, default=_OLDEST_OPSET) >= _OLDEST_OPSET:
        return check
    reason = Undecided.OLD_OPSET(opset=min(opsets), oldest=_OLDEST_OPSET, cause=check.reason)
    return replace(check, reason=str(reason))


def _has_float16(model: Model) -> bool:
    if isinstance(model, OnnxModel):
        return "float16" in float_types(model.proto)
    from bnfold.torch_model.model import computes_in_float16

    return computes_in_float16(model)


def check_module_fold(fold: ModuleFold, inputs: InputOptions, options: CheckOptions) -> Check:
    """A module against its fold. Parts are compared on what the example gave them."""
    with ExitStack() as stack:

        def comparison_of(one: ModuleFold, given: InputOptions) -> Comparison:
            runners, plan = stack.enter_context(paired_runners(one.with_traces(), given, options))
            return Comparison(runners[0], runners[1], plan, is_traced=True)

        parts = [
            replace(comparison_of(part, InputOptions()), part=path)
            for path, part in fold.parts.items()
        ]
        whole = comparison_of(fold, inputs)
        if fold.summary.parts is not None:
            whole = replace(whole, purpose="wiring")
        return judge([*parts, whole], _tolerance(options))


def check_export(export: Export, inputs: InputOptions, options: CheckOptions) -> Check:
    """The ONNX model before the fold against that after it, then the module against the file."""
    with ExitStack() as stack:
        unfolded = _runner_of(export, export.unfolded, options, stack, is_reference=True)
        folded = file = _runner_of(export, export.folded, options, stack)
        if export.file is not export.folded:
            file = _runner_of(export, export.file, options, stack)
        whole = _module_against(file, export, inputs, options)
        of_fold = Comparison(unfolded, folded, whole.inputs, export.shape_guards)
        if export.value_guards and not export.request.options.guards:
            # Nothing tells which other inputs take the traced branch.
            whole = Comparison(whole.reference, file, whole.inputs.only_requested())
        check = judge([of_fold, whole], _tolerance(options))
    if has_draws(export.file.proto):
        return replace(check, notes=(*check.notes, str(Note.FIXED_DRAWS())))
    return check


def with_origin(export: Export, check: Check, inputs: InputOptions, options: CheckOptions) -> Check:
    """A failed check, with the first operation of the module that the export gets wrong."""
    if check.verdict != "different":
        return check
    with ExitStack() as stack:
        file = _runner_of(export, export.file, options, stack)
        whole = _module_against(file, export, inputs, options)
        if not (feed := differing_input(whole, _tolerance(options))):
            return check
        unfolded = _runner_of(export, export.unfolded, options, stack)
        origin = first_unmatched(whole.reference, unfolded, feed)
    if not origin:
        return check
    reason = Differs.FIRST_IN(
        reason=check.reason, op=origin.op, module=origin.module or "forward", line=origin.line
    )
    return replace(check, reason=str(reason))


def samples_of_file(export: Export, inputs: InputOptions, options: CheckOptions) -> list[Sample]:
    """The user's inputs, or else the example, as the file takes them."""
    with ExitStack() as stack:
        file = _runner_of(export, export.file, options, stack)
        plan = _module_against(file, export, inputs, options).inputs.only_requested()

    def read(sample: Sample) -> Arrays:
        return file.graph_feed(sample.read())

    return [Sample(sample.label, partial(read, sample)) for sample in plan.samples]


def needed_shape_guards(export: Export, inputs: InputOptions, options: CheckOptions) -> ShapeGuards:
    """Those past which the file differs from the module."""
    guards, by_verdict = export.shape_guards, defaultdict(list)
    with ExitStack() as stack:
        file = _runner_of(export, export.file, options, stack)
        whole = _module_against(file, export, inputs, options)
        for choices in guards.sizes_to_run():
            for shapes in (shapes for shapes in choices if not guards.is_guarded(shapes)):
                one = Comparison(whole.reference, file, whole.inputs.only(shapes), purpose="wiring")
                verdict = judge([one], _tolerance(options)).verdict
                by_verdict[verdict].append(shapes)
                if verdict != "undecided":
                    break
    return guards.guarding(by_verdict["different"], by_verdict["equivalent"])


def _runner_of(
    export: Export,
    model: OnnxModel,
    options: CheckOptions,
    stack: ExitStack,
    *,
    is_reference: bool = False,
) -> Runner:
    provider = options.provider_of_reference if is_reference else options.provider
    runner = stack.enter_context(onnx_runner(with_fixed_draws(model), provider, options))
    raw_input = export.request.raw_input
    return RawInputRunner(runner, raw_input) if raw_input else runner


def _module_against(
    file: Runner, export: Export, inputs: InputOptions, options: CheckOptions
) -> Comparison:
    from bnfold.runtime.torch_runner import TorchRunner

    device = device_of(options.provider_of_reference, options, beside_onnx=True)
    module = TorchRunner(export.module, device)
    module.take_names_from(file, by_position=True)
    # State has been refused by now, unless the user wants it frozen.
    module.shows_state = False
    module.has_fixed_draws = has_draws(export.file.proto)
    plan = InputPlan.of(module.in_own_terms(inputs), module.inputs, module.example)
    return Comparison(module, file, plan, export.shape_guards, is_traced=True)


def _tolerance(options: CheckOptions) -> UserTolerance:
    return UserTolerance(options.rtol, options.atol)

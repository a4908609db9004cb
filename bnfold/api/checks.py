"""The comparisons that each job needs. The judge is told nothing else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from bnfold.api.targets import with_runtimes
from bnfold.inputs.samples import Sample
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import ends, rename_ends
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import CheckOptions, InputOptions
from bnfold.report.entries import Verdict
from bnfold.report.messages import Undecided
from bnfold.report.records import Check
from bnfold.runtime.adapted import Float16Runner
from bnfold.runtime.float32 import float_types
from bnfold.runtime.pairing import Model, onnx_runner, paired_runners
from bnfold.runtime.rounding import with_real_rounding
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import combined, judge
from bnfold.verification.numerics.float16 import Float16Tolerance
from bnfold.verification.numerics.limits import Tolerance

if TYPE_CHECKING:
    from bnfold.guards.sizes import InputShapes
    from bnfold.torch_model.fold.result import ModuleFold

_OLDEST_OPSET = 7


def tolerance_of(options: CheckOptions, kind: type[Tolerance] = Tolerance) -> Tolerance:
    return kind(options.rtol, options.atol)


@contextmanager
def compared(
    models: Sequence[Model],
    inputs: InputOptions,
    options: CheckOptions,
    kind: type[Tolerance] = Tolerance,
    *,
    by_position: bool = False,
) -> Iterator[Comparison]:
    """Of a reference and a candidate."""
    with paired_runners(models, inputs, options, by_position=by_position) as (runners, plan):
        yield Comparison(runners[0], runners[1], plan, tolerance_of(options, kind))


def check_pair(
    reference: Model,
    candidate: Model,
    inputs: InputOptions,
    options: CheckOptions,
    kind: type[Tolerance] = Tolerance,
    *,
    by_position: bool = False,
) -> Check:
    """Any two models, such as an ONNX file and its fold."""
    if by_position and isinstance(reference, OnnxModel) and isinstance(candidate, OnnxModel):
        rename_ends(candidate.edit(), *ends(reference.proto.graph))
    if isinstance(candidate, OnnxModel) and _has_float16(candidate) and not _has_float16(reference):
        models = reference, with_real_rounding(candidate)
        with compared(models, inputs, options, kind, by_position=by_position) as rounded:
            return _judge_float16(rounded, candidate, options)
    with compared([reference, candidate], inputs, options, kind, by_position=by_position) as whole:
        check = with_runtimes(judge(whole), whole, options.runtimes)
    return _with_old_opset_named(check, [reference, candidate])


def check_float16(
    source: OnnxModel, result: OnnxModel, samples: Sequence[Sample], options: CheckOptions
) -> Check:
    """A float32 model against its conversion, on the inputs that the conversion was made for."""
    models = source, with_real_rounding(result)
    with compared(models, InputOptions(), options, Float16Tolerance) as rounded:
        cases = replace(rounded.cases, samples=samples)
        return _judge_float16(replace(rounded, cases=cases), result, options)


def _judge_float16(rounded: Comparison, file: OnnxModel, options: CheckOptions) -> Check:
    """A copy with float16's real rounding is judged by its values. Then the file itself runs."""
    check = judge(rounded)
    if not check:
        return check
    with onnx_runner(file, options.provider, options) as runner:
        itself = replace(rounded, candidate=Float16Runner(runner), purpose="wiring")
        as_run = with_runtimes(judge(itself), itself, options.runtimes)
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


def verdicts_at(
    whole: Comparison, sizes: Sequence[Sequence[InputShapes]]
) -> dict[Verdict, list[InputShapes]]:
    """For the first of each list that the reference takes."""
    found = defaultdict(list)
    for choices in sizes:
        for shapes in choices:
            cases = whole.cases.only(whole.cases.named(shapes))
            verdict = judge(replace(whole, cases=cases, purpose="wiring")).verdict
            found[verdict].append(shapes)
            if verdict != "undecided":
                break
    return found


def check_module_fold(fold: ModuleFold, inputs: InputOptions, options: CheckOptions) -> Check:
    """A module against its fold. Parts are compared on what the example gave them."""
    with ExitStack() as stack:

        def comparison_of(one: ModuleFold, given: InputOptions) -> Comparison:
            each = stack.enter_context(compared(one.with_traces(), given, options))
            cases = replace(each.cases, other_sizes=[each.cases.second_shapes()], may_refuse=True)
            return replace(each, cases=cases)

        parts = [
            replace(comparison_of(part, InputOptions()), part=path)
            for path, part in fold.parts.items()
        ]
        whole = comparison_of(fold, inputs)
        if fold.summary.parts is not None:
            whole = replace(whole, purpose="wiring")
        return judge(*parts, whole)

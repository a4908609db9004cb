"""The comparisons that each job needs. The judge is told nothing else."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from bnfold.inputs.plan import InputPlan
from bnfold.onnx_model.analysis.names import ends, rename_ends
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import CheckOptions, InputOptions
from bnfold.report.records import Check
from bnfold.runtime.pairing import Model, device_of, onnx_runner, paired_runners
from bnfold.runtime.providers import resolve_provider
from bnfold.runtime.raw_input_runner import RawInputRunner
from bnfold.runtime.runner import Runner
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import judge
from bnfold.verification.numerics.tolerances import UserTolerance

if TYPE_CHECKING:
    from bnfold.exporter.stages import Export
    from bnfold.torch_model.fold.result import ModuleFold


def require_onnx_providers(options: CheckOptions) -> None:
    """Fail before the work starts."""
    resolve_provider(options.provider_of_reference)
    resolve_provider(options.provider)


def check_pair(
    reference: Model,
    candidate: Model,
    inputs: InputOptions,
    options: CheckOptions,
    *,
    by_position: bool = False,
) -> Check:
    """Any two models, such as an ONNX file and its fold: one comparison."""
    if by_position and isinstance(reference, OnnxModel) and isinstance(candidate, OnnxModel):
        rename_ends(candidate.proto.graph, *ends(reference.proto.graph))
        candidate.content = None
    with paired_runners([reference, candidate], inputs, options, by_position) as (runners, plan):
        return judge([Comparison(runners[0], runners[1], plan)], _tolerance(options))


def check_module_fold(fold: ModuleFold, inputs: InputOptions, options: CheckOptions) -> Check:
    """A module against its fold. Parts are compared on what the example gave them."""
    with ExitStack() as stack:

        def comparison_of(one: ModuleFold, given: InputOptions) -> Comparison:
            runners, plan = stack.enter_context(paired_runners(one.with_traces(), given, options))
            return Comparison(runners[0], runners[1], plan, one.shape_guards)

        parts = [
            replace(comparison_of(part, InputOptions()), part=path)
            for path, part in fold.parts.items()
        ]
        whole = comparison_of(fold, inputs)
        if fold.summary.parts is not None:
            whole = replace(whole, purpose="wiring")
        return judge([*parts, whole], _tolerance(options))


def check_export(export: Export, inputs: InputOptions, options: CheckOptions) -> Check:
    """The ONNX model before the fold against the file, by regions. Then the module against it."""
    from bnfold.runtime.torch_runner import TorchRunner

    with ExitStack() as stack:

        def runner_of(model: OnnxModel, provider: str) -> Runner:
            runner = stack.enter_context(onnx_runner(model, provider))
            raw_input = export.request.raw_input
            return RawInputRunner(runner, raw_input) if raw_input else runner

        unfolded = runner_of(export.unfolded, options.provider_of_reference)
        file = runner_of(export.result, options.provider)
        device = device_of(options.provider_of_reference, options, beside_onnx=True)
        module = TorchRunner(export.module, device)
        module.take_names_from(file, by_position=True)
        plan = InputPlan.of(module.in_own_terms(inputs), module.inputs, module.example)
        comparisons = [
            Comparison(unfolded, file, plan),
            Comparison(module, file, plan, export.shape_guards, may_refuse=True),
        ]
        return judge(comparisons, _tolerance(options))


def _tolerance(options: CheckOptions) -> UserTolerance:
    return UserTolerance(options.rtol, options.atol)

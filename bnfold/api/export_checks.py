"""The comparisons that an export needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from bnfold.api.checks import tolerance_of, verdicts_at
from bnfold.arrays import shapes_of
from bnfold.errors import GUARD_PREFIX
from bnfold.exporter.stages import Export
from bnfold.guards.sizes import InputShapes
from bnfold.inputs.plan import InputPlan
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import CheckOptions, InputOptions
from bnfold.report.entries import Verdict
from bnfold.report.messages import Differs
from bnfold.report.records import Check
from bnfold.runtime.adapted import RawInputRunner
from bnfold.runtime.pairing import device_of, onnx_runner
from bnfold.runtime.runner import Runner
from bnfold.runtime.torch_runner import TorchRunner
from bnfold.verification.comparing import differing_input
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import judge
from bnfold.verification.origin import first_unmatched


@dataclass(frozen=True)
class ExportChecker:
    inputs: InputOptions
    options: CheckOptions
    is_on: bool

    def check(self, export: Export) -> Check | None:
        """The ONNX model before the fold against that after it, then module against file."""
        if not self.is_on:
            return None
        with (
            self._opened(export, export.unfolded, self.options.provider_of_reference) as unfolded,
            self._opened(export, export.folded, self.options.provider) as folded,
            self.against_module(export, None if export.guards else folded) as whole,
        ):
            second = list(whole.cases.other_sizes or ())[:1]
            cases = replace(whole.cases, other_sizes=second, may_refuse=False)
            return judge(Comparison(unfolded, folded, cases, whole.tolerance), whole)

    def verdicts(
        self, export: Export, sizes: Sequence[Sequence[InputShapes]]
    ) -> dict[Verdict, list[InputShapes]]:
        with replace(self, inputs=InputOptions()).against_module(export) as whole:
            return verdicts_at(whole, sizes)

    def explained(self, export: Export, check: Check) -> Check:
        """A failed check, with what the module's code has to do with it."""
        if check.verdict != "different":
            return check
        for number, guard in enumerate(export.guards, 1):
            if guard.line and f"{GUARD_PREFIX} {number}:" in str(check.reason):
                return replace(
                    check, reason=str(Differs.BY_GUARD(reason=check.reason, line=guard.line))
                )
        with (
            self._opened(export, export.unfolded, self.options.provider) as unfolded,
            self.against_module(export) as whole,
        ):
            if not (feed := differing_input(whole)):
                return check
            origin = first_unmatched(whole.reference, unfolded, feed)
        reason, shapes = check.reason, list(shapes_of(feed).values())
        # Values that differ without an origin are nearly right, and no size is to blame for that.
        is_gross = origin or not check.first_divergence
        if is_gross and shapes != export.example_shapes and check.input_count > 1:
            reason = str(Differs.AT_A_SIZE(reason=reason))
        if origin:
            module = origin.module or "forward"
            reason = str(
                Differs.FIRST_IN(reason=reason, op=origin.op, module=module, line=origin.line)
            )
        return replace(check, reason=reason)

    @contextmanager
    def _opened(self, export: Export, model: OnnxModel, provider: str) -> Iterator[Runner]:
        raw_input = export.request.raw_input
        with onnx_runner(model, provider, self.options) as runner:
            yield RawInputRunner(runner, raw_input) if raw_input else runner

    @contextmanager
    def against_module(self, export: Export, file: Runner | None = None) -> Iterator[Comparison]:
        """`file` is the file's runner, if one is open already."""
        options = self.options
        with (
            nullcontext(file)
            if file
            else self._opened(export, export.file, options.provider) as file
        ):
            device = device_of(options.provider_of_reference, options, beside_onnx=True)
            module = TorchRunner(export.module, device)
            module.take_names_from(file, by_position=True)
            # State has been refused by now, unless the user wants it frozen.
            module.shows_state = False
            plan = InputPlan.of(module.in_own_terms(self.inputs), module.inputs, module.example)
            yield Comparison(module, file, _cases(export, plan), tolerance_of(options))


def _cases(export: Export, plan: InputPlan) -> InputPlan:
    """A second shape, the example's, and those on both sides of each condition on sizes."""
    if export.decisions and not export.request.options.guards:
        # Nothing tells which other inputs take the traced branch.
        return plan.only_requested()
    guards = export.shape_guards
    second = [each for each in plan.second_shapes() if not guards.is_guarded(list(each.values()))]
    others = [[export.example_shapes], *guards.sizes_to_run()]
    sizes = [second, *([plan.named(shapes) for shapes in choices] for choices in others)]
    return replace(plan, other_sizes=sizes, may_refuse=True)

"""Carry out one comparison: run inputs until the verdict is clear."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from bnfold.arrays import Arrays, Shapes, shapes_of
from bnfold.errors import CannotRun
from bnfold.inputs.plan import Case, first_that_runs
from bnfold.inputs.signals import LARGE, PIXELS, SIGNALS, USUAL_SIGNALS, Signal
from bnfold.report.messages import Differs, Note, Undecided
from bnfold.report.records import Check
from bnfold.runtime.runner import Overflow
from bnfold.verification.comparison import Comparison
from bnfold.verification.end_to_end import CandidateDoesNotLoad, EndToEnd
from bnfold.verification.interfaces import interface_difference
from bnfold.verification.numerics.conclusiveness import Inconclusive
from bnfold.verification.numerics.findings import Difference, differing
from bnfold.verification.numerics.reference_run import ReferenceRun
from bnfold.verification.regions.adapters import region_check_for
from bnfold.verification.results import Results

log = logging.getLogger(__name__)


def compare(comparison: Comparison) -> Check:
    reference, candidate = comparison.reference, comparison.candidate
    log.info("Checking %s on %s", comparison.part or "the model", candidate.provider)
    if reason := interface_difference(reference, candidate):
        return Check(
            verdict="different",
            reason=str(reason),
            provider=candidate.provider,
            reference_provider=reference.provider,
        )
    return _Comparer(comparison).check()


def differing_input(comparison: Comparison) -> Arrays | None:
    comparer = _Comparer(comparison)
    with np.errstate(all="ignore"):
        return comparer.last_feed if comparer.check().verdict == "different" else None


class _CannotDecide(Exception):
    """No further input would help."""


class _Comparer:
    def __init__(self, comparison: Comparison) -> None:
        self._plan, self._tolerance = comparison.cases, comparison.tolerance
        self._reference, self._candidate = comparison.reference, comparison.candidate
        self._regions = None
        if comparison.purpose != "wiring":
            self._regions = region_check_for(self._reference, self._candidate, self._tolerance)
        self._results = Results(comparison, self._regions)
        self._whole = EndToEnd(comparison, self._regions, self._results.notes)
        self._signals: list[tuple[Signal | None, Shapes]] = []
        self.last_feed: Arrays | None = None

    def check(self) -> Check:
        try:
            self._run_all()
        except Difference as difference:
            if overflow := self._overflow():
                cause = Differs.OVERFLOW(
                    name=overflow.name, peak=overflow.peak, reason=difference.reason
                )
                difference = Difference(cause, overflow.name, difference.findings)
            return self._results.check("different", difference.reason, difference)
        except (CannotRun, CandidateDoesNotLoad, _CannotDecide) as error:
            return self._results.check("undecided", error)
        except MemoryError:
            return self._results.check("undecided", Undecided.OUT_OF_MEMORY())
        if reason := self._results.why_undecided():
            return self._results.check("undecided", reason)
        return self._results.check("equivalent")

    # Which inputs to run

    def _run_all(self) -> None:
        first = self._run_requested()
        if first is None:
            return
        self._run_other_sizes(first)
        if not self._plan.samples:
            self._run_other_signals(first)
            self._run_padded()

    def _run_requested(self) -> Shapes | None:
        """Returns the shapes of the first input, or None if only regions can be run."""
        if self._regions:
            self._regions.leave_whole_regions()
        try:
            self._whole.load_reference(self._regions.names_to_observe() if self._regions else [])
        except CannotRun as error:
            return self._run_regions_alone(error)
        try:
            requested = self._plan.requested()
            ran = [self._run_first_of(choices, self._run) for choices in requested]
        except CannotRun as error:
            if self._plan.is_specific:
                raise
            return self._run_regions_alone(error)
        return ran[0]

    def _run_regions_alone(self, cause: CannotRun) -> Shapes | None:
        if not self._regions or self._results.labels:
            raise cause
        self._results.notes.append(Note.REGIONS_ONLY(cause=cause))
        self._regions.leave_no_region()
        feed = self._reference.graph_feed(self._plan.best_guess())
        self._regions.run("generated values", feed, runs_whole=False)
        return None

    def _run_other_sizes(self, first: Shapes) -> None:
        groups = self._plan.sizes_after(first, self._candidate.inputs)
        groups = [choices for choices in groups if choices and choices[0] != first]
        has_run = False
        for index, choices in enumerate(groups):
            cases = self._plan.resized(SIGNALS[0 if index else 1], choices)
            with suppress(CannotRun):
                self._run_first_of(cases, self._run_other_size)
                has_run = True
        if groups and not has_run:
            self._results.notes.append(Note.ONE_SHAPE())

    def _run_other_signals(self, shapes: Shapes) -> None:
        for signal in SIGNALS:
            if self._is_due(signal, shapes):
                cases = self._plan.generated(signal, [shapes])
                with suppress(CannotRun):
                    self._run_first_of(cases, self._run_other_values)

    def _run_padded(self) -> None:
        for case in self._plan.padded():
            with suppress(CannotRun):
                self._run_other_values(case)

    def _is_due(self, signal: Signal, shapes: Shapes) -> bool:
        uncovered = self._results.uncovered(self._results.outputs.names)
        if signal.is_extreme:
            reasons = [self._results.outputs.why_unexercised(name) for name in uncovered]
            return Inconclusive.DEAD in reasons or Inconclusive.EMPTY in reasons
        # A live output may still hide a branch that a flag selects, or a range that is clipped.
        if all(signal is not tried for tried, _ in self._signals):
            has_integers = any(spec.dtype.kind in "ib" for spec in self._plan.specs)
            if signal in USUAL_SIGNALS and has_integers and not self._plan.example:
                return True
            if (
                signal is LARGE
                and (uncovered or self._has_near_miss)
                and self._tolerance.atol is None
            ):
                return True
            if signal is PIXELS and self._overflows_on(signal, shapes):
                return True
        if (signal, shapes) in self._signals:
            return False
        if self._regions and self._regions.wants_more_inputs:
            return True
        return any(map(self._results.outputs.may_gain_from_more_inputs, uncovered))

    def _overflows_on(self, signal: Signal, shapes: Shapes) -> bool:
        """Regions that agree say nothing of the range that the whole model needs."""
        with suppress(CannotRun):
            inputs = self._plan.generated(signal, [shapes])
            return any(self._candidate.first_overflow(case.feed) for case in inputs)
        return False

    @property
    def _has_near_miss(self) -> bool:
        return bool(self._regions and self._regions.has_near_miss)

    # Running one input

    def _run_first_of(self, choices: Iterable[Case], run: Callable[[Case], None]) -> Shapes:
        case = first_that_runs(choices, run)
        self._signals.append((case.signal, shapes_of(case.feed)))
        return shapes_of(case.feed)

    def _run_other_values(self, case: Case) -> None:
        try:
            self._run(case)
        except Difference as difference:
            if difference.is_by_guard or (self._plan.may_refuse and difference.is_refusal):
                self._results.notes.append(Note.REFUSED(input=self._results.labels.pop()))
                return
            if case.is_large and (overflow := self._overflow()):
                raise _CannotDecide(
                    Undecided.LARGE_OVERFLOW(input=case.label, name=overflow.name)
                ) from None
            if case.is_large:
                self._results.notes.append(Note.LARGE_INPUT(input=case.label))
            raise

    def _overflow(self) -> Overflow | None:
        with suppress(CannotRun):
            return self._candidate.first_overflow(self.last_feed) if self.last_feed else None
        return None

    def _require_no_randomness(self, feed: Arrays) -> None:
        if self._reference.is_random(feed):
            raise _CannotDecide(Undecided.RANDOM())

    def _run_other_size(self, case: Case) -> None:
        """The user has not asked for this size, so a guard may refuse it."""
        if case.label in self._results.labels:
            return
        try:
            self._run(case, with_regions=False)
        except Difference as difference:
            if difference.is_by_guard:
                raise CannotRun(Note.REFUSED(input=self._results.labels.pop())) from None
            for spec in self._candidate.inputs:
                if not spec.admits(case.feed[spec.name].shape):
                    reason = Differs.FEWER_SIZES(
                        name=spec.name, found=spec.describe(), input=case.label
                    )
                    raise difference.because(reason) from None
            raise

    def _run(self, case: Case, *, with_regions: bool = True) -> None:
        log.debug("Comparing on %s", case.label)
        feed = self.last_feed = self._candidate.nearest(case.feed)
        reference = self._whole.run_reference(case.label, feed)
        if _is_out_of_range(case, reference):
            raise CannotRun(f"{case.label} is out of the model's range")
        self._results.labels.append(case.label)
        if with_regions:
            self._run_regions(reference)
        uncovered = self._results.uncovered(_output_names(reference))
        must_exercise = self._has_near_miss or bool(uncovered)
        try:
            findings = self._whole.compare(reference, must_exercise=must_exercise)
        except Difference:
            self._require_no_randomness(feed)
            raise
        if any(finding.inconclusive is Inconclusive.NOISY for finding in findings.values()):
            self._require_no_randomness(feed)
        self._results.outputs.record(findings, reference)
        if len(self._results.labels) == 1:
            self._whole.compare_later_calls(case.label, feed)

    def _run_regions(self, reference: ReferenceRun) -> None:
        if not self._regions:
            return
        feed = self._reference.graph_feed(reference.feed)
        try:
            self._regions.run(reference.label, feed, runs_whole=True)
            is_settled = not self._regions.is_inconclusive
        except Difference as difference:
            if not self._tolerance.is_given:
                raise self._traced_to_outputs(difference, reference) from None
            is_settled = False
        # The user's own limit is one for the outputs. Bodies are still compared.
        if self._tolerance.is_given and not is_settled:
            self._regions.leave_all_regions()
            self._regions.run(reference.label, feed, runs_whole=True)

    def _traced_to_outputs(self, inner: Difference, reference: ReferenceRun) -> Difference:
        """The verdict is settled. How much of it reaches the outputs is still worth knowing."""
        try:
            findings = self._whole.compare_strictly(reference)
        except (Difference, CandidateDoesNotLoad):
            return inner
        reason = inner.reason
        for name in differing(findings)[:1]:
            if name != inner.tensor:
                reason = Differs.STARTS_AT(name=name, how=findings[name].difference, origin=reason)
        return Difference(reason, inner.tensor, findings | inner.findings)


def _output_names(reference: ReferenceRun) -> list[str]:
    return [name for name, tensor in reference.tensors.items() if tensor.role == "output"]


def _is_out_of_range(case: Case, reference: ReferenceRun) -> bool:
    """Runtimes differ in where they overflow or divide by zero, which real inputs never do."""
    tensors = [tensor for tensor in reference.tensors.values() if tensor.is_float]
    is_half = any(tensor.precision == "float16" for tensor in tensors)
    is_extreme = case.signal is not None and case.signal.is_extreme
    if not (is_extreme or case.is_padded or (is_half and case.is_large)):
        return False
    arrays = [tensor.original for tensor in tensors]
    # The example may have infinities of its own, as an additive mask does.
    arrays += [] if case.is_padded else reference.feed.values()
    return not all(np.isfinite(x).all() for x in arrays)

"""Carry out one comparison: run inputs until the verdict is clear."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from bnfold.arrays import Arrays, Shapes, shapes_of
from bnfold.errors import CannotRun
from bnfold.inputs.plan import Input
from bnfold.inputs.signals import LOUD, PIXELS, SIGNALS, USUAL_SIGNALS, Signal
from bnfold.report.messages import Differs, Note, Undecided
from bnfold.report.records import Check
from bnfold.runtime.runner import Overflow, Runner
from bnfold.verification.comparison import Comparison
from bnfold.verification.end_to_end import CandidateDoesNotLoad, EndToEnd
from bnfold.verification.interfaces import interface_difference
from bnfold.verification.numerics.conclusiveness import Inconclusive
from bnfold.verification.numerics.findings import Difference, differing
from bnfold.verification.numerics.reference_run import ReferenceRun
from bnfold.verification.numerics.tolerances import UserTolerance
from bnfold.verification.regions.adapters import region_check_for
from bnfold.verification.results import Results
from bnfold.verification.waivers import waiver

log = logging.getLogger(__name__)


def compare(comparison: Comparison, user: UserTolerance) -> Check:
    reference, candidate = comparison.reference, comparison.candidate
    log.info("Checking %s on %s", comparison.part or "the model", candidate.provider)
    if reason := interface_difference(reference, candidate):
        return Check(
            verdict="different",
            reason=str(reason),
            provider=candidate.provider,
            reference_provider=reference.provider,
        )
    return _Comparer(comparison, user).check()


def differing_input(comparison: Comparison, user: UserTolerance) -> Arrays | None:
    comparer = _Comparer(comparison, user)
    with np.errstate(all="ignore"):
        return comparer.last_feed if comparer.check().verdict == "different" else None


class _RangeUnknown(Exception):
    """The verdict depends on how large the model's real inputs are."""


class _Comparer:
    def __init__(self, comparison: Comparison, user: UserTolerance) -> None:
        self._comparison, self._user, self._plan = comparison, user, comparison.inputs
        self._reference, self._candidate = comparison.reference, comparison.candidate
        self._regions = None
        if comparison.purpose != "wiring":
            self._regions = region_check_for(self._reference, self._candidate, user)
        self._results = Results(comparison, self._regions, user)
        self._whole = EndToEnd(comparison, self._regions, user, self._results.notes)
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
        except (CannotRun, CandidateDoesNotLoad, _RangeUnknown) as error:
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
        self._run_size_limits()
        if self._comparison.is_traced or not self._plan.samples:
            self._run_second_shape(first)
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
            ran = [self._run_first_of(choices, self._run_with_regions) for choices in requested]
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

    def _run_size_limits(self) -> None:
        limits = self._comparison.size_limits
        if not (limits and self._comparison.is_traced):
            return
        names = [spec.name for spec in self._plan.specs]
        for choices in limits.sizes_to_run():
            shapes = [dict(zip(names, choice, strict=True)) for choice in choices]
            with suppress(CannotRun):
                self._run_first_of(self._plan.resized(SIGNALS[0], shapes), self._run_other_size)

    def _run_second_shape(self, first: Shapes) -> None:
        choices = self._plan.other_shapes(first)
        if self._plan.shapes:
            # The given shape may be all that the candidate was made for.
            choices = [shapes for shapes in choices if _admits(self._candidate, shapes)]
        if not choices or len(self._plan.shapes) > 1:
            return
        for signal in SIGNALS[1], SIGNALS[0]:
            with suppress(CannotRun):
                self._run_first_of(self._plan.resized(signal, choices), self._run_other_size)
                return
        self._results.notes.append(Note.ONE_SHAPE())

    def _run_other_signals(self, shapes: Shapes) -> None:
        for signal in SIGNALS:
            if self._is_due(signal, shapes):
                with suppress(CannotRun):
                    self._run_first_of(
                        self._plan.generated(signal, [shapes]), self._run_other_values
                    )

    def _run_padded(self) -> None:
        for choice in self._plan.padded():
            if self._candidate.accepts(choice.feed):
                with suppress(CannotRun):
                    self._run_other_values(choice)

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
            if signal is LOUD and (uncovered or self._has_near_miss) and self._user.atol is None:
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
            return any(self._candidate.first_overflow(choice.feed) for choice in inputs)
        return False

    @property
    def _has_near_miss(self) -> bool:
        return bool(self._regions and self._regions.has_near_miss)

    # Running one input

    def _run_first_of(self, choices: Iterable[Input], run: Callable[[Input], None]) -> Shapes:
        """The first that the reference takes is enough. Raises CannotRun if it takes none."""
        errors: list[CannotRun] = []
        for choice in choices:
            try:
                run(choice)
            except CannotRun as error:
                errors.append(error)
            else:
                self._signals.append((choice.signal, shapes_of(choice.feed)))
                return shapes_of(choice.feed)
        if len(errors) == 1:
            raise errors[0]
        raise CannotRun(Undecided.NO_USUAL_SIZE(cause=errors[0] if errors else "no size was found"))

    def _run_with_regions(self, choice: Input) -> None:
        self._run(choice, with_regions=True)

    def _run_other_values(self, choice: Input) -> None:
        try:
            self._run_with_regions(choice)
        except Difference as difference:
            if note := waiver(self._comparison, choice, difference):
                self._results.labels.pop()
                self._results.notes.append(note)
                return
            if choice.is_loud and (overflow := self._overflow()):
                raise _RangeUnknown(
                    Undecided.LOUD_OVERFLOW(input=choice.label, name=overflow.name)
                ) from None
            if choice.is_loud and self._user.allows_float16:
                self._results.notes.append(Note.LOUD_IN_FLOAT16(input=choice.label))
            raise

    def _overflow(self) -> Overflow | None:
        with suppress(CannotRun):
            return self._candidate.first_overflow(self.last_feed) if self.last_feed else None
        return None

    def _run_other_size(self, choice: Input) -> None:
        """The user has not asked for this size, so a guard may refuse it."""
        limits, shapes = self._comparison.size_limits, list(shapes_of(choice.feed).values())
        if not self._candidate.accepts(choice.feed) or (limits and limits.is_guarded(shapes)):
            raise CannotRun(f"the candidate was not made for {choice.label}")
        if choice.label in self._results.labels:
            return
        try:
            self._run(choice, with_regions=False)
        except Difference as difference:
            if difference.is_by_guard:
                raise CannotRun(Note.REFUSED(input=self._results.labels.pop())) from None
            if limits:
                raise difference.because(Differs.AT_A_SIZE(reason=difference.reason)) from None
            raise

    def _run(self, choice: Input, *, with_regions: bool) -> None:
        log.debug("Comparing on %s", choice.label)
        feed = self.last_feed = self._candidate.nearest(choice.feed)
        reference = self._whole.run_reference(choice.label, feed)
        if _is_out_of_range(choice, reference):
            raise CannotRun(f"{choice.label} is out of the model's range")
        self._results.labels.append(choice.label)
        if with_regions:
            self._run_regions(reference)
        uncovered = self._results.uncovered(_output_names(reference))
        must_exercise = self._has_near_miss or bool(uncovered)
        findings = self._whole.compare(reference, must_exercise=must_exercise)
        self._results.outputs.record(findings, reference)
        if len(self._results.labels) == 1:
            self._whole.compare_later_calls(choice.label, feed)

    def _run_regions(self, reference: ReferenceRun) -> None:
        if not self._regions:
            return
        feed = self._reference.graph_feed(reference.feed)
        try:
            self._regions.run(reference.label, feed, runs_whole=True)
            is_settled = not self._regions.is_inconclusive
        except Difference as difference:
            if not self._user.is_given:
                raise self._traced_to_outputs(difference, reference) from None
            is_settled = False
        # The user's own limit is one for the outputs. Bodies are still compared.
        if self._user.is_given and not is_settled:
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


def _admits(runner: Runner, shapes: Shapes) -> bool:
    return all(spec.admits(shapes[spec.name]) for spec in runner.inputs)


def _is_out_of_range(choice: Input, reference: ReferenceRun) -> bool:
    """Runtimes differ in where they overflow or divide by zero, which real inputs never do."""
    tensors = [tensor for tensor in reference.tensors.values() if tensor.is_float]
    is_half = any(tensor.precision == "float16" for tensor in tensors)
    is_extreme = choice.signal is not None and choice.signal.is_extreme
    if not (is_extreme or choice.is_padded or (is_half and choice.is_loud)):
        return False
    arrays = [tensor.original for tensor in tensors]
    # The example may have infinities of its own, as an additive mask does.
    arrays += [] if choice.is_padded else reference.feed.values()
    return not all(np.isfinite(x).all() for x in arrays)

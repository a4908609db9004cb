"""Carry out one comparison: run inputs until the verdict is clear."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from bnfold.arrays import Arrays, Shapes, epsilon, shapes_of
from bnfold.errors import CannotRun
from bnfold.inputs.plan import Input
from bnfold.inputs.signals import LOUD, SIGNALS, USUAL_SIGNALS, Signal
from bnfold.report.messages import Differs, Message, Note, Undecided
from bnfold.report.records import Check, Skipped, Verdict
from bnfold.runtime.runner import Overflow, Runner
from bnfold.verification.comparison import Comparison
from bnfold.verification.coverage import OutputCoverage
from bnfold.verification.end_to_end import CandidateDoesNotLoad, EndToEnd
from bnfold.verification.numerics.conclusiveness import Inconclusive
from bnfold.verification.numerics.findings import Difference, differing
from bnfold.verification.numerics.reference_run import ReferenceRun
from bnfold.verification.numerics.tolerances import UserTolerance
from bnfold.verification.regions.adapters import region_check_for

log = logging.getLogger(__name__)

# A report lists so many of the first inputs, and of the last, among which is one that failed.
_LISTED = 10


def compare(comparison: Comparison, user: UserTolerance) -> Check:
    reference, candidate = comparison.reference, comparison.candidate
    log.info("Checking %s on %s", comparison.part or "the model", candidate.provider)
    if reason := _interface_difference(reference, candidate):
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


class _Comparer:
    def __init__(self, comparison: Comparison, user: UserTolerance) -> None:
        self._comparison, self._user, self._plan = comparison, user, comparison.inputs
        self._reference, self._candidate = comparison.reference, comparison.candidate
        self._regions = None
        if comparison.purpose != "wiring":
            self._regions = region_check_for(self._reference, self._candidate, user)
        self._whole = EndToEnd(comparison, self._regions, user)
        self._outputs = OutputCoverage()
        self._labels: list[str] = []
        self._signals: list[tuple[Signal | None, Shapes]] = []
        self._notes: list[Message] = []
        self.last_feed: Arrays | None = None

    def check(self) -> Check:
        try:
            self._run_all()
        except Difference as difference:
            self._outputs.record_difference(
                {n: f for n, f in difference.findings.items() if f.error.role != "inner"}
            )
            if overflow := self._overflow():
                cause = Differs.OVERFLOW(
                    name=overflow.name, peak=overflow.peak, reason=difference.reason
                )
                difference = Difference(cause, overflow.name, difference.findings)
            return self._verdict("different", difference.reason, difference)
        except (CannotRun, CandidateDoesNotLoad) as error:
            return self._verdict("undecided", error)
        except MemoryError:
            return self._verdict("undecided", Undecided.OUT_OF_MEMORY())
        if reason := self._why_undecided():
            return self._verdict("undecided", reason)
        return self._verdict("equivalent")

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
        if not self._regions or self._labels:
            raise cause
        self._notes.append(Note.REGIONS_ONLY(cause=cause))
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
        self._notes.append(Note.ONE_SHAPE())

    def _run_other_signals(self, shapes: Shapes) -> None:
        for signal in SIGNALS:
            if self._is_due(signal, shapes):
                with suppress(CannotRun):
                    self._run_first_of(
                        self._plan.generated(signal, [shapes]), self._run_other_values
                    )

    def _is_due(self, signal: Signal, shapes: Shapes) -> bool:
        uncovered = self._uncovered(self._outputs.names)
        if signal.is_extreme:
            reasons = [self._outputs.why_unexercised(name) for name in uncovered]
            return Inconclusive.DEAD in reasons or Inconclusive.EMPTY in reasons
        # A live output may still hide a branch that a flag selects, or a range that is clipped.
        if all(signal is not tried for tried, _ in self._signals):
            has_integers = any(spec.dtype.kind in "ib" for spec in self._plan.specs)
            if signal in USUAL_SIGNALS and has_integers and not self._plan.example:
                return True
            if signal is LOUD and (uncovered or self._has_near_miss) and self._user.atol is None:
                return True
        if (signal, shapes) in self._signals:
            return False
        if self._regions and self._regions.wants_more_inputs:
            return True
        return any(map(self._outputs.may_gain_from_more_inputs, uncovered))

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
        """The user has not asked for these, so a guard may refuse them, and a trace fail loudly."""
        try:
            self._run_with_regions(choice)
        except Difference as difference:
            has_failed = difference.reason.kind is Differs.DOES_NOT_RUN
            is_loud = choice.signal and choice.signal.high >= LOUD.high
            if difference.is_by_guard or (has_failed and self._comparison.is_traced):
                self._notes.append(Note.REFUSED(input=self._labels.pop()))
            elif self._has_saturated_scores(choice, difference):
                self._notes.append(Note.SATURATED_SCORES(input=self._labels.pop()))
            elif is_loud and (over := self._overflow()):
                self._notes.append(Note.LOUD_OVERFLOW(input=self._labels.pop(), name=over.name))
            else:
                if is_loud and self._user.allows_float16:
                    self._notes.append(Note.LOUD_IN_FLOAT16(input=choice.label))
                raise

    def _overflow(self) -> Overflow | None:
        with suppress(CannotRun):
            return self._candidate.first_overflow(self.last_feed) if self.last_feed else None
        return None

    def _has_saturated_scores(self, choice: Input, difference: Difference) -> bool:
        """Loud inputs make scores exactly equal, and each runtime breaks such ties its own way."""
        finding = difference.findings.get(difference.tensor or "")
        if not (finding and finding.error.role == "output" and choice.signal):
            return False
        return (
            choice.signal.high >= LOUD.high
            and "choose" in self._reference.lineage(finding.error.name).effects
            and self._reference.has_equal_scores(self._candidate.nearest(choice.feed))
        )

    def _run_other_size(self, choice: Input) -> None:
        """The user has not asked for this size, so a guard may refuse it."""
        limits, shapes = self._comparison.size_limits, list(shapes_of(choice.feed).values())
        if not self._candidate.accepts(choice.feed) or (limits and limits.is_guarded(shapes)):
            raise CannotRun(f"the candidate was not made for {choice.label}")
        if choice.label in self._labels:
            return
        try:
            self._run(choice, with_regions=False)
        except Difference as difference:
            if difference.is_by_guard:
                raise CannotRun(Note.REFUSED(input=self._labels.pop())) from None
            if limits:
                raise difference.because(Differs.AT_A_SIZE(reason=difference.reason)) from None
            raise

    def _run(self, choice: Input, *, with_regions: bool) -> None:
        log.debug("Comparing on %s", choice.label)
        feed = self.last_feed = self._candidate.nearest(choice.feed)
        reference = self._whole.run_reference(choice.label, feed)
        if _has_overflowed(choice, reference):
            raise CannotRun(f"{choice.label} is out of the model's range")
        self._labels.append(choice.label)
        if with_regions:
            self._run_regions(reference)
        must_exercise = self._has_near_miss or bool(self._uncovered(_output_names(reference)))
        self._outputs.record(self._whole.compare(reference, must_exercise=must_exercise), reference)
        if len(self._labels) == 1:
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

    # The verdict

    def _uncovered(self, outputs: Iterable[str]) -> list[str]:
        """The outputs that have to be exercised end to end, since no region covers them."""
        if self._comparison.purpose == "wiring":
            return []
        names = [name for name in outputs if not self._reference.lineage(name).is_constant]
        if not self._regions:
            return names
        # A sequence is compared as the tensors in it.
        uncovered = self._regions.uncovered_outputs()
        return [name for name in names if name in uncovered or name.partition("[")[0] in uncovered]

    def _exercised(self) -> set[str]:
        uncovered = self._uncovered(self._outputs.names)
        return {name for name in uncovered if not self._outputs.why_unexercised(name)}

    def _skipped_regions(self) -> list[Skipped]:
        if not self._regions:
            return []
        exercised = self._exercised()
        return [
            region.skipped
            for region in self._regions.unsettled()
            if region.settled_by is None or not region.settled_by <= exercised
        ]

    def _why_undecided(self) -> Message | None:
        for skipped in self._skipped_regions():
            return Undecided.REGION(name=skipped.name, why=skipped.reason)
        if not self._outputs.names and not self._regions:
            return Undecided.NO_TENSORS()
        for name in self._uncovered(self._outputs.names):
            why = self._outputs.why_unexercised(name)
            if not why or (not self._regions and self._candidate.lineage(name).is_constant):
                continue
            # A class or a count is a coarse view of what another output shows in full.
            if not (self._outputs.has_steady_integers(name) and self._exercised()):
                return Undecided.OUTPUT(name=name, why=why.value)
            self._notes.append(Note.STEADY_INTEGERS(name=name))
        return None

    def _verdict(
        self, verdict: Verdict, reason: object = None, difference: Difference | None = None
    ) -> Check:
        inner = dict(self._regions.findings()) if self._regions else {}
        if difference:
            inner |= {n: f for n, f in difference.findings.items() if f.error.role == "inner"}
        return Check(
            verdict=verdict,
            provider=self._candidate.provider,
            reason=None if reason is None else str(reason),
            first_divergence=difference.tensor if difference else None,
            inputs=(*self._labels[:_LISTED], *self._labels[_LISTED:][-_LISTED:]),
            input_count=len(self._labels),
            tensors=(*(finding.error for finding in inner.values()), *self._outputs.errors()),
            notes=tuple(dict.fromkeys(map(str, self._all_notes(verdict)))),
            regions=self._regions.summary(self._skipped_regions()) if self._regions else None,
            reference_provider=self._reference.provider,
        )

    def _all_notes(self, verdict: Verdict) -> Iterator[Message]:
        of_candidate = self._candidate.notes()
        for note in self._reference.notes():
            if note not in of_candidate:
                yield Note.IN_REFERENCE(note=note)
        yield from (*of_candidate, *self._notes, *self._whole.notes)
        if self._regions and not self._comparison.is_traced:
            yield from _lost_sizes(self._reference, self._candidate)
        for name in self._outputs.names if verdict == "different" else ():
            ours, theirs = (r.lineage(name).precision for r in (self._reference, self._candidate))
            if not (ours and theirs and epsilon(theirs) > epsilon(ours)):
                continue
            if theirs != "float16":
                yield Note.COARSER_CANDIDATE(precision=theirs)
            elif not self._user.allows_float16:
                yield Note.IN_FLOAT16()


def _lost_sizes(reference: Runner, candidate: Runner) -> Iterator[Message]:
    """The user's own inputs or shapes may all fit a candidate that has fixed a dynamic size."""
    theirs = {spec.name: spec for spec in candidate.inputs}
    for spec in reference.inputs:
        other = theirs[spec.name]
        sizes = zip(spec.shape or (), other.shape or (), strict=False)
        if any(isinstance(ours, str) and isinstance(fixed, int) for ours, fixed in sizes):
            yield Note.FEWER_SIZES(name=spec.name, found=other.describe(), wanted=spec.describe())


def _output_names(reference: ReferenceRun) -> list[str]:
    return [name for name, tensor in reference.tensors.items() if tensor.role == "output"]


def _admits(runner: Runner, shapes: Shapes) -> bool:
    return all(spec.admits(shapes[spec.name]) for spec in runner.inputs)


def _has_overflowed(choice: Input, reference: ReferenceRun) -> bool:
    """Runtimes differ in where they overflow, which says nothing about a model's real inputs."""
    if not choice.signal:
        return False
    tensors = [tensor for tensor in reference.tensors.values() if tensor.is_float]
    is_half = any(tensor.precision == "float16" for tensor in tensors)
    if not (choice.signal.is_extreme or (is_half and choice.signal.high >= LOUD.high)):
        return False
    arrays = [*(tensor.original for tensor in tensors), *reference.feed.values()]
    return not all(np.isfinite(x).all() for x in arrays)


def _interface_difference(reference: Runner, candidate: Runner) -> Message | None:
    ours = {spec.name: spec for spec in reference.inputs}
    theirs = {spec.name: spec for spec in candidate.inputs}
    ends = [("inputs", list(ours), list(theirs)), ("outputs", reference.outputs, candidate.outputs)]
    for what, wanted, found in ends:
        if wanted is None or found is None or set(wanted) == set(found):
            continue
        if len(wanted) == len(found):
            return Differs.NAMES_IN_ORDER(
                what=what, found=", ".join(found), wanted=", ".join(wanted)
            )
        return Differs.NAMES(what=what, found=", ".join(found), wanted=", ".join(wanted))
    for name, spec in ours.items():
        if spec.dtype != theirs[name].dtype:
            return Differs.INPUT_TYPE(name=name, found=theirs[name].dtype, wanted=spec.dtype)
    return None

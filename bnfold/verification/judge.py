"""Gather evidence on two models until the verdict is clear."""

import logging
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from bnfold.inputs.plan import Feeder, Given
from bnfold.inputs.signals import SIGNALS
from bnfold.provenance import Provenance
from bnfold.report.records import Check, Verdict
from bnfold.runtime.runner import CannotRun, Runner, Tensor, Tensors, epsilon, is_float
from bnfold.verification.coverage import Proof
from bnfold.verification.end_to_end import CannotLoad, EndToEnd, Excuse
from bnfold.verification.numerics import tolerances as limits
from bnfold.verification.numerics.reference_run import Mismatch, Trial
from bnfold.verification.numerics.statistics import Finding, Tolerance
from bnfold.verification.numerics.ties import differ_only_by_ties
from bnfold.verification.regions.check import Survey
from bnfold.verification.regions.graph import Outline
from bnfold.verification.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    reference: Runner
    candidate: Runner
    # Two graphs to compare by regions. The second is the candidate's, and the first the
    # reference's or, for an export, that of the ONNX model before the fold.
    outlines: tuple[Outline, Outline] | None = None
    # For bnfold's own work.
    provenance: Provenance | None = None
    # The outputs that are sorted or chosen by scores.
    chosen: Container[str] = ()
    # The two graphs run on different providers, so what is identical in them may still differ.
    spans_providers: bool = False

    @property
    def is_own_work(self) -> bool:
        return self.provenance is not None

    @property
    def is_export(self) -> bool:
        return bool(self.provenance and self.provenance.unfolded)

    @property
    def assumptions(self) -> Any:
        return self.provenance and self.provenance.assumptions

    def is_chosen(self, output: str) -> bool:
        return output in self.chosen or bool(self.provenance and self.provenance.chooses)


def check(case: Case, settings: Settings) -> Check:
    # A model's values may overflow. That is for the verdict to say, not for numpy.
    with np.errstate(all="ignore"):
        return _Checker(case, settings).run()


class _Checker:
    def __init__(self, case: Case, settings: Settings) -> None:
        self._case, self._settings, self._reference = case, settings, case.reference
        self._tolerance = Tolerance(case.reference.precision, settings.rtol, settings.atol)
        self._labels: list[str] = []
        self._notes: list[str] = []
        self._holds_for: list[str] = []
        self._survey: Survey | None = None
        self._proof = Proof(None, set(), is_export=False, has_parts=False)

    def run(self) -> Check:
        case = self._case
        if difference := _interface_difference(case.reference, case.candidate):
            return self._verdict("different", difference)
        try:
            self._survey = case.outlines and Survey(
                *case.outlines, self._tolerance, runs_all=case.spans_providers
            )
            has_parts = bool(case.provenance and case.provenance.parts is not None)
            exempt = case.reference.constant_outputs
            self._proof = Proof(self._survey, exempt, is_export=case.is_export, has_parts=has_parts)
            self._whole = EndToEnd(case.reference, case.candidate, self._tolerance, self._notes)
            self._gather(Given.of(self._settings, case.reference))
        except CannotLoad as error:
            return self._verdict("different" if case.is_own_work else "undecided", str(error))
        except CannotRun as error:
            return self._verdict("undecided", str(error))
        except MemoryError:
            return self._verdict("undecided", "there is not enough memory to run both models")
        except Mismatch as mismatch:
            self._proof.record(mismatch.findings, is_final=True)
            suspicions = case.provenance.suspicions if case.provenance else []
            return self._verdict(
                "different", "; ".join([str(mismatch), *suspicions]), mismatch.tensor
            )
        if doubt := self._proof.remaining_doubt(self._notes):
            return self._verdict("undecided", doubt)
        return self._verdict("equivalent")

    def _gather(self, given: Given) -> None:
        case, survey, feeder = self._case, self._survey, Feeder(self._reference, given, self._try)
        is_loaded = False
        try:
            self._whole.load_reference()
            is_loaded = True
            if survey and not case.is_export:
                # The user's own limit for another tool's model is one for its outputs.
                is_overridden = self._tolerance.is_overridden and not case.is_own_work
                survey.leave_to_outputs(everything=is_overridden)
            feeder.run_given()
        except CannotRun as error:
            was_told = is_loaded and (given.samples or given.shapes or self._reference.example)
            if not survey or self._labels or was_told:
                raise
            self._notes.append(f"only the regions that differ were run, since {error}")
            survey.leave_nothing()
            survey.run("generated values", feeder.best_guess(), is_whole=False)
            return
        if case.assumptions:
            self._holds_for += case.assumptions.beyond_reach()
            names = [spec.name for spec in self._reference.inputs]
            for choices in case.assumptions.sizes_to_run():
                with suppress(CannotRun):
                    feeder.run_first_of(
                        [dict(zip(names, c, strict=True)) for c in choices], SIGNALS[0]
                    )
        if not given.samples:
            # Given shapes may be all that someone else's candidate was made for.
            is_wanted = not given.shapes[1:] and (case.is_own_work or not given.shapes)
            if is_wanted and not feeder.run_second_shape():
                self._notes.append("no second shape was found that runs; pass one with --shape")
            has_room = self._reference.precision in ("float32", "float64")
            has_room &= self._settings.atol is None
            feeder.run_other_signals(
                self._proof.is_settled, is_foreign=not case.is_own_work, has_room=has_room
            )

    def _try(self, label: str, feed: Tensors, is_chosen: bool) -> None:
        if not is_chosen and not self._case.candidate.accepts(feed):
            raise CannotRun(f"the candidate was not captured for {label}")
        if label in self._labels and not is_chosen:
            return
        log.info("Comparing on %s", label)
        feed = self._case.candidate.nearest(feed)
        trial, is_first = self._whole.begin(label, feed), not self._labels
        self._labels.append(label)
        self._proof.coarse |= {
            name
            for name, y in trial.values.items()
            if not is_float(y.dtype) or self._case.is_chosen(name)
        }
        try:
            if is_chosen:
                self._run_regions(trial)
            findings = self._whole.compare(
                trial, self._excuse_on(trial), must_prove=bool(self._proof.to_prove(trial.values))
            )
            if is_first and not self._case.is_export:
                self._whole.compare_later_calls(label, feed)
        except Mismatch as mismatch:
            if is_chosen or not self._case.assumptions:
                raise
            shapes = [x.shape for x in feed.values()]
            words, is_tolerable = self._case.assumptions.explain(shapes)
            if not is_tolerable:
                raise Mismatch(f"{mismatch}; {words}", mismatch.tensor, mismatch.findings) from None
            self._holds_for.append(words)
        else:
            self._proof.record(findings)

    def _run_regions(self, trial: Trial) -> None:
        try:
            if self._survey:
                self._survey.run(
                    trial.label, self._case.candidate.as_given(trial.feed), is_whole=True
                )
        except Mismatch as inner:
            # The verdict is settled. How much of it reaches the outputs is still worth knowing.
            try:
                self._proof.record(self._whole.compare(trial, lambda *_: False, must_prove=False))
            except Mismatch as outer:
                reason = f"{outer}; it starts where {inner}".removesuffix(f", on {trial.label}")
                reason = str(inner) if outer.tensor == inner.tensor else reason
                raise Mismatch(reason, inner.tensor, inner.findings | outer.findings) from None
            except CannotLoad:
                pass
            raise

    def _excuse_on(self, trial: Trial) -> Excuse:
        """Ties, and noise that an input of integers cannot show, make right models differ."""
        survey, bounds = self._survey, limits.BY_TYPE[self._reference.precision]
        has_floats = any(is_float(x.dtype) for x in trial.feed.values())
        run_regions = cache(
            partial(Survey.run, label=trial.label, feed=trial.feed, is_whole=True, exact=True)
        )

        def excuse(name: str, finding: Finding, found: Tensor | None) -> bool:
            if not survey or self._proof.to_prove([name]):
                if survey and self._case.is_export and name in survey.reference.after("quantize"):
                    self._notes.append(f"{name} is quantized on the way, so it need only be close")
                    return (finding.comparison.cosine or 0) >= limits.QUANTIZED_COSINE
                if found is None or not self._case.is_chosen(name):
                    return False
                if not differ_only_by_ties(trial.values[name], found, bounds.output):
                    return False
                self._notes.append(
                    f"{name} has nearly the same values, in an order that ties decide"
                )
                return True
            run_regions(survey)
            is_small = not has_floats and finding.comparison.max_rel_error < bounds.ceiling
            is_small &= not self._tolerance.is_overridden
            if not (is_small or name in survey.reference.after("jump", "choose", "quantize")):
                return False
            self._notes.append(
                f"{name} differs end to end by ties or rounding: every region agrees"
            )
            return True

        return excuse

    def _verdict(self, verdict: Verdict, reason: str | None = None, at: str | None = None) -> Check:
        case, survey = self._case, self._survey
        self._notes += survey.notes() if survey else ()
        if verdict == "different" and epsilon(case.candidate.precision) > epsilon(
            case.reference.precision
        ):
            self._notes.append(
                f"the candidate computes in {case.candidate.precision}; --rtol allows for that"
            )
        theirs = case.candidate.all_notes()
        ours = [f"in the reference, {x}" for x in case.reference.all_notes() if x not in theirs]
        notes = dict.fromkeys(ours + theirs + self._notes)
        return Check(
            verdict,
            case.candidate.provider,
            reason,
            at,
            tuple(self._labels),
            self._proof.comparisons(),
            tuple(notes),
            survey.summary(self._proof.skipped()) if survey else None,
            tuple(dict.fromkeys(self._holds_for)),
            case.reference.provider,
        )


def _interface_difference(reference: Runner, candidate: Runner) -> str | None:
    ours, theirs = ({spec.name: spec for spec in s.inputs} for s in (reference, candidate))
    ends = [("inputs", list(ours), list(theirs)), ("outputs", reference.outputs, candidate.outputs)]
    for title, wanted, found in ends:
        if wanted is not None and found is not None and set(wanted) != set(found):
            hint = "; --by-position matches them in order" * (len(wanted) == len(found))
            return f"the {title} are {', '.join(found)} instead of {', '.join(wanted)}{hint}"
    for name, spec in ours.items():
        if spec.dtype != theirs[name].dtype:
            return f"input {name} has type {theirs[name].dtype} instead of {spec.dtype}"
    return None

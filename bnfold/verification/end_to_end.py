"""Run two whole models on one input: for loading, wiring and the runtime's optimizer."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from bnfold.arrays import Array, Arrays, has_floats
from bnfold.errors import CannotRun
from bnfold.inputs.perturbations import shuffled
from bnfold.report.messages import Differs, Message, Note, Undecided
from bnfold.runtime.runner import Run, Runner
from bnfold.verification.comparison import Comparison
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.conclusiveness import Inconclusive
from bnfold.verification.numerics.findings import Difference, Finding, Findings
from bnfold.verification.numerics.quantization import within_quantization_noise
from bnfold.verification.numerics.reference_run import OpenModel, ReferenceRun
from bnfold.verification.numerics.statistics import ErrorStatistics, shared_lineage
from bnfold.verification.numerics.ties import differ_only_in_tied_order
from bnfold.verification.regions.check import RegionCheck


class CandidateDoesNotLoad(Exception):
    """The runtime refuses the candidate, whatever the input."""


def logits_of(output: str) -> str:
    return f"logits of {output}"


class EndToEnd:
    def __init__(
        self, comparison: Comparison, regions: RegionCheck | None, notes: list[Message]
    ) -> None:
        """It adds to `notes` each tolerance that it has needed."""
        reference, candidate = comparison.reference, comparison.candidate
        self._reference, self._candidate = reference, candidate
        self._is_wiring = comparison.purpose == "wiring"
        self._regions, self._tolerance = regions, comparison.tolerance
        self._notes = notes
        # The outputs that end in one saturating activation in both models, by their logits' name.
        self._squashed = {
            logits_of(name): name
            for name, logits in reference.logits.items()
            if name in candidate.logits and candidate.logits[name].op == logits.op
        }
        # The run on whose very input all regions have been compared.
        self._exactly_compared: ReferenceRun | None = None

    def load_reference(self, inner: Sequence[str]) -> None:
        """With the `inner` tensors that regions will ask for, it need be loaded only once."""
        logits = [self._reference.logits[name].name for name in self._squashed.values()]
        with suppress(CannotRun):
            self._reference.open([*inner, *logits])
        try:
            self._plain_reference = self._with_logits(self._reference)
        except CannotRun as error:
            raise CannotRun(Undecided.CANNOT_LOAD(which="reference", cause=error)) from error

    def run_reference(self, label: str, feed: Arrays) -> ReferenceRun:
        """Raises CannotRun if the reference does not take this input."""
        try:
            return self._start(self._plain_reference, label, feed)
        except CannotRun as error:
            raise CannotRun(Undecided.REFERENCE_FAILS(input=label, cause=error)) from error

    def compare(self, reference: ReferenceRun, *, must_exercise: bool) -> Findings:
        """Raises Difference. Where regions cover every output, a good optimized run is enough."""
        if must_exercise:
            reference.measure_response()
            if not all(map(self._is_covered, reference.tensors)) and self._rounded_reference:
                reference.measure_narrowing(self._rounded_reference)
        findings: Findings = {}
        when_optimized = None
        if self._optimized_candidate:
            try:
                findings = self._compare(reference, self._optimized_candidate)
            except Difference as difference:
                when_optimized = difference
        if must_exercise or when_optimized or not self._optimized_candidate:
            findings = self._compare(reference, self._plain_candidate, with_logits=True)
        if when_optimized:
            if not self._is_spoiled_by_optimizer(reference):
                reason = Differs.WHEN_OPTIMIZED(reason=when_optimized.reason)
                raise Difference(reason, when_optimized.tensor, findings | when_optimized.findings)
            self._notes.append(Note.OPTIMIZER_AT_FAULT())
        return findings

    def compare_strictly(self, reference: ReferenceRun) -> Findings:
        """For the report, when a region has differed: how much of that reaches the outputs."""
        results = self._results(self._plain_candidate, reference)
        return reference.compare(results, reference.tensors)

    def compare_later_calls(self, label: str, feed: Arrays) -> None:
        """A model with state may be right on its first call only."""
        state = dict.fromkeys(self._reference.state() + self._candidate.state())
        if not state:
            return
        later = self._start(
            self._reference.open_later(), f"a later call with {label}", shuffled(feed)
        )
        later.measure_response()
        findings = later.compare(self._results(self._candidate.open_later(), later), later.tensors)
        for name, finding in findings.items():
            if finding.difference:
                found = Difference.at(name, findings)
                raise found.because(Differs.BY_STATE(reason=found.reason, names=", ".join(state)))

    def _start(self, run: Run, label: str, feed: Arrays) -> ReferenceRun:
        tensors = {}
        for name, value in run(feed).items():
            output = self._squashed.get(name, name)
            lineage = shared_lineage(self._reference, self._candidate, output)
            tensors[name] = ErrorStatistics(
                name, "output" if name == output else "logits", value, lineage
            )
        return ReferenceRun(OpenModel(self._reference, run), label, feed, tensors, self._tolerance)

    def _results(self, run: Run, reference: ReferenceRun) -> Arrays:
        try:
            results = run(reference.feed)
        except CannotRun as error:
            raise Difference(Differs.DOES_NOT_RUN(input=reference.label, cause=error)) from error
        for name in results:
            if name not in reference.tensors:
                raise Difference(Differs.EXTRA_OUTPUT(name=name))
        return results

    def _compare(self, reference: ReferenceRun, run: Run, with_logits: bool = False) -> Findings:
        results = self._results(run, reference)
        names = [name for name in reference.tensors if with_logits or name not in self._squashed]
        findings = reference.compare(results, names)
        for name, finding in findings.items():
            if name in results and (
                finding.difference or finding.inconclusive is Inconclusive.NOISY
            ):
                findings[name] = self._with_tolerances(reference, finding, results[name])
            if findings[name].difference:
                raise Difference.at(name, findings)
        return findings

    def _with_tolerances(self, reference: ReferenceRun, finding: Finding, found: Array) -> Finding:
        """Ties, and noise that no nudge shows, make right models differ."""
        name = finding.error.name
        tensor = reference.tensors[name]
        is_covered = self._is_covered(name)
        if is_covered and finding.difference and finding.difference.kind is not Differs.NOT_FINITE:
            is_amplified = partial(self._is_amplified_rounding, reference, finding)
            if note := self._tolerance.excuse(tensor, found, is_amplified):
                self._notes.append(note)
                return finding.tolerated(finding.inconclusive)
        if self._regions and is_covered:
            return finding
        effects = tensor.lineage.effects
        if (
            "quantize" in effects
            and not self._tolerance.is_given
            and (tolerated := within_quantization_noise(reference, finding, found))
        ):
            self._notes.append(Note.QUANTIZATION_NOISE(name=name))
            return tolerated
        relative = tensor.tolerance.output
        if "choose" in effects and differ_only_in_tied_order(tensor.original, found, relative):
            self._notes.append(Note.TIED_ORDER(name=name))
            return finding.tolerated(None)
        return finding

    def _is_covered(self, name: str) -> bool:
        if self._is_wiring or not self._regions:
            return self._is_wiring
        output = self._squashed.get(name, name)
        return self._regions.uncovered_outputs().isdisjoint([output, output.partition("[")[0]])

    def _is_amplified_rounding(self, reference: ReferenceRun, finding: Finding) -> bool:
        """Every region agrees on this very input, and what follows them may amplify an error."""
        if not self._regions:
            return False
        if self._exactly_compared is not reference:
            feed = self._reference.graph_feed(reference.feed)
            self._regions.run(reference.label, feed, runs_whole=True, exactly=True)
            self._exactly_compared = reference
        tensor = reference.tensors[finding.error.name]
        # Integer inputs cannot be nudged, so their noise is unknown.
        is_unmeasured = not has_floats(reference.feed) and not self._tolerance.is_given
        is_small = finding.error.max_rel_error < tensor.tolerance.ceiling
        return tensor.lineage.can_tie or (is_unmeasured and is_small)

    def _is_spoiled_by_optimizer(self, reference: ReferenceRun) -> bool:
        optimized = _optimized(self._reference)
        try:
            if optimized:
                self._compare(reference, optimized)
        except Difference:
            return True
        return False

    @cached_property
    def _optimized_candidate(self) -> Run | None:
        return _optimized(self._candidate)

    @cached_property
    def _rounded_reference(self) -> Run | None:
        if self._tolerance.precision == "float16" and not self._tolerance.is_given:
            with suppress(CannotRun):
                if rounded := self._reference.rounded():
                    return self._with_logits(rounded)
        return None

    @cached_property
    def _plain_candidate(self) -> Run:
        try:
            return self._with_logits(self._candidate)
        except CannotRun as error:
            raise CandidateDoesNotLoad(
                Undecided.CANNOT_LOAD(which="candidate", cause=error)
            ) from error

    def _with_logits(self, runner: Runner) -> Run:
        ahead = {name: runner.logits[name] for name in self._squashed.values()}
        inner = {logits.name for logits in ahead.values()} - set(runner.outputs or ())
        run = runner.open(sorted(inner))

        def run_with_logits(feed: Arrays) -> Arrays:
            results, found = run(feed), {}
            for name, logits in ahead.items():
                values = results[logits.name]
                if logits.op == "Softmax" and values.size:
                    # Softmax ignores a shift that all classes share.
                    shifted = values - values.max(logits.axis, keepdims=True)
                    values = np.maximum(shifted, values.dtype.type(tolerances.LOWEST_LOGIT))
                found[logits_of(name)] = values.reshape(results[name].shape)
            return found | {name: value for name, value in results.items() if name not in inner}

        return run_with_logits


def _optimized(runner: Runner) -> Run | None:
    """A model that the optimizer refuses counts as one that does not run."""
    try:
        return runner.open_optimized()
    except CannotRun as error:
        refusal = error

    def refuse(feed: Arrays) -> Arrays:
        raise refusal

    return refuse

"""What one comparison has shown so far, what it has not, and the record of its verdict."""

import math
from collections.abc import Iterable, Iterator

from bnfold.arrays import epsilon
from bnfold.report.entries import Skipped, Verdict
from bnfold.report.messages import Message, Note, Undecided
from bnfold.report.records import Check
from bnfold.verification.comparison import Comparison
from bnfold.verification.coverage import OutputCoverage
from bnfold.verification.numerics.findings import Difference
from bnfold.verification.regions.check import RegionCheck

# A report lists so many of the first inputs, and of the last, among which is one that failed.
_LISTED = 10


class Results:
    def __init__(self, comparison: Comparison, regions: RegionCheck | None) -> None:
        self._comparison, self._regions = comparison, regions
        self._reference, self._candidate = comparison.reference, comparison.candidate
        self.outputs = OutputCoverage()
        # Of the inputs that count.
        self.labels: list[str] = []
        self.notes: list[Message] = []

    def uncovered(self, outputs: Iterable[str]) -> list[str]:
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
        uncovered = self.uncovered(self.outputs.names)
        return {name for name in uncovered if not self.outputs.why_unexercised(name)}

    def _skipped_regions(self) -> list[Skipped]:
        if not self._regions:
            return []
        exercised = self._exercised()
        return [
            region.skipped
            for region in self._regions.unsettled()
            if region.settled_by is None or not region.settled_by <= exercised
        ]

    def why_undecided(self) -> Message | None:
        for skipped in self._skipped_regions():
            return Undecided.REGION(name=skipped.name, why=skipped.reason)
        if not self.outputs.names and not self._regions:
            return Undecided.NO_TENSORS()
        for name in self.uncovered(self.outputs.names):
            why = self.outputs.why_unexercised(name)
            if not why or (not self._regions and self._candidate.lineage(name).is_constant):
                continue
            # A class or a count is a coarse view of what another output shows in full.
            if not (self.outputs.has_steady_integers(name) and self._exercised()):
                return Undecided.OUTPUT(name=name, why=why.value)
            self.notes.append(Note.STEADY_INTEGERS(name=name))
        return None

    def check(
        self, verdict: Verdict, reason: object = None, difference: Difference | None = None
    ) -> Check:
        inner = dict(self._regions.findings()) if self._regions else {}
        if difference:
            outer = {n: f for n, f in difference.findings.items() if f.error.role != "inner"}
            self.outputs.record_difference(outer)
            inner |= {n: f for n, f in difference.findings.items() if f.error.role == "inner"}
        errors = [*(finding.error for finding in inner.values()), *self.outputs.errors()]
        if verdict == "equivalent":
            # Where a tie has changed a shape on every input, no error could be measured.
            unmeasured = [each for each in errors if math.isinf(each.max_abs_error)]
            self.notes += [Note.TIED_SHAPE(name=each.name) for each in unmeasured]
            errors = [each for each in errors if each not in unmeasured]
        return Check(
            verdict=verdict,
            provider=self._candidate.provider,
            reason=None if reason is None else str(reason),
            first_divergence=difference.tensor if difference else None,
            inputs=(*self.labels[:_LISTED], *self.labels[_LISTED:][-_LISTED:]),
            input_count=len(self.labels),
            tensors=tuple(errors),
            notes=tuple(dict.fromkeys(map(str, self._all_notes(verdict)))),
            regions=self._regions.summary(self._skipped_regions()) if self._regions else None,
            reference_provider=self._reference.provider,
        )

    def _all_notes(self, verdict: Verdict) -> Iterator[Message]:
        of_candidate = self._candidate.notes()
        for note in self._reference.notes():
            if note not in of_candidate:
                yield Note.IN_REFERENCE(note=note)
        yield from (*of_candidate, *self.notes)
        for name in self.outputs.names if verdict == "different" else ():
            ours, theirs = (r.lineage(name).precision for r in (self._reference, self._candidate))
            if not (ours and theirs and epsilon(theirs) > epsilon(ours)):
                continue
            if theirs != "float16":
                yield Note.COARSER_CANDIDATE(precision=theirs)
            elif theirs != self._comparison.tolerance.precision:
                yield Note.IN_FLOAT16()

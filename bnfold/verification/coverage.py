"""Keep account of what the runs so far have shown, and of what is still open."""

from collections.abc import Iterable
from dataclasses import replace

from bnfold.report.records import Comparison, Skipped
from bnfold.verification.end_to_end import logits_of
from bnfold.verification.numerics.reference_run import Findings
from bnfold.verification.numerics.statistics import Doubt
from bnfold.verification.regions.check import Survey


class Proof:
    def __init__(
        self, survey: Survey | None, exempt: set[str], *, is_export: bool, has_parts: bool
    ):
        """`exempt` names the outputs that do not depend on the input."""
        self._survey, self._exempt = survey, exempt
        self._is_export, self._has_parts = is_export, has_parts
        self._closest: dict[str, Comparison] = {}
        # Why no input so far says anything about an output. None once one does.
        self._doubts: dict[str, Doubt | None] = {}
        self._idle: dict[str, frozenset[int]] = {}
        # A class, a count or a choice of boxes is a coarse view of what other outputs show in full.
        self.coarse: set[str] = set()

    def record(self, findings: Findings, *, is_final: bool = False) -> None:
        for name, finding in findings.items():
            new, old = finding.comparison, self._closest.get(name, finding.comparison)
            is_closer = (new.live, new.share_of_limit) > (old.live, old.share_of_limit)
            self._closest[name] = new if is_final or is_closer else old
            if self._doubts.get(name, True):
                self._doubts[name] = finding.doubt
            self._idle[name] = self._idle.get(name, finding.idle_channels) & finding.idle_channels

    def to_prove(self, outputs: Iterable[str]) -> set[str]:
        """The outputs that no region vouches for."""
        names = {n for n in outputs if not n.startswith(logits_of("")) and not self._has_parts}
        if self._survey and not self._is_export:
            # A sequence is compared as the tensors in it.
            open_outputs = self._survey.open_outputs
            names = {n for n in names if not open_outputs.isdisjoint([n, n.partition("[")[0]])}
        return names - self._exempt

    def is_settled(self) -> bool:
        """No further input could add anything."""
        wanted = self.to_prove(self._closest)
        has_idle = not self._is_export and any(self._idle[name] for name in wanted)
        has_doubts = any(self._doubts[name] for name in wanted)
        return not (has_idle or has_doubts or (self._survey and self._survey.has_doubts))

    def skipped(self) -> list[Skipped]:
        proven, unsettled = self._proven(), self._survey.unsettled() if self._survey else ()
        return [skipped for writes, skipped in unsettled if not (writes and proven >= {*writes})]

    def remaining_doubt(self, notes: list[str]) -> str | None:
        """Why the models cannot be called equivalent. Lesser doubts are added to the notes."""
        if skipped := self.skipped():
            return f"the region that writes {skipped[0].name} differs, and {skipped[0].reason}"
        if not self._closest and not self._survey:
            return "no output is a tensor"
        proven = self._proven()
        unproven = self.to_prove(self._closest) - proven
        quantized = self._survey.reference.after("quantize") if self._survey else set()
        for name, doubt in self._doubts.items():
            if doubt and name in unproven:
                words = f"output {name} {doubt.value} on every input tried"
                is_quiet_export = self._is_export and (
                    doubt is not Doubt.NOISY or name in quantized
                )
                if not (is_quiet_export or (proven and name in self.coarse)):
                    return f"{words}; pass inputs that exercise it with --inputs"
                notes.append(words)
        return None

    def comparisons(self) -> tuple[Comparison, ...]:
        inner = [f.comparison for f in self._survey.findings().values()] if self._survey else []
        outputs = [replace(c, live=not self._doubts[name]) for name, c in self._closest.items()]
        return tuple(dict.fromkeys([*inner, *outputs]))

    def _proven(self) -> set[str]:
        wanted, doubts = self.to_prove(self._closest), self._doubts
        return {n for n in wanted if not doubts[n] or not doubts.get(logits_of(n), True)}

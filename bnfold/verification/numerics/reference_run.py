"""The reference's side of one input, against which any number of results can be judged."""

from collections.abc import Callable, Collection, Generator

from bnfold.inputs.signals import nudged, shaken
from bnfold.runtime.runner import CannotRun, Run, Tensors, epsilon
from bnfold.verification.numerics import tolerances as limits
from bnfold.verification.numerics.statistics import Evidence, Finding, Role, Tolerance

Findings = dict[str, Finding]


class Mismatch(Exception):
    def __init__(self, reason: str, tensor: str | None = None, findings: Findings | None = None):
        super().__init__(reason)
        self.tensor, self.findings = tensor, findings or {}


class Trial:
    """It runs the reference once, and more often only when a verdict needs more evidence."""

    def __init__(
        self,
        run: Run,
        label: str,
        feed: Tensors,
        role_of: Callable[[str], Role],
        tolerance: Tolerance,
    ) -> None:
        self.label, self.feed, self.values = label, feed, run(feed)
        self._run, self._tolerance = run, tolerance
        self._evidence = {
            name: Evidence(name, role_of(name), label, value, self._tolerance)
            for name, value in self.values.items()
        }
        self._rounds = self._gather()
        self._is_studied = False
        # A second model whose noise counts too, and its results.
        self._rival: tuple[Run, Tensors] | None = None

    def close(self) -> None:
        """The paused rounds refer to the trial, and would hold its memory until a collection."""
        self._rounds.close()

    def add_terms(self, run: Run, step: float) -> None:
        for name, values in _results_or_none(run, self.feed, self.values).items():
            self._evidence[name].add_terms(values, step)

    def study(self) -> None:
        """Measure enough to say whether this input proves anything."""
        if not self._is_studied:
            next(self._rounds)

    def judge(
        self, results: Tensors, names: Collection[str], source: Run | None = None
    ) -> Findings:
        """With the `source` of the results, its noise counts beside the reference's."""
        self._rival = (source, results) if source else None
        findings: Findings = {}
        suspects = list(names)
        while True:
            findings |= {name: self._evidence[name].judge(results.get(name)) for name in suspects}
            suspects = differing(findings)
            if not suspects or not next(self._rounds, False):
                return findings

    def _gather(self) -> Generator[bool, None, None]:
        """Each round adds evidence that may clear a suspect."""
        self._is_studied, unit = True, epsilon(self._tolerance.precision)
        self._add(Evidence.add_response, shaken(self.feed))
        for index, size in enumerate(limits.NUDGES):
            feed = nudged(
                self.feed, size * unit * (-1) ** (index // 2), index, together=index % 2 > 0
            )
            self._add(Evidence.add_noise, feed)
            if self._rival:
                run, start = self._rival
                for name, moved in _results_or_none(run, feed, start.keys() & self.values).items():
                    self._evidence[name].add_noise(moved, start[name])
            yield True
        step = limits.BY_TYPE[self._tolerance.precision].tie_nudge * unit
        for seed in range(limits.TIE_PAIRS):
            for sign in (1, -1):
                self._add(Evidence.add_jumps, nudged(self.feed, sign * step, seed))
            yield True
        for evidence in self._evidence.values():
            evidence.is_complete = True
        yield True

    def _add(self, add: Callable[..., None], feed: Tensors) -> None:
        results = _results_or_none(self._run, feed, self.values)
        for name, evidence in self._evidence.items():
            add(evidence, results.get(name))


def _results_or_none(run: Run, feed: Tensors, names: Collection[str]) -> Tensors:
    try:
        return {name: value for name, value in run(feed).items() if name in names}
    except CannotRun:
        return {}


def differing(findings: Findings) -> list[str]:
    return [name for name, finding in findings.items() if finding.difference]

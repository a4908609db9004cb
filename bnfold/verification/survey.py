"""Run the regions in which two graphs differ, and keep account of what that has shown."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from bnfold.report import Regions, Skipped
from bnfold.verification import limits
from bnfold.verification.evidence import Doubt, Tolerance
from bnfold.verification.generated import perturbed
from bnfold.verification.outline import Outline
from bnfold.verification.regions import Region, cut, shared_tensors, widened
from bnfold.verification.runner import CannotRun, Run, Runner, Tensors, common_precision, is_float
from bnfold.verification.trial import Findings, Mismatch, Trial, differing

log = logging.getLogger(__name__)

# A region whose results are this few is run again, since half of them may be clipped.
_FEW_VALUES = 2**12
_MAX_RUNS = 4


@dataclass
class _Result:
    findings: Findings = field(default_factory=dict)
    # Why it was not run, or why its runs showed nothing.
    obstacle: str | None = None
    doubt: Doubt | None = None


class Survey:
    """One pair of graphs. Each pair of bodies in them has a survey of its own."""

    def __init__(self, reference: Outline, candidate: Outline, tolerance: Tolerance) -> None:
        self.reference, self._candidate, self._tolerance = reference, candidate, tolerance
        self._cuts = shared_tensors(reference, candidate)
        self._results: dict[object, _Result] = {}
        self._bodies: dict[object, list[Survey]] = {}
        # The regions that only the run end to end is to judge.
        self._left: list[Region] = []
        self._cut()

    def leave_to_outputs(self, *, everything: bool) -> None:
        """A region from the inputs to the outputs is what a run end to end compares anyway."""
        ends = {*self.reference.inputs, *self.reference.outputs}
        self._left = [
            region
            for region in self._changed
            if everything or ends.issuperset([*region.reads, *region.writes])
        ]

    def leave_nothing(self) -> None:
        self._left = []

    @property
    def has_doubts(self) -> bool:
        return any(self._results.get(region.key, _Result()).doubt for region in self._changed)

    @property
    def open_outputs(self) -> set[str]:
        """The outputs on which the run end to end can still settle a region."""
        outputs = set(self.reference.outputs)
        if any(not outputs.issuperset(region.writes) for region in self._left):
            return outputs
        doubtful = [r for r in self._changed if self._results.get(r.key, _Result()).doubt]
        return {name for region in (*self._left, *doubtful) for name in region.writes} & outputs

    def run(self, label: str, feed: Tensors, *, is_whole: bool, exact: bool = False) -> None:
        """Run the regions that are not settled yet, or with `exact` all on this feed's own values.

        `is_whole` says that the reference runs on the feed. Raises Mismatch.
        """
        values, first_failures = dict(feed), Findings()
        while True:
            todo = [r for r in self._changed if r not in self._left and (exact or self._is_open(r))]
            wanted = [n for r in self._regions if r in todo or r.bodies for n in r.reads]
            wanted += [n for r in self._regions for step in r.bodies for n in step.captured]
            known = self.reference.producers
            if is_whole and (missing := [n for n in wanted if n not in values and n in known]):
                with suppress(CannotRun):
                    values |= self.reference.observe(feed, list(dict.fromkeys(missing)))
            self._run_regions(todo, label, values, exact, carries=not is_whole)
            failures = {n: f for n, f in self._own_findings().items() if f.difference}
            is_stuck = any(self._results[region.key].obstacle for region in todo)
            dropped = (
                set() if first_failures or not is_whole else self._unlike(feed, failures, is_stuck)
            )
            first_failures = failures | first_failures
            # An index or a size matters only by what is done with it.
            dropped |= {n for n, f in failures.items() if f.is_discrete} - {*self.reference.outputs}
            if not (dropped := dropped or widened(self._regions, list(failures))):
                break
            self._cuts -= dropped
            self._cut()
        if failures:
            raise self._mismatch(failures, first_failures)
        for region in self._regions:
            for step, pairs in region.bodies.items():
                surveys = self._bodies.setdefault(step, [])
                surveys += [Survey(*pair, self._tolerance) for pair in pairs[len(surveys) :]]
                for body in surveys:
                    given = {
                        n: values[n]
                        for n in body.reference.inputs
                        if n in step.captured and n in values
                    }
                    body.run(label, given, is_whole=False, exact=exact)

    def findings(self) -> Findings:
        return {n: f for survey in self._all() for n, f in survey._own_findings().items()}

    def unsettled(self) -> Iterator[tuple[list[str], Skipped]]:
        """What each region writes that differs and has not been shown to agree, and why not."""
        for survey in self._all():
            for region in survey._changed:
                result, name = survey._results.get(region.key), region.writes[0]
                if any(_unpaired_branches(region)):
                    yield [], Skipped(name, "the branches of its If cannot be lined up")
                elif constant := survey._unseen_constant(region):
                    yield [], Skipped(name, f"no input reached the change to {constant}")
                elif result and result.obstacle:
                    yield [], Skipped(name, result.obstacle)
                elif result and result.doubt:
                    writes = region.writes if survey is self else []
                    yield writes, Skipped(name, f"it {result.doubt.value} on every input tried")

    def notes(self) -> Iterator[str]:
        for region in (region for survey in self._all() for region in survey._changed):
            if list(_unpaired_branches(region)):
                yield f"an If ahead of {region.writes[0]} was only compared at the sizes that ran"

    def _unseen_constant(self, region: Region) -> str | None:
        """A row of a table, a bound or a threshold may differ without any run showing it."""
        if self._tolerance.is_overridden or not region.lone_constant:
            return None
        a, b = (s.outline.array(n) for s, n in zip(region.sides, region.lone_constant, strict=True))
        if a is None or b is None or not is_float(a.dtype) or a.shape != b.shape:
            return None
        ceiling = limits.BY_TYPE[a.dtype.name].ceiling
        a, b = (
            np.clip(x.astype(np.float64), limits.LOWEST_LOGIT, -limits.LOWEST_LOGIT) for x in (a, b)
        )
        is_far = np.abs(a - b).max(initial=0) > ceiling * np.abs(a).max(initial=0)
        return region.lone_constant[0] if is_far else None

    def summary(self, skipped: list[Skipped]) -> Regions:
        surveys = list(self._all())
        changed = sum(len(survey._changed) for survey in surveys)
        total = sum(len(survey._regions) for survey in surveys)
        run = sum(r.key in s._results or r in s._left for s in surveys for r in s._changed)
        return Regions(total, changed, max(run - len(skipped), 0), tuple(skipped))

    def _all(self) -> Iterator[Survey]:
        yield self
        for step in (step for region in self._regions for step in region.bodies):
            for body in self._bodies.get(step, ()):
                yield from body._all()

    def _cut(self) -> None:
        self._regions = cut(self.reference, self._candidate, self._cuts)
        self._changed = [region for region in self._regions if not region.is_same]
        left = {region.key for region in self._left}
        self._left = [region for region in self._changed if region.key in left]

    def _is_open(self, region: Region) -> bool:
        return region.key not in self._results or bool(self._results[region.key].doubt)

    def _own_findings(self) -> Findings:
        results = (self._results.get(region.key, _Result()) for region in self._changed)
        return {name: found for result in results for name, found in result.findings.items()}

    def _unlike(self, feed: Tensors, failures: Findings, is_stuck: bool) -> set[str]:
        """The cuts whose type or shape shows that they are two tensors that share a name."""
        names = sorted(self._cuts - {*self.reference.inputs, *self.reference.outputs})
        if not (names and (failures or is_stuck)):
            return set()
        try:
            ours, theirs = (
                {n: (x.dtype, x.shape) for n, x in outline.observe(feed, names).items()}
                for outline in (self.reference, self._candidate)
            )
        except CannotRun:
            return set()
        steady = set(names) - self.reference.after("jump", "choose")
        return {name for name in steady if name not in ours or ours[name] != theirs.get(name)}

    def _mismatch(self, failures: Findings, first_failures: Findings) -> Mismatch:
        """Name the earliest tensor that failed within the first region that still does."""
        name = next(iter(failures))
        region = next(
            r
            for r in self._changed
            if failures[name] in self._results.get(r.key, _Result()).findings.values()
        )
        inside = [n for step in region.sides[0].steps for n in step.outputs if n in first_failures]
        name = next((n for n in self.reference.producers if n in inside), name)
        found = failures.get(name) or first_failures[name]
        return Mismatch(
            f"{name} {found.difference}, on {found.comparison.input}", name, {name: found}
        )

    def _run_regions(
        self, todo: list[Region], label: str, values: Tensors, exact: bool, *, carries: bool
    ) -> None:
        """Where the graph cannot run whole, each region `carries` values on to the next."""
        pending = dict.fromkeys(todo)
        has_bodies = any(region.bodies for region in self._regions)
        for region in self._regions if carries else todo:
            if region in pending:
                log.info("Comparing %s", region.writes[0])
                self._results[region.key] = self._run_region(region, label, values, exact)
                del pending[region]
            elif (pending or has_bodies) and values.keys() >= set(region.sides[0].reads):
                side, feed = region.sides[0], {n: values[n] for n in region.sides[0].reads}
                writes = [*region.writes, *(n for s in region.bodies for n in s.captured)]
                writes = [n for n in writes if n not in values and n in side.outline.producers]
                with suppress(CannotRun):
                    values |= (
                        side.outline.part(side.steps, feed, writes).open()(feed) if writes else {}
                    )

    def _run_region(self, region: Region, label: str, values: Tensors, exact: bool) -> _Result:
        reads, side = region.reads, region.sides[0]
        known = {name: values[name] for name in reads if name in values}
        unknown = [name for name in reads if name not in known]
        made_up = chain(
            (known | more for more in side.outline.made_up(side.steps, unknown))
            if known and unknown
            else (),
            side.outline.made_up(side.steps, reads),
        )
        choices = chain(
            [] if unknown else [(label, known)], (("made-up values", x) for x in made_up)
        )
        pair, obstacle = _Pair(region, self._tolerance), None
        for name, feed in choices:
            try:
                result, outputs = pair.compare(name, feed, exact, is_real=feed is known)
            except CannotRun as error:
                obstacle = obstacle or str(error)
                continue
            for written, value in outputs.items():
                values.setdefault(written, value)
            return result
        return _Result(obstacle=obstacle or f"no values can be made up for {', '.join(unknown)}")


class _Pair:
    """Both versions of a region, open for any values of one set of types."""

    def __init__(self, region: Region, tolerance: Tolerance) -> None:
        self._region, self._tolerance = region, tolerance
        self._opened: dict[object, tuple[Runner, Run] | CannotRun] = {}

    def compare(
        self, label: str, feed: Tensors, exact: bool, is_real: bool
    ) -> tuple[_Result, Tensors]:
        (reference, run), (candidate, rival) = (self._open(index, feed) for index in (0, 1))
        tolerance = replace(self._tolerance, precision=common_precision(reference, candidate))
        rng, result, count = np.random.default_rng(0), _Result(doubt=Doubt.DEAD), 0
        # A tool may rely on a Softmax's sum of one.
        producers = self._region.sides[0].outline.producers
        kept = {n for n in feed if is_real and n in producers and producers[n].op == "Softmax"}
        for _ in range(1 if exact else _MAX_RUNS):
            probe = {n: x if exact or n in kept else perturbed(x, rng) for n, x in feed.items()}
            trial = Trial(run, label, probe, lambda name: "inner", tolerance)
            try:
                results = rival(probe)
            except CannotRun as error:
                # Made-up sizes may be ones that the candidate was rightly not made for.
                if not is_real:
                    raise CannotRun(f"the candidate's version does not run: {error}") from error
                results = {}
            findings = trial.judge(results, trial.values, rival)
            # Without clipping, a constant result is simply what the region computes.
            harmless = () if self._region.has("clip") else (Doubt.DEAD, Doubt.SATURATED)
            doubts = (f.doubt for f in findings.values() if f.doubt not in (None, *harmless))
            if differing(findings) or result.doubt:
                result = _Result(findings, doubt=None if exact else next(doubts, None))
            count += min((x.size for x in trial.values.values()), default=0)
            if differing(findings) or (count >= _FEW_VALUES and not result.doubt):
                break
        return result, trial.values

    def _open(self, index: int, feed: Tensors) -> tuple[Runner, Run]:
        side, key = self._region.sides[index], (index, *(x.dtype for x in feed.values()))
        if key not in self._opened:
            try:
                runner = side.outline.part(side.steps, feed, self._region.writes)
                self._opened[key] = runner, runner.open()
            except CannotRun as error:
                title = "the candidate's" if index else "the reference's"
                self._opened[key] = CannotRun(f"{title} version does not load: {error}")
        if isinstance(opened := self._opened[key], CannotRun):
            raise opened
        return opened


def _unpaired_branches(region: Region) -> Iterator[bool]:
    """A run takes one branch of an If. For each whose others go unseen: whether values choose."""
    for side in region.sides:
        for step in (
            step for step in side.steps if step.has_branches and step not in region.paired
        ):
            yield step.op != "If" or step.inputs[0] in side.outline.variables

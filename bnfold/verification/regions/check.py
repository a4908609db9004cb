"""Run the regions in which two graphs differ, and keep account of what that has shown."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from bnfold.report.records import Regions, Skipped
from bnfold.runtime.runner import CannotRun, Tensors, is_float
from bnfold.verification.numerics import tolerances as limits
from bnfold.verification.numerics.reference_run import Findings, Mismatch, differing
from bnfold.verification.numerics.statistics import Tolerance
from bnfold.verification.regions.cutting import Region, cut, shared_tensors, widened
from bnfold.verification.regions.graph import Outline
from bnfold.verification.regions.region_run import Probe, Result

log = logging.getLogger(__name__)


class Survey:
    """One pair of graphs. Each pair of bodies in them has a survey of its own."""

    def __init__(
        self, reference: Outline, candidate: Outline, tolerance: Tolerance, *, runs_all: bool
    ) -> None:
        """With `runs_all`, the regions that are the same in both graphs are run too."""
        self._runs_all = runs_all
        self.reference, self._candidate, self._tolerance = reference, candidate, tolerance
        self._cuts = shared_tensors(reference, candidate)
        self._results: dict[object, Result] = {}
        self._bodies: dict[object, list[Survey]] = {}
        # The regions that only the run end to end is to judge.
        self._left: set[Region] = set()
        self._cut()

    def leave_to_outputs(self, *, everything: bool) -> None:
        """A region from the inputs to the outputs is what a run end to end compares anyway."""
        ends = {*self.reference.inputs, *self.reference.outputs}
        self._left = {
            region
            for region in self._to_run
            if everything or ends.issuperset([*region.reads, *region.writes])
        }

    def leave_nothing(self) -> None:
        self._left = set()

    @property
    def has_doubts(self) -> bool:
        return any(self._result(region).doubt for region in self._to_run)

    @property
    def open_outputs(self) -> set[str]:
        """The outputs on which the run end to end can still settle a region."""
        outputs = set(self.reference.outputs)
        if any(not outputs.issuperset(region.writes) for region in self._left):
            return outputs
        doubtful = [r for r in self._to_run if self._result(r).doubt]
        return {name for region in (*self._left, *doubtful) for name in region.writes} & outputs

    def run(self, label: str, feed: Tensors, *, is_whole: bool, exact: bool = False) -> None:
        """Run the regions that are not settled yet, or with `exact` all on this feed's own values.

        `is_whole` says that the reference runs on the feed. Raises Mismatch.
        """
        values, first_failures = dict(feed), Findings()
        while True:
            todo = [r for r in self._to_run if r not in self._left and (exact or self._is_open(r))]
            if is_whole:
                self._observe(feed, todo, values)
            self._probe(todo, label, values, exact, carries=not is_whole)
            failures = {name: f for name, f in self._own_findings().items() if f.difference}
            # An index or a size matters only by what is done with it.
            dropped = {n for n, f in failures.items() if f.is_discrete} - {*self.reference.outputs}
            is_stuck = any(self._result(region).obstacle for region in todo)
            if is_whole and not first_failures and (failures or is_stuck):
                dropped |= self._unlike(feed)
            first_failures = failures | first_failures
            if not (dropped := dropped or widened(self._regions, list(failures))):
                break
            self._cuts -= dropped
            self._cut()
        if failures:
            raise self._mismatch(failures, first_failures)
        for step, pairs in (item for region in self._regions for item in region.bodies.items()):
            if step not in self._bodies:
                self._bodies[step] = [
                    Survey(*pair, self._tolerance, runs_all=self._runs_all) for pair in pairs
                ]
            for body in self._bodies[step]:
                names = set(body.reference.inputs).intersection(step.captured, values)
                body.run(label, {n: values[n] for n in sorted(names)}, is_whole=False, exact=exact)

    def _observe(self, feed: Tensors, todo: list[Region], values: Tensors) -> None:
        """Add what these regions and all bodies read in a run of the reference."""
        branching = [region for region in self._regions if region.bodies]
        wanted = [name for region in (*todo, *branching) for name in region.reads]
        wanted += [name for region in branching for step in region.bodies for name in step.captured]
        missing = [
            n for n in dict.fromkeys(wanted) if n not in values and n in self.reference.producers
        ]
        with suppress(CannotRun):
            values |= self.reference.observe(feed, missing) if missing else {}

    def findings(self) -> Findings:
        return {n: f for survey in self._all() for n, f in survey._own_findings().items()}

    def unsettled(self) -> Iterator[tuple[list[str], Skipped]]:
        """What each region writes that differs and has not been shown to agree, and why not."""
        for survey in self._all():
            for region in survey._to_run:
                result, name = survey._result(region), region.writes[0]
                if any(_unpaired_branches(region)):
                    yield [], Skipped(name, "the branches of its If cannot be lined up")
                elif constant := survey._unseen_constant(region):
                    yield [], Skipped(name, f"no input reached the change to {constant}")
                elif result.obstacle:
                    yield [], Skipped(name, result.obstacle)
                elif result.doubt:
                    writes = region.writes if survey is self else []
                    yield writes, Skipped(name, f"it {result.doubt.value} on every input tried")

    def notes(self) -> Iterator[str]:
        for region in (region for survey in self._all() for region in survey._to_run):
            if _unpaired_branches(region):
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
        changed = sum(not region.is_same for survey in surveys for region in survey._to_run)
        total = sum(len(survey._regions) for survey in surveys)
        run = sum(r.key in s._results or r in s._left for s in surveys for r in s._to_run)
        return Regions(total, changed, max(run - len(skipped), 0), tuple(skipped))

    def _all(self) -> Iterator[Survey]:
        yield self
        for step in (step for region in self._regions for step in region.bodies):
            for body in self._bodies.get(step, ()):
                yield from body._all()

    def _cut(self) -> None:
        self._regions = cut(self.reference, self._candidate, self._cuts)
        self._to_run = [region for region in self._regions if self._runs_all or not region.is_same]
        left = {region.key for region in self._left}
        self._left = {region for region in self._to_run if region.key in left}

    def _result(self, region: Region) -> Result:
        return self._results.get(region.key) or Result()

    def _is_open(self, region: Region) -> bool:
        return region.key not in self._results or bool(self._result(region).doubt)

    def _own_findings(self) -> Findings:
        results = (self._result(region) for region in self._to_run)
        return {name: found for result in results for name, found in result.findings.items()}

    def _unlike(self, feed: Tensors) -> set[str]:
        """The cuts whose type or shape shows that they are two tensors that share a name."""
        names = sorted(self._cuts - {*self.reference.inputs, *self.reference.outputs})
        try:
            ours, theirs = (
                {n: (x.dtype, x.shape) for n, x in outline.observe(feed, names).items()}
                for outline in (self.reference, self._candidate)
            )
        except CannotRun:
            return set()
        steady = set(names) - self.reference.after("jump", "choose", "quantize")
        return {name for name in steady if name not in ours or ours[name] != theirs.get(name)}

    def _mismatch(self, failures: Findings, first_failures: Findings) -> Mismatch:
        """Name the earliest tensor that failed within the first region that still does."""
        name = next(iter(failures))
        region = next(r for r in self._to_run if name in self._result(r).findings)
        inside = [n for step in region.sides[0].steps for n in step.outputs if n in first_failures]
        name = next((n for n in self.reference.producers if n in inside), name)
        found = failures.get(name) or first_failures[name]
        return Mismatch(
            f"{name} {found.difference}, on {found.comparison.input}", name, {name: found}
        )

    def _probe(
        self, todo: list[Region], label: str, values: Tensors, exact: bool, *, carries: bool
    ) -> None:
        """Where the graph cannot run whole, each region `carries` values on to the next."""
        pending, has_bodies = set(todo), any(region.bodies for region in self._regions)
        for region in self._regions if carries else todo:
            if region in pending:
                log.info("Comparing %s", region.writes[0])
                pending.remove(region)
                result, computed = Probe(region, self._tolerance, exact=exact).run(label, values)
                # A second look may find a difference, but cannot settle what the first did not.
                if not exact or differing(result.findings) or region.key not in self._results:
                    self._results[region.key] = result
                values.update({name: x for name, x in computed.items() if name not in values})
            elif pending or has_bodies:
                values.update(_carried(region, values))


def _carried(region: Region, values: Tensors) -> Tensors:
    side = region.sides[0]
    wanted = [*region.writes, *(name for step in region.bodies for name in step.captured)]
    wanted = [name for name in wanted if name not in values and name in side.outline.producers]
    if wanted and all(name in values for name in side.reads):
        feed = {name: values[name] for name in side.reads}
        with suppress(CannotRun):
            return side.outline.part(side.steps, feed, wanted).open()(feed)
    return {}


def _unpaired_branches(region: Region) -> list[bool]:
    """A run takes one branch of an If. For each whose others go unseen: whether values choose."""
    return [
        step.op != "If" or step.inputs[0] in side.outline.variables
        for side in region.sides
        for step in side.steps
        if step.has_branches and step not in region.paired
    ]

"""Run the regions in which two graphs differ, and keep account of what that has shown."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bnfold.arrays import Arrays, is_float
from bnfold.errors import CannotRun
from bnfold.report.entries import Regions, Skipped
from bnfold.report.messages import Undecided
from bnfold.report.progress import counted
from bnfold.runtime.runner import TIE_EFFECTS
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.findings import Difference, Findings, differing
from bnfold.verification.numerics.limits import Tolerance
from bnfold.verification.regions.cutting import cut, shared_tensors
from bnfold.verification.regions.graph import GraphAdapter, Node
from bnfold.verification.regions.region import Region
from bnfold.verification.regions.region_run import RegionRun
from bnfold.verification.regions.sampling import Sampled, feeds_for, sample
from bnfold.verification.regions.sweeping import has_other_pieces, sweep
from bnfold.verification.regions.tables import has_changed_tables, look_up_all_rows
from bnfold.verification.regions.widening import cuts_to_drop, swallowed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unsettled:
    """A region that differs, and has not been shown to agree."""

    skipped: Skipped
    # The outputs that would settle it, if they were exercised end to end.
    settled_by: frozenset[str] | None = None


class RegionCheck:
    """One pair of graphs. Each pair of bodies in them has a check of its own."""

    def __init__(
        self,
        reference: GraphAdapter,
        candidate: GraphAdapter,
        tolerance: Tolerance,
        *,
        runs_all: bool,
    ) -> None:
        """With `runs_all`, the regions that are the same in both graphs are run too."""
        self._reference, self._candidate = reference, candidate
        self._tolerance, self._runs_all = tolerance, runs_all
        self._cuts = shared_tensors(reference, candidate)
        self._sampled: dict[object, Sampled] = {}
        self._bodies: dict[Node, list[RegionCheck]] = {}
        # The keys of the regions whose values only the run end to end compares.
        self._left: set[object] = set()
        self._cut()

    def leave_whole_regions(self) -> None:
        """A region from the inputs to the outputs is what a run end to end compares anyway."""
        ends = {*self._reference.inputs, *self._reference.outputs}
        self._left = {r.key for r in self._to_run if ends.issuperset([*r.reads, *r.writes])}

    def leave_all_regions(self) -> None:
        self._left = {region.key for region in self._to_run}
        self._sampled = dict.fromkeys(self._left, Sampled())

    def leave_no_region(self) -> None:
        self._left = set()

    def names_to_observe(self) -> list[str]:
        """The inner tensors of the reference that the next `run` needs."""
        return self._read_by([region for region in self._to_run if self._is_open(region)])

    def run(self, label: str, feed: Arrays, *, runs_whole: bool, exactly: bool = False) -> None:
        """Run the regions that are not settled yet, or `exactly` all on this feed's own values.

        `runs_whole` says that the reference runs on the feed. Raises Difference.
        """
        values = dict(feed)
        first_failures: Findings = {}
        while True:
            if exactly:
                todo = [region for region in self._to_run if region.key not in self._left]
            else:
                todo = [region for region in self._to_run if self._is_open(region)]
            if runs_whole and (missing := [n for n in self._read_by(todo) if n not in values]):
                with suppress(CannotRun):
                    values |= self._reference.observe(feed, missing)
            self._run_regions(todo, label, values, exactly, runs_whole)
            failures = {name: f for name, f in self._own_findings().items() if f.difference}
            # An index or a size matters only by what is done with it.
            dropped = {name for name, finding in failures.items() if finding.is_discrete}
            dropped -= set(self._reference.outputs)
            is_stuck = any(self._result(region).obstacle for region in todo)
            if runs_whole and not first_failures and (failures or is_stuck):
                dropped |= self._namesakes(feed)
            if first_failures:
                dropped |= swallowed(self._regions, list(failures))
            first_failures = failures | first_failures
            dropped = (dropped & self._cuts) or cuts_to_drop(self._regions, list(failures))
            if not dropped & self._cuts:
                break
            self._cuts -= dropped
            self._cut()
        if failures:
            raise self._first_difference(failures, first_failures)
        self._run_bodies(label, values, exactly)

    @property
    def is_inconclusive(self) -> bool:
        return any(self._result(region).inconclusive for region in self._to_run)

    @property
    def has_near_miss(self) -> bool:
        """A fault just under a region's limit may still show at the outputs."""
        shares = (finding.error.share_of_limit for finding in self.findings().values())
        return any(share > tolerances.NEAR_MISS for share in shares)

    @property
    def wants_more_inputs(self) -> bool:
        results = [self._result(region) for region in self._to_run]
        return any(result.inconclusive or result.unexercised for result in results)

    def uncovered_outputs(self) -> set[str]:
        """Those for which it is up to the run end to end to settle a region."""
        outputs = set(self._reference.outputs)
        left = [region for region in self._to_run if region.key in self._left]
        if any(not outputs.issuperset(region.writes) for region in left):
            return outputs
        inconclusive = [region for region in self._to_run if self._result(region).inconclusive]
        return outputs & {name for region in (*left, *inconclusive) for name in region.writes}

    def findings(self) -> Findings:
        return {name: f for check in self._all() for name, f in check._own_findings().items()}

    def unsettled(self) -> Iterator[Unsettled]:
        for check in self._all():
            for region in check._to_run:
                result, name = check._result(region), region.writes[0]
                if differing(result.findings):
                    continue
                if obstacle := check._obstacle(region):
                    yield Unsettled(Skipped(name, str(obstacle)))
                elif result.inconclusive:
                    why = next(iter(result.inconclusive.values())).value
                    skipped = Skipped(name, str(Undecided.INCONCLUSIVE(why=why)))
                    yield Unsettled(skipped, frozenset(region.writes) if check is self else None)

    def summary(self, skipped: list[Skipped]) -> Regions:
        total = changed = run = 0
        for check in self._all():
            total += len(check._regions)
            changed += sum(not region.is_same for region in check._to_run)
            run += sum(r.key in check._sampled or r.key in check._left for r in check._to_run)
        return Regions(total, changed, max(run - len(skipped), 0), tuple(skipped))

    def _all(self) -> Iterator[RegionCheck]:
        yield self
        for region in self._regions:
            for node in region.bodies:
                for body in self._bodies.get(node, ()):
                    yield from body._all()

    def _cut(self) -> None:
        self._regions = cut(self._reference, self._candidate, self._cuts)
        self._to_run = [region for region in self._regions if self._runs_all or not region.is_same]

    def _result(self, region: Region) -> Sampled:
        return self._sampled.get(region.key) or Sampled()

    def _is_open(self, region: Region) -> bool:
        result = self._sampled.get(region.key)
        return result is None or bool(result.inconclusive or result.unexercised)

    def _own_findings(self) -> Findings:
        return {n: f for region in self._to_run for n, f in self._result(region).findings.items()}

    def _read_by(self, regions: list[Region]) -> list[str]:
        """What these regions and all bodies read, apart from the inputs."""
        branching = [region for region in self._regions if region.bodies]
        names = [name for region in (*regions, *branching) for name in region.reads]
        names += [name for region in branching for node in region.bodies for name in node.captured]
        return [name for name in dict.fromkeys(names) if name in self._reference.producers]

    def _run_regions(
        self, todo: list[Region], label: str, values: Arrays, exactly: bool, runs_whole: bool
    ) -> None:
        """Where the graph cannot run whole, each region adds its results to `values`."""
        pending = set(todo)
        has_bodies = any(region.bodies for region in self._regions)
        for region in counted(todo if runs_whole else self._regions, "regions"):
            if region in pending:
                pending.remove(region)
                computed = self._run_region(region, label, values, exactly)
            else:
                computed = _carried(region, values) if pending or has_bodies else {}
            if not runs_whole:
                values.update({name: x for name, x in computed.items() if name not in values})

    def _run_region(self, region: Region, label: str, values: Arrays, exactly: bool) -> Arrays:
        log.debug("Comparing %s", region.writes[0])
        run, is_left = RegionRun(region, self._tolerance), region.key in self._left
        if is_left:
            feed, _ = next(feeds_for(region, values, exactly=False), ({}, False))
            result, computed = Sampled(), Arrays()
        else:
            result, feed, computed = sample(run, label, values, exactly=exactly)
        has_failed = bool(differing(result.findings))
        if not (exactly or has_failed or result.obstacle or region.is_same):
            self._exercise(run, feed, result, is_left)
        # A second look may find a difference, but cannot settle what the first did not.
        if not exactly or has_failed or region.key not in self._sampled:
            self._sampled[region.key] = result
        return computed

    def _exercise(self, run: RegionRun, feed: Arrays, result: Sampled, is_left: bool) -> None:
        region = run.region
        if has_changed_tables(region):
            look_up_all_rows(run, feed, result)
        # An absolute limit was meant for real values. End to end, large inputs sweep what is alike.
        is_due = self._tolerance.atol is None and (not is_left or has_other_pieces(region))
        if is_due and region.has("clip", "jump") and not result.unexercised:
            result.unexercised = sweep(run, feed, result)

    def _run_bodies(self, label: str, values: Arrays, exactly: bool) -> None:
        for region in self._regions:
            for node, pairs in region.bodies.items():
                if node not in self._bodies:
                    self._bodies[node] = [
                        RegionCheck(ours, theirs, self._tolerance, runs_all=self._runs_all)
                        for ours, theirs in pairs
                    ]
                for body in self._bodies[node]:
                    names = set(body._reference.inputs).intersection(node.captured, values)
                    feed = {name: values[name] for name in sorted(names)}
                    body.run(label, feed, runs_whole=False, exactly=exactly)

    def _obstacle(self, region: Region) -> object:
        if region.has_unpaired_branches:
            return Undecided.UNPAIRED_BRANCHES()
        if not self._tolerance.is_given and _has_unreached_constant(region):
            assert region.lone_constant
            return Undecided.UNREACHED_CONSTANT(name=region.lone_constant[0])
        return self._result(region).obstacle or self._result(region).unexercised

    def _namesakes(self, feed: Arrays) -> set[str]:
        """The cuts whose type or shape shows that they are two tensors that share a name."""
        names = sorted(self._cuts - {*self._reference.inputs, *self._reference.outputs})
        try:
            ours, theirs = (
                {name: (x.dtype, x.shape) for name, x in graph.observe(feed, names).items()}
                for graph in (self._reference, self._candidate)
            )
        except CannotRun:
            return set()
        steady = set(names) - self._reference.after(TIE_EFFECTS)
        return {name for name in steady if name not in ours or ours[name] != theirs.get(name)}

    def _first_difference(self, failures: Findings, first_failures: Findings) -> Difference:
        """Name the earliest tensor that failed within the first region that still does."""
        name = next(iter(failures))
        region = next(r for r in self._to_run if name in self._result(r).findings)
        inside = {n for node in region.reference.nodes for n in node.outputs if n in first_failures}
        name = next((n for n in self._reference.producers if n in inside), name)
        return Difference.at(name, {name: failures.get(name) or first_failures[name]})


def _carried(region: Region, values: Arrays) -> Arrays:
    """What the reference's version computes, if all that it reads is known."""
    version = region.reference
    wanted = [*region.writes, *(name for node in region.bodies for name in node.captured)]
    wanted = [name for name in wanted if name not in values and name in version.graph.producers]
    if wanted and all(name in values for name in version.reads):
        feed = {name: values[name] for name in version.reads}
        with suppress(CannotRun):
            return version.graph.subgraph(version.nodes, feed, wanted).open()(feed)
    return {}


def _has_unreached_constant(region: Region) -> bool:
    """A bound or a threshold may differ by far without any run showing it."""
    if not region.lone_constant:
        return False
    ours = region.reference.graph.constant(region.lone_constant[0])
    theirs = region.candidate.graph.constant(region.lone_constant[1])
    if ours is None or theirs is None or not is_float(ours.dtype) or ours.shape != theirs.shape:
        return False
    ceiling, mask = tolerances.BY_TYPE[ours.dtype.name].ceiling, tolerances.LOWEST_LOGIT
    ours, theirs = (np.clip(x.astype(np.float64), mask, -mask) for x in (ours, theirs))
    return bool(np.abs(ours - theirs).max(initial=0) > ceiling * np.abs(ours).max(initial=0))

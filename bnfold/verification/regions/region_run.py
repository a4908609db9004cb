"""Run both versions of one region on the same values."""

from dataclasses import dataclass, replace

import numpy as np

from bnfold.arrays import Arrays, coarsest
from bnfold.errors import CannotRun
from bnfold.report.messages import Undecided
from bnfold.runtime.runner import Lineage, Run
from bnfold.verification.numerics.findings import Findings
from bnfold.verification.numerics.limits import Tolerance
from bnfold.verification.numerics.reference_run import OpenModel, ReferenceRun
from bnfold.verification.numerics.statistics import ErrorStatistics, shared_lineage
from bnfold.verification.regions.region import Region, Version


@dataclass(frozen=True)
class Compared:
    findings: Findings
    # What the reference's version computed.
    values: Arrays


class RegionRun:
    """Each version is opened once for each kind of input."""

    def __init__(self, region: Region, tolerance: Tolerance) -> None:
        self.region, self.tolerance = region, tolerance
        self._opened: dict[object, OpenModel | CannotRun] = {}

    def compare(
        self, label: str, feed: Arrays, *, is_real: bool, skips_overflows: bool = False
    ) -> Compared:
        """Raises CannotRun. Only on values that are real is a failing candidate a difference."""
        reference = self._open(self.region.reference, feed)
        candidate = self._open(self.region.candidate, feed)
        values = reference.run(feed)
        try:
            results = candidate.run(feed)
        except CannotRun as error:
            # Synthetic sizes may be ones that the candidate was rightly not made for.
            if not is_real:
                raise CannotRun(Undecided.VERSION_DOES_NOT_RUN(cause=error)) from error
            results = {}
        if skips_overflows:
            results = _without_overflows(results, values)
        tensors = {
            name: ErrorStatistics(name, "inner", y, self._lineage(reference, candidate, name))
            for name, y in values.items()
        }
        run = ReferenceRun(reference, label, feed, tensors, self.tolerance)
        return Compared(run.compare(results, values, candidate.run), values)

    def observer(self, version: Version, example: Arrays, names: list[str]) -> Run:
        """Runs one version for tensors inside it."""
        return version.graph.subgraph(version.nodes, example, names).open()

    def _lineage(self, reference: OpenModel, candidate: OpenModel, name: str) -> Lineage:
        lineage = shared_lineage(reference.runner, candidate.runner, name)
        precision = coarsest([lineage.precision or "float32", self.tolerance.precision])
        return replace(lineage, precision=precision)

    def _open(self, version: Version, feed: Arrays) -> OpenModel:
        which = "reference" if version is self.region.reference else "candidate"
        key = which, *((name, x.dtype, x.ndim, x.shape[1:2]) for name, x in feed.items())
        if key not in self._opened:
            try:
                runner = version.graph.subgraph(version.nodes, feed, self.region.writes)
                self._opened[key] = OpenModel(runner, runner.open())
            except CannotRun as error:
                self._opened[key] = CannotRun(
                    Undecided.VERSION_DOES_NOT_LOAD(which=which, cause=error)
                )
        opened = self._opened[key]
        if isinstance(opened, CannotRun):
            raise opened
        return opened


def _without_overflows(results: Arrays, wanted: Arrays) -> Arrays:
    """Where either version is not finite, the candidate gets the reference's value."""
    fixed = dict(results)
    for name, y in results.items():
        if name in wanted and y.shape == wanted[name].shape and y.dtype.kind in "fV":
            is_finite = np.isfinite(y) & np.isfinite(wanted[name])
            fixed[name] = np.where(is_finite, y, wanted[name])
    return fixed

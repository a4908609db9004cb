"""Run both versions of one region on the same values."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bnfold.inputs.signals import perturbed
from bnfold.runtime.runner import (
    CannotRun,
    Run,
    Runner,
    Tensor,
    Tensors,
    common_precision,
    epsilon,
)
from bnfold.verification.numerics import tolerances as limits
from bnfold.verification.numerics.reference_run import Findings, Trial, differing
from bnfold.verification.numerics.statistics import Doubt, Tolerance
from bnfold.verification.regions.cutting import Region


@dataclass
class Result:
    findings: Findings = field(default_factory=dict)
    # Why it was not run, or why its runs showed nothing.
    obstacle: str | None = None
    doubt: Doubt | None = None


class Probe:
    """With `exact`, real values are run as they are. Otherwise they are perturbed."""

    def __init__(self, region: Region, tolerance: Tolerance, *, exact: bool) -> None:
        self._region, self._tolerance, self._exact = region, tolerance, exact
        self._opened: dict[object, tuple[Runner, Run] | CannotRun] = {}

    def run(self, label: str, values: Tensors) -> tuple[Result, Tensors]:
        """On `values`, with made-up ones for any that are missing or do not fit.

        Also returns what the reference's version computed.
        """
        obstacle = None
        for feed, is_real in self._feeds(values):
            try:
                return self._compare(label if is_real else "made-up values", feed, is_real)
            except CannotRun as error:
                obstacle = obstacle or str(error)
        unknown = ", ".join(name for name in self._region.reads if name not in values)
        return Result(obstacle=obstacle or f"no values can be made up for {unknown}"), {}

    def _feeds(self, values: Tensors) -> Iterator[tuple[Tensors, bool]]:
        reads, side = self._region.reads, self._region.sides[0]
        known = {name: values[name] for name in reads if name in values}
        if not (unknown := [name for name in reads if name not in known]):
            yield known, True
        elif known:
            yield from ((known | more, False) for more in side.outline.made_up(side.steps, unknown))
        yield from ((feed, False) for feed in side.outline.made_up(side.steps, reads))

    def _compare(self, label: str, feed: Tensors, is_real: bool) -> tuple[Result, Tensors]:
        (reference, run), (candidate, rival) = (self._open(index, feed) for index in (0, 1))
        tolerance = replace(self._tolerance, precision=common_precision(reference, candidate))
        # Without clipping, a constant result is simply what the region computes.
        harmless = [None] if self._region.has("clip") else [None, Doubt.DEAD, Doubt.SATURATED]
        # Where only the provider differs, agreeing on the values at hand is all that is asked.
        harmless = [None, *Doubt] if self._region.is_same else harmless
        result, count = Result(doubt=Doubt.DEAD), 0
        for probe in self._variations(feed, is_real):
            trial = Trial(run, label, probe, lambda name: "inner", tolerance)
            try:
                results = rival(probe)
            except CannotRun as error:
                # Made-up sizes may be ones that the candidate was rightly not made for.
                if not is_real:
                    raise CannotRun(f"the candidate's version does not run: {error}") from error
                results = {}
            findings = trial.judge(results, trial.values, rival)
            if differing(findings):
                self._measure_terms(trial, epsilon(tolerance.precision) ** 0.5)
                findings = trial.judge(results, trial.values, rival)
            trial.close()
            if differing(findings) or result.doubt:
                doubts = (found.doubt for found in findings.values() if found.doubt not in harmless)
                result = Result(findings, doubt=next(doubts, None))
            count += min((x.size for x in trial.values.values()), default=0)
            if differing(findings) or (count >= limits.ENOUGH_VALUES and not result.doubt):
                break
        return result, trial.values

    def _measure_terms(self, trial: Trial, step: float) -> None:
        side, rng = self._region.sides[0], np.random.default_rng(0)

        def jitter(x: Tensor) -> Tensor:
            return np.asarray(x * (1 + step * rng.standard_normal(x.shape))).astype(x.dtype)

        for _ in range(4):
            part = side.outline.part(side.steps, trial.feed, self._region.writes, jitter)
            trial.add_terms(part.open(), step)

    def _variations(self, feed: Tensors, is_real: bool) -> Iterator[Tensors]:
        if self._exact:
            yield feed
            return
        # A tool may rely on a Softmax's sum of one.
        producers, rng = self._region.sides[0].outline.producers, np.random.default_rng(0)
        kept = {n for n in feed if is_real and n in producers and producers[n].op == "Softmax"}
        for _ in range(limits.MAX_PROBES):
            yield {name: x if name in kept else perturbed(x, rng) for name, x in feed.items()}

    def _open(self, index: int, feed: Tensors) -> tuple[Runner, Run]:
        side, key = self._region.sides[index], (index, *((x.dtype, x.ndim) for x in feed.values()))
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

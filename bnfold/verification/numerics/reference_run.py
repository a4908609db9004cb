"""The reference's side of one input, against which any number of results can be compared."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bnfold.arrays import Arrays, epsilon
from bnfold.errors import CannotRun
from bnfold.inputs.perturbations import dithered, nudged, shuffled
from bnfold.runtime.runner import Run, Runner
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.findings import Findings, compare, differing
from bnfold.verification.numerics.limits import Tolerance
from bnfold.verification.numerics.statistics import ErrorStatistics

_NOISE_ROUNDS = len(tolerances.NUDGES)
_ROUNDS = _NOISE_ROUNDS + tolerances.TIE_PAIRS + 2


@dataclass(frozen=True)
class OpenModel:
    runner: Runner
    run: Run


class ReferenceRun:
    """The reference runs again, round by round, only while a tensor is over its limit."""

    def __init__(
        self,
        reference: OpenModel,
        label: str,
        feed: Arrays,
        tensors: Mapping[str, ErrorStatistics],
        tolerance: Tolerance,
    ) -> None:
        self.label, self.feed, self.tensors = label, feed, tensors
        self._reference, self._tolerance = reference, tolerance
        self._rounds_done = 0

    def measure_response(self) -> None:
        """Measure enough to say whether this input is conclusive."""
        if not self._rounds_done:
            self._next_round()

    def measure_narrowing(self, rounded: Run) -> None:
        """Each nudge makes the reference round anew."""
        for seed in range(tolerances.NARROWED_RUNS):
            moved = _attempt(rounded, nudged(self.feed, epsilon("float16") / 4, seed))
            for name, tensor in self.tensors.items():
                tensor.add_narrowing(moved.get(name))

    def compare(
        self, results: Arrays, names: Collection[str], candidate: Run | None = None
    ) -> Findings:
        """With the `candidate` that gave the results, its noise counts beside the reference's."""
        findings: Findings = {}
        suspects = list(names)
        while True:
            for name in suspects:
                tensor = self.tensors[name]
                findings[name] = compare(tensor, results.get(name), self.label, self._tolerance)
            suspects = differing(findings)
            if not suspects or self._rounds_done == _ROUNDS:
                return findings
            self._next_round(candidate, results)

    @cached_property
    def dithered_results(self) -> list[Arrays]:
        seeds = range(tolerances.DITHER_RUNS)
        return [_attempt(self._reference.run, dithered(self.feed, seed)) for seed in seeds]

    def _next_round(self, candidate: Run | None = None, results: Arrays | None = None) -> None:
        index = self._rounds_done
        self._rounds_done += 1
        if index == 0:
            moved = _attempt(self._reference.run, shuffled(self.feed))
            for name, tensor in self.tensors.items():
                tensor.add_response(moved.get(name))
        for precision, tensors in self._by_precision():
            if index < _NOISE_ROUNDS:
                self._measure_noise(index, epsilon(precision), tensors, candidate, results or {})
            elif index < _ROUNDS - 2:
                self._find_ties(index, precision, tensors)
            elif index < _ROUNDS - 1:
                self._measure_terms(precision, tensors)
            else:
                self._measure_rounding(precision, tensors)
        for tensor in self.tensors.values():
            tensor.is_complete = self._rounds_done == _ROUNDS

    def _by_precision(self) -> Iterator[tuple[str, list[ErrorStatistics]]]:
        """A float16 output needs larger nudges, which must not loosen a float32 one."""
        for precision in dict.fromkeys(tensor.precision for tensor in self.tensors.values()):
            yield precision, [t for t in self.tensors.values() if t.precision == precision]

    def _measure_noise(
        self,
        index: int,
        unit: float,
        tensors: list[ErrorStatistics],
        candidate: Run | None,
        results: Arrays,
    ) -> None:
        feed = nudged(self.feed, tolerances.NUDGES[index] * unit, index, together=index % 2 == 1)
        ours = _attempt(self._reference.run, feed)
        theirs = _attempt(candidate, feed) if candidate else {}
        for tensor in tensors:
            tensor.add_noise(ours.get(tensor.name))
            if tensor.name in theirs and tensor.name in results:
                tensor.add_noise(theirs[tensor.name], results[tensor.name])

    def _find_ties(self, index: int, precision: str, tensors: list[ErrorStatistics]) -> None:
        step = tolerances.BY_TYPE[precision].tie_nudge * epsilon(precision)
        for sign in (1, -1):
            moved = _attempt(self._reference.run, nudged(self.feed, sign * step, index))
            for tensor in tensors:
                tensor.add_jumps(moved.get(tensor.name))

    def _measure_terms(self, precision: str, tensors: list[ErrorStatistics]) -> None:
        # A 16-bit type has no step that is both over its rounding and small enough to be linear.
        if precision not in ("float32", "float64"):
            return
        step = epsilon(precision) ** 0.5
        for moved in self._jittered_results(step):
            for tensor in tensors:
                tensor.add_terms(moved.get(tensor.name), step)

    def _measure_rounding(self, precision: str, tensors: list[ErrorStatistics]) -> None:
        """What no nudge shows: the distance to the exact result, and ties among equal scores."""
        run = self._reference.runner.open_exact() if precision == "float32" else None
        exact = _attempt(run, self.feed) if run else {}
        for tensor in tensors:
            tensor.add_noise(exact.get(tensor.name))
        chosen = [tensor for tensor in tensors if "choose" in tensor.lineage.effects]
        for moved in self._jittered_results(epsilon(precision)) if chosen else ():
            for tensor in chosen:
                tensor.add_noise(moved.get(tensor.name))

    def _jittered_results(self, step: float) -> Iterator[Arrays]:
        rng = np.random.default_rng(0)
        for _ in range(tolerances.JITTER_RUNS):
            with suppress(CannotRun):
                if run := self._reference.runner.open_jittered(step, rng):
                    yield run(self.feed)


def _attempt(run: Run, feed: Arrays) -> Arrays:
    """A nearby input may be one that the model refuses. Then it measures nothing."""
    try:
        return run(feed)
    except CannotRun:
        return {}

"""Latency of several models, interleaved so that a busy moment hits all of them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_WARM_UP_RUNS = 3


@dataclass(frozen=True)
class Latency:
    median_ms: float
    # The distance between the quartiles.
    spread_ms: float
    # How many times as fast as the first model: the median of the ratios within each round.
    speedup: float


def timed(call: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return seconds


def time_interleaved(calls: Sequence[Callable[[], object]], runs: int) -> list[Latency]:
    return take_turns(list(map(timed, calls)), runs)


def take_turns(timers: Sequence[Callable[[], float]], runs: int) -> list[Latency]:
    """Each timer runs its model once, and returns the seconds."""
    times = np.empty((_WARM_UP_RUNS + runs, len(timers)))
    for turn, row in enumerate(times):
        # Whoever runs first finds colder caches, so the order rotates.
        for index in np.roll(range(len(timers)), turn):
            row[index] = timers[index]() * 1e3
    times = times[_WARM_UP_RUNS:]
    low, median, high = np.percentile(times, [25, 50, 75], axis=0)
    speedups = np.median(times[:, :1] / times, axis=0)
    return [Latency(*map(float, row)) for row in zip(median, high - low, speedups, strict=True)]

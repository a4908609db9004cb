"""Latency of several models, measured in turns so that a busy moment hits all of them alike."""

from __future__ import annotations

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
    # How many times as fast as the first model: the median of the ratios within each turn.
    speedup: float


def time_in_turns(calls: Sequence[Callable[[], object]], runs: int) -> list[Latency]:
    times = np.empty((_WARM_UP_RUNS + runs, len(calls)))
    for turn, row in enumerate(times):
        # Whoever runs first finds colder caches, so the order rotates.
        for index in np.roll(range(len(calls)), turn):
            start = time.perf_counter()
            calls[index]()
            row[index] = (time.perf_counter() - start) * 1e3
    times = times[_WARM_UP_RUNS:]
    low, median, high = np.percentile(times, [25, 50, 75], axis=0)
    speedups = np.median(times[:, :1] / times, axis=0)
    return [Latency(*map(float, row)) for row in zip(median, high - low, speedups, strict=True)]

"""Latency of several models, interleaved so that a busy moment hits all of them alike."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from bnfold.arrays import format_shape
from bnfold.errors import CannotRun, UndecidedError
from bnfold.options import CheckOptions, InputOptions
from bnfold.runtime.pairing import Model, paired_runners, running_feed

_WARM_UP_RUNS = 3


@dataclass(frozen=True)
class Latency:
    median_ms: float
    # The distance between the quartiles.
    spread_ms: float
    # How many times as fast as the first model: the median of the ratios within each round.
    speedup: float


@dataclass(frozen=True)
class Timing:
    provider: str
    shape: str
    latency: Latency
    notes: list[str]


def time_models(
    models: Sequence[Model],
    titles: Sequence[str],
    inputs: InputOptions,
    options: CheckOptions,
    threads: int,
    runs: int,
) -> list[Timing]:
    calls: list[Callable[[], object]] = []
    with paired_runners(models, inputs, options, keeps_draws=True) as (runners, plan):
        for title, runner in zip(titles, runners, strict=True):
            with _running(title):
                run = runner.open_for_timing(threads)
                if not calls:
                    feed = running_feed(run, plan)
                # Models from different tools may name the same inputs differently.
                names = [spec.name for spec in runner.inputs]
                by_position = dict(zip(names, feed.values(), strict=False))
                calls.append(partial(run, feed if set(names) == feed.keys() else by_position))
                calls[-1]()
        with _running("a model"):
            latencies = time_interleaved(calls, runs)
    shape = " and ".join(format_shape(x.shape) for x in feed.values())
    return [
        Timing(runner.provider, shape, latency, list(dict.fromkeys(map(str, runner.notes()))))
        for runner, latency in zip(runners, latencies, strict=True)
    ]


@contextmanager
def _running(title: str) -> Iterator[None]:
    try:
        yield
    except CannotRun as error:
        raise UndecidedError(f"{title} could not be run: {error}") from error


def time_interleaved(calls: Sequence[Callable[[], object]], runs: int) -> list[Latency]:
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

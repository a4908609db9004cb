"""The job of timing models, in onnxruntime or PyTorch and in other runtimes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from bnfold.arrays import Arrays, format_shape
from bnfold.errors import CannotRun, UndecidedError
from bnfold.options import CheckOptions, InputOptions
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.pairing import Model, paired_runners
from bnfold.runtime.runner import Runner
from bnfold.runtime.timing import Latency, take_turns, timed
from bnfold.targets.runner import target_runner


@dataclass(frozen=True)
class Timing:
    title: str
    provider: str
    shape: str
    # Against the first model in the same runtime.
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
    def timings(runners: Sequence[Runner], timers: Sequence[Callable[[], float]]) -> list[Timing]:
        shape = " and ".join(format_shape(x.shape) for x in feed.values())
        with _running("a model"):
            rows = zip(titles, runners, take_turns(timers, runs), strict=True)
        return [
            Timing(
                title,
                runner.provider,
                shape,
                latency,
                list(dict.fromkeys(map(str, runner.notes()))),
            )
            for title, runner, latency in rows
        ]

    timers: list[Callable[[], float]] = []
    with paired_runners(models, inputs, options, keeps_draws=True) as (runners, plan):
        for title, runner in zip(titles, runners, strict=True):
            with _running(title):
                run = runner.open_for_timing(threads)
                if not timers:
                    feed = plan.running_feed(run)
                timers.append(timed(partial(run, _for_runner(feed, runner))))
                timers[-1]()
        found = timings(runners, timers)
        for runtime in dict.fromkeys(options.runtimes):
            with ExitStack() as stack:
                others = []
                for title, runner in zip(titles, runners, strict=True):
                    assert isinstance(runner, OnnxRunner)
                    others.append(stack.enter_context(target_runner(runner, runtime, threads)))
                    with _running(f"in {runtime}, {title}"):
                        others[-1].child.run(_for_runner(feed, runner))
                found += timings(others, [other.child.time_again for other in others])
    return found


def _for_runner(feed: Arrays, runner: Runner) -> Arrays:
    """Models from different tools may name the same inputs differently."""
    names = [spec.name for spec in runner.inputs]
    values = map(feed.__getitem__, names) if set(names) == feed.keys() else feed.values()
    return dict(zip(names, values, strict=False))


@contextmanager
def _running(title: str) -> Iterator[None]:
    try:
        yield
    except CannotRun as error:
        raise UndecidedError(f"{title} could not be run: {error}") from error

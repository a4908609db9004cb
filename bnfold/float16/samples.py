"""The inputs that a conversion is made for."""

from contextlib import suppress

import numpy as np

from bnfold.arrays import Arrays, InputSpec, is_float, shapes_of
from bnfold.errors import CannotRun
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.plan import InputPlan, each_that_runs, first_that_runs
from bnfold.inputs.samples import Sample
from bnfold.inputs.signals import IMAGES, USUAL_SIGNALS, generate
from bnfold.report.progress import counted
from bnfold.runtime.runner import Run, Runner

# A faint input is this much smaller than a real one.
_FAINT = 1e-3


def given_samples(plan: InputPlan, as_taken: Run, runner: Runner) -> list[Sample]:
    """`as_taken` turns one of the plan's inputs into the runner's. Raises CannotRun."""

    def taken(sample: Sample) -> Sample:
        return Sample(sample.label, lambda: as_taken(sample.read()))

    sizes = (map(taken, plan.sizes_of(sample)) for sample in counted(plan.samples, "inputs"))
    run = runner.open()
    return [first_that_runs(each, lambda sample: run(sample.read())) for each in sizes]


def generated_samples(
    plan: InputPlan, as_taken: Run, runner: Runner, images: ImageFormat | None
) -> list[Sample]:
    """Over a range that is known: that of integers, and for floats that of these images."""
    requested = ((as_taken(case.feed) for case in cases) for cases in plan.requested())
    example, run, found = plan.example and as_taken(plan.example), runner.open(), []
    for first in (first_that_runs(feeds, run) for feeds in requested):
        for signal in IMAGES if images else USUAL_SIGNALS:
            feed = generate(runner.inputs, shapes_of(first), signal, example)
            found.append(Sample.of(signal.name, _normalized(feed, images) if images else feed))
        if wide := _over_whole_range(runner.inputs, feed):
            found.append(Sample.of("noise over the whole range", wide))
    return list(each_that_runs(([sample] for sample in found), lambda sample: run(sample.read())))


def quiet_samples(sample: Sample, run: Run) -> list[Sample]:
    """Silence, a black frame or padding is real data too, wherever the model is defined on it."""
    feed, found = sample.read(), []
    signals = [name for name, x in feed.items() if x.ndim and _is_signal(x.dtype)]
    for label, factor in (("zeros", 0), ("a faint input", _FAINT)) if signals else ():
        quiet = feed | {name: (factor * feed[name]).astype(feed[name].dtype) for name in signals}
        with suppress(CannotRun):
            if all(np.isfinite(y).all() for y in run(quiet).values() if is_float(y.dtype)):
                found.append(Sample.of(label, quiet))
    return found


def _is_signal(dtype: np.dtype[np.generic]) -> bool:
    """Wider integers are indices or counts."""
    return is_float(dtype) or (dtype.kind in "iu" and dtype.itemsize <= 2)


def _normalized(feed: Arrays, images: ImageFormat) -> Arrays:
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (images.mean, images.std))
    return {
        n: ((x - mean) / std).astype(x.dtype) if is_float(x.dtype) else x for n, x in feed.items()
    }


def _over_whole_range(specs: list[InputSpec], feed: Arrays) -> Arrays | None:
    rng, wide = np.random.default_rng(0), {}
    for spec in (spec for spec in specs if spec.dtype.kind in "iu" and _is_signal(spec.dtype)):
        limits, shape = np.iinfo(spec.dtype), feed[spec.name].shape
        wide[spec.name] = rng.integers(limits.min, limits.max, shape, spec.dtype, endpoint=True)
    return feed | wide if wide else None

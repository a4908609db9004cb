"""The stage that follows a fold or an export to float16: convert the result, and check that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from bnfold.api.checks import check_float16
from bnfold.api.reporting import Job
from bnfold.arrays import shapes_of
from bnfold.engine.outcome import Summary
from bnfold.errors import CannotRun, InputError
from bnfold.float16.layout import Ends
from bnfold.float16.planning import to_float16
from bnfold.float16.transposes import with_transposes_after_products
from bnfold.inputs.plan import Case, InputPlan
from bnfold.inputs.samples import Sample
from bnfold.inputs.signals import PIXELS, USUAL_SIGNALS
from bnfold.onnx_model.analysis.functions import Functions
from bnfold.onnx_model.analysis.names import ends
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import CheckOptions
from bnfold.report.messages import Refuse, Warn
from bnfold.report.progress import counted
from bnfold.report.records import Check
from bnfold.runtime.float32 import float_types
from bnfold.runtime.pairing import onnx_runner
from bnfold.runtime.runner import Run, Runner
from bnfold.verification.judge import combined


def narrowed(
    model: OnnxModel,
    summary: Summary,
    check: Check | None,
    job: Job,
    *,
    samples: Sequence[Sample] | None = None,
    wide_inputs: Sequence[str] = (),
) -> tuple[OnnxModel, Check | None]:
    """It adds to `summary`. `samples` are in the model's own terms, and stand for the job's."""
    if check is not None and not check:
        return model, check
    types = float_types(model.proto)
    if "float64" in types and "float32" not in types:
        raise InputError(Refuse.FLOAT16_OF_FLOAT64())
    inlined = Functions(model.proto).inlined(everything=True)
    model = OnnxModel(inlined, model.folder, model.source_files, model.pending)
    inputs, outputs = ends(model.proto.graph)
    wide_ends = Ends(frozenset(wide_inputs))
    if job.precision.keep_io_types:
        wide_ends = Ends(frozenset(inputs), frozenset(outputs))

    options = job.checking or CheckOptions()

    def on_cpu(version: OnnxModel) -> AbstractContextManager[Runner]:
        return onnx_runner(version, "cpu", options)

    source = with_transposes_after_products(model)
    with on_cpu(source) as runner:
        if samples is None:
            plan = InputPlan.of(job.inputs, runner.inputs, None)
            samples = _samples_that_run(plan, runner)
        feeds = [sample.read for sample in samples]
        loud = _as_pixels(samples[0], runner) if samples and job.inputs.samples is None else []
        loud_feeds = [sample.read for sample in loud]
        result, record = to_float16(source, wide_ends, runner, on_cpu, feeds, loud_feeds)

    if job.inputs.samples is None:
        what = "generated inputs" if len(samples) > 1 else "the example" if samples else "constants"
        summary.warnings.append(Warn.NO_INPUTS_FOR_FLOAT16(what=what))
    if check is not None:
        own = check_float16(model, result, samples, options)
        errors = [tensor.max_rel_error for tensor in own.tensors if tensor.role == "output"]
        record, check = replace(record, error=max(errors, default=None)), combined([check, own])
    summary.after, summary.float16 = result.size(), record
    return result, check


def _samples_that_run(plan: InputPlan, runner: Runner) -> Sequence[Sample]:
    """The user's, or else one of each usual kind."""
    with suppress(CannotRun):
        run = runner.open()
        if plan.samples:
            return _first_that_runs(run, map(plan.sizes_of, counted(plan.samples, "inputs")))
        if found := _first_that_runs(run, map(_as_samples, plan.requested())):
            shapes = shapes_of(found[0].read())
            others = (plan.generated(signal, [shapes]) for signal in USUAL_SIGNALS[1:])
            return found + _first_that_runs(run, map(_as_samples, others))
    return []


def _as_pixels(sample: Sample, runner: Runner) -> list[Sample]:
    """Without the user's data, nothing says that the model does not take 0 to 255."""
    feed = sample.read()
    inputs = InputPlan(runner.inputs, feed).generated(PIXELS, [shapes_of(feed)])
    return _first_that_runs(runner.open(), [_as_samples(inputs)])


def _as_samples(inputs: Iterable[Case]) -> Iterator[Sample]:
    return (Sample.of(one.source, one.feed) for one in inputs)


def _first_that_runs(run: Run, groups: Iterable[Iterable[Sample]]) -> list[Sample]:
    """Of each group of alternatives."""
    found = []
    for alternatives in groups:
        for sample in alternatives:
            with suppress(CannotRun):
                run(sample.read())
                found.append(sample)
                break
    return found

"""The stages that change what an ONNX file takes and returns, and their checks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bnfold.api.checks import tolerance_of
from bnfold.api.narrowing import Narrowing
from bnfold.api.reporting import Job
from bnfold.api.targets import with_runtimes
from bnfold.api.test_data import DataSet, data_sets
from bnfold.arrays import Arrays, InputSpec, shapes_of
from bnfold.errors import CannotRun, InputError
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.plan import InputPlan
from bnfold.inputs.raw import RawInput
from bnfold.inputs.samples import Sample
from bnfold.onnx_model.deploy import sizes
from bnfold.onnx_model.deploy.outputs import cut_at
from bnfold.onnx_model.deploy.preprocessing import prepend_preprocessing
from bnfold.onnx_model.folding import Folding, fold_onnx
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import InputOptions, OnnxOptions
from bnfold.report.messages import Refuse
from bnfold.report.records import Check
from bnfold.runtime.adapted import RawInputRunner, RowByRow
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.pairing import onnx_runner, running_feed
from bnfold.runtime.providers import CPU
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import combined, judge


def with_wanted_ends(model: OnnxModel, inputs: InputOptions, options: OnnxOptions) -> None:
    """Cut it and fix its sizes, in place. Neither changes what a node computes."""
    if options.outputs:
        cut_at(model, options.outputs)
        model.content = None
    if options.dynamic == "none":
        plan = InputPlan.of(inputs, specs := _inputs_of(model), None)
        if len(plan.shapes) > 1:
            raise InputError(Refuse.SEVERAL_FIXED_SHAPES())
        shapes = shapes_of(plan.samples[0].read()) if plan.samples and not plan.shapes else {}
        shapes |= plan.shapes[0] if plan.shapes else {}
        for spec in specs:
            if spec.name not in shapes and not spec.is_fixed:
                raise InputError(Refuse.NO_FIXED_SHAPE(name=spec.name, shape=spec.describe()))
        sizes.fix_inputs(model, shapes)
        model.content = None


@dataclass(frozen=True)
class Deployment:
    original: OnnxModel
    result: OnnxModel
    job: Job
    options: OnnxOptions
    # Set once the result takes frames.
    raw: RawInput | None = None

    @contextmanager
    def compared(self) -> Iterator[Comparison]:
        """The result, on the inputs of the original."""
        options = self.job.checking_in_float32
        with (
            onnx_runner(self.original, options.provider_of_reference, options) as original,
            onnx_runner(self.result, options.provider, options) as result,
        ):
            plan = InputPlan.of(self.job.inputs, original.inputs, None)
            candidate = RawInputRunner(result, self.raw) if self.raw else result
            yield Comparison(original, candidate, plan, tolerance_of(options))

    def data_sets(self) -> list[DataSet]:
        with self.compared() as whole:
            return data_sets(whole)

    def narrowing(self) -> Narrowing:
        """With the inputs as the result takes them."""
        if not self.raw and self.options.dynamic != "batch":
            return Narrowing(folded=self.result, unfolded=self.original)
        unfolded = self.original.copy()
        if self.raw:
            prepend_preprocessing(unfolded, self.raw)
        # Frames that were asked for as float32 stay so.
        is_wide = "float32" in str(self.options.raw_input).lower()
        wide = [spec.name for spec in _inputs_of(unfolded)[:1] if is_wide]
        work = Narrowing(folded=self.result, unfolded=unfolded, wide_inputs=wide)
        with self.compared() as whole:
            as_taken, samples = whole.candidate.graph_feed, whole.cases.samples
            if not samples:
                return replace(work, example=as_taken(_first_feed(whole)), images=ImageFormat())

        def read(sample: Sample) -> Arrays:
            return as_taken(sample.read())

        return replace(work, samples=[Sample(s.label, partial(read, s)) for s in samples])


def deployed(work: Deployment, check: Check | None) -> tuple[Deployment, Check | None]:
    """`check` is that of the fold. Each further change is checked end to end."""
    if work.options.dynamic == "none":
        sizes.fix_outputs(work.result)
        work.result.content = None
    if work.options.dynamic == "batch" and sizes.fixed_batch(work.result)[0]:
        by_rows = _free_batch(work)
        check = check and combined([check, by_rows])
    if work.options.raw_input:
        work = _with_raw_input(work)
    runtimes = work.job.checking_in_float32.runtimes
    if check and (work.raw or runtimes):
        with work.compared() as whole:
            if work.raw:
                check = combined([check, judge(whole)])
            check = with_runtimes(check, whole, runtimes)
    return work, check


def _free_batch(work: Deployment) -> Check:
    """Only a run shows that the rows stay apart, so this one is made with any options."""
    batch, inputs = sizes.fixed_batch(work.result)
    sizes.free_batch(work.result)
    work.result.content = None
    with work.compared() as whole:
        feed, run = _first_feed(whole), whole.candidate.open()
        try:
            one, two = run(feed), run(feed | {n: np.concatenate([feed[n]] * 2) for n in inputs})
        except CannotRun as error:
            raise InputError(Refuse.BATCH_STAYS(cause=error)) from error
    axes = {
        name: axis
        for name in one.keys() & two.keys()
        for axis, (size, more) in enumerate(zip(one[name].shape, two[name].shape, strict=False))
        if size != more
    }
    sizes.declare_batch(work.result, axes, shapes_of(one), batch)
    work.result.content = None
    with work.compared() as whole:
        rows = RowByRow(whole.reference, batch, inputs, axes)
        cases = _batches(whole.cases, rows.inputs, feed, inputs)
        check = judge(replace(whole, reference=rows, cases=cases))
    if check.verdict == "different":
        raise InputError(Refuse.BATCH_STAYS(cause=f"its rows would mix, since {check.reason}"))
    return check


def _batches(plan: InputPlan, specs: list[InputSpec], feed: Arrays, inputs: list[str]) -> InputPlan:
    """Of rows that differ: the user's, or else generated ones."""
    feeds = [x for x in (s.read() for s in plan.samples[:3]) if shapes_of(x) == shapes_of(feed)]
    shapes = [shapes_of(feed) | {n: (k, *feed[n].shape[1:]) for n in inputs} for k in (3, 2, 1)]
    plan = replace(plan, specs=specs, other_sizes=[[each] for each in shapes[1:]])
    if len({x[inputs[0]].tobytes() for x in feeds}) < 2:
        return replace(plan, samples=(), shapes=shapes[:1])
    joined = feed | {name: np.concatenate([x[name] for x in feeds]) for name in inputs}
    return replace(plan, samples=[Sample.of("the given inputs in one batch", joined)])


def _with_raw_input(work: Deployment) -> Deployment:
    assert work.options.raw_input
    first, model = _inputs_of(work.result)[0], work.result
    shape = [size if isinstance(size, int) else 3 for size in first.shape or ()]
    example = np.broadcast_to(np.zeros((), first.dtype), shape)
    raw = RawInput.of(work.options.raw_input, ImageFormat.of(work.job.inputs), example)
    prepend_preprocessing(model, raw)
    fold_onnx(Folding(model=model, options=work.job.folding))
    return replace(work, raw=raw)


def _first_feed(whole: Comparison) -> Arrays:
    try:
        return running_feed(whole.reference.open(), whole.cases)
    except CannotRun as error:
        raise InputError(Refuse.NEEDS_A_RUN(cause=error)) from error


def _inputs_of(model: OnnxModel) -> list[InputSpec]:
    return OnnxRunner(model, CPU).inputs

"""The stages that change what an ONNX file takes and returns, and their checks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from bnfold.api.checks import compared
from bnfold.api.narrowing import Draft
from bnfold.api.reporting import Job
from bnfold.arrays import Arrays, InputSpec, shapes_of
from bnfold.errors import CannotRun, InputError
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.plan import InputPlan
from bnfold.inputs.raw import RawInput
from bnfold.inputs.samples import Sample
from bnfold.onnx_model.analysis.names import input_specs
from bnfold.onnx_model.deploy import sizes
from bnfold.onnx_model.deploy.outputs import cut_at
from bnfold.onnx_model.deploy.preprocessing import prepend_preprocessing
from bnfold.onnx_model.folding import Folding, fold_onnx
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import InputOptions, OnnxOptions
from bnfold.report.messages import Refuse
from bnfold.report.records import Check
from bnfold.runtime.adapted import RawInputRunner, RowByRow
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import combined, judge


def with_wanted_ends(model: OnnxModel, inputs: InputOptions, options: OnnxOptions) -> None:
    """Cut it and fix its sizes, in place. Neither changes what a node computes."""
    if options.outputs:
        cut_at(model, options.outputs)
    if options.dynamic == "none":
        plan = InputPlan.of(inputs, specs := input_specs(model.proto.graph), None)
        if len(plan.shapes) > 1:
            raise InputError(Refuse.SEVERAL_FIXED_SHAPES())
        shapes = shapes_of(plan.samples[0].read()) if plan.samples and not plan.shapes else {}
        shapes |= plan.shapes[0] if plan.shapes else {}
        for spec in specs:
            if spec.name not in shapes and not spec.is_fixed:
                raise InputError(Refuse.NO_FIXED_SHAPE(name=spec.name, shape=spec.describe()))
        sizes.fix_inputs(model, shapes)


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
        models, job = (self.original, self.result), self.job
        with compared(models, job.inputs, job.check_options) as whole:
            file = whole.candidate
            yield replace(whole, candidate=RawInputRunner(file, self.raw) if self.raw else file)

    def draft(self) -> Draft:
        unfolded = self.original
        if self.raw and self.job.precision.is_float16:
            prepend_preprocessing(unfolded := unfolded.copy(), self.raw)
        return Draft(
            file=self.result,
            unfolded=unfolded,
            compared=self.compared,
            raw=self.raw,
            has_real_inputs=self.job.inputs.samples is not None,
        )


def deployed(work: Deployment, check: Check | None) -> tuple[Deployment, Check | None]:
    """`check` is that of the fold. Each further change is checked end to end."""
    if work.options.dynamic == "none":
        sizes.fix_outputs(work.result)
    if work.options.dynamic == "batch" and sizes.fixed_batch(work.result)[0]:
        by_rows = _free_batch(work)
        check = check and combined([check, by_rows])
    if work.options.raw_input:
        work = _with_raw_input(work)
        if check:
            with work.compared() as whole:
                check = combined([check, judge(whole)])
    return work, check


def _free_batch(work: Deployment) -> Check:
    """Only a run shows that the rows stay apart, so this one is made with any options."""
    batch, inputs = sizes.fixed_batch(work.result)
    sizes.free_batch(work.result)
    with work.compared() as whole:
        try:
            feed = whole.cases.running_feed(whole.reference.open())
        except CannotRun as error:
            raise InputError(Refuse.NEEDS_A_RUN(cause=error)) from error
        try:
            run = whole.candidate.open()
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
    first, model = input_specs(work.result.proto.graph)[0], work.result
    shape = [size if isinstance(size, int) else 3 for size in first.shape or ()]
    example = np.broadcast_to(np.zeros((), first.dtype), shape)
    raw = RawInput.of(work.options.raw_input, ImageFormat.of(work.job.inputs), example)
    prepend_preprocessing(model, raw)
    fold_onnx(Folding(model=model, options=work.job.folding))
    return replace(work, raw=raw)

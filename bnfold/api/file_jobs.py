"""The job on an ONNX file: from the file as it came to the one that is deployed."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from bnfold.api.checks import check_pair
from bnfold.api.deploying import Deployment, deployed, with_wanted_ends
from bnfold.api.finishing import finished, require_can_finish
from bnfold.api.narrowing import require_known_range
from bnfold.api.reporting import Job
from bnfold.api.result import OnnxResult
from bnfold.engine.outcome import Summary
from bnfold.onnx_model.deploy.simplifying import CannotSimplify
from bnfold.onnx_model.folding import Folding, fold_onnx
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import OnnxOptions
from bnfold.report.messages import Warn
from bnfold.report.records import Check
from bnfold.runtime.providers import SessionSettings, resolve_provider


class _Folded(NamedTuple):
    model: OnnxModel
    summary: Summary
    check: Check | None


def fold_file(model: OnnxModel, job: Job, options: OnnxOptions) -> OnnxResult:
    # Fail before the work starts.
    resolve_provider(job.check_options.provider_of_reference)
    resolve_provider(job.check_options.provider)
    SessionSettings.of(job.check_options)
    require_can_finish(job)
    before = model.size(as_read=True)
    with model.named():
        with_wanted_ends(model, job.inputs, options)
    if job.precision.is_float16:
        require_known_range(model, job, has_raw_input=bool(options.raw_input))

    if options.simplifies:
        original, folded = model, _simplified_if_right(model, job, options)
    else:
        # Not every provider reads external data for a model that comes as bytes.
        is_on_cpu = job.check_options.provider_of_reference == "cpu"
        original = model.snapshot(may_point_to_file=is_on_cpu and not options.raw_input)
        folded = _folded(original, model, job, options)
    result, summary, check = folded

    work = Deployment(original, result, job, options)
    if check is None or check:
        work, check = deployed(work, check)
    summary.before, summary.after = before, work.result.size()
    return finished(work.draft(), summary, check, job)


def _simplified_if_right(original: OnnxModel, job: Job, options: OnnxOptions) -> _Folded:
    try:
        folded = _folded(original, original.copy(), job, options, simplifies=True)
        if folded.check is None or folded.check:
            return folded
        cause = f"onnxslim's result is {folded.check.verdict}: {folded.check.reason}"
    except CannotSimplify as error:
        cause = str(error)
    plain = _folded(original, original.copy(), job, options)
    plain.summary.warnings.append(Warn.NOT_SIMPLIFIED(cause=cause))
    return plain


def _folded(
    original: OnnxModel,
    model: OnnxModel,
    job: Job,
    options: OnnxOptions,
    *,
    simplifies: bool = False,
) -> _Folded:
    """`model` is a copy of the original, and becomes the result."""
    model.warnings = model.warnings or original.warnings.copy()
    work = Folding(model=model, options=job.folding, onnx_options=options, simplifies=simplifies)
    summary = fold_onnx(work)
    if not job.checking:
        return _Folded(work.model, summary, None)
    # Other runtimes get the final file.
    checking = replace(job.checking, runtimes=())
    candidate = work.model
    if job.stage and not (options.dynamic or options.raw_input or job.precision.is_float16):
        candidate = job.stage.write(candidate, may_point_to_file=checking.provider == "cpu")
    return _Folded(work.model, summary, check_pair(original, candidate, job.inputs, checking))

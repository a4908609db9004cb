"""Every job is a straight line: its stages, a list of comparisons, the judge, and a report.

torch and onnxruntime are imported only by the jobs that need them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.api.reporting import Job, checked_report
from bnfold.api.result import FoldResult, OnnxResult
from bnfold.api.sources import Source, exclusive_if
from bnfold.errors import InputError, UndecidedError
from bnfold.files import require_writable
from bnfold.inputs.samples import require_use_of_normalization
from bnfold.onnx_model.deploy.changes import changes_since, interface_of
from bnfold.onnx_model.fold.reader import read
from bnfold.onnx_model.folding import Folding, fold_onnx
from bnfold.onnx_model.io.saving import require_binary_suffix
from bnfold.onnx_model.io.staging import staging
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import CheckOptions, ExportOptions, InputOptions, OnnxOptions, PrecisionOptions
from bnfold.report.messages import Refuse
from bnfold.report.records import Check

if TYPE_CHECKING:
    from bnfold.api.timing import Timing

__all__ = ["Job", "bench", "export", "fold", "require_destination", "staging", "verify"]


def require_destination(path: Path) -> None:
    """Fail before the work starts, if no model can be written there."""
    require_binary_suffix(path)
    require_writable(path)


def fold(
    source: Source, example: Any, job: Job, options: OnnxOptions, *, keep_class: bool = False
) -> FoldResult[Any]:
    if not options.raw_input:
        require_use_of_normalization(job.inputs)
    if not isinstance(source, OnnxModel):
        from bnfold.api.module_jobs import fold_module

        if options.deploys:
            raise InputError(Refuse.DEPLOYING_A_MODULE())
        if job.precision.dtype is not None:
            raise InputError(Refuse.DTYPE_OF_MODULE())
        if job.test_data or job.check_options.runtimes:
            raise InputError(Refuse.ONLY_FOR_FILES())
        return fold_module(source, example, job, options.opset, keep_class=keep_class)
    if keep_class:
        raise InputError(Refuse.CLASS_OF_ONNX())
    if options.dynamic not in (None, "none", "batch"):
        raise InputError(Refuse.DYNAMIC_OF_FILE(given=options.dynamic))
    job.precision.require_float16_or_none()
    if job.inputs.samples is None:
        job = replace(job, inputs=replace(job.inputs, samples=example))
    return _fold_onnx(source, job, options)


def export(source: Source, example: Any, job: Job, options: ExportOptions) -> OnnxResult:
    if isinstance(source, OnnxModel):
        raise InputError(Refuse.ALREADY_ONNX())
    if not options.raw_input:
        require_use_of_normalization(job.inputs)
    from bnfold.api.module_jobs import export_source

    return export_source(source, example, job, options)


def verify(
    reference: Source,
    candidate: Source,
    inputs: InputOptions,
    checking: CheckOptions,
    *,
    precision: PrecisionOptions,
    by_position: bool = False,
) -> Check:
    from bnfold.api.checks import check_pair
    from bnfold.verification.numerics.float16 import Float16Tolerance
    from bnfold.verification.numerics.limits import Tolerance

    _require_runtimes(checking, [candidate])
    precision.require_float16_or_none()
    kind = Float16Tolerance if precision.is_float16 else Tolerance
    require_use_of_normalization(inputs)
    with exclusive_if([reference, candidate]):
        check = check_pair(reference, candidate, inputs, checking, kind, by_position=by_position)
    has_run = any(tensor.live for tensor in check.tensors)
    if check.verdict == "undecided" or (check and not has_run):
        _name_any_damage([reference, candidate])
    return check


def bench(
    sources: Sequence[Source],
    titles: Sequence[str],
    inputs: InputOptions,
    running: CheckOptions,
    threads: int,
    runs: int,
) -> list[Timing]:
    """Those of each model in onnxruntime or PyTorch, and then in each other runtime."""
    from bnfold.api.timing import time_models

    _require_runtimes(running, sources)
    require_use_of_normalization(inputs)
    try:
        return time_models(sources, titles, inputs, running, threads, runs)
    except UndecidedError:
        _name_any_damage(sources)
        raise


def _fold_onnx(model: OnnxModel, job: Job, options: OnnxOptions) -> OnnxResult:
    interface = interface_of(model.proto)
    if job.checking or job.precision.is_float16 or job.test_data or options.deploys:
        from bnfold.api.file_jobs import fold_file

        result = fold_file(model, job, options)
    else:
        work = Folding(model=model, options=job.folding, onnx_options=options)
        summary = fold_onnx(work)
        result = OnnxResult(checked_report(summary, None, job), summary.outcome, work.model)
    result.report = replace(result.report, interface=changes_since(interface, result.file.proto))
    return result


def _require_runtimes(options: CheckOptions, files: Sequence[Source]) -> None:
    from bnfold.targets.runner import require_runtimes

    require_runtimes(options.runtimes)
    if options.runtimes and not all(isinstance(file, OnnxModel) for file in files):
        raise InputError(Refuse.ONLY_FOR_FILES())


def _name_any_damage(sources: Sequence[Source]) -> None:
    """Reading a model as a fold does finds causes that onnxruntime words badly, or misses."""
    for source in sources:
        if isinstance(source, OnnxModel):
            with source.named():
                read(source)

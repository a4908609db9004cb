"""The last stages of any ONNX result: other runtimes, float16, the report, and test data."""

from __future__ import annotations

from bnfold.api.narrowing import Draft, narrowed
from bnfold.api.reporting import Job, checked_report
from bnfold.api.result import OnnxResult
from bnfold.api.targets import with_runtimes
from bnfold.api.test_data import require_own_folder, write_data_sets
from bnfold.engine.outcome import Summary
from bnfold.report.records import Check
from bnfold.targets.runner import require_runtimes


def require_can_finish(job: Job) -> None:
    """Fail before the work starts."""
    require_runtimes(job.check_options.runtimes)
    if job.test_data:
        require_own_folder(job.test_data)


def finished(draft: Draft, summary: Summary, check: Check | None, job: Job) -> OnnxResult:
    """Raises an error unless the check has passed, or is off."""
    file = draft.file
    if job.precision.is_float16:
        file, check = narrowed(draft, summary, check, job)
    elif check and job.checking and job.checking.runtimes:
        with draft.compared() as whole:
            check = with_runtimes(check, whole, job.checking.runtimes)
    report = checked_report(summary, check, job)
    if job.test_data:
        with draft.compared() as whole:
            write_data_sets(job.test_data, whole, file)
    return OnnxResult(report, summary.outcome, file, job.stage)

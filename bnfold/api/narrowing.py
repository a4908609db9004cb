"""The stage that follows a fold or an export to float16: convert the result, and check that."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from bnfold.api.checks import check_float16
from bnfold.api.reporting import Job
from bnfold.arrays import is_float
from bnfold.engine.outcome import Summary
from bnfold.engine.passes.schedule import matches
from bnfold.errors import CannotRun, InputError
from bnfold.float16.layout import Ends
from bnfold.float16.planning import Conversion, Evidence
from bnfold.float16.samples import generated_samples, given_samples, quiet_samples
from bnfold.float16.statistics import recorded_norms, unseen_norms
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.raw import RawInput
from bnfold.inputs.samples import Sample
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames, ends, input_specs
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.transposes import transpose_after_products
from bnfold.report.messages import Refuse, Stays
from bnfold.report.records import Check
from bnfold.runtime.float32 import float_types
from bnfold.runtime.pairing import onnx_runner
from bnfold.runtime.runner import Runner
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import combined

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Draft:
    """An ONNX result in float32."""

    file: OnnxModel
    # For the statistics of its BNs. It takes the same inputs.
    unfolded: OnnxModel
    # Opens the comparison of the original with the file.
    compared: Callable[[], AbstractContextManager[Comparison]]
    raw: RawInput | None
    # The user has given samples or an example. If not, any float inputs are these `images`.
    has_real_inputs: bool
    images: ImageFormat | None = None


def require_known_range(model: OnnxModel, job: Job, *, has_raw_input: bool) -> None:
    """Fail before the work starts."""
    types = float_types(model.proto)
    if "float64" in types and "float32" not in types:
        raise InputError(Refuse.FLOAT16_OF_FLOAT64())
    for spec in input_specs(model.proto.graph)[1 if has_raw_input else 0 :]:
        if is_float(spec.dtype) and job.inputs.samples is None:
            raise InputError(Refuse.FLOAT16_NEEDS_INPUTS(name=spec.name))


def narrowed(
    draft: Draft, summary: Summary, check: Check | None, job: Job
) -> tuple[OnnxModel, Check | None]:
    """It adds to `summary`."""
    if check is not None and not check:
        return draft.file, check
    log.info("Converting to float16")
    model, options = draft.file.inlined(), job.check_options
    source = model.copy()
    transpose_after_products(source.proto)
    inputs, outputs = ends(model.proto.graph)
    wide_ends = Ends(frozenset(inputs[:1] if draft.raw and draft.raw.stays_float32 else ()))
    if job.precision.keep_io_types:
        wide_ends = Ends(frozenset(inputs), frozenset(outputs))

    def on_cpu(version: OnnxModel) -> AbstractContextManager[Runner]:
        return onnx_runner(version, "cpu", options)

    def is_kept(name: str) -> bool:
        return any(matches(name, pattern) for pattern in job.folding.keep)

    conversion = Conversion(on_cpu, is_kept, FreshNames(source.proto))
    with on_cpu(source) as runner:
        samples = _samples(draft, runner)
        feeds, norms = [sample.read for sample in samples], list(recorded_norms(draft.unfolded))
        with on_cpu(draft.unfolded) as unfolded:
            unseen = unseen_norms(norms, unfolded, feeds)
        quiet_feeds = [sample.read for sample in quiet_samples(samples[0], runner.open())]
        known = Evidence(feeds=feeds, quiet_feeds=quiet_feeds, norms=norms, unseen_norms=unseen)
        result = conversion.convert(source, runner, wide_ends, known)
    record = conversion.record()
    _require_gain(result, conversion)
    if check is not None:
        own = check_float16(model, result, samples, options)
        errors = [tensor.max_rel_error for tensor in own.tensors if tensor.role == "output"]
        record, check = replace(record, error=max(errors, default=None)), combined([check, own])
    summary.warnings += conversion.warnings[-1:]
    summary.after, summary.float16 = result.size(), record
    return result, check


def _samples(draft: Draft, runner: Runner) -> list[Sample]:
    """Those that stand for real data, as the file takes them."""
    with draft.compared() as whole:
        plan, as_taken = whole.cases, whole.candidate.graph_feed
    try:
        if draft.has_real_inputs:
            return given_samples(plan if plan.samples else plan.only_requested(), as_taken, runner)
        images = ImageFormat() if draft.raw else draft.images
        if samples := generated_samples(replace(plan, samples=()), as_taken, runner, images):
            return samples
        raise CannotRun("it takes none of the generated inputs")
    except CannotRun as error:
        raise InputError(Refuse.FLOAT16_NEEDS_A_RUN(cause=error)) from error


def _require_gain(result: OnnxModel, conversion: Conversion) -> None:
    """A model whose weights stay for their range may still be wanted with float16 ends."""
    has_weights = any(len(tensor.dims) > 1 for tensor in protos.tensors(result.proto))
    if not conversion.half_peaks or (has_weights and not conversion.has_plain_weight):
        # A node that saves a cast only follows the one that has a cause.
        reasons = (n.reason for n in conversion.wide_nodes if n.reason != str(Stays.SAVES_A_CAST()))
        raise InputError(Refuse.NOTHING_CONVERTED(reason=next(reasons, "it has no float32 node")))

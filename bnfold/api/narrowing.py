"""The stage that follows a fold or an export to float16: convert the result, and check that."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from bnfold.api.checks import check_float16
from bnfold.api.reporting import Job
from bnfold.arrays import Arrays
from bnfold.engine.outcome import Summary
from bnfold.engine.passes.schedule import matches
from bnfold.errors import CannotRun, InputError
from bnfold.float16.layout import Ends
from bnfold.float16.planning import Conversion, Evidence
from bnfold.float16.samples import generated_samples, given_samples, quiet_samples
from bnfold.float16.statistics import recorded_norms, unseen_norms
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.plan import InputPlan
from bnfold.inputs.samples import Sample
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames, ends
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.transposes import transpose_after_products
from bnfold.options import CheckOptions
from bnfold.report.messages import Refuse, Stays
from bnfold.report.records import Check
from bnfold.runtime.float32 import FLOAT_NAMES, float_types
from bnfold.runtime.pairing import onnx_runner
from bnfold.runtime.runner import Runner
from bnfold.verification.judge import combined

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Narrowing:
    folded: OnnxModel
    # For the statistics of its BNs.
    unfolded: OnnxModel
    # Real inputs as the file takes them. Without any, inputs are generated like the example.
    samples: Sequence[Sample] | None = None
    example: Arrays | None = None
    # What the float inputs of generated ones are.
    images: ImageFormat | None = None
    wide_inputs: Sequence[str] = ()


def require_known_range(model: OnnxModel, job: Job, *, has_raw_input: bool) -> None:
    """Fail before the work starts."""
    types = float_types(model.proto)
    if "float64" in types and "float32" not in types:
        raise InputError(Refuse.FLOAT16_OF_FLOAT64())
    names = ends(model.proto.graph)[0][1 if has_raw_input else 0 :]
    for value in model.proto.graph.input if job.inputs.samples is None else ():
        if value.name in names and value.type.tensor_type.elem_type in FLOAT_NAMES:
            raise InputError(Refuse.FLOAT16_NEEDS_INPUTS(name=value.name))


def narrowed(
    work: Narrowing, summary: Summary, check: Check | None, job: Job
) -> tuple[OnnxModel, Check | None]:
    """It adds to `summary`."""
    if check is not None and not check:
        return work.folded, check
    log.info("Converting to float16")
    model, options = work.folded.inlined(), job.checking or CheckOptions()
    source = model.copy()
    transpose_after_products(source.proto)
    wide_ends = Ends(frozenset(work.wide_inputs))
    if job.precision.keep_io_types:
        wide_ends = Ends(*map(frozenset, ends(model.proto.graph)))

    def on_cpu(version: OnnxModel) -> AbstractContextManager[Runner]:
        return onnx_runner(version, "cpu", options)

    def is_kept(name: str) -> bool:
        return any(matches(name, pattern) for pattern in job.folding.keep)

    conversion = Conversion(on_cpu, is_kept, FreshNames(source.proto))
    with on_cpu(source) as runner:
        samples, quiet = _samples(work, runner, job)
        feeds, norms = [sample.read for sample in samples], list(recorded_norms(work.unfolded))
        with on_cpu(work.unfolded) as unfolded:
            unseen = unseen_norms(norms, unfolded, feeds)
        quiet_feeds = [sample.read for sample in quiet]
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


def _samples(work: Narrowing, runner: Runner, job: Job) -> tuple[Sequence[Sample], list[Sample]]:
    """Those that stand for real data, and the quiet ones."""
    try:
        run, samples = runner.open(), work.samples
        if work.example:
            samples = generated_samples(InputPlan(runner.inputs, work.example), run, work.images)
        elif samples is None:
            plan = InputPlan.of(job.inputs, runner.inputs, None)
            samples = (
                given_samples(plan, run) if plan.samples else generated_samples(plan, run, None)
            )
        if not samples:
            raise CannotRun("it takes none of the inputs")
    except CannotRun as error:
        raise InputError(Refuse.FLOAT16_NEEDS_A_RUN(cause=error)) from error
    return samples, quiet_samples(samples[0], run)


def _require_gain(result: OnnxModel, conversion: Conversion) -> None:
    """A model whose weights stay for their range may still be wanted with float16 ends."""
    has_weights = any(len(tensor.dims) > 1 for tensor in protos.tensors(result.proto))
    if not conversion.half_peaks or (has_weights and not conversion.has_plain_weight):
        # A node that saves a cast only follows the one that has a cause.
        reasons = (n.reason for n in conversion.wide_nodes if n.reason != str(Stays.SAVES_A_CAST()))
        raise InputError(Refuse.NOTHING_CONVERTED(reason=next(reasons, "it has no float32 node")))

"""Which of torch's exporters to try, in which order."""

from dataclasses import replace

import torch

from bnfold.errors import InputError
from bnfold.exporter.dynamo import FixesLength
from bnfold.exporter.fake_quantizers import with_frozen_quantizers, without_observing
from bnfold.exporter.interface import Interface
from bnfold.exporter.stages import Attempt, Export, Request, run_attempt
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.raw import RawInput
from bnfold.options import ExportOptions, FoldOptions
from bnfold.report.messages import Refuse, Warn
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import NotTraceable

DYNAMO = Attempt("torch.export")
TORCHSCRIPT = Attempt("TorchScript")
DYNAMO_WITH_FIXED_LENGTH = Attempt("torch.export", may_fix_length=True)


def export_module(
    model: TorchModel, options: ExportOptions, folding: FoldOptions, images: ImageFormat
) -> Export:
    original, warnings = without_observing(model)
    model = with_frozen_quantizers(original)
    raw_input = None
    if options.raw_input:
        raw_input = RawInput.of(options.raw_input, images, to_numpy(model.example[0]))
    request = Request(
        original=original,
        model=model,
        interface=Interface.of(model, options),
        options=options,
        folding=folding,
        raw_input=raw_input,
        warnings=tuple(warnings),
    )
    export = _first_that_works(request)
    if export.has_frozen_batch and options.dynamic == "batch" and export.has_free_batch:
        return again_with_fixed_batch(export)
    return export


def _first_that_works(request: Request) -> Export:
    if isinstance(request.model.flat.model, torch.jit.ScriptModule):
        return run_attempt(request, TORCHSCRIPT)
    failures: list[NotTraceable] = []
    for attempt in DYNAMO, TORCHSCRIPT:
        try:
            return run_attempt(request, attempt)
        except NotTraceable as failure:
            failures.append(failure)
    first, second = failures
    if isinstance(first, FixesLength) and request.options.dynamic == "all":
        return run_attempt(request, DYNAMO_WITH_FIXED_LENGTH)
    raise InputError(Refuse.NO_EXPORTER(dynamo=first, torchscript=second)) from first


def again_with_fixed_batch(export: Export) -> Export:
    """For a trace that holds for the example's batch alone."""
    request = export.request
    warning = Warn.FIXED_BATCH(batch=len(request.model.example[0]))
    options = replace(request.options, dynamic="none")
    request = replace(request, options=options, warnings=(*request.warnings, warning))
    return run_attempt(request, export.attempt)

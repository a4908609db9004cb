"""The jobs on a PyTorch module: a fold, and an export."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.api.checks import check_module_fold, compared, verdicts_at
from bnfold.api.finishing import finished, require_can_finish
from bnfold.api.narrowing import Draft
from bnfold.api.reporting import Job, checked_report, warn_of
from bnfold.api.result import FoldResult, OnnxResult, StrPath
from bnfold.errors import InputError
from bnfold.inputs.images import ImageFormat
from bnfold.options import CheckOptions, ExportOptions, InputOptions
from bnfold.report.messages import Message, Refuse, Warn
from bnfold.report.records import Report
from bnfold.runtime.providers import resolve_provider
from bnfold.runtime.torch_runner import device_for
from bnfold.torch_model.compat.process import exclusive
from bnfold.torch_model.conditions import Conditions
from bnfold.torch_model.examples import implied_example
from bnfold.torch_model.fold.parts import fold_whole_or_in_parts
from bnfold.torch_model.fold.result import ModuleFold
from bnfold.torch_model.folded_module import FoldedModule, hold_for
from bnfold.torch_model.model import SourceModule, TorchModel
from bnfold.torch_model.save.program import save_module
from bnfold.torch_model.trace.rebinding import share_hooks

if TYPE_CHECKING:
    from torch import nn


log = logging.getLogger(__name__)


class ModuleResult(FoldResult["nn.Module"]):
    def __init__(self, report: Report, fold: ModuleFold, job: Job, opset: int | None) -> None:
        super().__init__(report, fold.summary.outcome)
        self._fold, self._job, self._opset = fold, job, opset

    @property
    def model(self) -> nn.Module:
        return self._fold.result.flat.model

    def save(self, path: StrPath) -> Report:
        if Path(path).suffix.lower() == ".onnx":
            original = replace(self._fold.original, shapes=None)
            result = _export(original, self._job, ExportOptions(opset=self._opset), ())
            warn_of(result.report)
            return result.save(path)
        log.info("Writing %s", path)
        save_module(self._fold, Path(path))
        return self.report


def fold_module(
    source: SourceModule, example: Any, job: Job, opset: int | None, *, keep_class: bool
) -> ModuleResult:
    if job.checking:
        device_for(job.checking.provider_of_reference)
        device_for(job.checking.provider)
    model = _private_copy(source, example, job, dtype=None)
    with exclusive():
        fold = fold_whole_or_in_parts(model, job.folding, keep_class=keep_class)
        if job.checking:
            _drop_harmless_conditions(fold, job.checking)
        check = check_module_fold(fold, job.inputs, job.checking) if job.checking else None
    share_hooks(fold.result.flat.model, source.module)
    return ModuleResult(checked_report(fold.summary, check, job), fold, job, opset)


def _drop_harmless_conditions(fold: ModuleFold, options: CheckOptions) -> None:
    """Most of what a trace assumes of sizes does not matter, and only a run can tell."""
    module, captured = fold.result.flat.model, fold.capture
    if not (captured and isinstance(module, FoldedModule)):
        return
    guards, conditions = captured.shape_guards(), captured.conditions
    sizes = [list(filter(conditions.broken_by, each)) for each in guards.sizes_to_run()]
    hold_for(module, Conditions.of(conditions.shapes, ()))
    with compared([fold.original, fold.result], InputOptions(), options) as whole:
        found = verdicts_at(whole, sizes)
    hold_for(module, guards.without_harmless(found["different"], found["equivalent"]))


def export_source(
    source: SourceModule, example: Any, job: Job, options: ExportOptions
) -> OnnxResult:
    if job.checking:
        if job.checking.reference_provider is not None:
            device_for(job.checking.reference_provider)
        resolve_provider(job.checking.provider)
    require_can_finish(job)
    warnings = []
    # Float16 comes last: the fold and the check need the digits of float32.
    dtype = "float32" if job.precision.is_float16 else job.precision.dtype
    if dtype is None and (precision := source.unexpected_precision):
        warnings.append(Warn.HALF_WEIGHTS(dtype=precision))
    model = _private_copy(source, example, job, dtype)
    known = source.images if job.precision.is_float16 and not options.raw_input else None
    if known and job.inputs.samples is not None and not job.inputs.normalizes:
        job = replace(job, inputs=replace(job.inputs, mean=known.mean, std=known.std))
    is_real = example is not None or job.inputs.samples is not None
    if job.precision.is_float16 and not is_real:
        # Raw frames have their range, and so have the images of a model from a hub.
        inputs = list(zip(model.flat.calling.nest.names, model.example, strict=True))
        for name, x in inputs[1 if known or options.raw_input else 0 :]:
            if x.is_floating_point() or x.is_complex():
                raise InputError(Refuse.FLOAT16_NEEDS_INPUTS(name=name))
    return _export(model, job, options, warnings, is_real=is_real, images=known)


@exclusive()
def _export(
    model: TorchModel,
    job: Job,
    options: ExportOptions,
    warnings: Sequence[Message],
    *,
    is_real: bool = True,
    images: ImageFormat | None = None,
) -> OnnxResult:
    """Unless the example `is_real`, a conversion to float16 goes by inputs like these `images`."""
    from bnfold.api.export_checks import ExportChecker
    from bnfold.exporter.search import search
    from bnfold.exporter.stages import Request

    checker = ExportChecker(job.inputs, job.check_options, is_on=bool(job.checking))
    request = Request.of(model, options, job.folding, ImageFormat.of(job.inputs))
    export, check = search(request, checker, allows_stand_ins=not job.checking)
    if check is not None:
        sizes = (str(guard) for guard in export.guards if guard.kind == "size")
        check = replace(checker.explained(export, check), holds_for=tuple(sizes))
    summary = export.summary
    if export.guards:
        summary.after = export.file.size()
    summary.warnings[:0] = warnings
    if options.guards:
        summary.guards = list(map(str, export.guards))
    else:
        summary.warnings += [Warn.UNGUARDED(condition=guard) for guard in export.guards]
    draft = Draft(
        file=export.file,
        unfolded=export.unfolded,
        compared=partial(checker.against_module, export),
        raw=request.raw_input,
        has_real_inputs=is_real,
        images=images,
    )
    return finished(draft, summary, check, job)


def _private_copy(source: SourceModule, example: Any, job: Job, dtype: object) -> TorchModel:
    if example is None:
        example = implied_example(source, job.inputs)
    # The copy is run, with the float32 switches of the whole process changed.
    with exclusive():
        return TorchModel.of(source.module, example, dtype)

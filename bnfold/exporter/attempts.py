"""Which of torch's exporters to try, with which settings, in which order."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch

from bnfold.errors import InputError
from bnfold.exporter.failures import BadFile, FixesSizes, FreezesNumber
from bnfold.exporter.fake_quantizers import with_frozen_quantizers, without_observing
from bnfold.exporter.interface import Interface
from bnfold.exporter.stages import Attempt, Export, Request, run_attempt
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.raw import RawInput
from bnfold.options import ExportOptions, FoldOptions
from bnfold.report.messages import Refuse, Warn
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.pairs import with_complex_inputs_as_pairs
from bnfold.torch_model.trace.capture import CaptureFails, NotTraceable
from bnfold.torch_model.trace.padding import with_zeroed_padding

log = logging.getLogger(__name__)

# Each attempt, and the failure of its exporter that it may get around. The later ones give up some
# of what the user asked for.
ATTEMPTS: tuple[tuple[Attempt, type[NotTraceable] | None], ...] = (
    (Attempt("torch.export"), None),
    (Attempt("TorchScript"), None),
    (Attempt("torch.export", is_strict=True), CaptureFails),
    (Attempt("torch.export", optimizes=False), BadFile),
    (Attempt("torch.export", may_freeze=True), FixesSizes),
    (Attempt("TorchScript", may_freeze=True), FixesSizes),
    (Attempt("TorchScript", may_freeze=True), FreezesNumber),
    (Attempt("torch.export", fixes_batch=True), BadFile),
    (Attempt("TorchScript", may_freeze=True, fixes_batch=True), BadFile),
)


def request_for(
    model: TorchModel, options: ExportOptions, folding: FoldOptions, images: ImageFormat
) -> Request:
    original, warnings = without_observing(with_complex_inputs_as_pairs(model))
    model = with_zeroed_padding(with_frozen_quantizers(original))
    raw_input = None
    if options.raw_input:
        raw_input = RawInput.of(options.raw_input, images, to_numpy(model.example[0]))
    return Request(
        original=original,
        model=model,
        interface=Interface.of(model, options),
        options=options,
        folding=folding,
        raw_input=raw_input,
        warnings=tuple(warnings),
    )


class Attempts:
    """Gives one export after another. Asking for the next says that the last was wrong."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._failures: dict[str, list[NotTraceable]] = {"torch.export": [], "TorchScript": []}

    def __iter__(self) -> Iterator[Export]:
        for attempt, cause in ATTEMPTS:
            if not self._is_due(attempt, cause):
                continue
            try:
                yield self._run(attempt)
                failure: NotTraceable = BadFile("the file is wrong")
            except NotTraceable as error:
                failure = error
            log.info("%s did not work: %s", attempt.exporter, failure)
            self._failures[attempt.exporter].append(failure)

    def refusal(self) -> InputError:
        """For when none has given a file."""
        dynamo, torchscript = self._failures.values()
        if not dynamo:
            return torchscript[0]
        for failure in torchscript[0], dynamo[-1]:
            if isinstance(failure, FreezesNumber | FixesSizes):
                return failure
        return InputError(Refuse.NO_EXPORTER(dynamo=dynamo[0], torchscript=torchscript[0]))

    def _is_due(self, attempt: Attempt, cause: type[NotTraceable] | None) -> bool:
        is_script = isinstance(self._request.model.flat.model, torch.jit.ScriptModule)
        if is_script and attempt.exporter != "TorchScript":
            return False
        if attempt.fixes_batch and self._request.options.dynamic != "batch":
            return False
        if cause is FreezesNumber and self._request.options.guards:
            return False
        return not cause or any(isinstance(f, cause) for f in self._failures[attempt.exporter])

    def _run(self, attempt: Attempt) -> Export:
        request = self._request
        if attempt.fixes_batch:
            warning = Warn.FIXED_BATCH(batch=len(request.model.example[0]))
            options = replace(request.options, dynamic="none")
            request = replace(request, options=options, warnings=(*request.warnings, warning))
        export = run_attempt(request, attempt)
        fixed = [f for f in self._failures["torch.export"] if isinstance(f, FixesSizes)]
        if fixed and export.value_guards and not attempt.may_freeze:
            # A size that is declared fixed serves better than one that only a guard fixes.
            raise fixed[0]
        return export

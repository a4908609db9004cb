"""The search for an export that passes the check: which ways to try, and in which order."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from bnfold.errors import InputError
from bnfold.exporter.failures import BadFile, FixesSizes, FreezesNumber
from bnfold.exporter.stages import Attempt, Export, Request, run_attempt
from bnfold.exporter.symbolics import exports_of_symbolics
from bnfold.guards.sizes import InputShapes
from bnfold.report.entries import Verdict
from bnfold.report.messages import Refuse, Warn
from bnfold.report.records import Check
from bnfold.torch_model.trace.capture import CaptureFails, NotTraceable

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
# A side of this size is halved for another trace, which costs less than doubling it.
_LARGE_SIDE = 128

Failures = dict[str, list[InputError]]


class Checker(Protocol):
    def check(self, export: Export) -> Check | None:
        """None if the user has turned the check off."""

    def verdicts(
        self, export: Export, sizes: Sequence[Sequence[InputShapes]]
    ) -> dict[Verdict, list[InputShapes]]:
        """For the first of each list that the module takes."""


class Found(NamedTuple):
    export: Export
    check: Check | None


def search(request: Request, checker: Checker, *, allows_stand_ins: bool) -> Found:
    """The first export that passes, or else the first that does not, with its check."""
    is_script = isinstance(request.model.flat.model, torch.jit.ScriptModule)
    stand_ins = [] if is_script else list(_stand_ins(request, checker))
    if stand_ins and not allows_stand_ins:
        raise InputError(Refuse.STAND_IN(name=stand_ins[0]))
    # Only TorchScript's exporter calls a Function's `symbolic`.
    exporters = ["TorchScript"] if is_script or stand_ins else ["torch.export", "TorchScript"]
    failures: Failures = {exporter: [] for exporter in exporters}
    wrong: Found | None = None
    for attempt in _due_attempts(request, failures):
        try:
            found = _checked(_exported(request, attempt, failures), checker)
            if found.export.is_simplified and found.check is not None and not found.check:
                attempt = replace(attempt, simplifies=False)
                found = _checked(_exported(request, attempt, failures), checker)
        except InputError as error:
            # The user's inputs need not fit a file that has given up its dynamic batch.
            if not (wrong or isinstance(error, NotTraceable)):
                raise
            failure = error
        else:
            if found.check is None or found.check:
                return _unpinned(found, attempt, checker)
            # Where no input exercises an output, another file is no help.
            if found.check.verdict == "undecided" and found.check.tensors:
                return wrong or found
            wrong, failure = wrong or found, BadFile("the file is wrong")
        log.info("%s did not work: %s", attempt.exporter, failure)
        failures[attempt.exporter].append(failure)
    if not wrong:
        raise _refusal(failures)
    return wrong


def _stand_ins(request: Request, checker: Checker) -> Iterator[str]:
    """The Functions whose `forward` computes something other than their `symbolic` writes."""
    for name, export in exports_of_symbolics(request.model):
        if not checker.verdicts(export, [[export.example_shapes]])["equivalent"]:
            yield name


def _due_attempts(request: Request, failures: Failures) -> Iterator[Attempt]:
    for attempt, cause in ATTEMPTS:
        earlier = failures.get(attempt.exporter)
        if earlier is None or (attempt.fixes_batch and request.options.dynamic != "batch"):
            continue
        if cause is FreezesNumber and request.options.guards:
            continue
        if not cause or any(isinstance(failure, cause) for failure in earlier):
            yield attempt


def _exported(request: Request, attempt: Attempt, failures: Failures) -> Export:
    if attempt.fixes_batch:
        warning = Warn.FIXED_BATCH(batch=len(request.model.example[0]))
        options = replace(request.options, dynamic="none")
        request = replace(request, options=options, warnings=(*request.warnings, warning))
    export = run_attempt(request, attempt)
    fixed = [f for f in failures.get("torch.export", ()) if isinstance(f, FixesSizes)]
    if fixed and export.decisions and not attempt.may_freeze:
        # A size that is declared fixed serves better than one that only a guard fixes.
        raise fixed[0]
    return export


def _checked(export: Export, checker: Checker) -> Found:
    """A file that is wrong at other sizes gets guards for them."""
    check, guards = checker.check(export), export.shape_guards
    if check is None:
        # Only a run can show that a condition is harmless.
        return Found(replace(export, shape_guards=guards.guarding_all()), None)
    if check.verdict == "different" and check.inputs:
        verdicts = checker.verdicts(export, guards.sizes_to_run())
        more = guards.guarding(verdicts["different"], verdicts["equivalent"])
        if len(more.needed) > len(guards.needed):
            export = replace(export, shape_guards=more)
            check = checker.check(export)
    return Found(export, check)


def _unpinned(found: Found, attempt: Attempt, checker: Checker) -> Found:
    """Code may take a short cut at one size, as a ViT does at that of its table of positions."""
    request, axes = found.export.request, found.export.shape_guards.pinned_axes()
    if not (found.check and axes):
        return found
    resized = (_resized(request.model.example, axes, halves=halves) for halves in (True, False))
    if example := next(filter(request.model.takes, resized), None):
        log.info("Tracing at another size")
        request = replace(request, model=replace(request.model, example=example, returns=None))
        with suppress(InputError):
            other = _checked(run_attempt(request, attempt), checker)
            guards = other.export.shape_guards
            if other.check and not guards.is_guarded(other.export.example_shapes):
                return found if guards.pinned_axes() else other
    return found


def _resized(example: list[Tensor], axes: list[tuple[int, int]], *, halves: bool) -> list[Tensor]:
    resized = list(example)
    for index, axis in axes:
        x, size = resized[index], resized[index].shape[axis]
        is_halved = halves and size >= _LARGE_SIDE
        resized[index] = (
            x.narrow(axis, 0, size // 2).clone() if is_halved else torch.cat([x, x], axis)
        )
    return resized


def _refusal(failures: Failures) -> InputError:
    """For when no attempt has given a file."""
    dynamo, torchscript = failures.get("torch.export"), failures["TorchScript"]
    if not dynamo:
        return torchscript[0]
    for failure in torchscript[0], dynamo[-1]:
        if isinstance(failure, FreezesNumber | FixesSizes):
            return failure
    return InputError(Refuse.NO_EXPORTER(dynamo=dynamo[0], torchscript=torchscript[0]))

"""Run two models on inputs until the verdict is clear."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnfold.report import Check, Comparison, Verdict
from bnfold.verification.evidence import NOISY, Finding, Tolerance
from bnfold.verification.generated import INTEGER_SIGNALS, LOUD, SIGNALS, Signal, generate
from bnfold.verification.runner import CannotRun, Runner, Shapes, Tensors, coarsest, format_shape
from bnfold.verification.samples import Sample, as_arrays, pictures_for, read_samples
from bnfold.verification.settings import Settings
from bnfold.verification.sizes import assign_shapes, first_choices, second_choices
from bnfold.verification.trial import Mismatch, Trials

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Folds:
    """What bnfold knows when the candidate is its own work."""

    # Tensors that mean the same in both models, in running order.
    boundaries: Sequence[str] = ()
    # Every difference between the models shows in one of them.
    are_covered: bool = True
    # For an export, its model before the fold. Only the outputs link that to the reference.
    unfolded: Any = None
    has_chosen_axes: bool = False
    # Shapes at which the candidate is likeliest to be wrong.
    risky_shapes: Sequence[Shapes] = ()


@dataclass(frozen=True)
class Plan:
    """With samples, only they are run. Otherwise inputs are generated, in the shapes if given."""

    samples: Sequence[Sample] = ()
    shapes: Sequence[Shapes] = ()
    rtol: float | None = None
    atol: float | None = None
    folds: Folds | None = None

    @staticmethod
    def of(settings: Settings, reference: Runner, folds: Folds | None = None) -> Plan:
        samples = []
        if settings.inputs is not None:
            usual = next((x.shape for x in (reference.example or {}).values()), None)
            pictures = pictures_for(settings, usual)
            samples = read_samples(as_arrays(settings.inputs), reference.inputs, pictures)
        shapes = assign_shapes(reference.inputs, settings.shapes) if settings.shapes else []
        return Plan(samples, shapes, settings.rtol, settings.atol, folds)


def check(reference: Runner, candidate: Runner, plan: Plan) -> Check:
    # A model's values may overflow. That is for the verdict to say, not for numpy.
    with np.errstate(all="ignore"):
        return _Checker(reference, candidate, plan).run()


class _Checker:
    def __init__(self, reference: Runner, candidate: Runner, plan: Plan) -> None:
        self._reference, self._candidate, self._plan = reference, candidate, plan
        self._labels: list[str] = []
        self._closest: dict[str, Comparison] = {}
        # Why no input so far says anything about a tensor. None once one does.
        self._doubts: dict[str, str | None] = {}
        self._idle: dict[str, frozenset[int]] = {}
        self._notes: list[str] = []

    def run(self) -> Check:
        if difference := _interface_difference(self._reference, self._candidate):
            return self._verdict("different", difference)
        try:
            self._trials = self._open()
            for sample in self._plan.samples:
                self._try_sample(sample)
            if not self._plan.samples:
                self._try_generated()
            for shapes in self._plan.folds.risky_shapes if self._plan.folds else ():
                with suppress(CannotRun):
                    self._first_that_runs([shapes], SIGNALS[0])
        except CannotRun as error:
            return self._verdict("undecided", str(error))
        except MemoryError:
            return self._verdict("undecided", "there is not enough memory to run both models")
        except Mismatch as mismatch:
            self._record(mismatch.findings, is_final=True)
            advice = "; the model's code may depend on a size: make fewer axes dynamic"
            is_apt = self._plan.folds and self._plan.folds.has_chosen_axes and self._labels[1:]
            return self._verdict("different", f"{mismatch}{advice * bool(is_apt)}", mismatch.tensor)
        if doubt := self._remaining_doubt():
            advice = "pass inputs that exercise it with --inputs"
            return self._verdict("undecided", f"{doubt} on every input tried; {advice}")
        return self._verdict("equivalent")

    def _open(self) -> Trials:
        log.info("Loading the models to compare")
        plan = self._plan

        def tolerance() -> Tolerance:
            # Only once a model is open is it known whether a float32 copy stands in for it.
            copied = {self._candidate.precision} & {"float32"}
            return Tolerance(coarsest({self._reference.precision} | copied), plan.rtol, plan.atol)

        boundaries = plan.folds.boundaries if plan.folds else None
        return Trials(self._reference, self._candidate, boundaries, tolerance, self._notes)

    def _try_generated(self) -> None:
        specs, example = self._reference.inputs, self._reference.example
        given, *more = self._plan.shapes or [{}]
        if example is not None and not given:
            first = {name: x.shape for name, x in example.items()}
            self._try("example", example)
        else:
            first = self._first_that_runs(first_choices(specs, given), SIGNALS[0])
        for shapes in more:
            self._first_that_runs(first_choices(specs, shapes), SIGNALS[1])
        # Given shapes may be all that someone else's candidate was made for.
        if not more and (not given or self._plan.folds):
            self._try_second_shape(first)
        # A live output may still hide a branch that a flag selects, or a clipped range.
        required = (
            list(INTEGER_SIGNALS)
            if any(spec.dtype.kind in "ib" for spec in specs) and not example
            else []
        )
        has_room = self._reference.precision in ("float32", "float64") and self._plan.atol is None
        if has_room and not self._plan.folds:
            required.append(LOUD)
        for signal in SIGNALS:
            is_new = _label(signal.name, first) not in self._labels
            is_tried = any(label.startswith(signal.name) for label in self._labels)
            if (signal in required and not is_tried) or (is_new and not self._is_settled()):
                with suppress(CannotRun):
                    self._try(signal.name, generate(specs, first, signal, example))

    def _try_sample(self, sample: Sample) -> None:
        try:
            self._try(sample.label, sample.feed)
        except CannotRun as error:
            if not sample.resized:
                raise
            # A picture's own size may be one that the model cannot take.
            for shapes in first_choices(self._reference.inputs, {}):
                with suppress(CannotRun):
                    return self._try(sample.label, sample.resized(*shapes.values()))
            raise CannotRun(f"{error}; --shape sets the size of pictures") from error

    def _try_second_shape(self, first: Shapes) -> None:
        choices = list(second_choices(self._reference.inputs, first))
        for signal in (SIGNALS[1], SIGNALS[0]) if choices else ():
            try:
                self._first_that_runs(choices, signal)
                return
            except CannotRun:
                continue
        if choices:
            self._notes.append("no second shape was found that runs; pass one with --shape")

    def _first_that_runs(self, choices: Iterable[Shapes], signal: Signal) -> Shapes:
        errors: list[CannotRun] = []
        for shapes in choices:
            feed = generate(self._reference.inputs, shapes, signal, self._reference.example)
            try:
                if not self._candidate.accepts(feed):
                    raise CannotRun(f"the candidate was not captured for {_label('', shapes)}")
                self._try(signal.name, feed)
                return shapes
            except CannotRun as error:
                errors.append(error)
        advice = "; no usual size runs, so pass --shape or --inputs" if errors[1:] else ""
        raise CannotRun(f"{errors[0]}{advice}")

    def _try(self, name: str, feed: Tensors) -> None:
        label = _label(name, {key: x.shape for key, x in feed.items()})
        log.info("Comparing on %s", label)
        try:
            self._record(self._trials.run(label, feed))
        except Mismatch:
            self._labels.append(label)
            raise
        self._labels.append(label)

    def _record(self, findings: dict[str, Finding], *, is_final: bool = False) -> None:
        for name, finding in findings.items():
            new, old = finding.comparison, self._closest.get(name)
            if (
                is_final
                or not old
                or (new.live, new.share_of_limit) > (old.live, old.share_of_limit)
            ):
                self._closest[name] = new
            if self._doubts.get(name, "") is not None:
                self._doubts[name] = finding.doubt
            if new.role == "output":
                self._idle[name] = (
                    self._idle.get(name, finding.idle_channels) & finding.idle_channels
                )

    def _is_settled(self) -> bool:
        exempt = self._reference.constant_outputs
        open_names = {name for name, doubt in self._doubts.items() if doubt}
        if not (self._plan.folds and self._plan.folds.are_covered):
            open_names |= {name for name, channels in self._idle.items() if channels}
        return open_names <= exempt

    def _remaining_doubt(self) -> str | None:
        doubts, folds = self._doubts, self._plan.folds
        outputs = [name for name, found in self._closest.items() if found.role == "output"]
        if not outputs:
            return "no output is a tensor"
        unproven = [
            name
            for name in outputs
            if doubts[name]
            and name not in self._reference.constant_outputs
            and doubts.get(self._trials.logits_of(name), "no logits")
        ]
        # A class or a count is a coarse view of numbers that the other outputs show in full.
        if set(outputs) - set(unproven) - self._reference.constant_outputs:
            coarse = [name for name in unproven if name in self._trials.integer_outputs]
            self._notes += [f"output {name} {doubts[name]} on every input tried" for name in coarse]
            unproven = [name for name in unproven if name not in coarse]
        if not unproven:
            return None
        doubt = f"output {unproven[0]} {doubts[unproven[0]]}"
        if folds and folds.unfolded and any(doubts[name] == NOISY for name in unproven):
            return doubt
        # A tensor that was never finite was never compared, so it is not among them.
        proven = {name for name, found in doubts.items() if found is None}
        if folds and folds.are_covered and proven.issuperset(folds.boundaries):
            self._notes.append(f"{doubt}, but every fold was checked where it happened")
            return None
        return doubt

    def _verdict(self, verdict: Verdict, reason: str | None = None, at: str | None = None) -> Check:
        notes = dict.fromkeys(self._reference.notes + self._candidate.notes + self._notes)
        tensors = (replace(c, live=not self._doubts[name]) for name, c in self._closest.items())
        provider = self._candidate.provider
        return Check(
            verdict, provider, reason, at, tuple(self._labels), tuple(tensors), tuple(notes)
        )


def _label(name: str, shapes: Shapes) -> str:
    return f"{name} {' and '.join(map(format_shape, shapes.values()))}".strip()


def _interface_difference(reference: Runner, candidate: Runner) -> str | None:
    ours, theirs = ({spec.name: spec for spec in s.inputs} for s in (reference, candidate))
    if ours.keys() != theirs.keys():
        return f"the inputs are {', '.join(theirs)} instead of {', '.join(ours)}"
    for name, spec in ours.items():
        if spec.dtype != theirs[name].dtype:
            return f"input {name} has type {theirs[name].dtype} instead of {spec.dtype}"
    if reference.outputs and candidate.outputs and set(reference.outputs) != set(candidate.outputs):
        return (
            f"the outputs are {', '.join(candidate.outputs)} "
            f"instead of {', '.join(reference.outputs)}"
        )
    return None

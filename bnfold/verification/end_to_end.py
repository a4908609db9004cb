"""Run two whole models on one input: for loading, wiring and the runtime's optimizer."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from bnfold.inputs.signals import shaken
from bnfold.runtime.runner import CannotRun, Run, Runner, Tensor, Tensors, common_precision
from bnfold.verification.numerics import tolerances as limits
from bnfold.verification.numerics.reference_run import Findings, Mismatch, Trial, differing
from bnfold.verification.numerics.statistics import Finding, Role, Tolerance

# Whether a difference in an output is known to be rounding that the model has amplified.
Excuse = Callable[[str, Finding, Tensor | None], bool]


class CannotLoad(Exception):
    """The runtime refuses the candidate, whatever the input."""


def logits_of(output: str) -> str:
    return f"logits of {output}"


class EndToEnd:
    def __init__(
        self, reference: Runner, candidate: Runner, tolerance: Tolerance, notes: list[str]
    ):
        self._reference, self._candidate, self._notes = reference, candidate, notes
        self._tolerance = tolerance
        self._squashed = [
            name
            for name, logits in reference.logits.items()
            if name in candidate.logits and candidate.logits[name].op == logits.op
        ]
        self._roles: dict[str, Role] = {logits_of(name): "logits" for name in self._squashed}
        # Each is opened when it is first needed, which for most is never.
        self._plain = cache(self._open)
        self._deployed = cache(lambda role: _deployed((reference, candidate)[role]))

    def load_reference(self) -> None:
        self._plain(0)

    def begin(self, label: str, feed: Tensors) -> Trial:
        """Raises CannotRun if the reference does not take this input."""
        try:
            return self._trial(self._plain(0), label, feed)
        except CannotRun as error:
            raise CannotRun(f"the reference does not run on {label}: {error}") from error

    def compare(self, trial: Trial, excuse: Excuse, *, must_prove: bool) -> Findings:
        """Raises Mismatch. Unless it `must_prove` anything, a good optimized run is enough."""
        if must_prove:
            trial.study()
        deployed = self._deployed(1)
        findings, fault = self._judge(trial, deployed, excuse, False) if deployed else ({}, None)
        if must_prove or fault or not deployed:
            try:
                plain = self._plain(1)
            except CannotRun as error:
                raise CannotLoad(str(error)) from error
            findings, plain_fault = self._judge(trial, plain, excuse, True)
            if plain_fault:
                raise plain_fault
        if fault:
            control = self._deployed(0)
            if not control or not self._judge(trial, control, excuse, False)[1]:
                reason = f"with onnxruntime's optimizations on, {fault}"
                raise Mismatch(reason, fault.tensor, findings | fault.findings)
            self._notes.append(
                "onnxruntime's optimizer is at fault: it makes the reference go wrong too, "
                "so the verdict rests on the unoptimized run"
            )
        return findings

    def compare_later_calls(self, label: str, feed: Tensors) -> None:
        """A model with state may be right on its first call only."""
        state = list(dict.fromkeys(self._reference.state() + self._candidate.state()))
        if state:
            label = f"a later call with {label}"
            trial = self._trial(self._reference.open_later(), label, shaken(feed))
            if fault := self._judge(trial, self._candidate.open_later(), lambda *_: False, False)[
                1
            ]:
                reason = f"{fault}; forward keeps state in {', '.join(state)}"
                raise Mismatch(reason, fault.tensor, fault.findings)

    def _trial(self, run: Run, label: str, feed: Tensors) -> Trial:
        precision = common_precision(self._reference, self._candidate)
        tolerance = replace(self._tolerance, precision=precision)
        return Trial(run, label, feed, lambda name: self._roles.get(name, "output"), tolerance)

    def _judge(
        self, trial: Trial, run: Run, excuse: Excuse, has_logits: bool
    ) -> tuple[Findings, Mismatch | None]:
        try:
            results = run(trial.feed)
        except CannotRun as error:
            return {}, Mismatch(f"the candidate does not run on {trial.label}: {error}")
        if extra := [name for name in results if name not in trial.values]:
            return {}, Mismatch(f"the candidate has an output {extra[0]} that the reference lacks")
        names = [name for name in trial.values if has_logits or name not in self._roles]
        findings = trial.judge(results, names)
        for name in differing(findings):
            output = name.removeprefix(logits_of(""))
            if not excuse(output, findings[name], results.get(name)):
                reason = f"{name} {findings[name].difference}, on {trial.label}"
                return findings, Mismatch(reason, name, findings)
        return findings, None

    def _open(self, role: int) -> Run:
        runner = (self._reference, self._candidate)[role]
        ahead = {name: runner.logits[name] for name in self._squashed}
        inner = {logits.name for logits in ahead.values()} - set(runner.outputs or ())
        try:
            run = runner.open(sorted(inner))
        except CannotRun as error:
            title = "the candidate" if role else "the reference"
            raise CannotRun(f"onnxruntime cannot load {title}: {error}") from error

        def run_with_logits(feed: Tensors) -> Tensors:
            results, found = run(feed), {}
            for name, logits in ahead.items():
                values = results[logits.name]
                if logits.op == "Softmax" and values.size:
                    # Softmax ignores a shift that all classes share.
                    shifted = values - values.max(logits.axis, keepdims=True)
                    values = np.maximum(shifted, values.dtype.type(limits.LOWEST_LOGIT))
                found[logits_of(name)] = values.reshape(results[name].shape)
            return found | {name: value for name, value in results.items() if name not in inner}

        return run_with_logits


def _deployed(runner: Runner) -> Run | None:
    try:
        return runner.open_deployed()
    except CannotRun as error:
        refusal = error

    def refuse(feed: Tensors) -> Tensors:
        raise refusal

    return refuse

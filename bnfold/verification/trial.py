"""Compare two models on one input."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from bnfold.verification.evidence import Evidence, Finding, Role, Tolerance
from bnfold.verification.generated import nudged, shaken
from bnfold.verification.runner import CannotRun, Run, Runner, Tensors, epsilon, is_float

# One sample of the noise can be small by luck, so a suspect tensor gets more. In units of the
# last place:
_NUDGES = (1, 1, 1, 1, 2, 2, 2, 2)
_TIE_NUDGE = 16
# A masked logit may be -1e4, -1e9 or -inf, and comes to the same.
_LOWEST_LOGIT = -1e3


class Mismatch(Exception):
    def __init__(
        self, reason: str, tensor: str | None = None, findings: dict[str, Finding] | None = None
    ) -> None:
        super().__init__(reason)
        self.tensor = tensor
        self.findings = findings or {}


class Trial:
    """The reference's side of one input, against which any number of results can be judged."""

    def __init__(
        self, run: Run, label: str, feed: Tensors, roles: dict[str, Role], tolerance: Tolerance
    ) -> None:
        self._run, self._feed, self._step = run, feed, epsilon(tolerance.precision)
        self._rounds = 0
        try:
            self.values = run(feed)
        except CannotRun as error:
            raise CannotRun(f"the reference does not run on {label}: {error}") from error
        nearby = self._run_or_nothing(shaken(feed))
        self._evidence = {
            name: Evidence(
                name, roles.get(name, "output"), label, value, nearby.get(name), tolerance
            )
            for name, value in self.values.items()
            # Inside a model, a value that is not finite may be masked out later.
            if roles.get(name) != "inner" or (is_float(value.dtype) and np.isfinite(value).all())
        }
        self._measure_noise()

    def glance(self, results: Tensors, names: Sequence[str]) -> dict[str, Finding]:
        """Judge by the noise that has been measured so far."""
        return {n: self._evidence[n].judge(results.get(n)) for n in names if n in self._evidence}

    def judge(self, results: Tensors, names: Sequence[str]) -> dict[str, Finding]:
        findings: dict[str, Finding] = {}
        suspects = list(names)
        while True:
            findings |= (latest := self.glance(results, suspects))
            suspects = [name for name, finding in latest.items() if finding.difference]
            if not suspects or self._rounds == len(_NUDGES):
                return findings | self._judge_ties(results, suspects)
            self._measure_noise()

    def _judge_ties(self, results: Tensors, suspects: list[str]) -> dict[str, Finding]:
        """After Round or ArgMax, a value near a tie jumps by a whole step or not at all."""
        stepped = {
            n: self._evidence[n]
            for n in suspects
            if self._evidence[n].differs_in_few(results.get(n))
        }
        for round_ in range(len(_NUDGES) if stepped else 0):
            nearby = self._run_or_nothing(nudged(self._feed, _TIE_NUDGE * self._step, round_))
            for name, evidence in stepped.items():
                if evidence.differs_in_few(nearby.get(name)):
                    evidence.add_noise(nearby[name])
        return {name: evidence.judge(results[name]) for name, evidence in stepped.items()}

    def _measure_noise(self) -> None:
        feed = nudged(self._feed, _NUDGES[self._rounds] * self._step, self._rounds)
        results = self._run_or_nothing(feed)
        self._rounds += 1
        for name, evidence in self._evidence.items():
            evidence.add_noise(results.get(name))

    def _run_or_nothing(self, feed: Tensors) -> Tensors:
        try:
            return self._run(feed)
        except CannotRun:
            return {}


class Trials:
    """Holds both models open, and compares them on any input."""

    def __init__(
        self,
        reference: Runner,
        candidate: Runner,
        boundaries: Sequence[str] | None,
        tolerance: Callable[[], Tolerance],
        notes: list[str],
    ) -> None:
        self._reference, self._candidate, self._notes = reference, candidate, notes
        self._is_own_work = boundaries is not None
        self._inner = [name for name in boundaries or () if name not in (candidate.outputs or ())]
        self._squashed = [
            name
            for name, logits in reference.logits.items()
            if name in candidate.logits and candidate.logits[name].op == logits.op
        ]
        self._roles: dict[str, Role] = dict.fromkeys(self._inner, "inner")
        self._roles |= {self.logits_of(name): "logits" for name in self._squashed}
        self.integer_outputs: set[str] = set()
        self._run_reference = self._open(reference, "the reference")
        try:
            self._run_candidate = self._open(candidate, "the candidate")
        except CannotRun as error:
            if not self._is_own_work:
                raise
            # Our work is at fault, but only if the reference turns out to run.
            self._run_candidate = _refusing(error)
        self._tolerance = tolerance()

    @staticmethod
    def logits_of(output: str) -> str:
        return f"logits of {output}"

    def run(self, label: str, feed: Tensors) -> dict[str, Finding]:
        trial = Trial(self._run_reference, label, feed, self._roles, self._tolerance)
        try:
            results = self._run_candidate(feed)
        except CannotRun as error:
            raise Mismatch(f"the candidate does not run on {label}: {error}") from error
        outputs = [name for name in trial.values if name not in self._roles]
        self.integer_outputs |= {n for n in outputs if not is_float(trial.values[n].dtype)}
        if extra := [name for name in results if name not in trial.values]:
            raise Mismatch(f"the candidate has an output {extra[0]} that the reference lacks")
        findings = trial.judge(results, [*self._roles, *outputs])
        if wrong := [name for name, finding in findings.items() if finding.difference]:
            reason, first = _describe(wrong[0], findings, label), wrong[0]
            if not self._is_own_work and (origin := self._origin(first, label, feed)):
                first, reason = origin[0], f"{reason}; it starts where {origin[0]} {origin[1]}"
            raise Mismatch(reason, first, findings)
        self._judge_deployed(trial, outputs, label, feed, findings)
        return findings

    def _open(self, runner: Runner, title: str) -> Run:
        ahead = [runner.logits[name] for name in self._squashed]
        try:
            run = runner.open([*self._inner, *(logits.name for logits in ahead)])
        except CannotRun as error:
            raise CannotRun(f"onnxruntime cannot load {title}: {error}") from error
        unwanted = {logits.name for logits in ahead} - {*self._inner, *(runner.outputs or ())}

        def run_with_logits(feed: Tensors) -> Tensors:
            results = run(feed)
            for name, logits in zip(self._squashed, ahead, strict=True):
                values = results[logits.name]
                if logits.op == "Softmax" and values.size:
                    # Softmax ignores a shift that all classes share.
                    shifted = values - values.max(logits.axis, keepdims=True)
                    values = np.maximum(shifted, values.dtype.type(_LOWEST_LOGIT))
                results[self.logits_of(name)] = values.reshape(results[name].shape)
            return {name: value for name, value in results.items() if name not in unwanted}

        return run_with_logits

    @cached_property
    def _deployed_candidate(self) -> Run | None:
        return _deployed(self._candidate)

    @cached_property
    def _deployed_reference(self) -> Run | None:
        return _deployed(self._reference)

    def _judge_deployed(
        self, trial: Trial, outputs: list[str], label: str, feed: Tensors, plain: dict[str, Finding]
    ) -> None:
        def fault(run: Run | None) -> Mismatch | None:
            try:
                findings = trial.judge(run(feed), outputs) if run else {}
            except CannotRun as error:
                return Mismatch(f"the candidate does not run on {label}: {error}")
            wrong = next((name for name, found in findings.items() if found.difference), None)
            return Mismatch(_describe(wrong, findings, label), wrong, findings) if wrong else None

        if found := fault(self._deployed_candidate):
            if not fault(self._deployed_reference):
                reason = f"with onnxruntime's optimizations on, {found}"
                raise Mismatch(reason, found.tensor, plain | found.findings)
            self._notes.append(
                "onnxruntime's optimizer is at fault: it makes the reference go wrong too, "
                "so the verdict rests on the unoptimized run"
            )

    def _origin(self, wrong: str, label: str, feed: Tensors) -> tuple[str, str] | None:
        """Follow a mismatch back through the tensors that have one name in both models.

        Another tool may give an old name to a new value, so the first that differs is not enough:
        it has to be the start of an unbroken trail to the output.
        """
        parents, theirs = self._reference.parents, self._candidate.parents
        shared = [name for name, operands in parents.items() if operands and name in theirs]
        try:
            roles: dict[str, Role] = dict.fromkeys(shared, "inner")
            trial = Trial(self._reference.open(shared), label, feed, roles, self._tolerance)
            findings = trial.glance(self._candidate.open(shared)(feed), shared) if shared else {}
        except (CannotRun, MemoryError):
            return None
        wrong = wrong.removeprefix(self.logits_of(""))
        trail = set(parents.get(wrong, ()))
        for name in reversed(parents):
            if name in trail and (name not in findings or findings[name].difference):
                trail.update(parents[name])
        starts = ((name, found.difference) for name, found in findings.items() if name in trail)
        return next(((name, difference) for name, difference in starts if difference), None)


def _deployed(runner: Runner) -> Run | None:
    try:
        return runner.open_deployed()
    except CannotRun as error:
        return _refusing(error)


def _refusing(error: CannotRun) -> Run:
    def refuse(feed: Tensors) -> Tensors:
        raise error

    return refuse


def _describe(name: str, findings: dict[str, Finding], label: str) -> str:
    return f"{name} {findings[name].difference}, on {label}"

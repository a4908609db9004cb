"""Which inputs to run, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from bnfold.inputs.samples import Sample, as_arrays, pictures_for, read_samples
from bnfold.inputs.shapes import assign_shapes, first_choices, second_choices
from bnfold.inputs.signals import INTEGER_SIGNALS, LOUD, SIGNALS, Signal, generate
from bnfold.runtime.runner import CannotRun, Runner, Shapes, Tensors, format_shape
from bnfold.verification.settings import Settings

# Tries an input under a label, and says whether the user chose its size. Raises CannotRun if the
# reference does not take it.
Attempt = Callable[[str, Tensors, bool], None]


@dataclass(frozen=True)
class Given:
    """With samples, only they are run. Otherwise inputs are generated, in the shapes if given."""

    samples: Sequence[Sample]
    shapes: Sequence[Shapes]

    @staticmethod
    def of(settings: Settings, reference: Runner) -> Given:
        samples = []
        if settings.inputs is not None:
            usual = next((x.shape for x in (reference.example or {}).values()), None)
            pictures = pictures_for(settings, usual)
            samples = read_samples(as_arrays(settings.inputs), reference.inputs, pictures)
        shapes = assign_shapes(reference.inputs, settings.shapes) if settings.shapes else []
        return Given(samples, shapes)


def label_of(name: str, feed: Tensors) -> str:
    return f"{name} {' and '.join(format_shape(x.shape) for x in feed.values())}".strip()


class Feeder:
    def __init__(self, reference: Runner, given: Given, attempt: Attempt) -> None:
        self._specs, self._example = reference.inputs, reference.example
        self._given, self._attempt = given, attempt
        self._tried: list[tuple[Signal, Shapes]] = []
        self._first: Shapes = {}

    def run_given(self) -> None:
        """The samples, or else one input for each set of shapes."""
        for sample in self._given.samples:
            self._try_sample(sample)
        if self._given.samples:
            return
        shapes, *more = self._given.shapes or [{}]
        if self._example is not None and not shapes:
            self._first = {name: x.shape for name, x in self._example.items()}
            self._attempt(label_of("example", self._example), self._example, True)
        else:
            self._first = self.run_first_of(first_choices(self._specs, shapes), SIGNALS[0], True)
        for shapes in more:
            self.run_first_of(first_choices(self._specs, shapes), SIGNALS[1], True)

    def run_second_shape(self) -> bool:
        """False if the model is dynamic, and yet no other shape was found that runs."""
        choices = list(second_choices(self._specs, self._first))
        for signal in (SIGNALS[1], SIGNALS[0]) if choices else ():
            with suppress(CannotRun):
                self.run_first_of(choices, signal)
                return True
        return not choices

    def run_other_signals(
        self, is_settled: Callable[[], bool], *, is_foreign: bool, has_room: bool
    ) -> None:
        # A live output may still hide a branch that a flag selects, or a clipped range.
        has_integers = any(spec.dtype.kind in "ib" for spec in self._specs) and not self._example
        required = [*INTEGER_SIGNALS * has_integers, *[LOUD] * (is_foreign and has_room)]
        for signal in SIGNALS:
            is_due = signal in required and all(signal is not tried for tried, _ in self._tried)
            if is_due or ((signal, self._first) not in self._tried and not is_settled()):
                with suppress(CannotRun):
                    self.run_first_of([self._first], signal, True)

    def run_first_of(
        self, choices: Iterable[Shapes], signal: Signal, is_chosen: bool = False
    ) -> Shapes:
        errors: list[CannotRun] = []
        for shapes in choices:
            feed = generate(self._specs, shapes, signal, self._example)
            try:
                self._attempt(label_of(signal.name, feed), feed, is_chosen)
            except CannotRun as error:
                errors.append(error)
                continue
            self._tried.append((signal, shapes))
            return shapes
        advice = "; no usual size runs, so pass --shape or --inputs" if errors[1:] else ""
        raise CannotRun(f"{errors[0] if errors else 'no size was found'}{advice}")

    def best_guess(self) -> Tensors:
        """An input for a model that cannot run whole, if one can be made at all."""
        if self._given.samples:
            return self._given.samples[0].feed
        with suppress(CannotRun):
            shapes = next(first_choices(self._specs, next(iter(self._given.shapes), {})))
            return generate(self._specs, shapes, SIGNALS[0])
        return {}

    def _try_sample(self, sample: Sample) -> None:
        try:
            self._attempt(label_of(sample.label, sample.feed), sample.feed, True)
        except CannotRun as error:
            if not sample.resized:
                raise
            # A picture's own size may be one that the model cannot take.
            for shapes in first_choices(self._specs, {}):
                with suppress(CannotRun):
                    feed = sample.resized(*shapes.values())
                    return self._attempt(label_of(sample.label, feed), feed, True)
            raise CannotRun(f"{error}; --shape sets the size of pictures") from error

"""The inputs that a model can be tried on. Whoever runs them takes the first that fits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from bnfold.arrays import Arrays, InputSpec, Shapes, format_shape, shapes_of
from bnfold.errors import CannotRun
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.padding import padded_versions
from bnfold.inputs.samples import Sample, as_arrays, read_samples
from bnfold.inputs.shapes import assign_shapes, first_choices, second_choices
from bnfold.inputs.signals import SIGNALS, Signal, generate, repeated
from bnfold.options import InputOptions
from bnfold.report.messages import Undecided
from bnfold.report.progress import counted

Choice = TypeVar("Choice")


def first_that_runs(choices: Iterable[Choice], run: Callable[[Choice], object]) -> Choice:
    """Raises CannotRun if none does."""
    errors: list[CannotRun] = []
    for choice in choices:
        try:
            run(choice)
        except CannotRun as error:
            errors.append(error)
        else:
            return choice
    if len(errors) == 1:
        raise errors[0]
    raise CannotRun(Undecided.NO_USUAL_SIZE(cause=errors[0] if errors else "no size was found"))


def each_that_runs(
    groups: Iterable[Iterable[Choice]], run: Callable[[Choice], object]
) -> Iterator[Choice]:
    """The first of each group, if any does."""
    for choices in groups:
        with suppress(CannotRun):
            yield first_that_runs(choices, run)


@dataclass(frozen=True)
class Case:
    source: str
    feed: Arrays
    # What it was generated from, if it was.
    signal: Signal | None = None
    # It is the example, with generated padding.
    is_padded: bool = False

    @property
    def label(self) -> str:
        shapes = " and ".join(format_shape(x.shape) for x in self.feed.values())
        return f"{self.source} {shapes}".strip()

    @property
    def is_large(self) -> bool:
        return self.signal is not None and self.signal.is_large


@dataclass(frozen=True)
class InputPlan:
    """The samples, or else generated inputs in the shapes if given. Then both at other sizes."""

    specs: list[InputSpec]
    example: Arrays | None = None
    samples: Sequence[Sample] = ()
    shapes: Sequence[Shapes] = ()
    images: ImageFormat = field(default_factory=ImageFormat)
    # Of each list, the first that the reference takes is enough. None stands for one second shape.
    other_sizes: Sequence[Sequence[Shapes]] | None = None
    # The candidate may raise an error on values that the user has not asked for, as a trace may.
    may_refuse: bool = False

    @staticmethod
    def of(options: InputOptions, specs: list[InputSpec], example: Arrays | None) -> InputPlan:
        usual_shape = next(iter(example.values())).shape if example else None
        images = ImageFormat.of(options, usual_shape)
        samples = []
        if options.samples is not None:
            samples = read_samples(as_arrays(options.samples), specs, images)
            # Inputs that do not suit the model are named before anything runs.
            samples[0].read()
        shapes = assign_shapes(specs, options.shapes) if options.shapes else []
        return InputPlan(specs, example, samples, shapes, images)

    @property
    def is_specific(self) -> bool:
        """The user has said what the model takes, so it has to run on that."""
        return bool(self.samples or self.shapes or self.example)

    def requested(self) -> Iterator[Iterable[Case]]:
        """The alternatives for each sample, or for each set of shapes, or for the example."""
        if self.samples:
            for sample in counted(self.samples, "inputs"):
                yield (Case(version.label, version.read()) for version in self.sizes_of(sample))
        elif self.example is not None and not self.shapes:
            yield [Case("example", self.example)]
        else:
            for index, given in enumerate(self.shapes or [{}]):
                signal = SIGNALS[1] if index else SIGNALS[0]
                yield self.generated(signal, first_choices(self.specs, given))

    def running_feed(self, run: Callable[[Arrays], object]) -> Arrays:
        """The first input that the model takes. Raises CannotRun."""
        return first_that_runs((case.feed for case in next(self.requested())), run)

    def only_requested(self) -> InputPlan:
        """A plan for the samples or else the example, and nothing generated."""
        assert self.example is not None
        samples = self.samples or [Sample.of("example", self.example)]
        return replace(self, samples=samples, other_sizes=[])

    def only(self, shapes: Shapes) -> InputPlan:
        """A plan for one input: the example, or at other sizes a generated one."""
        assert self.example is not None
        if shapes == shapes_of(self.example):
            return replace(self, samples=()).only_requested()
        (one,) = self.generated(SIGNALS[0], [shapes])
        return replace(self, samples=[Sample.of(one.source, one.feed)], other_sizes=[])

    def named(self, shapes: Sequence[tuple[int, ...]]) -> Shapes:
        return dict(zip((spec.name for spec in self.specs), shapes, strict=True))

    def second_shapes(self) -> list[Shapes]:
        assert self.example is not None
        return list(second_choices(self.specs, shapes_of(self.example)))

    def sizes_after(self, first: Shapes, candidate: list[InputSpec]) -> Sequence[Sequence[Shapes]]:
        if self.other_sizes is not None:
            return self.other_sizes
        if self.shapes and (self.samples or len(self.shapes) > 1):
            return [list(first_choices(self.specs, given)) for given in self.shapes if self.samples]
        choices = list(second_choices(self.specs, first))
        if self.shapes:
            # The named shape may be all that the candidate was made for.
            choices = [c for c in choices if all(spec.admits(c[spec.name]) for spec in candidate)]
        return [choices]

    def padded(self) -> Iterator[Case]:
        for source, feed in padded_versions(self.example or {}):
            yield Case(source, feed, is_padded=True)

    def generated(self, signal: Signal, choices: Iterable[Shapes]) -> Iterator[Case]:
        for shapes in choices:
            yield Case(signal.name, generate(self.specs, shapes, signal, self.example), signal)

    def resized(self, signal: Signal, choices: Sequence[Shapes]) -> Iterator[Case]:
        """The user's samples come first, since other values may be out of the model's range."""
        given = self.samples[0].read() if self.samples else self.example
        if given and self.samples:
            for shapes in choices:
                yield Case("the given values as", repeated(self.specs, shapes, given))
        for each in dict.fromkeys([signal, SIGNALS[0]]):
            yield from self.generated(each, choices)
        if given:
            for shapes in choices:
                feed = {name: np.resize(x, shapes[name]) for name, x in given.items()}
                yield Case("the given values as", feed)

    def best_guess(self) -> Arrays:
        """An input for a model that cannot run whole, if one can be made at all."""
        with suppress(CannotRun):
            return next(iter(next(self.requested()))).feed
        return {}

    def sizes_of(self, sample: Sample) -> Iterator[Sample]:
        """The sample, and an image in other sizes too, since the model may not take its own."""
        yield sample
        if sample.image_file and not self.images.shape:
            for shapes in first_choices(self.specs, {}):
                (shape,) = shapes.values()
                resized = replace(self.images, shape=shape)
                (again,) = read_samples(sample.image_file, self.specs, resized)
                yield replace(again, image_file=None)

"""The inputs that a model can be tried on. Whoever runs them takes the first that fits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from bnfold.arrays import Arrays, InputSpec, Shapes, format_shape
from bnfold.errors import CannotRun
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.padding import padded_versions
from bnfold.inputs.samples import Sample, as_arrays, read_samples
from bnfold.inputs.shapes import assign_shapes, first_choices, second_choices
from bnfold.inputs.signals import SIGNALS, Signal, generate
from bnfold.options import InputOptions
from bnfold.report.progress import counted


@dataclass(frozen=True)
class Input:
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
    def is_loud(self) -> bool:
        return self.signal is not None and self.signal.is_loud


@dataclass(frozen=True)
class InputPlan:
    """With samples, only they are run. Otherwise inputs are generated, in the shapes if given."""

    specs: list[InputSpec]
    example: Arrays | None = None
    samples: Sequence[Sample] = ()
    shapes: Sequence[Shapes] = ()
    images: ImageFormat = field(default_factory=ImageFormat)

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

    def requested(self) -> Iterator[Iterable[Input]]:
        """The alternatives for each sample, or for each set of shapes, or for the example."""
        if self.samples:
            for sample in counted(self.samples, "inputs"):
                yield (Input(version.label, version.read()) for version in self.sizes_of(sample))
        elif self.example is not None and not self.shapes:
            yield [Input("example", self.example)]
        else:
            for index, given in enumerate(self.shapes or [{}]):
                signal = SIGNALS[1] if index else SIGNALS[0]
                yield self.generated(signal, first_choices(self.specs, given))

    def only_requested(self) -> InputPlan:
        """A plan for the samples or else the example, and nothing generated."""
        assert self.example is not None
        return replace(self, samples=self.samples or [Sample.of("example", self.example)])

    def only(self, shapes: Sequence[tuple[int, ...]]) -> InputPlan:
        """A plan for one generated input."""
        by_name = dict(zip((spec.name for spec in self.specs), shapes, strict=True))
        (one,) = self.generated(SIGNALS[0], [by_name])
        return replace(self, samples=[Sample.of(one.source, one.feed)])

    def padded(self) -> Iterator[Input]:
        for source, feed in padded_versions(self.example or {}):
            yield Input(source, feed, is_padded=True)

    def other_shapes(self, first: Shapes) -> list[Shapes]:
        return list(second_choices(self.specs, first))

    def generated(self, signal: Signal, choices: Iterable[Shapes]) -> Iterator[Input]:
        for shapes in choices:
            yield Input(signal.name, generate(self.specs, shapes, signal, self.example), signal)

    def resized(self, signal: Signal, choices: Sequence[Shapes]) -> Iterator[Input]:
        """Generated inputs, and for a model that refuses those, the user's values repeated."""
        yield from self.generated(signal, choices)
        if given := self.samples[0].read() if self.samples else self.example:
            for shapes in choices:
                feed = {name: np.resize(x, shapes[name]) for name, x in given.items()}
                yield Input("the given values as", feed)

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

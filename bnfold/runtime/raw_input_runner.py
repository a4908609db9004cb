"""A model that takes raw frames, run on the inputs of the one that it was exported from."""

from collections.abc import Sequence
from dataclasses import replace

from bnfold.exporter.preprocessing import RawInput
from bnfold.runtime.runner import Run, Runner, Tensors


class FromFrames(Runner):
    """The reference keeps its float input, which can be nudged where a byte cannot."""

    def __init__(self, inner: Runner, raw: RawInput) -> None:
        vars(self).update(vars(inner))
        self.inner, self._raw = inner, raw
        first, shape = inner.inputs[0], inner.inputs[0].shape
        if shape and "nhwc" in raw.flags:
            shape = shape[0], shape[3], shape[1], shape[2]
        self.inputs = [replace(first, shape=shape, dtype=raw.dtype), *inner.inputs[1:]]

    def all_notes(self) -> list[str]:
        return self.inner.all_notes()

    def nearest(self, feed: Tensors) -> Tensors:
        name = self.inputs[0].name
        return feed | {name: self._raw.nearest(feed[name])}

    def as_given(self, feed: Tensors) -> Tensors:
        name = self.inputs[0].name
        return feed | {name: self._raw.frame_of(feed[name])}

    def open(self, inner: Sequence[str] = ()) -> Run:
        run = self.inner.open(inner)
        return lambda feed: run(self.as_given(feed))

    def open_deployed(self) -> Run | None:
        run = self.inner.open_deployed()
        return (lambda feed: run(self.as_given(feed))) if run else None

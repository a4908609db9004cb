"""A model that takes raw frames, run on the inputs of the one that it was exported from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from numpy.random import Generator

from bnfold.arrays import Arrays
from bnfold.inputs.raw import RawInput
from bnfold.report.messages import Message
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.runner import Lineage, Run, Runner


class RawInputRunner(Runner):
    """The reference keeps its float input, which can be nudged where a byte cannot."""

    def __init__(self, inner: OnnxRunner, raw: RawInput) -> None:
        frames, *others = inner.inputs
        shape = frames.shape
        if shape and raw.is_channels_last:
            shape = shape[0], shape[3], shape[1], shape[2]
        first = replace(frames, shape=shape, dtype=raw.model_dtype)
        super().__init__([first, *others], inner.outputs, inner.provider)
        self.inner, self._raw = inner, raw
        self.logits = inner.logits

    def open(self, inner: Sequence[str] = ()) -> Run:
        return self._on_frames(self.inner.open(inner))

    def open_optimized(self) -> Run:
        return self._on_frames(self.inner.open_optimized())

    def on_cpu(self) -> RawInputRunner:
        return RawInputRunner(self.inner.on_cpu(), self._raw)

    def lineage(self, output: str) -> Lineage:
        return self.inner.lineage(output)

    def jittered(self, step: float, rng: Generator) -> Runner | None:
        inner = self.inner.jittered(step, rng)
        return RawInputRunner(inner, self._raw) if inner else None

    def all_tensors(self, feed: Arrays) -> Arrays:
        return self.inner.all_tensors(self.graph_feed(feed))

    def notes(self) -> list[Message]:
        return self.inner.notes()

    def nearest(self, feed: Arrays) -> Arrays:
        name = self.inputs[0].name
        return feed | {name: self._raw.nearest(feed[name])}

    def graph_feed(self, feed: Arrays) -> Arrays:
        name = self.inputs[0].name
        return feed | {name: self._raw.frame_of(feed[name])}

    def _on_frames(self, run: Run) -> Run:
        return lambda feed: run(self.graph_feed(feed))

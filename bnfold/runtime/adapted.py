"""An ONNX model that takes other types or sizes than its partner, run on the partner's inputs."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bnfold.arrays import Array, Arrays, InputSpec
from bnfold.errors import CannotRun
from bnfold.inputs.raw import RawInput
from bnfold.report.messages import Message
from bnfold.runtime.runner import Lineage, Run, Runner


class Adapted(Runner):
    def __init__(self, inner: Runner, inputs: list[InputSpec]) -> None:
        super().__init__(inputs, inner.outputs, inner.provider)
        self.inner, self.has_fixed_draws = inner, inner.has_fixed_draws

    def open(self, inner: Sequence[str] = ()) -> Run:
        return self._adapted(self.inner.open(inner))

    def open_optimized(self) -> Run | None:
        run = self.inner.open_optimized()
        return run and self._adapted(run)

    def open_jittered(self, step: float, rng: np.random.Generator) -> Run | None:
        run = self.inner.open_jittered(step, rng)
        return run and self._adapted(run)

    def on_cpu(self) -> Runner:
        return self.around(self.inner.on_cpu())

    def around(self, inner: Runner) -> Runner:
        """The same for another runner of the same model."""
        other = copy.copy(self)
        other.inner, other.provider = inner, inner.provider
        other.logits = inner.logits if self.logits else {}
        return other

    def lineage(self, output: str) -> Lineage:
        return self.inner.lineage(output)

    def all_tensors(self, feed: Arrays) -> Arrays:
        return self.inner.all_tensors(self.graph_feed(feed))

    def notes(self) -> list[Message]:
        return self.inner.notes()

    def _adapted(self, run: Run) -> Run:
        return lambda feed: run(self.graph_feed(feed))


class RawInputRunner(Adapted):
    """It takes raw frames. The reference keeps its floats, since bytes cannot be nudged."""

    def __init__(self, inner: Runner, raw: RawInput) -> None:
        frames, *others = inner.inputs
        shape = frames.shape
        if shape and raw.is_channels_last:
            shape = shape[0], shape[3], shape[1], shape[2]
        super().__init__(inner, [replace(frames, shape=shape, dtype=raw.model_dtype), *others])
        self._raw, self.logits = raw, inner.logits

    def nearest(self, feed: Arrays) -> Arrays:
        name = self.inputs[0].name
        return feed | {name: self._raw.nearest(feed[name])}

    def graph_feed(self, feed: Arrays) -> Arrays:
        name = self.inputs[0].name
        return feed | {name: self._raw.frame_of(feed[name])}


class Float16Runner(Adapted):
    """It takes and returns float16 where the reference has float32."""

    def __init__(self, inner: Runner) -> None:
        self._halves = {spec.name for spec in inner.inputs if spec.dtype == np.float16}
        single = np.dtype(np.float32)
        specs = [replace(s, dtype=single) if s.name in self._halves else s for s in inner.inputs]
        super().__init__(inner, specs)

    def graph_feed(self, feed: Arrays) -> Arrays:
        return {name: x.astype("e") if name in self._halves else x for name, x in feed.items()}

    def _adapted(self, run: Run) -> Run:
        def in_float32(feed: Arrays) -> Arrays:
            results = run(self.graph_feed(feed))
            return {n: y.astype("f") if y.dtype == np.float16 else y for n, y in results.items()}

        return in_float32


class RowByRow(Adapted):
    """It has a fixed batch, and is run on any other with each row by itself."""

    def __init__(
        self, inner: Runner, batch: int, inputs: Sequence[str], axes: Mapping[str, int]
    ) -> None:
        """`inputs` have the batch first, and `axes` says where each output has it."""
        specs = [
            replace(s, shape=("batch", *s.shape[1:])) if s.shape and s.name in inputs else s
            for s in inner.inputs
        ]
        super().__init__(inner, specs)
        self.logits = {name: x for name, x in inner.logits.items() if axes.get(name) == 0}
        self._axes = {logits.name: 0 for logits in self.logits.values()} | dict(axes)
        self._batch, self._batched = batch, inputs

    def _adapted(self, run: Run) -> Run:
        def each(feed: Arrays) -> Arrays:
            rows = [
                run(feed | {name: feed[name][[row] * self._batch] for name in self._batched})
                for row in range(len(feed[self._batched[0]]))
            ]
            return {name: self._joined(name, [row[name] for row in rows]) for name in rows[0]}

        return each

    def _joined(self, name: str, results: list[Array]) -> Array:
        axis = self._axes.get(name)
        if axis is None and all(np.array_equal(y, results[0]) for y in results):
            return results[0]
        pieces = [np.array_split(np.atleast_1d(y), self._batch, axis or 0)[0] for y in results]
        if len({np.delete(piece.shape, axis or 0).tobytes() for piece in pieces}) > 1:
            raise CannotRun(f"the rows give {name} different shapes")
        return np.concatenate(pieces, axis or 0)

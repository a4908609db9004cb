"""A float16 model, run on the inputs of its float32 source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bnfold.arrays import Arrays
from bnfold.report.messages import Message
from bnfold.runtime.runner import Lineage, Run, Runner


class Float16Runner(Runner):
    def __init__(self, inner: Runner) -> None:
        self._halves = {spec.name for spec in inner.inputs if spec.dtype == np.float16}
        specs = [
            replace(spec, dtype=np.dtype(np.float32)) if spec.name in self._halves else spec
            for spec in inner.inputs
        ]
        super().__init__(specs, inner.outputs, inner.provider)
        self._inner = inner

    def open(self, inner: Sequence[str] = ()) -> Run:
        return self._in_float32(self._inner.open(inner))

    def open_optimized(self) -> Run | None:
        run = self._inner.open_optimized()
        return run and self._in_float32(run)

    def on_cpu(self) -> Float16Runner:
        return Float16Runner(self._inner.on_cpu())

    def lineage(self, output: str) -> Lineage:
        return self._inner.lineage(output)

    def notes(self) -> list[Message]:
        return self._inner.notes()

    def _in_float32(self, run: Run) -> Run:
        def converting(feed: Arrays) -> Arrays:
            results = run({n: x.astype("e") if n in self._halves else x for n, x in feed.items()})
            return {n: y.astype("f") if y.dtype == np.float16 else y for n, y in results.items()}

        return converting

"""An ONNX model, run by another runtime than onnxruntime."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from bnfold.arrays import Array, Arrays
from bnfold.errors import CannotRun, InputError, require_extra
from bnfold.onnx_model.io.saving import save
from bnfold.report.messages import Differs, Refuse
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.runner import Lineage, Run, Runner
from bnfold.targets.adapters import TARGETS, Loading
from bnfold.targets.process import Child


def require_runtimes(names: Sequence[str]) -> None:
    """Fail before the work starts."""
    for name in names:
        if name not in TARGETS:
            raise InputError(Refuse.BAD_RUNTIME(given=name))
        require_extra(name, *TARGETS[name].modules)


@contextmanager
def target_runner(
    twin: OnnxRunner, runtime: str, threads: int | None = None
) -> Iterator[TargetRunner]:
    """`twin` runs the same model in onnxruntime. With `threads`, the runs are for timing."""
    with tempfile.TemporaryDirectory(prefix="bnfold-") as folder:
        file = Loading(Path(folder) / "model.onnx", list(twin.outputs or ()), threads)
        save(twin.model, file.path)
        with closing(Child(runtime, file)) as child:
            yield TargetRunner(twin, runtime, child)


class TargetRunner(Runner):
    def __init__(self, twin: OnnxRunner, runtime: str, child: Child) -> None:
        super().__init__(twin.inputs, twin.outputs, runtime)
        self.has_fixed_draws = twin.has_fixed_draws
        self._twin, self.child = twin, child

    def open(self, inner: Sequence[str] = ()) -> Run:
        return self._run

    def lineage(self, output: str) -> Lineage:
        return self._twin.lineage(output)

    def _run(self, feed: Arrays) -> Arrays:
        # Only onnxruntime says which guard an input breaks, or that an index is out of range.
        forms = self._twin.open()(feed)
        if self._twin.has_guards and not TARGETS[self.provider].keeps_guards:
            raise CannotRun(Differs.LOSES_GUARDS(runtime=self.provider))
        results = self.child.run({spec.name: feed[spec.name] for spec in self.inputs})
        named = zip(self.outputs or (), results, strict=False)
        return {name: _in_form_of(forms[name], y) if name in forms else y for name, y in named}


def _in_form_of(form: Array, y: Array) -> Array:
    """These runtimes add and drop axes of size one, and have fewer types."""
    if y.squeeze().shape == form.squeeze().shape:
        y = y.reshape(form.shape)
    with np.errstate(all="ignore"):
        converted = y.astype(form.dtype)
    return converted if form.dtype.kind == "f" or np.array_equal(converted, y) else y

"""Connect models of either format, and the user's settings, to the check."""

from __future__ import annotations

import math
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.errors import InputError, NotEquivalentError, UndecidedError
from bnfold.onnx_model import loading, saving
from bnfold.onnx_model.model import OnnxModel
from bnfold.report import Check, Report
from bnfold.verification.sizes import assign_shapes, parse_shape
from bnfold.verification.subject import Subject

if TYPE_CHECKING:
    from bnfold.verification.check import Folds, Plan
    from bnfold.verification.samples import Pictures

Shape = str | Sequence[int] | Mapping[str, Sequence[int]] | Sequence[str]


@dataclass(frozen=True)
class Settings:
    """How to check. The modules that do it load late, to keep a fold without a check quick."""

    inputs: Any = None
    shape: Shape | None = None
    provider: str = "cpu"
    rtol: float | None = None
    atol: float | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be a finite number, zero or more, not {value}")
        self.shapes  # noqa: B018 - a bad shape should fail before the work starts

    @property
    def shapes(self) -> list[tuple[str | None, tuple[int, ...]]]:
        shape = () if self.shape is None else self.shape
        if isinstance(shape, Mapping):
            return [(name, parse_shape(_as_text(dims))[1]) for name, dims in shape.items()]
        if isinstance(shape, str) or (len(shape) and isinstance(shape[0], Number)):
            return [parse_shape(_as_text(shape))]
        return [parse_shape(_as_text(one)) for one in shape]

    def pictures(self, usual_shape: tuple[int, ...] | None = None) -> Pictures:
        from bnfold.verification.samples import Pictures

        return Pictures(self.mean, self.std, self.shapes[0][1] if self.shapes else usual_shape)

    def onnx_provider(self) -> str:
        from bnfold.verification.providers import resolve_provider

        return resolve_provider(self.provider)

    def plan(self, reference: Subject, folds: Folds | None = None) -> Plan:
        from bnfold.verification.check import Plan
        from bnfold.verification.samples import read_samples

        samples = []
        if self.inputs is not None:
            usual = next((x.shape for x in (reference.example or {}).values()), None)
            samples = read_samples(as_arrays(self.inputs), reference.inputs, self.pictures(usual))
        shapes = assign_shapes(reference.inputs, self.shapes) if self.shapes else []
        return Plan(samples, shapes, self.rtol, self.atol, folds)

    def run(self, reference: Subject, candidate: Subject, folds: Folds | None = None) -> Check:
        from bnfold.verification.check import check

        return check(reference, candidate, self.plan(reference, folds))


def _as_text(shape: Any) -> str:
    return shape if isinstance(shape, str) else "x".join(map(str, shape))


def as_arrays(inputs: Any) -> Any:
    """Tensors as arrays, in the same containers."""
    if isinstance(inputs, Mapping):
        return {name: as_arrays(item) for name, item in inputs.items()}
    if isinstance(inputs, list | tuple):
        items = [as_arrays(item) for item in inputs]
        return items if isinstance(inputs, list) else tuple(items)
    if "torch" in sys.modules and isinstance(inputs, sys.modules["torch"].Tensor):
        from bnfold.torch_model.arrays import to_numpy

        return to_numpy(inputs)
    return inputs


@contextmanager
def onnx_subject(model: OnnxModel, provider: str) -> Iterator[Subject]:
    """A model that needs a data file, and has none yet, gets a temporary one."""
    from bnfold.verification.onnx_subject import OnnxSubject

    if not model.needs_data_file or (model.folder and not model.pending):
        yield OnnxSubject(model.proto, model.serialized(), model.folder, provider)
        return
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bnfold-"))
            path = Path(folder) / "model.onnx"
            saving.save(model, path)
        except (OSError, InputError) as error:
            raise InputError(
                f"the check needs a temporary copy of the model, and TMPDIR says where: {error}"
            ) from error
        staged = loading.load(path)
        yield OnnxSubject(staged.proto, staged.serialized(), staged.folder, provider)


def require_equivalent(report: Report) -> None:
    check = report.check
    if check is None or check:
        return
    if check.verdict == "different":
        raise NotEquivalentError(f"the result is not equivalent: {check.reason}", report)
    advice = "To skip the check, pass --no-verify (verify=False)"
    raise UndecidedError(f"the result could not be checked: {check.reason}. {advice}", report)

"""`bnfold.verify`, and timing models side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bnfold.api.pipeline import pick
from bnfold.api.sources import exclusive_if, open_model
from bnfold.errors import UndecidedError
from bnfold.onnx_model.fold.reader import read
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.records import Check
from bnfold.verification.settings import Settings, Shape

if TYPE_CHECKING:
    from bnfold.runtime.timing import Timing


def verify(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    by_position: bool = False,
    reference_provider: str | None = None,
) -> Check:
    """Compare two models, each an `nn.Module`, an `onnx.ModelProto` or an ONNX file.

    Args:
        inputs: What to run instead of generated inputs: an array or a tensor, a tuple or a dict of
            them, a list of such samples, or a file or a folder.
        shape: Sizes for dynamic dimensions, such as `"1x3x224x224"` or `{"x": (1, 3, 224, 224)}`.
        provider: The onnxruntime provider, such as "cuda" or "webgpu".
        rtol, atol: Replace the measured limit with `atol + rtol * size of the channel`.
        by_position: Match inputs and outputs in order, whatever their names.
        reference_provider: Run the reference on this one instead, such as "cpu".

    Returns:
        A check that is true only if the verdict is "equivalent".
    """
    return verify_models(**locals())


def verify_models(reference: Any, candidate: Any, **given: Any) -> Check:
    from bnfold.runtime.pairing import check_models

    settings, opened = pick(Settings, given), [open_model(reference), open_model(candidate)]
    with exclusive_if(opened):
        check = check_models(opened[0], opened[1], settings)
    if check.verdict != "different" and not (check and any(t.live for t in check.tensors)):
        _name_any_damage(opened)
    return check


def bench_models(models: Sequence[Any], threads: int, runs: int, **given: Any) -> list[Timing]:
    from bnfold.runtime.timing import time_models

    settings, opened = pick(Settings, given), [open_model(model) for model in models]
    titles = [getattr(model, "text", "a model") for model in models]
    try:
        return time_models(opened, titles, settings, threads, runs)
    except UndecidedError:
        _name_any_damage(opened)
        raise


def _name_any_damage(models: Sequence[object]) -> None:
    """Reading a model as a fold does finds causes that onnxruntime words badly, or misses."""
    for model in models:
        if isinstance(model, OnnxModel):
            with model.named():
                read(model)

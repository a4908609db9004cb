"""`bnfold.fold`."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.api.checking import Settings, Shape, onnx_subject, require_equivalent
from bnfold.api.reporting import make_options, make_report
from bnfold.api.sources import open_model
from bnfold.engine.outcome import Outcome, WeightRange
from bnfold.engine.planner import Options
from bnfold.errors import InputError
from bnfold.onnx_model import folding, saving
from bnfold.onnx_model.model import OnnxModel
from bnfold.report import Report

if TYPE_CHECKING:
    from bnfold.torch_model.finding import Found

log = logging.getLogger(__name__)

_IN_BODIES = "a fold inside If, Loop or Scan is only checked if an input reaches it"


class FoldResult:
    """A folded model, and the report of what was done to it."""

    def __init__(
        self,
        report: Report,
        outcome: Outcome,
        model: Callable[[], Any],
        save: Callable[[Path], None],
    ) -> None:
        self.report = report
        self._outcome, self._model, self._save = outcome, model, save

    @property
    def model(self) -> Any:
        """An `onnx.ModelProto` or an `nn.Module`. Any external data is read in on first use."""
        return self._model()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model whole or not at all. A PyTorch model goes to .pt2 or to .onnx."""
        log.info("Writing %s", path)
        self._save(Path(path))


def weight_ranges(result: FoldResult) -> list[WeightRange]:
    """For the HTML page. It is no method, because those are promised to users."""
    return result._outcome.weight_ranges()


def fold(
    model: Any,
    example_inputs: Any = None,
    *,
    keep: str | Sequence[str] = (),
    adjacent_only: bool = False,
    merge: bool = True,
    freeze_initializers: bool = False,
    keep_class: bool = False,
    verify: bool = True,
    inputs: Any = None,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
) -> FoldResult:
    """Fold an `nn.Module`, an `onnx.ModelProto` or an ONNX file. The argument is not changed.

    Args:
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. A PyTorch
            model is traced with it, and an ONNX model is checked on it.
        keep: Names or glob patterns of layers to leave as they are.
        adjacent_only: Only fold into the layer just before.
        merge: Merge parallel branches into one convolution.
        freeze_initializers: Treat ONNX initializers that an input can override as constants.
        keep_class: Return a copy of the module's own class rather than a captured graph.
        verify: Check the result against the original. The other arguments are `bnfold.verify`'s.

    Raises:
        NotEquivalentError, UndecidedError: The check failed, or could not be made.
    """
    return fold_model(
        model,
        example_inputs,
        make_options(keep, adjacent_only, merge),
        Settings(inputs, shape, provider, rtol, atol),
        verify=verify,
        freeze_initializers=freeze_initializers,
        keep_class=keep_class,
    )


def fold_model(
    model: Any,
    example: Any,
    options: Options,
    settings: Settings,
    *,
    verify: bool,
    freeze_initializers: bool = False,
    keep_class: bool = False,
) -> FoldResult:
    opened = open_model(model)
    if not isinstance(opened, OnnxModel):
        result = _fold_pytorch(opened, example, options, settings, verify, keep_class)
    elif keep_class:
        raise InputError("keep_class is for PyTorch modules, and this is an ONNX model")
    else:
        settings = replace(settings, inputs=example) if settings.inputs is None else settings
        result = _fold_onnx(opened, options, settings, verify, freeze_initializers)
    require_equivalent(result.report)
    return result


def _fold_onnx(
    model: OnnxModel, options: Options, settings: Settings, verify: bool, freeze: bool
) -> FoldResult:
    provider, before = settings.onnx_provider() if verify else "", model.size(as_read=True)
    with onnx_subject(model, provider) if verify else nullcontext() as original:
        log.info("Folding")
        with model.named():
            if freeze:
                folding.freeze_initializers(model.proto)
            outcome = folding.fold_in_place(model, options)
        warnings = [_IN_BODIES] if verify and outcome.changed_subgraphs else []
        report = make_report(outcome, options, outcome.layers, (before, model.size()), warnings)
        if original:
            from bnfold.verification.check import Folds

            # A tensor from an inlined function has no name in the original.
            checkpoints = outcome.checkpoints
            known = [name for name in checkpoints if name in original.parents]
            folds = Folds(known, known == checkpoints and not outcome.changed_subgraphs)
            with onnx_subject(model, provider) as folded:
                report = replace(report, check=settings.run(original, folded, folds))
    return FoldResult(report, outcome, model.complete_proto, lambda path: saving.save(model, path))


def _fold_pytorch(
    found: Found, example: Any, options: Options, settings: Settings, verify: bool, keep_class: bool
) -> FoldResult:
    from bnfold.api import pytorch
    from bnfold.api.exporting import Exporting, export_model
    from bnfold.torch_model import capture as capturing
    from bnfold.torch_model.calling import Call, Flat
    from bnfold.torch_model.folding import fold_captured, save_program
    from bnfold.torch_model.names import Names
    from bnfold.verification.check import Folds

    device = pytorch.device_for(settings.provider) if verify else None
    flat, tensors = pytorch.prepare(found, example, settings)
    choices = [
        axes(tensors) for axes in (capturing.all_axes, capturing.batch_axes, capturing.no_axes)
    ]
    capture = capturing.capture(flat.model, flat.calling, tensors, choices)
    folded = fold_captured(capture, options, keep_class=keep_class)
    names = Names(flat.model)
    warnings = names.untrained_warnings()
    if keep_class:
        warnings += pytorch.other_path_warnings(capture.untraced_shapes())
    else:
        warnings += capture.batch_warnings()
    layers = names.by_module(folded.outcome.layers)
    report = make_report(folded.outcome, options, layers, (folded.before, folded.after), warnings)
    if verify:
        sides = (flat, folded.original_taps), (Flat(folded.model, flat.calling), folded.taps)
        a, b = (
            pytorch.TorchSubject.on(device, f, tensors, capture.shapes, taps) for f, taps in sides
        )
        b.guards = capture.guards
        folds = Folds([], False) if device else Folds(folded.checkpoints, folded.covers_every_fold)
        flattened = replace(settings, inputs=a.feed_from(settings.inputs))
        report = replace(report, check=flattened.run(a, b, folds))

    def save(path: Path) -> None:
        if path.suffix.lower() == ".pt2":
            save_program(folded.model, capture, path)
        elif path.suffix.lower() == ".onnx":
            call = Call(*flat.calling.spread(tensors))
            export_model(flat.model, call, Exporting(), options, settings, verify=verify).save(path)
        else:
            raise InputError(f"cannot write {path}: a PyTorch model is saved as .pt2 or .onnx")

    return FoldResult(report, folded.outcome, lambda: folded.model, save)

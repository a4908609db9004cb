"""Open, fold, check, report, save: every job is these five steps."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from bnfold.api.sources import exclusive_if, open_model
from bnfold.engine.passes.schedule import Options
from bnfold.errors import InputError, NotEquivalentError, UndecidedError, require_extra
from bnfold.folded import Folded
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes import schedule as folding
from bnfold.provenance import Provenance
from bnfold.report.reasons import as_layer, merge_hints
from bnfold.report.records import Check, Report, WeightRange
from bnfold.verification.settings import Settings

log = logging.getLogger(__name__)

Record = TypeVar("Record")


class FoldResult:
    """A folded model, and the report of what was done to it."""

    def __init__(self, report: Report, folded: Folded, export: Callable[[], FoldResult] | None):
        self.report = report
        self._folded, self._export = folded, export

    @property
    def model(self) -> Any:
        """An `onnx.ModelProto` or an `nn.Module`. Any external data is read in on first use."""
        return self._folded.result.native()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it whole or not at all. A PyTorch model goes to .pt2, .safetensors or .onnx."""
        if self._export and Path(path).suffix.lower() == ".onnx":
            return self._export().save(path)
        log.info("Writing %s", path)
        return self._folded.save(Path(path))


def weight_ranges(result: FoldResult) -> list[WeightRange]:
    """For the HTML page. It is no method, because those are promised to users."""
    return result._folded.outcome.weight_ranges()


def pick(kind: type[Record], given: Mapping[str, Any]) -> Record:
    """A record of options, from the keywords of the public functions that bear their names."""
    return kind(**{f.name: given[f.name] for f in fields(kind) if f.name in given})  # type: ignore[arg-type]


def run(model: Any, example_inputs: Any = None, **given: Any) -> FoldResult:
    """`given` holds the keywords of `fold`, or `to_onnx=True` and those of `export`."""
    settings, opened = pick(Settings, given), open_model(model)
    if isinstance(opened, OnnxModel):
        if given.get("to_onnx"):
            raise InputError("this is an ONNX model already: use fold")
        if given.get("keep_class"):
            raise InputError("keep_class is for PyTorch modules, and this is an ONNX model")
        inputs = example_inputs if settings.inputs is None else settings.inputs
        return _finish(opened, given | {"inputs": inputs})
    from bnfold.runtime.torch_runner import implied_example
    from bnfold.torch_model.model import TorchModel

    _require_provider(given, "reference_provider", for_onnx=False)
    _require_provider(given, "provider", for_onnx=given.get("to_onnx", False))
    example = implied_example(opened, settings) if example_inputs is None else example_inputs
    warnings = opened.warnings_for(to_onnx=given.get("to_onnx", False) and not given.get("dtype"))
    return _finish(TorchModel.of(opened.module, example, given.get("dtype")), given, warnings)


def _finish(model: Any, given: dict[str, Any], warnings: Sequence[str] = ()) -> FoldResult:
    with exclusive_if([model]):
        options, folded = pick(Options, given), _fold(model, given)
        check = _check(folded, given)
        if check is not None and check.verdict == "different" and check.inputs and folded.fallback:
            folded = folded.fallback()
            check = _check(folded, given)
    assumed, parts = folded.provenance.assumptions, folded.provenance.parts
    if check is None:
        limits = [
            f"the result was traced for {x}, and not checked beyond"
            for x in (assumed.notable() if assumed else ())
        ]
    else:
        limits = [f"the result holds for {words}" for words in check.holds_for]
    layers = [as_layer(status) for status in folded.statuses]
    unmatched = [f"--keep {p} matches no layer" for p in folded.outcome.unmatched(options.keep)]
    hints = [] if options.equalize else merge_hints(folded.outcome.weight_ranges("merge"))
    report = Report(
        tuple(layer for layer in layers if layer.kind != "arithmetic"),
        tuple(layer for layer in layers if layer.kind == "arithmetic"),
        *folded.sizes,
        check,
        (*warnings, *folded.warnings, *limits, *unmatched, *hints, *idle_option_warnings(given)),
        None if parts is None else tuple(parts),
        folded.exporter,
        tuple(folded.outcome.weight_ranges("equalize")) if options.equalize else (),
    )
    if check is not None and check.verdict == "different":
        raise NotEquivalentError(f"the result is not equivalent: {check.reason}", report)
    if check is not None and not check:
        advice = "To skip the check, pass --no-verify (verify=False)"
        raise UndecidedError(f"the result could not be checked: {check.reason}. {advice}", report)
    export = partial(_finish, model, given | {"to_onnx": True})
    is_onnx = isinstance(folded.result, OnnxModel)
    return FoldResult(
        report,
        replace(folded, original=None, provenance=Provenance(), fallback=None),
        None if is_onnx else export,
    )


def idle_option_warnings(given: dict[str, Any]) -> list[str]:
    is_given = given.get("mean") is not None or given.get("std") is not None
    if not is_given or given.get("inputs") is not None or given.get("raw_input"):
        return []
    return [
        "--mean and --std did nothing: they are for pictures in --inputs, or export's --raw-input"
    ]


def _fold(model: Any, given: dict[str, Any]) -> Folded:
    options, checked = pick(Options, given), given["verify"]
    if isinstance(model, OnnxModel):
        _require_provider(given, "reference_provider", for_onnx=True)
        _require_provider(given, "provider", for_onnx=True)
        freeze, opset = given["freeze_initializers"], given["opset"]
        return folding.fold(model, options, checked=checked, freeze=freeze, raise_to=opset)
    if given.get("to_onnx"):
        require_extra("torch", "onnxscript")
        from bnfold.exporter.stages import Exporting, export

        return export(model, options, pick(Exporting, given))
    from bnfold.torch_model.fold.parts import fold

    return fold(model, options, keep_class=given.get("keep_class", False))


def _require_provider(given: dict[str, Any], keyword: str, *, for_onnx: bool) -> None:
    """Fail before the work starts. The check loads late, to keep a fold without one quick."""
    if not given["verify"] or given[keyword] is None:
        return
    if for_onnx:
        from bnfold.runtime.providers import resolve_provider

        resolve_provider(given[keyword])
    else:
        from bnfold.runtime.torch_runner import device_for

        device_for(given[keyword])


def _check(folded: Folded, given: dict[str, Any]) -> Check | None:
    if not given["verify"]:
        return None
    from bnfold.runtime.pairing import check_models

    return check_models(folded.original, folded.result, pick(Settings, given), folded.provenance)

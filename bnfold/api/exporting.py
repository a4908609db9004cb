"""`bnfold.export`."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold import protos
from bnfold.api.checking import Settings, Shape, onnx_subject, require_equivalent
from bnfold.api.folding import FoldResult
from bnfold.api.reporting import make_options, make_report
from bnfold.api.sources import open_model
from bnfold.atomic import require_writable
from bnfold.engine.outcome import Outcome, Unfoldable
from bnfold.engine.planner import Options
from bnfold.errors import InputError, require_extra
from bnfold.onnx_model import folding, saving
from bnfold.onnx_model.downgrading import downgrade
from bnfold.onnx_model.model import OnnxModel
from bnfold.report import Layer, Report

if TYPE_CHECKING:
    from torch import Tensor

    from bnfold.torch_model.calling import Flat
    from bnfold.torch_model.capture import Capture
    from bnfold.torch_model.program import Program

log = logging.getLogger(__name__)

Dynamic = str | Sequence[int] | Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Exporting:
    fold: bool = True
    opset: int | None = None
    dynamic: Dynamic = "batch"
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


def export(
    module: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    fold: bool = True,
    opset: int | None = None,
    dynamic: Dynamic = "batch",
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    keep: str | Sequence[str] = (),
    adjacent_only: bool = False,
    merge: bool = True,
    verify: bool = True,
    inputs: Any = None,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Write an `nn.Module`, as in eval mode, to a folded ONNX file. The module is not changed.

    Args:
        fold: With False, every BN stays in place.
        opset: The default is torch's.
        dynamic: "batch", "all", "none", the dynamic axes of every input, or those by input name.
        input_names, output_names: The defaults come from `forward` and from what it returns.

    The other arguments and the errors are `bnfold.fold`'s.
    """
    require_writable(Path(path))
    result = export_model(
        module,
        example_inputs,
        Exporting(fold, opset, dynamic, input_names or (), output_names or ()),
        make_options(keep, adjacent_only, merge),
        Settings(inputs, shape, provider, rtol, atol),
        verify=verify,
    )
    result.save(path)
    return result.report


def export_model(
    module: Any, example: Any, how: Exporting, options: Options, settings: Settings, *, verify: bool
) -> FoldResult:
    provider = settings.onnx_provider() if verify else ""
    found = open_model(module)
    if isinstance(found, OnnxModel):
        raise InputError("this is an ONNX model already: use fold")

    require_extra("torch", "torch", "onnxscript")
    from bnfold.api import pytorch

    flat, tensors = pytorch.prepare(found, example, settings)
    inputs = _names(how.input_names, flat.calling.nest.names, "input")
    capture = _capture(flat, tensors, how.dynamic, inputs)
    result = _export(capture, inputs, how, options, settings, provider)
    check = result.report.check
    # ONNX has no guards: code that treats some batch sizes differently needs a fixed batch.
    if check is not None and check.verdict == "different" and check.inputs:
        if how.dynamic == "batch" and not capture.batch_warnings():
            capture = _capture(flat, tensors, "none", inputs)
            result = _export(capture, inputs, how, options, settings, provider)
        elif how.dynamic != "none" and check.inputs[1:]:
            advice = "the model's code may depend on a size: make fewer axes dynamic"
            result.report = replace(
                result.report, check=replace(check, reason=f"{check.reason}; {advice}")
            )
    require_equivalent(result.report)
    return result


def _export(
    capture: Capture,
    inputs: list[str],
    how: Exporting,
    options: Options,
    settings: Settings,
    provider: str,
) -> FoldResult:
    """Without a provider, nothing is checked."""
    from bnfold.api import pytorch
    from bnfold.torch_model import exporting
    from bnfold.torch_model.calling import output_names
    from bnfold.torch_model.names import Names
    from bnfold.torch_model.program import Program
    from bnfold.verification.check import Folds

    program, untraced = Program(capture), capture.untraced_shapes()
    outputs = _names(how.output_names, output_names(capture.returns), "output", taken=inputs)
    model = OnnxModel(exporting.to_onnx(capture, how.opset, inputs, outputs))
    unfolded = model.copy()
    exporting.drop_node_names(unfolded.proto)
    log.info("Folding")
    outcome = folding.fold_in_place(
        model, options if how.fold else Options(("*",)), trust_shapes=True
    )
    model = OnnxModel(exporting.finish(model.complete_proto()))
    if how.opset and how.opset < protos.opset_of(model.proto):
        model = OnnxModel(downgrade(model.proto, how.opset))

    names = Names(capture.flat.model)
    layers = names.by_module(_layers(outcome, program, is_folded=how.fold))
    warnings = names.untrained_warnings()
    warnings += capture.batch_warnings() if how.dynamic == "batch" else []
    warnings += [] if provider else pytorch.other_path_warnings(untraced)
    warnings += [f"forward changes {name}, which ONNX holds constant" for name in program.state]
    report = make_report(outcome, options, layers, (unfolded.size(), model.size()), warnings)
    if provider:
        known = {name for node in model.proto.graph.node for name in node.output}
        checkpoints = [name for name in outcome.checkpoints if name in known]
        reference = pytorch.TorchSubject(capture.flat, capture.example)
        with onnx_subject(unfolded, provider) as stand_in, onnx_subject(model, provider) as result:
            reference.take_names_from(result, by_position=True)
            reference.stand_in = stand_in
            settings = replace(
                settings,
                inputs=reference.feed_from(settings.inputs),
                shape=reference.renamed(settings.shapes),
            )
            is_covered = bool(checkpoints) and not outcome.changed_subgraphs
            risky = [dict(zip(inputs, shapes, strict=True)) for shapes in untraced]
            folds = Folds(checkpoints, is_covered, is_export=True, risky_shapes=risky)
            report = replace(report, check=settings.run(reference, result, folds))
    return FoldResult(report, outcome, model.complete_proto, lambda path: saving.save(model, path))


def _names(
    given: Sequence[str], defaults: Sequence[str], what: str, taken: Sequence[str] = ()
) -> list[str]:
    given = [given] if isinstance(given, str) else list(given)
    if len(given) > len(defaults):
        raise InputError(f"{len(given)} {what} names were given for {len(defaults)} {what}s")
    names = given + [f"{name}_out" if name in taken else name for name in defaults[len(given) :]]
    if len({*names, *taken}) < len(names) + len(taken) or not all(names):
        raise InputError(
            f"inputs and outputs need different names, not {', '.join([*taken, *names])}"
        )
    return names


def _capture(flat: Flat, tensors: list[Tensor], dynamic: Dynamic, names: list[str]) -> Capture:
    from bnfold.torch_model.capture import all_axes, batch_axes, capture, no_axes

    presets = {"batch": (batch_axes, no_axes), "all": (all_axes,), "none": (no_axes,)}
    if isinstance(dynamic, str):
        if dynamic not in presets:
            raise InputError(f"dynamic is batch, all, none or a list of axes, not {dynamic!r}")
        return capture(
            flat.model, flat.calling, tensors, [axes(tensors) for axes in presets[dynamic]]
        )
    wanted = dynamic if isinstance(dynamic, Mapping) else dict.fromkeys(names, dynamic)
    for name, axes in wanted.items():
        if name not in names or not set(axes) <= set(range(tensors[names.index(name)].dim())):
            raise InputError(
                f"no input {name} has the axes {list(axes)}; the inputs are {', '.join(names)}"
            )
    captured = capture(flat.model, flat.calling, tensors, [[wanted.get(n, ()) for n in names]])
    for name, shape in zip(names, captured.shapes, strict=True):
        if fixed := [axis for axis in wanted.get(name, ()) if isinstance(shape[axis], int)]:
            raise InputError(
                f"axis {fixed[0]} of {name} cannot be dynamic: the model, or an example size of "
                f"one, fixes it at {shape[fixed[0]]}"
            )
    return captured


def _layers(outcome: Outcome, program: Program, *, is_folded: bool) -> list[Layer]:
    """torch writes some normalizations as plain arithmetic, so those are read off its own graph."""
    from bnfold.torch_model.reader import read

    view = read(program).view
    norms = [Layer(n.name, n.kind, "kept", n.reason) for n in view.live(Unfoldable)]
    layers = [layer for layer in outcome.layers if layer.kind != "run_time_norm"]
    if not is_folded:
        layers = [replace(layer, reason="folding is off") for layer in layers]
    listed = {layer.name for layer in layers if layer.kind == "batch_norm"}
    return layers + [norm for norm in norms if norm.name not in listed]

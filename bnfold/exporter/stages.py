"""One attempt at an export: trace, clean up, fold, clean up."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from bnfold.arrays import format_shape
from bnfold.engine.ir.reasons import Cause
from bnfold.engine.outcome import LayerStatus, Summary
from bnfold.errors import BadGraph, InputError
from bnfold.exporter.dynamo import export_with_dynamo
from bnfold.exporter.failures import BadFile, FreezesNumber
from bnfold.exporter.fake_quantizers import with_frozen_quantizers, without_observing
from bnfold.exporter.interface import Interface, Unfolded, model_batch_axes
from bnfold.exporter.passes import AFTER_FOLD, BEFORE_FOLD, Exporting
from bnfold.exporter.torchscript import export_with_torchscript
from bnfold.guards.assumptions import Assumption
from bnfold.guards.onnx import with_guards
from bnfold.guards.sizes import InputShapes, ShapeGuards
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.raw import RawInput
from bnfold.onnx_model import protos
from bnfold.onnx_model.folding import Folding, fold_onnx
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.downgrading import PORTABLE_OPSET, downgraded
from bnfold.onnx_model.passes.pruning import prune, used_names
from bnfold.onnx_model.passes.spelling import drop_inner_shapes
from bnfold.options import ExportOptions, FoldOptions
from bnfold.report.messages import Message, Refuse, Warn
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names
from bnfold.torch_model.pairs import with_complex_inputs_as_pairs
from bnfold.torch_model.trace.padding import with_zeroed_padding


@dataclass(frozen=True, kw_only=True)
class Request:
    """What stays the same from one attempt to the next."""

    # The user's own module, and the one to trace.
    original: TorchModel
    model: TorchModel
    interface: Interface
    options: ExportOptions
    folding: FoldOptions
    raw_input: RawInput | None
    warnings: tuple[Message, ...] = ()

    @staticmethod
    def of(
        model: TorchModel, options: ExportOptions, folding: FoldOptions, images: ImageFormat
    ) -> Request:
        original, warnings = without_observing(with_complex_inputs_as_pairs(model))
        model = with_zeroed_padding(with_frozen_quantizers(original))
        raw_input = None
        if options.raw_input:
            raw_input = RawInput.of(options.raw_input, images, to_numpy(model.example[0]))
        return Request(
            original=original,
            model=model,
            interface=Interface.of(model, options),
            options=options,
            folding=folding,
            raw_input=raw_input,
            warnings=tuple(warnings),
        )


@dataclass(frozen=True)
class Attempt:
    exporter: Literal["torch.export", "TorchScript"]
    # Trace Python's bytecode, which keeps `int(x.item())` free, and takes less of Python.
    is_strict: bool = False
    # Run onnxscript's optimizer.
    optimizes: bool = True
    # Accept axes that come out fixed, and without guards also frozen numbers.
    may_freeze: bool = False
    fixes_batch: bool = False
    # Run onnxslim, if the file needs it.
    simplifies: bool = True


@dataclass(frozen=True, kw_only=True)
class Export:
    request: Request
    # The ONNX model before the fold and after it. Conditions on values are its last outputs.
    unfolded: OnnxModel
    folded: OnnxModel
    decisions: list[Assumption]
    shape_guards: ShapeGuards
    summary: Summary
    is_simplified: bool

    @property
    def module(self) -> TorchModel:
        """With the names that its outputs have in the file."""
        interface = self.request.interface
        names = [name if name in interface.outputs else None for name in interface.returned]
        return replace(self.request.original, output_names=names)

    @property
    def example_shapes(self) -> InputShapes:
        return [tuple(tensor.shape) for tensor in self.request.original.example]

    @cached_property
    def guards(self) -> list[Assumption]:
        return self.decisions + self.shape_guards.assumptions()

    @cached_property
    def file(self) -> OnnxModel:
        """What is written."""
        if not self.guards:
            return self.folded
        file, raw = self.folded.copy(), self.request.raw_input
        if self.request.options.guards:
            is_channels_last = bool(raw and raw.is_channels_last)
            with_guards(file.proto, self.guards, is_channels_last=is_channels_last)
        else:
            used = used_names(graph := file.proto.graph)
            protos.remove_named(graph.output, {str(each.output) for each in self.decisions})
            prune(file.proto, used)
        return file


def run_attempt(request: Request, attempt: Attempt) -> Export:
    """Raises NotTraceable where another attempt may do better."""
    model, interface, options = request.model, request.interface, request.options
    is_dynamo = attempt.exporter == "torch.export"
    if is_dynamo:
        traced = export_with_dynamo(
            model,
            interface,
            options,
            is_strict=attempt.is_strict,
            may_fix_sizes=attempt.may_freeze or attempt.is_strict,
        )
    else:
        traced = export_with_torchscript(model, interface, options)
    _require_nothing_frozen(traced, options, attempt)
    decisions = [each for each in traced.assumptions if each.output]
    work = Exporting(
        model=traced.model,
        outputs=[*interface.outputs, *(str(each.output) for each in decisions)],
        options=options,
        raw_input=request.raw_input,
        optimizes=is_dynamo and attempt.optimizes,
        simplifies=attempt.simplifies,
    )
    for run_pass in BEFORE_FOLD:
        run_pass(work)

    unfolded = _runnable_copy(work.model)
    folding = Folding(
        model=work.model,
        options=request.folding if options.fold else FoldOptions(keep=("*",)),
        trusts_declared_shapes=is_dynamo,
        final_opset=options.opset,
    )
    try:
        summary = fold_onnx(folding)
    except BadGraph as error:
        raise BadFile(Refuse.BAD_GRAPH(cause=error)) from error

    for run_pass in AFTER_FOLD:
        run_pass(work)

    unfolded = _comparable(unfolded, work.model)
    return Export(
        request=request,
        unfolded=unfolded,
        folded=work.model,
        decisions=decisions,
        is_simplified=work.is_simplified,
        shape_guards=traced.shape_guards,
        summary=Summary(
            outcome=summary.outcome,
            statuses=_statuses(request, traced, summary.statuses, is_dynamo),
            before=unfolded.size(),
            after=work.model.size(),
            warnings=[*_warnings(request, traced), *summary.warnings, *request.warnings],
            exporter=attempt.exporter,
        ),
    )


def _require_nothing_frozen(traced: Unfolded, options: ExportOptions, attempt: Attempt) -> None:
    if options.guards and (state := _state(traced)):
        raise InputError(Refuse.FROZEN_STATE(names=", ".join(state)))
    for assumed in traced.assumptions:
        if assumed.follows_values and (options.guards or not attempt.may_freeze):
            raise FreezesNumber(Refuse.FROZEN_NUMBER(site=assumed.line))
    if options.dynamic == "batch" and any(each.follows_batch for each in traced.assumptions):
        raise BadFile("the trace holds for the example's batch alone")


def _state(traced: Unfolded) -> list[str]:
    return [str(each) for each in traced.assumptions if each.kind == "state"]


def _runnable_copy(model: OnnxModel) -> OnnxModel:
    """onnxruntime refuses nodes that share a name."""
    copy, seen = model.copy(), set[str]()
    for node in protos.nodes(copy.proto):
        if node.name in seen:
            node.ClearField("name")
        seen.add(node.name)
    return copy


def _comparable(unfolded: OnnxModel, folded: OnnxModel) -> OnnxModel:
    """In one opset, fewer regions of the two differ."""
    drop_inner_shapes(unfolded.proto)
    with suppress(InputError):
        return downgraded(unfolded, max(protos.opset_of(folded.proto), PORTABLE_OPSET))
    return unfolded


def _statuses(
    request: Request, traced: Unfolded, found: list[LayerStatus], is_dynamo: bool
) -> list[LayerStatus]:
    if is_dynamo:
        # The trace has these under their modules' names, however they are written in the file.
        found = [status for status in found if status.kind != "run_time_norm"]
    if not request.options.fold:
        found = [replace(status, reason=Cause("folding_off")) for status in found]
    listed = {status.name for status in found if status.kind == "batch_norm"}
    found = found + [norm for norm in traced.decomposed_norms if norm.name not in listed]
    return Names(request.model.flat.model).by_module(found)


def _warnings(request: Request, traced: Unfolded) -> list[Message]:
    model, dynamic = request.model, request.options.dynamic
    conditions = traced.shape_guards.conditions
    warnings = Names(model.flat.model).untrained_warnings()
    if dynamic == "batch" and conditions.has_fixed_batch and model_batch_axes(model)[0]:
        warnings.append(Warn.FIXED_BATCH(batch=len(model.example[0])))
    if dynamic == "all":
        inputs = zip(request.interface.inputs, conditions.shapes, model.example, strict=True)
        for name, shape, tensor in inputs:
            if _has_unexpected_fixed_axes(shape, tensor):
                sizes = format_shape(["?" if isinstance(size, str) else size for size in shape])
                warnings.append(Warn.FIXED_AXES(name=name, shape=sizes))
    return warnings + [Warn.FROZEN_STATE(name=name) for name in _state(traced)]


def _has_unexpected_fixed_axes(shape: tuple[int | str, ...], example: torch.Tensor) -> bool:
    """Weights fix the channels of an image, which nobody means by "all"."""
    fixed = [axis for axis, size in enumerate(shape) if isinstance(size, int)]
    has_channels = example.is_floating_point() or example.dtype == torch.uint8
    return fixed == [0] or len(fixed) > (1 if has_channels else 0)

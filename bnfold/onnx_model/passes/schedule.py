"""Read an ONNX model, fold its views, and apply the edits."""

import logging
from functools import partial

from bnfold.engine.ir.graph import Capabilities
from bnfold.engine.outcome import Outcome
from bnfold.engine.passes.schedule import Options, fold_graph
from bnfold.folded import Folded
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.functions import Functions
from bnfold.onnx_model.fold.reader import read
from bnfold.onnx_model.fold.writer import write
from bnfold.onnx_model.io.saving import save
from bnfold.onnx_model.io.validation import validate
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.lookups import store_lookups
from bnfold.onnx_model.passes.pruning import remove_named
from bnfold.onnx_model.passes.upgrading import raise_opset
from bnfold.report.records import some

log = logging.getLogger(__name__)

_HARD_SWISH_OPSET = 14


def fold(
    model: OnnxModel,
    options: Options,
    *,
    checked: bool,
    freeze: bool = False,
    fresh: bool = False,
    raise_to: int | None = None,
    will_be_lowered_to: int | None = None,
) -> Folded:
    """`model` becomes the result. What a `fresh` export declares of its shapes can be trusted."""
    log.info("Folding")
    before, original = model.size(as_read=True), model.copy() if checked else None
    if original:
        original.content = model.content
    warnings, model.warnings, model.content = model.warnings, [], None
    with model.named():
        if freeze and model.proto.ir_version >= 4:
            graph = model.proto.graph
            remove_named(graph.input, {tensor.name for tensor in graph.initializer})
        if raise_to is not None:
            warnings = warnings + raise_opset(model, raise_to)
        unfolded, model.proto = model.proto, Functions(model.proto).inlined()
        if model.proto is not unfolded:
            validate(model.proto)
        scopes = read(model, trust_declared_shapes=fresh)
        opset = will_be_lowered_to or protos.opset_of(model.proto)
        for scope in scopes:
            scope.view.capabilities = Capabilities(has_hard_swish=opset >= _HARD_SWISH_OPSET)
        edited = [(scope, fold_graph(scope.view, options)) for scope in scopes]
        if any(edits for _, edits in edited):
            write(model, edited)
            if not (options.fold_all or options.adjacent_only):
                store_lookups(model, options.keep)
        else:
            model.proto = unfolded
    outcome = Outcome([scope.view for scope in scopes])
    if names := outcome.hard_swishes_left:
        warnings.append(
            f"opset {opset} has no HardSwish, so it stays written out at {some(names)}; "
            f"with --opset {_HARD_SWISH_OPSET} it is one operator, which is faster in "
            "onnxruntime and ncnn"
        )
    sizes = before, model.size()
    return Folded(original, model, partial(save, model), outcome, outcome.statuses, sizes, warnings)

"""Read an ONNX model, fold its views, and apply the edits."""

import logging
from functools import partial

from bnfold.engine.outcome import Outcome
from bnfold.engine.planner import Options, fold_graph
from bnfold.folded import Folded
from bnfold.onnx_model.functions import Functions
from bnfold.onnx_model.lookups import store_lookups
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.pruning import remove_named
from bnfold.onnx_model.reader import read
from bnfold.onnx_model.saving import save
from bnfold.onnx_model.validation import validate
from bnfold.onnx_model.writer import write

log = logging.getLogger(__name__)


def fold(
    model: OnnxModel, options: Options, *, checked: bool, freeze: bool = False, fresh: bool = False
) -> Folded:
    """`model` becomes the result. What a `fresh` export declares of its shapes can be trusted."""
    log.info("Folding")
    before, original = model.size(as_read=True), model.copy() if checked else None
    if original:
        original.content = model.content
    as_read, model.content = model.proto, None
    with model.named():
        if freeze and as_read.ir_version >= 4:
            remove_named(as_read.graph.input, {tensor.name for tensor in as_read.graph.initializer})
        model.proto = Functions(as_read).inlined()
        if model.proto is not as_read:
            validate(model.proto)
        scopes = read(model, trust_declared_shapes=fresh)
        edited = [(scope, fold_graph(scope.view, options)) for scope in scopes]
        if any(edits for _, edits in edited):
            write(model, edited)
            if not (options.fold_all or options.adjacent_only):
                store_lookups(model, options.keep)
        else:
            model.proto = as_read
    outcome = Outcome([scope.view for scope in scopes])
    sizes = before, model.size()
    return Folded(original, model, partial(save, model), outcome, outcome.fates, sizes)

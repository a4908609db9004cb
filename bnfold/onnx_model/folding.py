"""Read an ONNX model, fold its views, and write them back."""

from __future__ import annotations

from onnx import ModelProto

from bnfold.engine.outcome import Outcome
from bnfold.engine.planner import Options, fold_graph
from bnfold.onnx_model.functions import Functions
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.pruning import remove_named
from bnfold.onnx_model.reader import read
from bnfold.onnx_model.validation import validate
from bnfold.onnx_model.writer import write


def fold_in_place(model: OnnxModel, options: Options, *, trust_shapes: bool = False) -> Outcome:
    original, model.content = model.proto, None
    model.proto = Functions(original).inlined()
    if model.proto is not original:
        validate(model.proto)
    scopes = read(model, trust_declared_shapes=trust_shapes)
    for scope in scopes:
        fold_graph(scope.view, options)
    outcome = Outcome([scope.view for scope in scopes])
    if outcome.is_changed:
        write(model, scopes)
    else:
        model.proto = original
    return outcome


def freeze_initializers(model: ModelProto) -> None:
    if model.ir_version >= 4:
        remove_named(model.graph.input, {tensor.name for tensor in model.graph.initializer})

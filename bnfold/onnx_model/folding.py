"""The passes that fold an ONNX model, in their order."""

import logging
from dataclasses import dataclass, field

from onnx import ModelProto

from bnfold.engine.ir.graph import Capabilities
from bnfold.engine.outcome import Outcome, Summary
from bnfold.engine.passes.schedule import fold_graph
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.functions import Functions
from bnfold.onnx_model.deploy.simplifying import simplified
from bnfold.onnx_model.fold.reader import read
from bnfold.onnx_model.fold.writer import write
from bnfold.onnx_model.io.validation import validate
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes import lookups, upgrading
from bnfold.onnx_model.passes.downgrading import downgraded, lower_ir_version
from bnfold.options import FoldOptions, OnnxOptions
from bnfold.report.messages import Message, Warn, some

log = logging.getLogger(__name__)

_HARD_SWISH_OPSET = 14


@dataclass(kw_only=True)
class Folding:
    """What the passes work on. Each changes or replaces `model`, and keeps what it computes."""

    model: OnnxModel
    options: FoldOptions
    onnx_options: OnnxOptions = field(default_factory=OnnxOptions)
    # What a fresh export declares of its shapes is right. In a file, it is often stale.
    trusts_declared_shapes: bool = False
    # The opset that the model is lowered to afterwards, if it is.
    final_opset: int | None = None
    simplifies: bool = False

    warnings: list[Message] = field(default_factory=list)
    outcome: Outcome = field(default_factory=lambda: Outcome([]))
    has_folded: bool = False
    before_inlining: ModelProto | None = None


def freeze_initializers(work: Folding) -> None:
    """Initializers that an input could override become constants."""
    graph = work.model.proto.graph
    if work.onnx_options.freeze_initializers and work.model.proto.ir_version >= 4:
        protos.remove_named(graph.input, {tensor.name for tensor in graph.initializer})


def raise_opset(work: Folding) -> None:
    if (opset := work.onnx_options.opset) is not None:
        work.final_opset = opset
        upgrading.raise_opset(work.model, opset)


def simplify(work: Folding) -> None:
    """Before the fold it opens the way, and afterwards it takes what the fold has left."""
    if work.simplifies:
        work.model = simplified(work.model)


def lower_opset(work: Folding) -> None:
    opset = work.onnx_options.opset
    if opset is not None and opset < protos.opset_of(work.model.proto):
        work.model = downgraded(work.model, opset)
    elif opset is not None:
        lower_ir_version(work.model.proto)


def inline_functions(work: Folding) -> None:
    """Each call of a function that holds a layer gets weights of its own."""
    inlined = Functions(work.model.proto).inlined()
    if inlined is not work.model.proto:
        validate(inlined)
        work.before_inlining, work.model.proto = work.model.proto, inlined


def fold_layers(work: Folding) -> None:
    """The engine's passes, on every graph of the model."""
    scopes = read(work.model, trust_declared_shapes=work.trusts_declared_shapes)
    opset = work.final_opset or protos.opset_of(work.model.proto)
    for scope in scopes:
        scope.view.capabilities = Capabilities(has_hard_swish=opset >= _HARD_SWISH_OPSET)
    edited = [(scope, fold_graph(scope.view, work.options)) for scope in scopes]
    work.outcome = Outcome([scope.view for scope in scopes])
    work.has_folded = any(edits for _, edits in edited)
    if work.has_folded:
        write(work.model, edited)
    if names := work.outcome.hard_swishes_left:
        work.warnings.append(Warn.NO_HARD_SWISH(opset=opset, nodes=some(names)))


def restore_functions(work: Folding) -> None:
    """Where nothing folds, nothing is inlined either."""
    if work.before_inlining and not work.has_folded:
        work.model.proto = work.before_inlining


def store_lookups(work: Folding) -> None:
    """Constant lookups are stored as their results, for the sake of a later quantization."""
    if work.has_folded and not (work.options.fold_all or work.options.adjacent_only):
        lookups.store_lookups(work.model, work.options.keep)


PASSES = (
    freeze_initializers,
    raise_opset,
    simplify,
    inline_functions,
    fold_layers,
    restore_functions,
    store_lookups,
    simplify,
    lower_opset,
)


def fold_onnx(work: Folding) -> Summary:
    """`work.model` becomes the result."""
    log.info("Folding")
    model = work.model
    before = model.size(as_read=True)
    work.warnings += model.warnings
    model.warnings, model.content = [], None
    with model.named():
        for run_pass in PASSES:
            run_pass(work)
    return Summary(
        outcome=work.outcome,
        statuses=work.outcome.statuses,
        before=before,
        after=work.model.size(),
        warnings=work.warnings,
    )

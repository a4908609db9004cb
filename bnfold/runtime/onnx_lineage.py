"""What each output of an ONNX model has been through, read off its graph."""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto, TensorProto

from bnfold.arrays import coarsest
from bnfold.errors import POISON_NAME
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.use_def import UseDef
from bnfold.runtime.float32 import FLOAT_NAMES
from bnfold.runtime.runner import Effect, Lineage, Logits

_LISTED: dict[Effect, str] = {
    "size": "Shape Size",
    "choose": "TopK NonMaxSuppression NonZero Unique",
    "jump": "ArgMax ArgMin Hardmax Round Floor Ceil Sign Mod ThresholdedRelu Shrink "
    "Equal Greater GreaterOrEqual Less LessOrEqual",
    "quantize": "QuantizeLinear DynamicQuantizeLinear",
    "clip": "Relu LeakyRelu PRelu Clip Sigmoid HardSigmoid HardSwish Tanh Erf Gelu Elu Selu Celu "
    "Softplus Softsign Mish Abs Max Min Where",
    "normalize": "Softmax LogSoftmax InstanceNormalization GroupNormalization LayerNormalization "
    "RMSNormalization LpNormalization MeanVarianceNormalization",
}
_EFFECTS = {op: effect for effect, ops in _LISTED.items() for op in ops.split()}
_SATURATING = ("Sigmoid", "Tanh", "Softmax")
_KEEP_ORDER = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast")


def effect_of(node: NodeProto) -> Effect | None:
    op = protos.op_of(node)
    if op == "MaxPool" and len(node.output) > 1:
        return "jump"
    if op == "Cast" and protos.attributes(node).get("to") not in FLOAT_NAMES:
        return "jump"
    return _EFFECTS.get(op)


def output_lineages(model: ModelProto) -> dict[str, Lineage]:
    graph = model.graph
    known = {value.name: _of_type(value.type.tensor_type.elem_type) for value in graph.input}
    known |= {t.name: _of_type(t.data_type, is_constant=True) for t in graph.initializer}
    for node in graph.node:
        # Where all guards hold, their conditions leave no mark on the outputs.
        sources = () if node.name == POISON_NAME else protos.reads(node)
        operands = Lineage.merged(known[name] for name in sources if name in known)
        known |= dict.fromkeys(node.output, _after(node, operands, model))
    return {
        value.name: Lineage.merged(
            [
                known.get(value.name, Lineage()),
                _of_type(value.type.tensor_type.elem_type, is_constant=True),
            ]
        )
        for value in graph.output
    }


def output_logits(model: ModelProto) -> Iterator[tuple[str, Logits]]:
    producers = UseDef(model.graph).producers
    for output in model.graph.output:
        node = producers.get(output.name)
        while node and protos.op_of(node) in _KEEP_ORDER:
            node = producers.get(node.input[0])
        if node and protos.op_of(node) in _SATURATING and node.input[0] in producers:
            axis = protos.attributes(node).get("axis", 1 if protos.opset_of(model) < 13 else -1)
            yield output.name, Logits(node.input[0], node.op_type, axis)


def _of_type(elem_type: int, is_constant: bool = False) -> Lineage:
    return Lineage(FLOAT_NAMES.get(elem_type), is_constant=is_constant)


def _after(node: NodeProto, operands: Lineage, model: ModelProto) -> Lineage:
    if effect_of(node) == "size":
        return Lineage(is_constant=True)
    # A body or a function counts as a whole.
    inner = [node, *(n for graph in protos.nested_graphs([node]) for n in graph.node)]
    if node.domain not in protos.STANDARD_DOMAINS:
        inner += [n for function in model.functions for n in function.node]
    types = [FLOAT_NAMES.get(elem_type) for n in inner for elem_type in _types_made_by(n)]
    # A weight that is only stored in another type is exact in this one.
    if not (operands.is_constant and node.op_type in ("Cast", "CastLike")):
        types.append(operands.precision)
    effects = set(operands.effects)
    if not operands.is_constant:
        effects.update(effect for n in inner if (effect := effect_of(n)))
    return Lineage(coarsest(types), frozenset(effects), operands.is_constant)


def _types_made_by(node: NodeProto) -> Iterator[int]:
    for item in node.attribute:
        if item.name in ("to", "dtype"):
            yield item.i
        elif item.name == "value" and item.t.data_type != TensorProto.UNDEFINED:
            yield item.t.data_type

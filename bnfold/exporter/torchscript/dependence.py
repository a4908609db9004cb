"""What a tensor of an exported graph depends on: nothing, free sizes, or the inputs' values."""

from __future__ import annotations

from enum import IntEnum

from onnx import ModelProto, NodeProto

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis import shapes
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.use_def import UseDef
from bnfold.onnx_model.model import OnnxModel

# The operators whose result has a shape that follows from values: from those of this operand on.
_SHAPED_FROM = {
    "Compress": 1, "ConstantOfShape": 0, "Expand": 1, "If": 0, "Loop": 0, "NonMaxSuppression": 0,
    "NonZero": 0, "OneHot": 1, "Pad": 1, "Range": 0, "Reshape": 1, "Resize": 1, "SequenceAt": 1,
    "Slice": 1, "Split": 1, "SplitToSequence": 1, "Tile": 1, "TopK": 1, "Unique": 0, "Upsample": 1,
}  # fmt: skip


class Dependence(IntEnum):
    NOTHING = 0
    SIZES = 1
    # A size that follows from values, as the number of boxes does.
    COUNTS = 2
    VALUES = 3


def dependences(proto: ModelProto) -> dict[str, Dependence]:
    """For the values of each tensor of the main graph."""
    model = OnnxModel(proto)
    constants = Constants(model, proto.graph)
    types = shapes.types_in(shapes.infer(model, constants))
    producers = UseDef(proto.graph).producers

    def is_fixed(name: str, axis: int | None = None) -> bool:
        shape = types.get(name, shapes.TensorType()).shape
        if shape is None:
            return False
        return all(isinstance(size, int) for size in (shape if axis is None else [shape[axis]]))

    def reads_a_fixed_size(node: NodeProto) -> bool:
        source = producers.get(node.input[0]) if node.op_type == "Gather" else None
        if source is None or source.op_type != "Shape" or source.attribute:
            return False
        axes = constants[node.input[1]].flat if node.input[1] in constants else [None]
        return all(is_fixed(source.input[0], axis) for axis in axes)

    inputs = [value.name for value in proto.graph.input if value.name not in constants]
    of_values = dict.fromkeys(inputs, Dependence.VALUES)
    of_shape = {name: Dependence.SIZES for name in inputs if not is_fixed(name)}

    def most(known: dict[str, Dependence], names: list[str]) -> Dependence:
        return max((known.get(name, Dependence.NOTHING) for name in names), default=Dependence(0))

    for node in proto.graph.node:
        operands = list(protos.reads(node))
        shaping = operands[_SHAPED_FROM.get(node.op_type, len(operands)) :]
        shape = max(most(of_shape, operands), most(of_values, shaping))
        if node.op_type in ("Shape", "Size"):
            values, shape = min(shape, Dependence.COUNTS), Dependence.NOTHING
        elif reads_a_fixed_size(node):
            values = Dependence.NOTHING
        else:
            values = most(of_values, operands)
        for name in node.output:
            of_values[name] = values
            of_shape[name] = Dependence.NOTHING if is_fixed(name) else shape
    return of_values

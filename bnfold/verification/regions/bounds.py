"""The values that an ONNX tensor can have. Another tool may rightly rely on those."""

import math

from bnfold.onnx_model import protos
from bnfold.verification.regions.graph import GraphAdapter, Node

Bounds = tuple[float, float]

_ANY = -math.inf, math.inf
_LISTED = {
    (0.0, math.inf): "Abs Exp Softplus Sqrt ReduceL1 ReduceL2 ReduceSumSquare",
    (0.0, 1.0): "Sigmoid HardSigmoid Softmax Hardmax",
    (-1.0, 1.0): "Tanh Sin Cos Erf Sign Softsign",
}
_BY_OPERATOR = {op: bounds for bounds, ops in _LISTED.items() for op in ops.split()}
# Their results lie among the values of their first operand.
_SELECTING = {
    "Cast", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GlobalAveragePool",
    "GlobalMaxPool", "Identity", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "Reshape",
    "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
    "Upsample",
}  # fmt: skip


def infer_bounds(graph: GraphAdapter) -> dict[str, Bounds]:
    known: dict[str, Bounds] = {}

    def bounds_of(name: str) -> Bounds:
        value = graph.scalar(name)
        return known.get(name, _ANY) if value is None else (value, value)

    for node in graph.nodes:
        if graph.variables_read_by(node) and node.inputs:
            known[node.outputs[0]] = _of_result(node, [bounds_of(name) for name in node.inputs])
    return known


def _of_result(node: Node, operands: list[Bounds]) -> Bounds:
    lows, highs = zip(*operands, strict=True)
    if node.op in _SELECTING:
        return operands[0]
    if node.op == "AveragePool":
        return min(lows[0], 0), max(highs[0], 0)
    if node.op == "Relu":
        return max(lows[0], 0), max(highs[0], 0)
    if node.op == "Concat":
        return min(lows), max(highs)
    if node.op == "Add":
        return sum(lows), sum(highs)
    if node.op == "Max":
        return max(lows), max(highs)
    if node.op == "Min":
        return min(lows), min(highs)
    if node.op == "Mul" and min(lows) >= 0:
        return math.prod(lows), math.prod(highs) if all(highs) else 0
    if node.op == "Clip":
        # The limits are attributes before opset 11, and operands from then on.
        settings = protos.attributes(node.source)
        floor = settings.get("min", lows[1] if len(lows) > 1 else -math.inf)
        ceiling = settings.get("max", highs[2] if len(highs) > 2 else math.inf)
        return min(max(lows[0], floor), ceiling), min(max(highs[0], floor), ceiling)
    return _BY_OPERATOR.get(node.op, _ANY)

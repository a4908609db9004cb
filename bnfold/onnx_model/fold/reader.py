"""Build the engine's view of every graph in an ONNX model."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from onnx import GraphProto

from bnfold.engine.ir.change import Component, varying_axes
from bnfold.engine.ir.graph import Node, NoRule, remove
from bnfold.engine.ir.reasons import Cause, Obstacle
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.linear import Absorbed, Linear
from bnfold.engine.ops.operators import PLAIN, run_time_norm
from bnfold.errors import BadGraph, InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis import shapes
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.fusions import Fusions
from bnfold.onnx_model.fold import read_layers as layers
from bnfold.onnx_model.fold import read_pass_through
from bnfold.onnx_model.fold.context import WITHOUT_BIAS, Op, Scope
from bnfold.onnx_model.model import OnnxModel

_TABLE: dict[str, Callable[[Op], Node]] = {
    "BatchNormalization": layers.batch_norm,
    "Add Sub Mul Div Sum": layers.arithmetic,
    "Conv ConvTranspose DeformConv": layers.convolution,
    "Gemm": layers.gemm,
    "MatMul": layers.matmul,
    "Einsum": layers.einsum,
    "LSTM GRU RNN": layers.recurrent,
    "GroupNormalization InstanceNormalization LayerNormalization": layers.run_time_norm,
    "RMSNormalization MeanVarianceNormalization": layers.run_time_norm,
    "Identity": PLAIN["copy"],
    "Cast": read_pass_through.cast,
    "Gather": read_pass_through.gather,
    "GatherND": read_pass_through.gather_rows,
    "ScatterND ScatterElements": read_pass_through.scatter,
    "Dropout": read_pass_through.dropout,
    "Relu": PLAIN["relu"],
    "LeakyRelu": PLAIN["leaky"],
    "PRelu": PLAIN["rectifier"],
    "Elu Gelu HardSwish Mish Sigmoid Softplus Tanh": PLAIN["activation"],
    "Clip": read_pass_through.clip,
    "Min Max": read_pass_through.half_clamp,
    "HardSigmoid": read_pass_through.hard_sigmoid,
    "AveragePool MaxPool GlobalAveragePool GlobalMaxPool": read_pass_through.pool,
    "ReduceMean ReduceMax ReduceMin ReduceSum": read_pass_through.reduce,
    "Resize Upsample": read_pass_through.resize,
    "Pad": read_pass_through.pad,
    "Transpose": read_pass_through.transpose,
    "Reshape Flatten Squeeze Unsqueeze": PLAIN["reshape"],
    "DepthToSpace SpaceToDepth": read_pass_through.pixel_shuffle,
    "Neg": PLAIN["negation"],
    "Concat": read_pass_through.concat,
    "Split": read_pass_through.split,
    "Slice": read_pass_through.slice_,
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear": PLAIN["quantizer"],
    "Shape Size": PLAIN["observer"],
}
RULES = {op: rule for ops, rule in _TABLE.items() for op in ops.split()}


# Parameters that are not finite get an error or a reason, and need no warning from numpy too.
@np.errstate(all="ignore")
def read(model: OnnxModel, *, trust_declared_shapes: bool = False) -> list[Scope]:
    """One scope for the main graph, then one for each graph inside it."""
    constants = Constants(model, model.proto.graph)
    inferred = shapes.infer(model, constants, trust_declared=trust_declared_shapes)
    scopes = list(_read_graph(model, model.proto.graph, inferred, constants, {}))
    usual = cache(lambda: shapes.usual_shapes(model, constants))
    scopes[0].view.usual_shape = lambda name: usual().get(name, shapes.TensorType()).shape
    return scopes


def _read_graph(
    model: OnnxModel,
    graph: GraphProto,
    inferred: GraphProto,
    constants: Constants,
    outer_types: dict[str, shapes.TensorType],
) -> Iterator[Scope]:
    types = outer_types | shapes.types_in(inferred)
    scope = Scope(graph, constants, types, protos.opset_of(model.proto))
    yield scope
    fusions = Fusions(scope.use_def, constants)
    for index, proto in enumerate(graph.node):
        if proto.output and proto.output[0] in constants:
            continue
        op = Op(proto, scope)
        node = _read_node(op, fusions)
        node.sources = [index]
        scope.view.add(node)
        _block_other_tensors(op, node)
        for body, typed in zip(
            protos.bodies(proto), protos.bodies(inferred.node[index]), strict=True
        ):
            yield from _read_graph(model, body, typed, Constants(model, body, constants), types)
        for name in protos.captured(proto):
            scope.value(name).fixed = node.obstacle(Cause("captured", name))
    for value in scope.view.values.values():
        if not value.producer:
            value.fixed = Obstacle(Cause("graph_end", "input", value.name))
    for output in graph.output:
        scope.value(output.name).fixed = Obstacle(Cause("graph_end", "output", output.name))
    _attach_biases(scope)


def _read_node(op: Op, fusions: Fusions) -> Node:
    first_output = next(iter(op.proto.output), "")
    pattern = fusions.protected.get(first_output)
    cause = Cause("fused", pattern) if pattern else None
    if first_output in fusions.layer_norms:
        return run_time_norm(op.name, "LayerNorm", op.outputs)
    is_gamma = first_output in fusions.gammas
    rule = layers.decomposed_gamma if is_gamma else RULES.get(protos.op_of(op.proto))
    if rule and not cause:
        try:
            return rule(op)
        except NoRule as refusal:
            cause = refusal.cause
        except (LookupError, TypeError, ValueError) as error:
            # The rules take a node to be valid. Unless onnx says that it is not, the fault is ours.
            if not isinstance(error, InputError) and (flaw := _flaw(op)):
                raise BadGraph(f"{op.name} is a malformed {op.proto.op_type}: {flaw}") from error
            raise
    return Node(op.name, op.proto.op_type, [], op.outputs, locked=cause)


def _flaw(op: Op) -> str | None:
    return shapes.node_flaw(op.proto, op.scope.opset, op.scope.types, op.scope.constants)


def _block_other_tensors(op: Op, node: Node) -> None:
    """Whatever a rule does not carry, such as a slope, a shape or a mask, must not change."""
    scope = op.scope
    operands = node.uncarried(list(filter(None, map(scope.variable, op.proto.input))))
    results = [value for value in op.outputs if value not in node.outputs]
    if operands or results:
        scope.view.add(
            Node(node.name, node.op, operands, results, locked=node.locked, part_of=node)
        )


def _attach_biases(scope: Scope) -> None:
    """The Add after a layer that has no place for a bias is that layer's bias."""
    for add in scope.view.remaining(Affine):
        (product,) = add.inputs
        layer = product.producer
        if not isinstance(layer, Linear) or layer.op not in WITHOUT_BIAS or add.op != "Add":
            continue
        if len(layer.sources) > 1 or product.fixed or product.users != [add]:
            continue
        if varying_axes(add.state.shift) <= {layer.axis} and not add.state.has(Component.SCALE):
            remove(add)
            layer.state = Absorbed(add.state.shift.reshape(-1))
            layer.outputs, layer.bias_costs_a_node = add.outputs, False
            layer.outputs[0].producer = layer
            layer.sources, add.sources, add.origins = layer.sources + add.sources, [], []

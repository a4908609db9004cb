"""Which operands and results of a node change their type when it goes to float16."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto, TensorProto, defs

from bnfold.onnx_model import protos

# Their scales would be rounded, and with those every value.
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True)
class Signature:
    """Positions. A Cast takes its operand in whichever type that has."""

    inputs: frozenset[int]
    outputs: frozenset[int]


def float16_signature(node: NodeProto, opset: int, types: Mapping[str, int]) -> Signature | None:
    """None if the standard has no float16 form of it."""
    op = protos.op_of(node)
    if not defs.has(op, opset) or protos.bodies(node) or op in _QUANTIZERS:
        return None
    if not all(types.get(name) for name in (*node.input, *node.output) if name):
        return None
    if op in ("Cast", "ConstantOfShape"):
        is_float = types[node.output[0]] == TensorProto.FLOAT
        return Signature(frozenset(), frozenset([0] if is_float else []))
    schema = defs.get_schema(op, opset)
    allowed = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs
    }
    inputs = _float_parameters(node.input, schema.inputs, types)
    outputs = _float_parameters(node.output, schema.outputs, types)
    # One that no operand binds is set by an attribute, as the type of a random draw is.
    bound = allowed & set(inputs.values())
    if not bound or not bound.issuperset(outputs.values()):
        return None
    return Signature(frozenset(i for i in inputs if inputs[i] in bound), frozenset(outputs))


def _float_parameters(
    names: Sequence[str], formals: Sequence[Any], types: Mapping[str, int]
) -> dict[int, str]:
    """The type parameter at each position that holds float32. The last formal may repeat."""
    return {
        index: formals[min(index, len(formals) - 1)].type_str
        for index, name in enumerate(names)
        if name and types[name] == TensorProto.FLOAT
    }

"""Go between an `OnnxModel` and onnxscript's IR, with the weights as arrays that both share.

Inside protobuf's messages, every weight would be copied on each way, and again to serialize it.
"""

from collections.abc import Callable

from onnx import TensorProto
from onnxscript import ir

from bnfold.arrays import Array
from bnfold.onnx_model.model import OnnxModel

# An array of these has the bytes that the file will have.
_TYPES = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16


def from_ir(model: ir.Model) -> OnnxModel:
    """`model` loses its weights, and is of no use afterwards."""
    pending: dict[str, Callable[[], Array]] = {}
    for value in model.graph.initializers.values():
        tensor = value.const_value
        # As in a fold, vectors stay inside, where shape inference reads scales and the like.
        if tensor is not None and tensor.dtype in _TYPES and len(tensor.shape) > 1:
            header = TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
            pending[header.name] = _unchanging(tensor.numpy()).view
            value.const_value = ir.serde.TensorProtoTensor(header)
    return OnnxModel(ir.to_proto(model), pending=pending)


def to_ir(model: OnnxModel) -> ir.Model:
    converted = ir.from_proto(model.proto)
    for tensor in filter(model.is_elsewhere, model.proto.graph.initializer):
        values = ir.Tensor(model.array(tensor), name=tensor.name)
        converted.graph.initializers[tensor.name].const_value = values
    return converted


def _unchanging(values: Array) -> Array:
    """torch hands over the module's own parameters, which a later run of it may change.

    An array that is read-only has been through here, or comes from a message's bytes.
    """
    if values.flags.writeable or not values.flags.c_contiguous:
        values = values.copy()
        values.flags.writeable = False
    return values

"""Float32 copies of models in the types that onnxruntime cannot run."""

from collections.abc import Collection, Iterator

from google.protobuf.message import EncodeError
from onnx import AttributeProto, ModelProto, TensorProto

from bnfold.errors import CannotRun
from bnfold.onnx_model import protos
from bnfold.onnx_model.model import OnnxModel

FLOAT_NAMES: dict[int, str] = {
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.FLOAT16: "float16",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
}


def float_types(model: ModelProto) -> set[str]:
    """The types it computes in. A weight that is only stored in another one does not count."""
    used = {v.type.tensor_type.elem_type for v in (*model.graph.input, *model.graph.output)}
    used |= {item.i for item in _type_attributes(model)}
    widened = {node.input[0] for node in protos.nodes(model) if node.op_type == "Cast"}
    used |= {t.data_type for t in model.graph.initializer if t.name not in widened}
    return {FLOAT_NAMES[elem_type] for elem_type in used if elem_type in FLOAT_NAMES}


def in_float32(source: OnnxModel, types: Collection[int]) -> OnnxModel:
    """A copy that has float32 wherever the model has one of these types."""
    copy = source.copy()
    for tensor in protos.tensors(copy.proto):
        if tensor.data_type in types:
            copy.retype(tensor, source, TensorProto.FLOAT, tensor.name)
    for value in protos.declared_values(copy.proto):
        if value.type.tensor_type.elem_type in types:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for item in _type_attributes(copy.proto):
        if item.i in types:
            item.i = TensorProto.FLOAT
    return copy


def float32_copy(model: OnnxModel) -> bytes:
    copy = in_float32(model, FLOAT_NAMES.keys() - {TensorProto.FLOAT})
    try:
        return copy.native().SerializeToString()
    except EncodeError as error:
        raise CannotRun("its type needs a float32 copy, which would be over 2 GB") from error


def _type_attributes(model: ModelProto) -> Iterator[AttributeProto]:
    for node in protos.nodes(model):
        yield from (item for item in node.attribute if item.name in ("to", "dtype"))

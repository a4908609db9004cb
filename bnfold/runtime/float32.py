"""Float32 copies of models in the types that onnxruntime cannot run."""

from collections.abc import Iterator

import numpy as np
from google.protobuf.message import EncodeError
from onnx import AttributeProto, ModelProto, TensorProto, numpy_helper

from bnfold.errors import CannotRun
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis import shapes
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


def has_sound_types(model: OnnxModel) -> bool:
    return shapes.type_conflict(model) is None


def float32_copy(model: OnnxModel) -> bytes:
    copy = model.copy().native()
    for tensor in protos.tensors(copy):
        if tensor.data_type in FLOAT_NAMES:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for graph in protos.graphs(copy.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in FLOAT_NAMES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    for item in _type_attributes(copy):
        if item.i in FLOAT_NAMES:
            item.i = TensorProto.FLOAT
    try:
        return copy.SerializeToString()
    except EncodeError as error:
        raise CannotRun("its type needs a float32 copy, which would be over 2 GB") from error


def _type_attributes(model: ModelProto) -> Iterator[AttributeProto]:
    for node in protos.nodes(model):
        yield from (item for item in node.attribute if item.name in ("to", "dtype"))

"""Convert an exported model to an older opset than torch writes."""

from onnx import (
    AttributeProto,
    ModelProto,
    NodeProto,
    defs,
    helper,
    numpy_helper,
)

from bnfold.errors import InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.passes.upgrading import converted
from bnfold.report.messages import Refuse


def downgrade(model: ModelProto, opset: int) -> ModelProto:
    current = protos.opset_of(model)
    # onnx 1.19's converter finds no axes in raw data.
    for tensor in protos.tensors(model):
        if tensor.data_type == tensor.INT64 and len(tensor.dims) == 1 and tensor.raw_data:
            tensor.int64_data[:] = numpy_helper.to_array(tensor).tolist()
            tensor.ClearField("raw_data")
    for node in protos.nodes(model):
        if node.domain in protos.STANDARD_DOMAINS:
            _drop_newer_defaults(node, current, opset)
    lowered = converted(model, opset)
    for node in protos.nodes(lowered):
        known = defs.get_schema(node.op_type, opset).attributes
        if unknown := [item.name for item in node.attribute if item.name not in known]:
            cause = f"its {node.op_type} has no {unknown[0]}"
            raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=cause))
    # Runtimes that need an old opset refuse a new IR version too. Before 4, weights are inputs.
    lowered.ir_version = max(helper.find_min_ir_version_for(lowered.opset_import, True), 4)
    return lowered


def _drop_newer_defaults(node: NodeProto, current: int, opset: int) -> None:
    """torch spells out every attribute, and the converter stumbles over those that are new."""
    if not defs.has(node.op_type, opset):
        raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=f"it has no {node.op_type}"))
    old, new = (defs.get_schema(node.op_type, version).attributes for version in (opset, current))
    for index, item in reversed(list(enumerate(node.attribute))):
        # allowzero only matters for empty tensors, and torch sets it on every Reshape.
        is_idle = item.name == "allowzero" or _equal(item, new[item.name].default_value)
        if item.name not in old and is_idle:
            del node.attribute[index]


def _equal(item: AttributeProto, default: AttributeProto) -> bool:
    value = helper.get_attribute_value
    return item.type == default.type and value(item) == value(default)

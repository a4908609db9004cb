"""Fix the sizes of a model's inputs, or free its batch. Both work in place."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorShapeProto

from bnfold.arrays import Shapes
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.names import FreshNames, ends
from bnfold.onnx_model.analysis.shapes import TensorType, inferred_types
from bnfold.onnx_model.building import Builder, replace_nodes, store
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names
from bnfold.onnx_model.passes.spelling import drop_inner_shapes

_BATCH = "batch"


def fix_inputs(model: OnnxModel, shapes: Shapes) -> None:
    for value in (value for value in model.edit().input if value.name in shapes):
        dims = [TensorShapeProto.Dimension(dim_value=size) for size in shapes[value.name]]
        value.type.tensor_type.shape.CopyFrom(TensorShapeProto(dim=dims))
    drop_inner_shapes(model.proto)


def fix_outputs(model: OnnxModel) -> None:
    """Declare the sizes that follow from the inputs'. One that depends on values stays free."""
    types = inferred_types(model)
    for value in model.edit().output:
        shape, declared = types.get(value.name, TensorType()).shape, value.type.tensor_type.shape
        if shape is not None and len(declared.dim) in (0, len(shape)):
            declared.dim.extend([TensorShapeProto.Dimension()] * (len(shape) - len(declared.dim)))
            for dim, size in zip(declared.dim, shape, strict=True):
                if isinstance(size, int):
                    dim.dim_value = size


def fixed_batch(model: OnnxModel) -> tuple[int, list[str]]:
    """The first size of the first input, or zero if that is free, and the inputs that share it."""
    names = ends(model.proto.graph)[0]
    inputs = (value for value in model.proto.graph.input if value.name in names)
    sizes = {v.name: dims[0].dim_value for v in inputs if (dims := v.type.tensor_type.shape.dim)}
    batch = max(next(iter(sizes.values()), 0), 0)
    return batch, [name for name, size in sizes.items() if size == batch]


def free_batch(model: OnnxModel) -> None:
    """For a simplified model. It is a guess, which only a run can confirm."""
    protos.leave_ir_version_3(model.proto)
    graph, (batch, inputs) = model.edit(), fixed_batch(model)
    types, constants, used = inferred_types(model), Constants(model, graph), used_names(graph)
    fresh, new = FreshNames(model.proto), {}
    for index, node in enumerate(graph.node):
        op, operands = protos.op_of(node), [*node.input, "", "", ""]
        if op == "Reshape" and operands[1] in constants:
            result = types.get(node.output[0], TensorType()).shape
            source = types.get(operands[0], TensorType()).shape or ()
            target = _freed(constants[operands[1]].tolist(), result, batch, source[:1] == (batch,))
            node.input[1] = store(graph, fresh(operands[1]), np.array(target, np.int64))
            protos.remove_named(node.attribute, {"allowzero"})
        elif op == "Resize" and operands[3] in constants and "axes" not in protos.attributes(node):
            add = Builder(fresh, f"{node.output[0]}_sizes")
            first = add("Gather", add("Shape", operands[0]), add.constant([0]))
            node.input[3] = add("Concat", first, add.constant(constants[operands[3]][1:]), axis=0)
            new[index] = [*add.nodes, node]
    replace_nodes(graph, new)
    prune(model.proto, used)
    drop_inner_shapes(model.proto)
    for value in (value for value in graph.input if value.name in inputs):
        value.type.tensor_type.shape.dim[0].dim_param = _BATCH


def declare_batch(model: OnnxModel, axes: Mapping[str, int], shapes: Shapes, batch: int) -> None:
    """`axes` says where the outputs grow with the batch, and `shapes` are theirs for this one."""
    for value in (value for value in model.edit().output if value.name in axes):
        axis, dims = axes[value.name], value.type.tensor_type.shape.dim
        if axis < len(dims):
            is_batch = shapes[value.name][axis] == batch
            dims[axis].dim_param = _BATCH if is_batch else f"{value.name}_dim{axis}"


def _freed(
    target: list[int], result: tuple[object, ...] | None, batch: int, has_batch_first: bool
) -> list[int]:
    """A Reshape's first size becomes that of its input, or else whatever is left."""
    if has_batch_first and target[:1] == [batch]:
        return [0, *target[1:]]
    if result and all(isinstance(size, int) for size in result):
        target = [size for size in result if isinstance(size, int)]
    return [-1, *target[1:]] if target and target[0] and -1 not in target else target

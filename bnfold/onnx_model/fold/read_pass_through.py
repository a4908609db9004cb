"""Read the ONNX nodes that a scale or a shift can travel through."""

import math
from typing import Any

from onnx import helper, numpy_helper

from bnfold.engine.ir.graph import Node, NoRule
from bnfold.engine.ir.precision import PRECISIONS
from bnfold.engine.ops import operators
from bnfold.engine.ops.operators import PLAIN
from bnfold.engine.ops.pass_through import Filter, Join, PixelShuffle, SizedResize, Transpose
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.shapes import TensorType
from bnfold.onnx_model.fold import read_layers
from bnfold.onnx_model.fold.context import Op


def cast(op: Op) -> Node:
    if op.scope.element_type(op.x.name) == op.attributes["to"]:
        return PLAIN["copy"](op)
    target = helper.tensor_dtype_to_np_dtype(op.attributes["to"]).name
    if target not in PRECISIONS:
        raise NoRule
    return operators.cast(op.head, op.precision_of(0), PRECISIONS[target])


def gather(op: Op) -> Node:
    """Rows of a table, or positions along an axis."""
    if op.is_constant(0):
        return read_layers.embedding(op)
    axis, index = op.from_end(op.attributes.get("axis", 0)), op.shape_of(1)
    if index is None or len(index) > 1:
        raise NoRule
    if index:
        return operators.picking(op.head, axis)
    return operators.reduction(op.head, [axis], "mean", keeps_axes=False)


def gather_rows(op: Op) -> Node:
    """GatherND, as torch writes `x[index]`."""
    if not _is_list_of_rows(op) or op.attributes.get("batch_dims"):
        raise NoRule
    return operators.picking(op.head, op.from_end(0))


def scatter(op: Op) -> Node:
    is_by_rows = op.proto.op_type == "ScatterND"
    if op.attributes.get("reduction") != b"add" or not _is_zeros(op, op.proto.input[0]):
        raise NoRule
    updates, axis = op.input(2), op.attributes.get("axis", 0)
    if updates.shape is None or (is_by_rows and not _is_list_of_rows(op)):
        raise NoRule
    head = op.name, op.proto.op_type, [updates], [op.y]
    return operators.scattered_sum(head, axis if axis < 0 else axis - len(updates.shape))


def _is_list_of_rows(op: Op) -> bool:
    return (op.shape_of(1) or ())[1:] == (1,)


def _is_zeros(op: Op, name: str) -> bool:
    constants, node = op.scope.constants, op.scope.use_def.producers.get(name)
    if name in constants:
        return not constants[name].any()
    if node and protos.op_of(node) in ("Expand", "Transpose"):
        return _is_zeros(op, node.input[0])
    if not node or protos.op_of(node) != "ConstantOfShape":
        return False
    return not any(numpy_helper.to_array(item.t).any() for item in node.attribute)


def dropout(op: Op) -> Node:
    if any(op.setting("training mode", 2, [])):
        raise NoRule("training", "random numbers")
    return Filter(op.name, "Dropout", [op.x], [op.y])


def clip(op: Op) -> Node:
    bounds = op.setting("min", 1, -math.inf), op.setting("max", 2, math.inf)
    low, high = (bound[0] if isinstance(bound, list) else bound for bound in bounds)
    return operators.clamp(op.head, low, high, lambda: op.precision_of(1 if op.has(1) else 0))


def half_clamp(op: Op) -> Node:
    """Min or Max of a tensor and a scalar."""
    at = 0 if op.is_constant(0) else 1
    if len(op.proto.input) != 2 or (bound := op.floats(at, "bound")).shape:
        raise NoRule
    is_max = op.proto.op_type == "Max"
    low, high = (float(bound), math.inf) if is_max else (-math.inf, float(bound))
    head = op.name, op.proto.op_type, [op.input(1 - at)], [op.y]
    return operators.clamp(head, low, high, lambda: op.precision_of(at))


def hard_sigmoid(op: Op) -> Node:
    slope, middle = op.attributes.get("alpha", 0.2), op.attributes.get("beta", 0.5)
    return operators.hard_sigmoid(op.head, slope, middle, op.precision_of(0))


def pool(op: Op) -> Node:
    settings = op.attributes
    count = len(settings["kernel_shape"]) if "kernel_shape" in settings else op.rank - 2
    is_padded = any(settings.get("pads", [])) or b"SAME" in settings.get("auto_pad", b"")
    counts = bool(settings.get("count_include_pad") and (is_padded or settings.get("ceil_mode")))
    taps = None if settings.get("ceil_mode") else tuple(settings.get("kernel_shape", ()))
    window = (taps, geometry) if taps and (geometry := read_layers.geometry_of(op, taps)) else None
    return operators.pooling(
        op.head, count, window, is_max="Max" in op.proto.op_type, counts_padding=counts
    )


def reduce(op: Op) -> Node:
    listed = op.setting("axes", 1, [])
    if not listed and op.attributes.get("noop_with_empty_axes"):
        return PLAIN["copy"](op)
    axes = map(op.from_end, listed or range(op.rank))
    kind: Any = {"ReduceMean": "mean", "ReduceSum": "sum"}.get(op.proto.op_type, "extreme")
    return operators.reduction(op.head, axes, kind, keeps_axes=op.attributes.get("keepdims", 1))


def resize(op: Op) -> Node:
    settings = op.attributes
    if settings.get("coordinate_transformation_mode", b"").startswith(b"tf_crop"):
        raise NoRule("pads", "a fill value")
    if op.has(3):
        if settings.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
            raise NoRule
        return SizedResize(*op.head, is_resampling=True)
    scales = op.setting("scales", 1 if op.proto.op_type == "Upsample" or op.scope.opset < 11 else 2)
    axes = map(op.from_end, settings.get("axes", range(-len(scales), 0)))
    resized = frozenset(axis for axis, scale in zip(axes, scales, strict=True) if scale != 1)
    return operators.resampling(op.head, resized)


def pad(op: Op) -> Node:
    is_given = not op.has(1) or op.is_constant(1)
    amounts = op.setting("pads", 1) if is_given else _partly_known(op, 1, "pads")
    count = len(amounts) // 2
    axes = map(op.from_end, op.setting("axes", 3, range(-count, 0)))
    padded = {axis: (amounts[i], amounts[i + count]) for i, axis in enumerate(axes)}
    fill = None
    may_grow = any(amount is None or amount > 0 for amount in amounts)
    if op.attributes.get("mode", b"constant") == b"constant" and may_grow:
        given = op.setting("value", 2, 0.0)
        fill = sum(given) if isinstance(given, list) else given
    if not is_given:
        _keep_other_sizes(op, [axis for axis, sides in padded.items() if sides != (0, 0)])
    return operators.padding(op.head, padded, fill)


def _keep_other_sizes(op: Op, axes: list[int]) -> None:
    """onnx infers no size at all where the amounts are computed at run time."""
    if shape := op.x.shape:
        sizes = enumerate(zip(shape, op.y.shape or [None] * op.rank, strict=True), start=-op.rank)
        op.y.shape = tuple(after if axis in axes else before for axis, (before, after) in sizes)


def _partly_known(op: Op, index: int, role: str) -> list[int | None]:
    """A list that is joined from constants and from numbers that are computed at run time."""
    scope = op.scope
    join = scope.use_def.producers.get(op.proto.input[index])
    entries: list[int | None] = []
    for piece in join.input if join and protos.op_of(join) == "Concat" else [""]:
        length, *_ = scope.types.get(piece, TensorType()).shape or [None]
        if piece in scope.constants:
            entries += scope.constants[piece].tolist()
        elif isinstance(length, int):
            entries += [None] * length
        else:
            kind, source = scope.constants.obstacle(op.proto.input[index])
            raise NoRule(kind, role, source)
    return entries


def transpose(op: Op) -> Node:
    return Transpose(*op.head, tuple(op.attributes.get("perm") or reversed(range(op.rank))))


def pixel_shuffle(op: Op) -> Node:
    area, to_space = op.attributes["blocksize"] ** 2, op.proto.op_type == "DepthToSpace"
    return PixelShuffle(*op.head, area, to_space, op.attributes.get("mode") == b"CRD")


def concat(op: Op) -> Node:
    return Join(op.name, "Concat", op.inputs, [op.y], op.from_end(op.attributes["axis"]))


def split(op: Op) -> Node:
    if not all(op.proto.output):
        raise NoRule
    axis = op.from_end(op.attributes.get("axis", 0))
    return Join(op.name, "Split", [op.x], op.outputs, axis, splits=True)


def slice_(op: Op) -> Node:
    if op.has(1) and not (op.is_constant(1) and op.is_constant(2)):
        cut = list(map(op.from_end, op.setting("axes", 3, range(op.rank))))
        _keep_other_sizes(op, cut)
        return operators.slicing(op.head, [(axis, None) for axis in cut])
    starts, ends = op.setting("starts", 1), op.setting("ends", 2)
    axes = map(op.from_end, op.setting("axes", 3, range(len(starts))))
    steps = op.setting("steps", 4, [1] * len(starts))
    cuts = []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = op.x.dim(axis)
        cuts.append(
            (axis, protos.slice_of(start, end, step, size) if isinstance(size, int) else None)
        )
    return operators.slicing(op.head, cuts)

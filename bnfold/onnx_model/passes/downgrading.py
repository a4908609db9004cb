"""Write a model in an older opset, which more runtimes read.

onnx's converter lacks most steps down to opset 11, so those are here. It takes the older ones.
"""

import copy
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, defs, helper

from bnfold.errors import InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis import shapes
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.building import Builder, replace_nodes, set_attributes, store_constants
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names
from bnfold.onnx_model.passes.spelling import portable_slope
from bnfold.onnx_model.passes.upgrading import converted
from bnfold.report.messages import Refuse

PORTABLE_OPSET = 17
# A step writes its nodes as for the opset that it ends at, and the next one lowers those too.
_STEPS = (PORTABLE_OPSET, 13, 11)
# The values of attributes that came later than the attributes, and the opset of each.
_NEWER_VALUES = {
    ("Pad", b"wrap"): 19,
    ("Resize", b"half_pixel_symmetric"): 19,
    **{(op, how): 18 for op in ("ScatterElements", "ScatterND") for how in (b"max", b"min")},
}
# The opset that brought each. Below that, it is spelled out.
_ACTIVATIONS = {"Gelu": 20, "Mish": 18, "HardSwish": 14}
# The operands that were attributes before opset 13.
_LATE_OPERANDS = {"ReduceSum": "axes", "Split": "split", "Squeeze": "axes", "Unsqueeze": "axes"}
_OLD_SAMPLING = {b"linear": "bilinear", b"cubic": "bicubic", b"nearest": "nearest"}


class _OutOfReach(Exception):
    pass


def lowest_portable(model: OnnxModel) -> OnnxModel:
    """In opset 17, or else in the lowest later one that can say the same."""
    gelus = (node for node in protos.nodes(model.proto) if node.op_type == "Gelu")
    # onnxruntime's CPU does not fuse this form again, and would get slower.
    is_slower = any(protos.attributes(node).get("approximate") == b"tanh" for node in gelus)
    for opset in range(20 if is_slower else PORTABLE_OPSET, protos.opset_of(model.proto)):
        try:
            return downgraded(model, opset)
        except InputError:
            continue
    lower_ir_version(model.proto)
    return model


def downgraded(source: OnnxModel, opset: int) -> OnnxModel:
    model = source.inlined().copy()
    model.had_data_file = source.needs_data_file
    try:
        for step in _STEPS:
            if max(step, opset) < protos.opset_of(model.proto):
                _lower(model, max(step, opset))
        if opset < (current := protos.opset_of(model.proto)):
            model.proto = _by_converter(model.native(), current, opset)
    except _OutOfReach as error:
        raise InputError(Refuse.OPSET_OUT_OF_REACH(opset=opset, cause=error)) from None
    lower_ir_version(model.proto)
    return model


def lower_ir_version(model: ModelProto) -> None:
    """Runtimes that need an old opset refuse a new IR version too. Before 4, weights are inputs."""
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(needed, 8 if model.functions else 4))


def _lower(model: OnnxModel, opset: int) -> None:
    proto = model.proto
    used, names = used_names(proto.graph), protos.defined_names(proto.graph)
    _Downgrader(model, opset).lower(proto.graph, None)
    prune(proto, used)
    store_constants(proto, kept=names)
    for entry in proto.opset_import:
        entry.version = opset if entry.domain in protos.STANDARD_DOMAINS else entry.version
    if conflict := shapes.type_conflict(model):
        raise _OutOfReach(conflict)


def _by_converter(model: ModelProto, current: int, opset: int) -> ModelProto:
    for node in _standard_nodes(model):
        _drop_newer_defaults(node, current, opset)
    lowered = converted(model, opset)
    for node in _standard_nodes(lowered):
        _require_known(node, opset)
    return lowered


def _standard_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for node in protos.nodes(model) if node.domain in protos.STANDARD_DOMAINS)


def _drop_newer_defaults(node: NodeProto, current: int, opset: int) -> None:
    """torch spells out every attribute, also those that are new."""
    if not defs.has(node.op_type, opset):
        raise _OutOfReach(f"it has no {node.op_type}")
    old, new = (defs.get_schema(node.op_type, version).attributes for version in (opset, current))
    for index, item in reversed(list(enumerate(node.attribute))):
        if item.name not in old and _is_idle(item, new[item.name].default_value):
            del node.attribute[index]


def _is_idle(item: AttributeProto, default: AttributeProto) -> bool:
    # allowzero only matters for empty tensors, and torch sets it on every Reshape.
    if item.name == "allowzero" or (item.name == "dilations" and set(item.ints) == {1}):
        return True
    value = helper.get_attribute_value
    return item.type == default.type and value(item) == value(default)


def _require_known(node: NodeProto, opset: int) -> None:
    schema = defs.get_schema(node.op_type, opset)
    for item in node.attribute:
        if item.name not in schema.attributes:
            raise _OutOfReach(f"its {node.op_type} has no {item.name}")
        if _NEWER_VALUES.get((node.op_type, item.s), 0) > opset:
            raise _OutOfReach(f"its {node.op_type} has no {item.s.decode()}")
    if any(node.input[schema.max_input :]):
        raise _OutOfReach(f"its {node.op_type} has no operand {schema.max_input + 1}")
    del node.input[schema.max_input :]


class _Downgrader:
    """Most new versions of an operator only add types. The others are respelled, or refused."""

    def __init__(self, model: OnnxModel, opset: int) -> None:
        self._model, self._opset, self._current = model, opset, protos.opset_of(model.proto)
        self._source, self._fresh = model.copy(), FreshNames(model.proto)

    def lower(self, graph: GraphProto, outer: Constants | None) -> None:
        constants, new = Constants(self._model, graph, outer), {}
        for index, node in enumerate(graph.node):
            for body in protos.bodies(node):
                self.lower(body, constants)
            if node.domain in protos.STANDARD_DOMAINS:
                new[index] = self._lowered(copy.deepcopy(node), constants)
        replace_nodes(graph, new)

    def _lowered(self, node: NodeProto, constants: Constants) -> list[NodeProto]:
        op, given = node.op_type, protos.attributes(node)
        if op in _ACTIVATIONS and self._crosses(_ACTIVATIONS[op]):
            return self._activation(node)
        if op == "Split" and self._crosses(18) and "num_outputs" in given:
            return self._split(node)
        if op == "Shape" and self._crosses(15) and (given.get("start") or "end" in given):
            add = Builder(self._fresh, f"{node.output[0]}_whole")
            ends = (add.constant([n]) for n in (given.get("start", 0), given.get("end", 2**31)))
            add("Slice", add("Shape", node.input[0]), *ends, name=node.name)
            return add.ending_in(node.output[0])
        if op in ("Softmax", "LogSoftmax", "Hardmax") and self._crosses(13):
            return self._over_last_axis(node, given.get("axis", -1))
        self._respell(node, constants)
        _drop_newer_defaults(node, self._current, self._opset)
        _require_known(node, self._opset)
        if op == "Resize" and self._crosses(13):
            # Its region and its scales were not optional.
            add, operands = Builder(self._fresh, f"{node.output[0]}_none"), [*node.input, "", ""]
            node.input[1:3] = [name or add.constant([], np.float32) for name in operands[1:3]]
            return [*add.nodes, node]
        return [node]

    def _respell(self, node: NodeProto, constants: Constants) -> None:
        op, given = node.op_type, protos.attributes(node)
        if op in _LATE_OPERANDS and self._crosses(13):
            _operand_to_attribute(node, 1, _LATE_OPERANDS[op], constants)
        elif op.startswith("Reduce") and op != "ReduceSum" and self._crosses(18):
            _operand_to_attribute(node, 1, "axes", constants)
        elif op == "DFT" and self._crosses(20):
            _operand_to_attribute(node, 2, "axis", constants, default=-2)
        elif op == "GridSample" and self._crosses(20):
            if len(self._shape(node.input[0]) or ()) != 4:
                raise _OutOfReach("its GridSample is for images alone")
            set_attributes(node, mode=_OLD_SAMPLING[given.get("mode", b"linear")])
        elif op == "RoiAlign" and self._crosses(16):
            if given.get("coordinate_transformation_mode") != b"output_half_pixel":
                raise _OutOfReach("its RoiAlign has no half_pixel")
            protos.remove_named(node.attribute, {"coordinate_transformation_mode"})
        elif (op == "GroupNormalization" and self._crosses(21)) or (
            op.endswith("uantizeLinear") and self._crosses(13) and self._has_scales(node, constants)
        ):
            raise _OutOfReach(f"its {op} has no scale for each channel")

    def _crosses(self, opset: int) -> bool:
        return self._opset < opset <= self._current

    def _has_scales(self, node: NodeProto, constants: Constants) -> bool:
        return any(x in constants and constants[x].size > 1 for x in node.input[1:2])

    def _over_last_axis(self, node: NodeProto, axis: int) -> list[NodeProto]:
        """An older Softmax takes all axes from its own on as one."""
        rank = len(self._shape(node.input[0]) or ())
        set_attributes(node, axis=rank - 1)
        if axis in (-1, rank - 1):
            return [node]
        if not rank:
            raise _OutOfReach(f"its {node.op_type} needs the rank of {node.input[0]}")
        order, add = list(range(rank)), Builder(self._fresh, f"{node.output[0]}_part")
        order[axis], order[-1] = order[-1], order[axis]
        swapped = add("Transpose", node.input[0], perm=order)
        add("Transpose", add(node.op_type, swapped, axis=rank - 1, name=node.name), perm=order)
        return add.ending_in(node.output[0])

    def _split(self, node: NodeProto) -> list[NodeProto]:
        """The last piece may be the smaller one, which an older Split has to be told."""
        count, axis = len(node.output), protos.attributes(node).get("axis", 0)
        protos.remove_named(node.attribute, {"num_outputs"})
        shape, add = self._shape(node.input[0]), Builder(self._fresh, f"{node.output[0]}_sizes")
        if shape and isinstance(size := shape[axis], int):
            most = -(-size // count)
            sizes = add.constant([most] * (count - 1) + [size - most * (count - 1)])
        else:
            total = add("Gather", add("Shape", node.input[0]), add.constant([axis]))
            others = add.constant([count - 1])
            piece = add("Div", add("Add", total, others), add.constant([count]))
            last = add("Sub", total, add("Mul", piece, others))
            sizes = add("Concat", *[piece] * (count - 1), last, axis=0)
        node.input[1:] = [sizes]
        return [*add.nodes, node]

    def _activation(self, node: NodeProto) -> list[NodeProto]:
        """As torch writes it for an older opset."""
        (x,), add = node.input, Builder(self._fresh, f"{node.output[0]}_part")
        if node.op_type == "HardSwish":
            gate = add("HardSigmoid", x, alpha=portable_slope(1 / 6), beta=0.5)
            add("Mul", x, gate, name=node.name)
            return add.ending_in(node.output[0])
        if not (elem_type := self._types.get(x, shapes.TensorType()).elem_type):
            raise _OutOfReach(f"it has no {node.op_type}")
        number = partial(add.constant, dtype=helper.tensor_dtype_to_np_dtype(elem_type))
        if node.op_type == "Mish":
            add("Mul", x, add("Tanh", add("Softplus", x)), name=node.name)
            return add.ending_in(node.output[0])
        if protos.attributes(node).get("approximate") == b"tanh":
            inner = add("Add", x, add("Mul", add("Pow", x, number(3)), number(0.044715)))
            gate = add("Tanh", add("Mul", inner, number((2 / np.pi) ** 0.5)))
        else:
            gate = add("Erf", add("Div", x, number(2**0.5)))
        add("Mul", add("Mul", x, number(0.5)), add("Add", gate, number(1)), name=node.name)
        return add.ending_in(node.output[0])

    def _shape(self, name: str) -> tuple[int | str | None, ...] | None:
        return self._types.get(name, shapes.TensorType()).shape

    @cached_property
    def _types(self) -> dict[str, shapes.TensorType]:
        return shapes.inferred_types(self._source)


def _operand_to_attribute(
    node: NodeProto, index: int, name: str, constants: Constants, default: object = None
) -> None:
    operand = "".join(node.input[index:])
    if operand and operand not in constants:
        raise _OutOfReach(f"its {node.op_type} cannot get its {name} at run time")
    value = constants[operand].tolist() if operand else default
    if value not in (None, []):
        protos.remove_named(node.attribute, {"noop_with_empty_axes"})
        set_attributes(node, **{name: value})
    del node.input[index:]

"""Write a model with its nodes in float16, apart from the given ones. No constant is clipped.

A tensor keeps its name in the type that its node writes, so the check can line the two models up.
"""

from collections.abc import Iterable

from onnx import NodeProto, TensorProto, helper, numpy_helper

from bnfold.float16.layout import Layout, Wide
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.building import list_as_input, set_attributes
from bnfold.onnx_model.model import OnnxModel

_TYPES = {True: TensorProto.FLOAT16, False: TensorProto.FLOAT}
_SUFFIXES = {True: "float16", False: "float32"}


def convert(layout: Layout, wide: Wide, fresh: FreshNames | None = None) -> OnnxModel:
    """For a body, `fresh` knows the names of the whole model."""
    return _Converter(layout, wide, fresh or FreshNames(layout.model.proto)).convert()


class _Converter:
    def __init__(self, layout: Layout, wide: Wide, fresh: FreshNames) -> None:
        self._layout, self._wide = layout, wide
        self._result = layout.model.copy()
        self._graph, self._fresh = self._result.proto.graph, fresh
        # The name of each float tensor in float16 (True) and in float32, where it is in that type.
        self._versions: dict[str, dict[bool, str]] = {}

    def convert(self) -> OnnxModel:
        layout, graph = self._layout, self._graph
        del graph.node[:]
        protos.remove_named(graph.value_info, set(filter(layout.is_float, layout.types)))
        for name in filter(layout.is_float, layout.stored):
            self._convert_constant(name)
        for name in filter(layout.is_float, layout.inputs):
            self._add_cast(name, self._name_versions(name))
        for position, node in enumerate(layout.nodes):
            is_lifted = node.op_type == "Constant" and node.output[0] in self._versions
            if not is_lifted:
                self._convert_node(position, node)
        for value in (*graph.input, *graph.output):
            for is_half, name in self._versions.get(value.name, {}).items():
                if name == value.name:
                    value.type.tensor_type.elem_type = _TYPES[is_half]
        for tensor in graph.initializer:
            list_as_input(self._result.proto, tensor)
        return self._result

    def _convert_constant(self, name: str) -> None:
        layout, source = self._layout, self._layout.stored[name]
        wanted = layout.wanted_types(name, self._wide) or {False}
        self._set_versions(name, wanted, usual=max(wanted))
        protos.remove_named(self._graph.initializer, {name})
        for is_half, new in self._versions[name].items():
            tensor = self._graph.initializer.add()
            tensor.CopyFrom(source)
            self._result.retype(tensor, layout.model, _TYPES[is_half], new)

    def _convert_node(self, position: int, source: NodeProto) -> None:
        layout, node = self._layout, self._graph.node.add()
        node.CopyFrom(source)
        for index, name in enumerate(source.input):
            if versions := self._versions.get(name):
                is_half = layout.is_read_in_half(position, index, self._wide)
                node.input[index] = (
                    next(iter(versions.values())) if is_half is None else versions[is_half]
                )
        captured = set(protos.captured(source)) & self._versions.keys()
        inner = (each for body in protos.bodies(node) for each in body.node)
        protos.rename(inner, {name: self._versions[name][False] for name in captured})
        written = {
            name: self._name_versions(name) for name in source.output if layout.is_float(name)
        }
        for index, name in enumerate(source.output):
            if name in written:
                node.output[index] = self._versions[name][written[name]]
        if any(written.values()):
            _make_half(node)
        for name, is_half in written.items():
            self._add_cast(name, is_half)

    def _name_versions(self, name: str) -> bool:
        """Returns whether it is written in float16."""
        layout = self._layout
        is_half = layout.is_written_in_half(name, self._wide)
        kinds = [is_half, not is_half] if layout.needs_cast(name, self._wide) else [is_half]
        self._set_versions(name, kinds, usual=is_half)
        return is_half

    def _set_versions(self, name: str, kinds: Iterable[bool], *, usual: bool) -> None:
        own = self._layout.is_named_in_half(name, usual=usual)
        self._versions[name] = {
            kind: name if kind == own else self._fresh(f"{name}_{_SUFFIXES[kind]}")
            for kind in kinds
        }

    def _add_cast(self, name: str, from_half: bool) -> None:
        versions = self._versions[name]
        if target := versions.get(not from_half):
            cast = helper.make_node(
                "Cast", [versions[from_half]], [target], to=_TYPES[not from_half]
            )
            self._graph.node.append(cast)


def _make_half(node: NodeProto) -> None:
    """For the operators whose type is an attribute."""
    given = protos.attributes(node)
    if node.op_type == "Cast":
        set_attributes(node, to=TensorProto.FLOAT16)
    elif node.op_type == "ConstantOfShape":
        value = numpy_helper.to_array(given["value"]) if "value" in given else [0]
        set_attributes(node, value=helper.make_tensor("value", TensorProto.FLOAT16, [1], value))

"""The type that each tensor of a model has, and is read in, once some nodes are in float16."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from bnfold.float16.signatures import float16_signature
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.names import ends
from bnfold.onnx_model.analysis.shapes import element_types
from bnfold.onnx_model.analysis.use_def import UseDef
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.messages import Message

# The positions of the nodes that stay in float32.
Wide = Collection[int]
Reasons = dict[int, Message]


@dataclass(frozen=True)
class Ends:
    """The inputs and outputs that stay in float32."""

    inputs: frozenset[str] = frozenset()
    outputs: frozenset[str] = frozenset()


class Layout:
    """Of the main graph. Nodes go by their position. A body takes and returns float32."""

    def __init__(self, model: OnnxModel, wide_ends: Ends) -> None:
        self.model, self.wide_ends = model, wide_ends
        graph, opset = model.proto.graph, protos.opset_of(model.proto)
        self.nodes, self.types = list(graph.node), element_types(model)
        self.inputs, self.outputs = ends(graph)
        # An initializer that a caller may override is an input, and keeps its type.
        listed = {value.name for value in graph.input} if model.proto.ir_version >= 4 else set()
        self.stored = {n: t for n, t in protos.stored_tensors(graph).items() if n not in listed}
        self._wide_inputs = wide_ends.inputs | listed.difference(self.inputs)
        self.inputs += sorted(listed.difference(self.inputs))
        self.signatures = [float16_signature(node, opset, self.types) for node in self.nodes]
        self._use_def, self.constants = UseDef(graph), Constants(model, graph)
        self.producers = self._use_def.producer_positions

    def is_float(self, name: str) -> bool:
        return self.types.get(name) == TensorProto.FLOAT

    def readers(self, name: str) -> list[int]:
        return self._use_def.reader_positions(name)

    def around(self, name: str) -> list[int]:
        """The nodes that write or read a tensor."""
        writer = [self.producers[name]] if name in self.producers else []
        return writer + self.readers(name)

    def ahead_of(self, names: Iterable[str]) -> set[int]:
        """The nodes that these tensors are computed by, all the way from the inputs."""
        wanted, found = set(names), set()
        for position, node in reversed(list(enumerate(self.nodes))):
            if not wanted.isdisjoint(node.output):
                found.add(position)
                wanted.update(protos.reads(node))
        return found

    def is_written_in_half(self, name: str, wide: Wide) -> bool:
        """For a tensor that is not stored."""
        if name not in self.producers:
            return name not in self._wide_inputs
        position = self.producers[name]
        signature = self.signatures[position]
        if signature is None or position in wide:
            return False
        return list(self.nodes[position].output).index(name) in signature.outputs

    def is_read_in_half(self, position: int, index: int, wide: Wide) -> bool | None:
        """None if either type will do."""
        if self.nodes[position].op_type in ("Cast", "Shape", "Size"):
            return None
        signature = self.signatures[position]
        return signature is not None and position not in wide and index in signature.inputs

    def wanted_types(self, name: str, wide: Wide) -> set[bool]:
        """Whether it is needed in float16, in float32, or in both."""
        wanted = {name not in self.wide_ends.outputs} if name in self.outputs else set()
        for position in self.readers(name):
            node = self.nodes[position]
            for index in _positions_of(name, node):
                if (is_half := self.is_read_in_half(position, index, wide)) is not None:
                    wanted.add(is_half)
            if name in protos.captured(node):
                wanted.add(False)
        return wanted

    def is_named_in_half(self, name: str, *, usual: bool) -> bool:
        """Whether the float16 version keeps the name. Callers and bodies go by it."""
        if name in self.inputs:
            return usual
        if name in self.outputs:
            return name not in self.wide_ends.outputs
        return usual and not any(name in protos.captured(self.nodes[p]) for p in self.readers(name))

    def needs_cast(self, name: str, wide: Wide) -> bool:
        if not self.is_float(name) or name in self.stored:
            return False
        return (not self.is_written_in_half(name, wide)) in self.wanted_types(name, wide)


def _positions_of(name: str, node: NodeProto) -> Iterator[int]:
    return (index for index, operand in enumerate(node.input) if operand == name)

"""An ONNX graph for the region check, and models made of some of its nodes."""

from __future__ import annotations

import copy
import hashlib
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from bnfold.arrays import Array, Arrays
from bnfold.errors import InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis import shapes
from bnfold.onnx_model.analysis.functions import Functions
from bnfold.onnx_model.analysis.names import ends, rename_ends
from bnfold.onnx_model.building import store
from bnfold.onnx_model.model import OnnxModel
from bnfold.runtime.onnx_lineage import effect_of
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.providers import CPU
from bnfold.runtime.runner import Runner
from bnfold.verification.regions.bounds import Bounds, infer_bounds
from bnfold.verification.regions.graph import GraphAdapter, Lookup, Node
from bnfold.verification.regions.size_conditions import depends_on_free_sizes
from bnfold.verification.regions.synthetic import synthetic_feeds

_NO_TENSORS = {
    "Optional", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert",
    "SequenceMap", "SplitToSequence", "ZipMap",
}  # fmt: skip


@dataclass(frozen=True)
class _Parent:
    """Where a body stands: the graph around it, its node, and its key among that node's."""

    graph: OnnxGraph
    node: Node
    key: str


class OnnxGraph(GraphAdapter):
    def __init__(self, runner: OnnxRunner, proto: GraphProto, parent: _Parent | None = None):
        self._runner, self._model, self._proto, self._parent = runner, runner.model, proto, parent
        own: dict[str, Any] = dict(protos.stored_tensors(proto))
        own |= {sparse.values.name: sparse for sparse in proto.sparse_initializer}
        self._stored: ChainMap[str, Any] = (
            parent.graph._stored.new_child(own) if parent else ChainMap(own)
        )
        inputs, outputs = ends(proto)
        nodes = []
        if parent:
            # What a body reads from outside is an input, unless it can be computed again.
            outer, captured = parent.graph, parent.node.captured
            nodes = outer.nodes_for(name for name in captured if name not in outer.variables)
            read = [*captured, *(name for node in nodes for name in node.reads)]
            inputs += [name for name in dict.fromkeys(read) if name in outer.variables]
        nodes += [self._node(node) for node in proto.node if own.keys().isdisjoint(node.output)]
        super().__init__(inputs, outputs, nodes)

    @staticmethod
    def of(runner: OnnxRunner) -> OnnxGraph:
        """Functions are inlined, so that a fold inside one is a region like any other."""
        model = runner.model
        if model.proto.functions:
            # First as a fold does it, so that the tensors inside get the same names.
            proto = Functions(Functions(model.proto).inlined()).inlined(everything=True)
            model = OnnxModel(proto, model.folder, pending=model.pending)
            runner = OnnxRunner(model, runner.provider, runner)
        return OnnxGraph(runner, model.proto.graph)

    def can_cut(self, name: str) -> bool:
        return name not in self.producers or self.producers[name].op not in _NO_TENSORS

    def stores_the_same(self, name: str, other: OnnxGraph, other_name: str) -> bool:
        ours, theirs = self._stored.get(name), other._stored.get(other_name)
        if not (isinstance(ours, TensorProto) and isinstance(theirs, TensorProto)):
            return ours is not None and ours == theirs
        if (ours.data_type, ours.dims) != (theirs.data_type, theirs.dims):
            return False
        if ours.data_type == TensorProto.STRING:
            return ours.string_data == theirs.string_data
        return self._array(ours).tobytes() == other._array(theirs).tobytes()

    def constant(self, name: str) -> Array | None:
        tensor = self._stored.get(name)
        return self._array(tensor) if isinstance(tensor, TensorProto) else None

    def scalar(self, name: str) -> float | None:
        tensor = self._stored.get(name)
        if not isinstance(tensor, TensorProto) or math.prod(tensor.dims) != 1:
            return None
        values = self._array(tensor)
        return None if values.dtype.kind in "Oc" else float(values.reshape(()))

    def bounds(self, name: str) -> Bounds:
        return self._bounds.get(name, super().bounds(name))

    def observe(self, feed: Arrays, names: Sequence[str]) -> Arrays:
        results = self._runner.open(names)(feed)
        return {name: results[name] for name in names if name in results}

    def subgraph(self, nodes: list[Node], example: Arrays, writes: Sequence[str]) -> Runner:
        source = self._model.proto
        proto = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
        graph = proto.graph
        for name, x in example.items():
            # Without a rank, a GPU provider takes other kernels than for the whole model, and
            # TensorRT's convolutions need to know their channels.
            dims: list[int | None] = [None] * x.ndim
            if x.ndim > 2 and self._runner.provider != CPU:
                dims[1] = x.shape[1]
            elem_type = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, elem_type, dims))
        for node in nodes:
            added = graph.node.add()
            added.CopyFrom(node.source)
            added.ClearField("name")
            # What it is fed takes the place of what a node of its own computes.
            added.output[:] = [f"{n} as computed" if n in example else n for n in node.outputs]
        for name in dict.fromkeys([*(name for node in nodes for name in node.reads), *writes]):
            tensor = self._stored.get(name)
            if isinstance(tensor, TensorProto):
                store(graph, name, tensor)
            elif tensor is not None:
                graph.sparse_initializer.append(tensor)
        graph.output.extend(ValueInfoProto(name=name) for name in writes)
        model = OnnxModel(proto, self._model.folder, pending=self._model.pending)
        return OnnxRunner(model, self._runner.provider, self._runner)

    def synthetic_feeds(self, nodes: list[Node], names: Sequence[str]) -> Iterator[Arrays]:
        read = (name for node in nodes for name in node.inputs)
        stored = {n: self._stored[n] for n in read if isinstance(self._stored.get(n), TensorProto)}
        types = {name: self._types.get(name, shapes.TensorType()) for name in names}
        return synthetic_feeds(types, nodes, stored, self._array)

    def bodies(
        self, node: Node, other: OnnxGraph, twin: Node
    ) -> list[tuple[GraphAdapter, GraphAdapter]]:
        pairs: list[tuple[GraphAdapter, GraphAdapter]] = []
        their_bodies = _bodies_by_key(twin.source)
        for key, ours in _bodies_by_key(node.source).items():
            if key not in their_bodies:
                return []
            theirs = their_bodies[key]
            if ends(theirs) != ends(ours):
                theirs = copy.deepcopy(theirs)
                if not rename_ends(theirs, *ends(ours)):
                    return []
            pairs.append((self._body(node, key, ours), other._body(twin, key, theirs)))
        return pairs

    def may_branch(self, node: Node) -> bool:
        if node.op == "If":
            condition = node.inputs[0]
            if condition in self.variables:
                return True
            if self._has_free_sizes and depends_on_free_sizes(self, condition, self._types):
                return True
        bodies = (self._body(node, key, body) for key, body in _bodies_by_key(node.source).items())
        return any(
            body.may_branch(inner) for body in bodies for inner in body.nodes if inner.bodies
        )

    def _body(self, node: Node, key: str, proto: GraphProto) -> OnnxGraph:
        return OnnxGraph(self._runner, proto, _Parent(self, node, key))

    def _array(self, tensor: TensorProto) -> Array:
        with self._model.named():
            return self._model.array(tensor)

    def _node(self, proto: NodeProto) -> Node:
        op = protos.op_of(proto)
        plain = (item for item in proto.attribute if item.type not in (item.GRAPH, item.GRAPHS))
        lookup = None
        if op == "Gather":
            lookup = Lookup(proto.input[0], proto.input[1], protos.attributes(proto).get("axis", 0))
        return Node(
            op=op,
            inputs=list(proto.input),
            outputs=list(proto.output),
            settings=(self._version(proto), tuple(sorted(map(self._digest, plain)))),
            source=proto,
            effect=effect_of(proto),
            lookup=lookup,
            captured=sorted(set(protos.captured(proto))),
            bodies=[self._digest(body) for body in _bodies_by_key(proto).values()],
        )

    def _version(self, proto: NodeProto) -> int | None:
        model = self._model.proto
        if proto.domain in protos.STANDARD_DOMAINS:
            return protos.version_of(proto.op_type, protos.opset_of(model))
        opset = next((o.version for o in model.opset_import if o.domain == proto.domain), None)
        return opset and protos.version_of(proto.op_type, opset, proto.domain)

    def _digest(self, message: Any) -> bytes:
        """Of an attribute or a body, with any data that it keeps in a file."""
        digest = hashlib.sha256(message.SerializeToString())
        for tensor in protos.tensors_in(message) if self._model.folder else ():
            if tensor.data_location == TensorProto.EXTERNAL:
                for chunk in self._model.chunks(tensor):
                    digest.update(chunk)
        return digest.digest()

    @cached_property
    def _has_free_sizes(self) -> bool:
        if self._parent:
            # A loop's state, or a selection in a body, may have any size.
            has_own = self._parent.node.op != "If" or bool(self.after(["choose"]))
            return has_own or self._parent.graph._has_free_sizes
        declared = (spec.shape for spec in self._runner.inputs)
        is_fixed = all(s is not None and all(isinstance(n, int) for n in s) for s in declared)
        return not is_fixed or bool(self.after(["choose"]))

    @cached_property
    def _bounds(self) -> dict[str, Bounds]:
        return infer_bounds(self)

    @cached_property
    def _types(self) -> dict[str, shapes.TensorType]:
        outer = self._parent.graph._types if self._parent else {}
        return outer | shapes.types_in(self._proto if self._inferred is None else self._inferred)

    @cached_property
    def _inferred(self) -> GraphProto | None:
        """This graph with the types of its tensors, if they can be inferred."""
        if not self._parent:
            try:
                return shapes.infer(self._model)
            except InputError:
                return None
        outer = self._parent.graph._inferred
        for node in outer.node if outer else ():
            if list(node.output) == self._parent.node.outputs:
                return _bodies_by_key(node)[self._parent.key]
        return None


def _bodies_by_key(node: NodeProto) -> dict[str, GraphProto]:
    """By the name of their attribute, since files list those in any order."""
    found = {}
    for item in sorted(node.attribute, key=lambda item: item.name):
        for index, body in enumerate([item.g] if item.type == item.GRAPH else item.graphs):
            found[f"{item.name}{index}"] = body
    return found

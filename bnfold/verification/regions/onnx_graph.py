"""The outline of an ONNX graph, and models made of its parts."""

from __future__ import annotations

import copy
import hashlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from bnfold.errors import InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis import shapes
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.functions import Functions
from bnfold.onnx_model.analysis.names import ends, rename_ends
from bnfold.onnx_model.model import OnnxModel
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.runner import Runner, Tensors
from bnfold.verification.regions.graph import Effect, Outline, Step
from bnfold.verification.regions.synthetic import make_up

_LISTED: dict[Effect, str] = {
    "size": "Shape Size",
    "choose": "TopK NonMaxSuppression NonZero Unique",
    "jump": "ArgMax ArgMin Hardmax Round Floor Ceil Sign Mod "
    "Equal Greater GreaterOrEqual Less LessOrEqual "
    "ThresholdedRelu Shrink",
    "quantize": "QuantizeLinear DynamicQuantizeLinear",
    "clip": "Relu Clip Sigmoid HardSigmoid HardSwish Tanh Erf Gelu Elu Selu Softplus Max Min Where",
    "normalize": "Softmax LogSoftmax InstanceNormalization GroupNormalization LayerNormalization "
    "RMSNormalization LpNormalization MeanVarianceNormalization",
}
_EFFECTS = {op: effect for effect, ops in _LISTED.items() for op in ops.split()}
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_NO_TENSORS = {
    "Optional", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert",
    "SequenceMap", "SplitToSequence", "ZipMap",
}  # fmt: skip


class OnnxOutline(Outline):
    def __init__(
        self,
        model: OnnxModel,
        runner: OnnxRunner,
        graph: GraphProto,
        outer: tuple[OnnxOutline, Step, int] | None = None,
    ) -> None:
        """For a body, `outer` is the graph around it, its node and its place in that."""
        self._model, self._runner, self._graph, self._outer = model, runner, graph, outer
        self._stored: ChainMap[str, Any] = outer[0]._stored.new_child() if outer else ChainMap()
        self._stored.update({tensor.name: tensor for tensor in graph.initializer})
        self._stored.update({sparse.values.name: sparse for sparse in graph.sparse_initializer})
        (inputs, outputs), steps = ends(graph), []
        if outer:
            # What a body reads from outside is an input, unless it can be computed again.
            around, captured = outer[0], outer[1].captured
            steps = _needed_for([n for n in captured if n not in around.variables], around)
            read = [*captured, *(n for step in steps for n in (*step.inputs, *step.captured))]
            inputs += [name for name in dict.fromkeys(read) if name in around.variables]
        for node in graph.node:
            if protos.op_of(node) == "Constant" and node.attribute[0].name == "value":
                self._stored[node.output[0]] = node.attribute[0].t
            else:
                steps.append(self._step(node))
        super().__init__(inputs, outputs, steps)

    @staticmethod
    def of(runner: OnnxRunner) -> OnnxOutline:
        """Functions are inlined, so that a fold inside one is a region like any other."""
        if (model := runner.model).proto.functions:
            # First as a fold does it, so that the tensors inside get the same names.
            proto = Functions(Functions(model.proto).inlined()).inlined(everything=True)
            model = OnnxModel(proto, model.folder, pending=model.pending)
            runner = OnnxRunner(model, runner.provider, runner)
        return OnnxOutline(model, runner, model.proto.graph)

    def can_cut(self, name: str) -> bool:
        return name not in self.producers or self.producers[name].op not in _NO_TENSORS

    def stores_the_same(self, name: str, other: OnnxOutline, other_name: str) -> bool:
        ours, theirs = self._stored.get(name), other._stored.get(other_name)
        if not (isinstance(ours, TensorProto) and isinstance(theirs, TensorProto)):
            return ours is not None and ours == theirs
        if (ours.data_type, ours.dims) != (theirs.data_type, theirs.dims):
            return False
        if ours.data_type == TensorProto.STRING:
            return ours.string_data == theirs.string_data
        return self._array(ours).tobytes() == other._array(theirs).tobytes()

    def array(self, name: str) -> Any:
        tensor = self._stored.get(name)
        return self._array(tensor) if isinstance(tensor, TensorProto) else None

    def observe(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results = self._runner.open(names)(feed)
        return {name: results[name] for name in names if name in results}

    def part(
        self, steps: list[Step], example: Tensors, writes: Sequence[str], jitter: Any = None
    ) -> Runner:
        source = self._model.proto
        proto = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
        graph = proto.graph
        for name, x in example.items():
            # Without a rank, a GPU provider takes other kernels than for the whole model.
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, [None] * x.ndim))
        # A region may read a cut that it also writes, and then has to be given the one it reads.
        aliases = {n: f"{n} as written" for step in steps for n in step.outputs if n in example}
        for step in steps:
            graph.node.append(step.source)
            graph.node[-1].ClearField("name")
            graph.node[-1].output[:] = [aliases.get(name, name) for name in step.outputs]
        read = (name for step in steps for name in (*step.inputs, *step.captured))
        exact = {n for s in steps if s.op in ("Pow", "Resize", "Upsample") for n in s.inputs}
        for name in dict.fromkeys([*read, *writes]):
            if isinstance(tensor := self._stored.get(name), TensorProto):
                if jitter and tensor.data_type in _FLOATS and name not in exact:
                    tensor = numpy_helper.from_array(jitter(self._array(tensor)))
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
            elif tensor is not None:
                graph.sparse_initializer.append(tensor)
        graph.output.extend(ValueInfoProto(name=aliases.get(name, name)) for name in writes)
        model = OnnxModel(proto, self._model.folder, pending=self._model.pending)
        return _Part(model, self._runner, {new: old for old, new in aliases.items()})

    def made_up(self, steps: list[Step], names: Sequence[str]) -> Iterator[Tensors]:
        read = (name for step in steps for name in step.inputs)
        stored = {n: t for n in read if isinstance(t := self._stored.get(n), TensorProto)}
        types = self._inferred[1]
        return make_up(
            {n: types.get(n, shapes.TensorType()) for n in names}, steps, stored, self._array
        )

    def bodies(self, step: Step, other: OnnxOutline, twin: Step) -> list[tuple[Outline, Outline]]:
        pairs: list[tuple[Outline, Outline]] = []
        theirs = dict(_named_bodies(twin.source))
        for index, (key, body) in enumerate(_named_bodies(step.source)):
            if key not in theirs:
                return []
            if ends(other_body := theirs[key]) != ends(body):
                other_body = copy.deepcopy(other_body)
                if not rename_ends(other_body, *ends(body)):
                    return []
            a = OnnxOutline(self._model, self._runner, body, (self, step, index))
            b = OnnxOutline(other._model, other._runner, other_body, (other, twin, index))
            pairs.append((a, b))
        return pairs

    def _array(self, tensor: TensorProto) -> Any:
        compute = self._model.pending.get(tensor.name)
        with self._model.named():
            return compute().reshape(tensor.dims) if compute else self._model.array(tensor)

    def _step(self, node: NodeProto) -> Step:
        op, domain = (
            protos.op_of(node),
            "" if node.domain in protos.STANDARD_DOMAINS else node.domain,
        )
        imports = {o.domain: o.version for o in self._model.proto.opset_import}
        version = imports.get(domain) if domain else protos.opset_of(self._model.proto)
        version = version and protos.version_of(node.op_type, version, domain)
        plain = (item for item in node.attribute if item.type not in (item.GRAPH, item.GRAPHS))
        settings = version, sorted(self._digest(item) for item in plain)
        effect = _EFFECTS.get(op)
        if (op == "MaxPool" and node.output[1:]) or (
            op == "Cast" and protos.attributes(node)["to"] not in _FLOATS
        ):
            effect = "jump"
        captured = sorted(set(protos.captured(node)))
        inner = (other for body in protos.nested_graphs([node]) for other in body.node)
        has_branches = any(other.op_type == "If" for other in (node, *inner))
        bodies = [self._digest(body) for _, body in _named_bodies(node)]
        return Step(
            op,
            list(node.input),
            list(node.output),
            settings,
            node,
            effect,
            captured,
            bodies,
            has_branches,
        )

    def _digest(self, message: Any) -> bytes:
        """Of an attribute or a body, with any data that it keeps in a file."""
        digest = hashlib.sha256(message.SerializeToString())
        for tensor in protos.tensors_in(message) if self._model.folder else ():
            for chunk in self._model.chunks(tensor):
                digest.update(chunk)
        return digest.digest()

    @cached_property
    def _inferred(self) -> tuple[GraphProto | None, dict[str, shapes.TensorType]]:
        """This graph with the types of its tensors. Only made-up values need them."""
        types: dict[str, shapes.TensorType] = {}
        if self._outer:
            around, step, index = self._outer
            outer_graph, types = around._inferred
            twins = (n for n in getattr(outer_graph, "node", ()) if list(n.output) == step.outputs)
            graph = next((_named_bodies(node)[index][1] for node in twins), None)
        else:
            try:
                constants = Constants(self._model, self._graph)
                graph = shapes.infer(self._model, constants, trust_declared=False)
            except InputError:
                graph = None
        return graph, types | shapes.types_in(self._graph if graph is None else graph)


class _Part(OnnxRunner):
    def __init__(self, model: OnnxModel, whole: OnnxRunner, aliases: dict[str, str]) -> None:
        super().__init__(model, whole.provider, whole)
        self._aliases = aliases

    def _run(self, session: Any, feed: Tensors, names: list[str]) -> Tensors:
        return {self._aliases.get(n, n): y for n, y in super()._run(session, feed, names).items()}


def _named_bodies(node: NodeProto) -> list[tuple[str, GraphProto]]:
    """By the name of their attribute, since files list those in any order."""
    found = (
        (f"{item.name}{index}", body)
        for item in node.attribute
        for index, body in enumerate([item.g] if item.type == item.GRAPH else item.graphs)
    )
    return sorted(found, key=lambda pair: pair[0])


def _needed_for(names: list[str], outline: Outline) -> list[Step]:
    """The steps that compute these constants and sizes, in running order."""
    wanted, needed = set(names), []
    for step in reversed(outline.steps if names else ()):
        if not wanted.isdisjoint(step.outputs):
            needed.append(step)
            wanted.update(n for n in (*step.inputs, *step.captured) if n not in outline.variables)
    return needed[::-1]

"""An ONNX model, run by onnxruntime."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from bnfold.errors import first_line
from bnfold.onnx_model import protos
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.records import some
from bnfold.runtime.float32 import float32_copy, float_types
from bnfold.runtime.providers import CPU, Tuning, caveats, open_session
from bnfold.runtime.runner import (
    CannotRun,
    InputSpec,
    Logits,
    Run,
    Runner,
    Tensor,
    Tensors,
    coarsest,
    failure,
)

# A model with more bytes than this is opened for each run, so that two are never in memory at once.
_LARGE_BYTES = 2**29
_SATURATING = ("Sigmoid", "Tanh", "Softmax")
_KEEP_ORDER = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast")


class OnnxRunner(Runner):
    def __init__(self, model: OnnxModel, provider: str, whole: OnnxRunner | None = None) -> None:
        """`whole` runs the model that this one is a part of, and reports for both."""
        proto, graph = model.proto, model.proto.graph
        stored = {tensor.name for tensor in graph.initializer}
        self.model, self._is_part = model, whole is not None
        self._on_cpu: Counter[str] = whole._on_cpu if whole else Counter()
        self._content, self._folder = model.serialized(), model.folder
        self._is_large = sum(map(protos.byte_count, protos.tensors(proto))) > _LARGE_BYTES
        self._output_types = {
            v.name: _dtype(v) for v in graph.output if v.type.tensor_type.elem_type
        }
        self._float_types = float_types(proto)
        self._is_copy = False
        self._sessions: dict[Tuning, Any] = {}
        self._exposed: dict[Tuning, dict[str, None]] = {}
        super().__init__(
            [_spec(value) for value in graph.input if value.name not in stored],
            coarsest(self._float_types),
            provider,
            outputs=[value.name for value in graph.output],
            logits=dict(_logits(proto)),
            notes=model.warnings.copy(),
        )
        variables = {spec.name for spec in self.inputs}
        for node in graph.node:
            if node.op_type not in ("Shape", "Size") and variables.intersection(protos.reads(node)):
                variables.update(node.output)
        self.constant_outputs = {value.name for value in graph.output} - variables

    def all_notes(self) -> list[str]:
        notes = [*self.notes, *(x for one in self._exposed for x in caveats(self.provider, one))]
        if count := self._on_cpu.total():
            ops = some([op for op, _ in self._on_cpu.most_common()])
            notes.append(f"{self.provider} left {count} of the nodes to the CPU: {ops}")
        return list(dict.fromkeys(notes))

    def open(self, inner: Sequence[str] = ()) -> Run:
        return self._open(inner, Tuning(is_part=self._is_part))

    def open_deployed(self) -> Run:
        return self._open((), Tuning(optimized=True))

    def open_for_timing(self, threads: int) -> Run:
        return self._open((), Tuning(optimized=True, tf32=True, threads=threads, frugal=False))

    def _open(self, inner: Sequence[str], tuning: Tuning) -> Run:
        """One session serves all who ask for inner tensors, and is replaced by a wider one."""
        exposed = self._exposed.setdefault(tuning, {})
        if tuning not in self._sessions or not exposed.keys() >= set(inner):
            exposed |= dict.fromkeys(inner)
            self._sessions.pop(tuning, None)
            self._sessions[tuning] = self._session(list(exposed), tuning)
            if self._is_large and tuning.frugal:
                self._sessions[tuning] = None
        names = list(dict.fromkeys([*(self.outputs or ()), *inner]))

        def run(feed: Tensors) -> Tensors:
            session = self._sessions.get(tuning) or self._session(inner, tuning)
            has_indices = any(x.dtype.kind in "iu" for x in feed.values())
            if tuning.frugal and has_indices and self._run_on_cpu:
                # A GPU reads something for an index that is out of range, and the CPU refuses it.
                self._run_on_cpu(feed)
            return self._run(session, feed, names)

        return run

    @cached_property
    def _run_on_cpu(self) -> Run | None:
        with suppress(CannotRun):
            return None if self.provider == CPU else OnnxRunner(self.model, CPU, self).open()
        return None

    def _session(self, inner: Sequence[str], tuning: Tuning) -> Any:
        extra = [ValueInfoProto(name=n) for n in inner if n not in (self.outputs or ())]
        # Protobuf merges messages that are laid end to end, which spares a copy of the model.
        more = ModelProto(graph=GraphProto(output=extra)).SerializeToString() if extra else b""
        while True:
            # onnxruntime takes no array of bfloat16, so such a model is only loaded for its faults.
            is_trial = "bfloat16" in self._float_types and not self._is_copy
            try:
                session, on_cpu = open_session(
                    self._content + more, self._folder, CPU if is_trial else self.provider, tuning
                )
                if not (is_trial and self._use_float32_copy()):
                    self._on_cpu |= on_cpu
                    return session
            except CannotRun as error:
                # A copy would hide that the model's own types do not fit together.
                is_broken = "bound to different types" in str(error) and not self._is_part
                if is_broken or not self._use_float32_copy():
                    raise

    def _use_float32_copy(self) -> bool:
        others = sorted(self._float_types - {"float32"})
        if self._is_copy or not others:
            return False
        self._content = float32_copy(self._content, self._folder)
        self._folder, self._is_copy = None, True
        self.precision = coarsest({self.precision, "float32"})
        self.notes.append(f"onnxruntime cannot run this {others[0]} model, so float32 copies ran")
        return True

    def _run(self, session: Any, feed: Tensors, names: list[str]) -> Tensors:
        if self._is_copy:
            feed = {
                name: x.astype(np.float32) if x.dtype.name in self._float_types else x
                for name, x in feed.items()
            }
        try:
            values = session.run(names, feed)
        except Exception as error:
            raise failure(error, first_line(error)) from error
        results: Tensors = {}
        for name, value in zip(names, values, strict=True):
            results |= _flattened(name, value)
        if self._is_copy:
            results |= {name: results[name].astype(t) for name, t in self._output_types.items()}
        return results


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Sequences and maps, as the tensors in them."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flattened(f"{name}[{index}]", item)
    elif isinstance(value, dict):
        yield name, np.array(list(value.values()))
    elif value is not None:
        yield name, np.asarray(value)


def _dtype(value: ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _spec(value: ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    if tensor.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        return InputSpec(value.name, np.dtype(object), None)
    dims = (
        dim.dim_value if dim.dim_value > 0 else dim.dim_param.strip("?") or f"{value.name}[{axis}]"
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return InputSpec(value.name, _dtype(value), tuple(dims) if tensor.HasField("shape") else None)


def _logits(model: ModelProto) -> Iterator[tuple[str, Logits]]:
    producers = {name: node for node in model.graph.node for name in node.output}
    for output in model.graph.output:
        node = producers.get(output.name)
        while node and protos.op_of(node) in _KEEP_ORDER:
            node = producers.get(node.input[0])
        if node and protos.op_of(node) in _SATURATING and node.input[0] in producers:
            axis = protos.attributes(node).get("axis", 1 if protos.opset_of(model) < 13 else -1)
            yield output.name, Logits(node.input[0], node.op_type, axis)

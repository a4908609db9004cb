"""An ONNX model, run by onnxruntime."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.random import Generator
from onnx import GraphProto, ModelProto, ValueInfoProto, numpy_helper

from bnfold.arrays import Array, Arrays, coarsest
from bnfold.errors import GUARD_PREFIX, CannotRun
from bnfold.inputs.perturbations import jittered
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import input_specs, spec_of
from bnfold.onnx_model.analysis.shapes import type_conflict
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.transposes import transposed_products
from bnfold.report.messages import Differs, Message, Note, some
from bnfold.runtime.float32 import FLOAT_NAMES, float32_copy, float_types
from bnfold.runtime.onnx_draws import has_fixed_draws
from bnfold.runtime.onnx_lineage import output_lineages, output_logits
from bnfold.runtime.providers import (
    CPU,
    LeftNode,
    SessionSettings,
    Tuning,
    bound_run,
    caveats,
    open_session,
)
from bnfold.runtime.rounding import read_exactly, rounded, unrounded, with_digits_of_float16
from bnfold.runtime.runner import Lineage, Overflow, Run, Runner, failure

# A model with more bytes than this is opened for each run, so that two are never in memory at once.
_LARGE_BYTES = 2**29


@dataclass
class _Opened:
    # The inner tensors that it returns besides the outputs.
    exposed: list[str]
    # None for a large model, and once it is closed.
    session: Any


class OnnxRunner(Runner):
    def __init__(
        self,
        model: OnnxModel,
        provider: str,
        whole: OnnxRunner | None = None,
        settings: SessionSettings | None = None,
    ) -> None:
        """`whole` runs the model that this one is a subgraph of, and reports for both."""
        graph = model.proto.graph
        super().__init__(input_specs(graph), [value.name for value in graph.output], provider)
        self.model = model
        self.logits = dict(output_logits(model.proto))
        self.has_fixed_draws = has_fixed_draws(model.proto)
        self.has_guards = any(node.name.startswith(GUARD_PREFIX) for node in graph.node)
        self._is_subgraph = whole is not None
        self._settings: SessionSettings = settings or (
            whole._settings if whole else SessionSettings()
        )
        self._left: Counter[LeftNode] = whole._left if whole else Counter()
        # All runners that were made from one, and so may map the same files.
        self._family: WeakSet[OnnxRunner] = whole._family if whole else WeakSet()
        self._family.add(self)
        self._is_large = model.tensor_bytes() > _LARGE_BYTES
        self._float_types = float_types(model.proto)
        # What runs in its place, if onnxruntime cannot run its types.
        self._float32_copy: bytes | None = None
        self._opened: dict[Tuning, _Opened] = {}

    def open(self, inner: Sequence[str] = ()) -> Run:
        return self._open(inner, Tuning(is_subgraph=self._is_subgraph))

    def open_optimized(self) -> Run:
        # With its exact INT8 kernels, onnxruntime 1.23 aborts on a weight without a zero point.
        dequantizers = (
            n for n in protos.nodes(self.model.proto) if n.op_type == "DequantizeLinear"
        )
        tuning = Tuning(
            optimized=True,
            reorders_weights=not self._is_large,
            has_exact_int8=all(any(node.input[2:]) for node in dequantizers),
        )
        return self._open((), tuning)

    def open_for_timing(self, threads: int) -> Run:
        tuning = Tuning(optimized=True, is_timed=True, threads=threads)
        run = self._open((), tuning)
        if self.provider == CPU or self._float32_copy:
            return run
        return bound_run(self._opened[tuning].session, self.provider, self._settings)

    def close(self) -> None:
        """A session maps the model's files, and Windows does not let those be replaced."""
        for runner in self._family:
            for opened in runner._opened.values():
                opened.session = None

    def on_cpu(self) -> OnnxRunner:
        return self.on(CPU)

    def on(self, provider: str) -> OnnxRunner:
        other = OnnxRunner(self.model, provider, settings=self._settings)
        other._family = self._family
        self._family.add(other)
        return other

    def lineage(self, output: str) -> Lineage:
        # A sequence is run as the tensors in it, such as `y[0]`.
        lineage = self._lineages.get(output) or self._lineages.get(
            output.partition("[")[0], Lineage()
        )
        if "float64" in self._float_types and not self._opened:
            # Only loading it shows whether a float32 copy has to run.
            with suppress(CannotRun):
                self.open()
        if self._float32_copy:
            return replace(lineage, precision=coarsest([lineage.precision, "float32"]))
        return lineage

    def open_jittered(self, step: float, rng: Generator) -> Run | None:
        if self._is_large:
            return None
        proto = self.model.copy().native()
        exact = read_exactly(proto)
        for name, tensor in protos.stored_tensors(proto.graph).items():
            if tensor.data_type in FLOAT_NAMES and name not in exact:
                values = jittered(numpy_helper.to_array(tensor), step, rng)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        return OnnxRunner(OnnxModel(proto), self.provider, self).open()

    def rounded(self) -> OnnxRunner:
        other = OnnxRunner(with_digits_of_float16(self.model), self.provider, self)
        other.logits = self.logits
        return other

    def all_tensors(self, feed: Arrays) -> Arrays:
        names = [name for node in self.model.proto.graph.node for name in node.output if name]
        return self.open(names)(feed) | feed

    def first_overflow(self, feed: Arrays) -> Overflow | None:
        """For a model from `with_real_rounding`."""
        written = dict.fromkeys(
            name for node in self.model.proto.graph.node for name in node.output
        )
        sources = {spec.name: spec.name for spec in self.inputs if rounded(spec.name) in written}
        sources |= {name: unrounded(name) for name in written if unrounded(name) in written}
        if not sources:
            return None
        values = self.open([name for name in sources.values() if name in written])(feed) | feed
        for name, source in sources.items():
            sizes = np.abs(values[source])
            if np.isinf(sizes[np.isfinite(sizes)].astype(np.float16)).any():
                return Overflow(name, float(sizes[np.isfinite(sizes)].max()))
        return None

    def notes(self) -> list[Message]:
        notes = self.model.warnings.copy()
        if self._float32_copy:
            notes.append(Note.FLOAT32_COPY(precision=min(self._float_types - {"float32"})))
        for tuning in self._opened:
            notes += caveats(self.provider, tuning)
        for other in dict.fromkeys(node.provider for node in self._left):
            ops = {node.op: n for node, n in self._left.most_common() if node.provider == other}
            notes.append(
                Note.LEFT_TO_OTHER(
                    provider=self.provider,
                    other="the CPU" if other == CPU else other,
                    count=sum(ops.values()),
                    ops=some(list(ops)),
                )
            )
        if self.has_fixed_draws:
            notes.append(Note.FIXED_DRAWS())
        return notes

    @cached_property
    def _lineages(self) -> dict[str, Lineage]:
        return output_lineages(self.model.proto)

    def _open(self, inner: Sequence[str], tuning: Tuning) -> Run:
        """One session serves all who ask for inner tensors, and is replaced by a wider one."""
        for pair in transposed_products(self.model.proto) if tuning.optimized else ():
            if pair.crashes and (pair.has_cast or self.provider == CPU):
                raise CannotRun(Differs.CRASHES(name=pair.product.name or pair.product.output[0]))
        exposed = self._opened[tuning].exposed if tuning in self._opened else []
        if tuning not in self._opened or not set(inner) <= set(exposed):
            # The old one goes first, so that the two are not in memory together.
            self._opened.pop(tuning, None)
            exposed = list(dict.fromkeys([*exposed, *inner]))
            session = self._session(exposed, tuning)
            is_kept = tuning.is_timed or not self._is_large
            self._opened[tuning] = _Opened(exposed, session if is_kept else None)
        names = list(dict.fromkeys([*(self.outputs or ()), *inner]))

        def run(feed: Arrays) -> Arrays:
            opened = self._opened.get(tuning)
            session = (opened and opened.session) or self._session(inner, tuning)
            has_indices = self.has_guards or any(x.dtype.kind in "iu" for x in feed.values())
            if not tuning.is_timed and has_indices and self._run_on_cpu:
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
        if not self._float32_copy:
            try:
                session = self._load(self.model.serialized(), inner, tuning)
                # onnxruntime takes no array of bfloat16, even for a model that it can load.
                if "bfloat16" not in self._float_types:
                    return session
            except CannotRun:
                # A copy would hide that the model's own types do not fit together.
                is_sound = self._is_subgraph or not type_conflict(self.model)
                if self._float_types <= {"float32"} or not is_sound:
                    raise
            self._float32_copy = float32_copy(self.model)
        return self._load(self._float32_copy, inner, tuning)

    def _load(self, content: bytes, inner: Sequence[str], tuning: Tuning) -> Any:
        if extra := [ValueInfoProto(name=n) for n in inner if n not in (self.outputs or ())]:
            # Protobuf merges messages that are laid end to end, which spares parsing the model.
            content += ModelProto(graph=GraphProto(output=extra)).SerializeToString()
        is_trial = "bfloat16" in self._float_types and not self._float32_copy
        provider = CPU if is_trial else self.provider
        session, left = open_session(content, self.model.folder, provider, tuning, self._settings)
        self._left |= left
        return session

    def _run(self, session: Any, feed: Arrays, names: list[str]) -> Arrays:
        if self._float32_copy:
            feed = {
                name: x.astype(np.float32) if x.dtype.name in self._float_types else x
                for name, x in feed.items()
            }
        try:
            values = session.run(names, feed)
        except Exception as error:
            # Entering `failing_with` would show in the time of a small model.
            raise failure(error) from error
        results: Arrays = {}
        for name, value in zip(names, values, strict=True):
            results |= _flattened(name, value)
        if self._float32_copy:
            for output in self.model.proto.graph.output:
                if output.type.tensor_type.elem_type:
                    results[output.name] = results[output.name].astype(spec_of(output).dtype)
        return results


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """Sequences and maps, as the tensors in them."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flattened(f"{name}[{index}]", item)
    elif isinstance(value, dict):
        yield name, np.array(list(value.values()))
    elif value is not None:
        yield name, np.asarray(value)

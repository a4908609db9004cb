"""A PyTorch module, run by PyTorch. Imported only when there is one."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from bnfold.arrays import Array, Arrays, InputSpec, agree, coarsest, is_float
from bnfold.errors import CannotRun, InputError, failing_with
from bnfold.guards.state import carried_state, warm_up
from bnfold.inputs.perturbations import jittered
from bnfold.inputs.samples import as_arrays
from bnfold.options import InputOptions
from bnfold.runtime.runner import Lineage, Operation, Run, Runner, failure
from bnfold.runtime.torch_modes import FewerDigits, FixedDraws, Jitter, round_to_digits_of_float16
from bnfold.runtime.torch_recording import Recorder
from bnfold.torch_model.arrays import like, real_array, to_numpy, type_name
from bnfold.torch_model.calling import Nest, output_names
from bnfold.torch_model.compat.internals import pytree
from bnfold.torch_model.compat.tf32 import full_precision
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import all_axes, explain
from bnfold.torch_model.trace.copies import typical_tensor
from bnfold.torch_model.trace.state import repeatable, same_randomness

_PLAIN_VALUE = "plain value"


def device_for(provider: str) -> torch.device:
    name = provider.lower().removesuffix("executionprovider")
    if name not in ("cpu", "cuda") or (name == "cuda" and not torch.cuda.is_available()):
        raise InputError(
            f"the provider {provider} cannot run PyTorch models here: they run on cpu, or on cuda "
            "if torch finds a GPU (ONNX models need onnxruntime-gpu for that)"
        )
    return torch.device(name)


class TorchRunner(Runner):
    def __init__(self, model: TorchModel, device: torch.device | None = None) -> None:
        """It runs where it is, or as a copy on `device`."""
        self.trace, self.device = model.trace, device
        self._model = model.copy(device) if device else model
        self._flat, self._tensors = self._model.flat, self._model.example
        names = model.flat.calling.nest.names
        arrays = [to_numpy(tensor) for tensor in self._tensors]
        shapes = model.shapes or self._model.free_shapes(all_axes(self._tensors), names)
        specs = [
            InputSpec(name, x.dtype, shape)
            for name, x, shape in zip(names, arrays, shapes, strict=True)
        ]
        super().__init__(specs, None, f"PyTorch ({typical_tensor(self._flat.model).device})")
        self.example = dict(zip(names, arrays, strict=True))
        self._exported_names = model.output_names
        # The outputs of the ONNX model that it is compared with.
        self._partner_outputs: list[str] = []
        self._is_by_position = False
        # False where only its first call counts.
        self.shows_state = True
        # What changes the operations of a copy.
        self._mode: AbstractContextManager[Any] = nullcontext()

    def take_names_from(self, other: Runner, *, by_position: bool) -> None:
        """Tensors are paired by name where both sides have the same ones, and else by position."""
        assert self.example is not None
        self._partner_outputs, self._is_by_position = other.outputs or [], by_position
        self.has_fixed_draws = other.has_fixed_draws
        if len(other.inputs) != len(self.inputs):
            return
        theirs = other.inputs
        by_name = {spec.name: spec for spec in theirs}
        if not by_position and by_name.keys() == self.example.keys():
            theirs = [by_name[name] for name in self.example]
        self.inputs = [
            replace(own, name=spec.name, shape=spec.shape)
            for own, spec in zip(self.inputs, theirs, strict=True)
        ]
        self.example = {s.name: x for s, x in zip(theirs, self.example.values(), strict=True)}

    def in_own_terms(self, options: InputOptions) -> InputOptions:
        """Samples as flat tuples, and shapes under the names that the inputs have now."""
        current = [spec.name for spec in self.inputs]
        renamed = dict(zip(self._flat.calling.nest.names, current, strict=True))
        shapes = tuple(
            given._replace(name=renamed[given.name])
            if given.name in renamed and given.name not in current
            else given
            for given in options.shapes
        )
        return replace(options, samples=self._flattened(options.samples), shapes=shapes)

    def open(self, inner: Sequence[str] = ()) -> Run:
        return self._run

    def open_later(self) -> Run:
        return partial(self._run, is_later=True)

    def open_for_timing(self, threads: int) -> Run:
        torch.set_num_threads(threads or torch.get_num_threads())

        def run(feed: Arrays) -> Arrays:
            tensors = self._as_tensors(feed)
            with running_a_model(), torch.no_grad():
                # Fetching the results waits for a GPU to finish.
                return {str(index): to_numpy(y) for index, y in enumerate(self._flat(*tensors))}

        return run

    def lineage(self, output: str) -> Lineage:
        if output.startswith(_PLAIN_VALUE):
            return Lineage(is_constant=True)
        seen = self._lineages.get(output, Lineage())
        types = [type_name(x.dtype) for x in (typical_tensor(self._flat.model), *self._tensors)]
        is_partial = any(isinstance(m, torch.jit.ScriptModule) for m in self._flat.modules())
        return replace(seen, precision=coarsest([seen.precision, *types]), is_partial=is_partial)

    def open_jittered(self, step: float, rng: Generator) -> Run:
        other = self._copy()
        for tensor in (*other._flat.parameters(), *other._flat.buffers()):
            if tensor.is_floating_point() and tensor.layout == torch.strided:
                tensor.data = like(jittered(to_numpy(tensor), step, rng), tensor)
        other._mode = Jitter(step, rng)
        return other._run

    def rounded(self) -> TorchRunner:
        other = self._copy()
        for tensor in other._flat.parameters():
            round_to_digits_of_float16(tensor.data)
        other._mode = FewerDigits()
        return other

    def open_exact(self) -> Run | None:
        if self.state():
            return None
        other = self._copy()
        other._flat.double()
        return lambda feed: other._run(
            {name: x.astype(np.float64) if is_float(x.dtype) else x for name, x in feed.items()}
        )

    def operations(self, feed: Arrays) -> list[Operation]:
        tensors = self._as_tensors(feed)
        recorder = Recorder(tensors)
        with self._running(), recorder.watching(self._flat.model), recorder:
            return recorder.leading_to(self._flat.run(tensors)[1])

    def is_random(self, feed: Arrays) -> bool:
        if not self._partner_outputs:
            return False
        runs = []
        with same_randomness(self._flat), FixedDraws():
            for seed in range(4):
                torch.default_generator.manual_seed(seed)
                runs.append(self._run(feed).values())
        return not all(all(map(agree, runs[0], other)) for other in runs[1:])

    def state(self) -> list[str]:
        if not self.shows_state:
            return []
        with full_precision():
            return carried_state(self._flat, self._tensors)

    @cached_property
    def _lineages(self) -> dict[str, Lineage]:
        tensors = [tensor.clone() for tensor in self._tensors]
        with suppress(CannotRun):
            with self._running(), Recorder() as seen:
                nest, results = self._flat.run(tensors)
            pairs = zip(self._names_of(nest), results, strict=True)
            return {name: seen.lineage(y) for name, y in pairs if name and isinstance(y, Tensor)}
        return {}

    def _copy(self) -> TorchRunner:
        other = copy.copy(self)
        other._flat = self._model.copy().flat
        return other

    def _run(self, feed: Arrays, is_later: bool = False) -> Arrays:
        tensors = self._as_tensors(feed)
        pairs = zip(tensors, self._tensors, strict=True)
        if any(x.shape != usual.shape or not x.is_floating_point() for x, usual in pairs):
            with running_a_model():
                self._model.require_valid_indices(tensors)
        with self._running():
            if is_later:
                warm_up(self._flat, tensors)
            with self._mode:
                nest, results = self._flat.run(tensors)
            named = zip(self._names_of(nest), results, strict=True)
            arrays = {name: real_array(y) for name, y in named if name}
        # ONNX has no place for plain values, so only two modules are compared on them.
        if not self._partner_outputs:
            for position, value in nest.plain.items():
                arrays[f"{_PLAIN_VALUE} {position}"] = _plain_array(value)
        return arrays

    @contextmanager
    def _running(self) -> Iterator[None]:
        draws = FixedDraws() if self.has_fixed_draws else nullcontext()
        with full_precision(), repeatable(self._flat.model), running_a_model(), draws:
            yield

    def _names_of(self, returned: Nest) -> Sequence[str | None]:
        own, theirs = output_names(returned), self._partner_outputs
        if self._exported_names and len(self._exported_names) == len(own):
            return self._exported_names
        if len(theirs) == len(own) and (self._is_by_position or set(theirs) != set(own)):
            return theirs
        return own

    def _flattened(self, samples: Any) -> Any:
        if isinstance(samples, list):
            return [self._flattened(item) for item in samples]
        if isinstance(samples, str | os.PathLike | None):
            return samples
        if isinstance(samples, Mapping) and samples.keys() == {s.name for s in self.inputs}:
            return samples
        return tuple(x for x in pytree.tree_leaves(as_arrays(samples)) if isinstance(x, np.ndarray))

    def _as_tensors(self, feed: Arrays) -> list[Tensor]:
        pairs = zip(self.inputs, self._tensors, strict=True)
        return [like(feed[spec.name], example) for spec, example in pairs]


def running_a_model() -> AbstractContextManager[None]:
    return failing_with(partial(failure, explain=explain))


def _plain_array(value: Any) -> Array:
    if isinstance(value, float):
        return np.array(value, np.float32)
    return np.array(repr(value), object)

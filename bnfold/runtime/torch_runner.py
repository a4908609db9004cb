"""A PyTorch module, run by PyTorch. Imported only when there is one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnfold.errors import InputError
from bnfold.inputs.samples import as_arrays, first_arrays, pictures_for
from bnfold.runtime.runner import CannotRun, InputSpec, Run, Runner, Tensors, coarsest, failure
from bnfold.torch_model.arrays import like, to_numpy
from bnfold.torch_model.calling import Calling, Flat, output_names
from bnfold.torch_model.compat.internals import guards_of, pytree
from bnfold.torch_model.compat.tf32 import full_precision
from bnfold.torch_model.folded_module import FoldedModule
from bnfold.torch_model.model import SourceModule, TorchModel
from bnfold.torch_model.trace.capture import explain
from bnfold.torch_model.trace.copies import eval_copy, typical_tensor
from bnfold.torch_model.trace.state import carried_state, repeatable, warm_up
from bnfold.verification.regions.graph import Outline
from bnfold.verification.regions.torch_graph import TorchOutline, real_copy
from bnfold.verification.settings import Settings


def has_example(found: SourceModule, settings: Settings) -> bool:
    return bool(found.shape or settings.shapes) or not (found.example is settings.inputs is None)


def implied_example(found: SourceModule, settings: Settings) -> Any:
    if not has_example(found, settings):
        raise InputError(
            "a PyTorch model needs an example: pass example_inputs, or --shape or --inputs"
        )
    if (given := settings.inputs) is not None:
        given = given[0] if isinstance(given, list) and given else given
        is_file = isinstance(given, str | os.PathLike)
        return first_arrays(given, pictures_for(settings, found.shape)) if is_file else given
    if found.example is not None and not settings.shapes:
        return found.example
    rng = np.random.default_rng(0)
    shapes = settings.shapes or [(None, found.shape or ())]
    if all(name for name, _ in shapes):
        return {name: rng.standard_normal(shape) for name, shape in reversed(shapes)}
    # More shapes than the model has inputs are further sizes to check.
    count = Calling.required_count(found.module) or len(shapes)
    return tuple(rng.standard_normal(shape) for _, shape in shapes[:count])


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
        flat, example, shapes = model.flat, model.example, model.shapes
        if device:
            flat = Flat(eval_copy(flat.model, device), flat.calling)
            example = [tensor.to(device) for tensor in example]
        self._flat, self._tensors, self._trace, self._device = flat, example, model.trace, device
        self._output_names: list[str] | None = None
        self._by_position, self._exported = False, model.output_names
        arrays = [to_numpy(tensor) for tensor in example]
        batch = arrays[0].shape[:1]
        shapes = shapes or [
            tuple(
                "batch" if (axis, n) == (0, *batch) else f"{i}[{axis}]"
                for axis, n in enumerate(x.shape)
            )
            for i, x in enumerate(arrays)
        ]
        names, typical = flat.calling.nest.names, typical_tensor(flat.model)
        super().__init__(
            [
                InputSpec(*spec)
                for spec in zip(names, (x.dtype for x in arrays), shapes, strict=True)
            ],
            coarsest({str(t.dtype).removeprefix("torch.") for t in (typical, *example)}),
            f"PyTorch ({typical.device})",
            example=dict(zip(names, arrays, strict=True)),
        )

    def take_names_from(self, other: Runner, *, by_position: bool = False) -> None:
        """Tensors are paired by name where both sides have the same ones, and else by position."""
        assert self.example is not None
        if len(other.inputs) == len(self.inputs):
            theirs, by_name = other.inputs, {spec.name: spec for spec in other.inputs}
            if not by_position and by_name.keys() == self.example.keys():
                theirs = [by_name[name] for name in self.example]
            self.inputs = [
                replace(own, name=spec.name, shape=spec.shape)
                for own, spec in zip(self.inputs, theirs, strict=True)
            ]
            self.example = {s.name: x for s, x in zip(theirs, self.example.values(), strict=True)}
        self._output_names, self._by_position = other.outputs, by_position

    def renamed(self, shapes: Sequence[tuple[str | None, tuple[int, ...]]]) -> list[str]:
        """Shapes that were given by `forward`'s names, under the names that the inputs have now."""
        names = dict(zip(self._flat.calling.nest.names, (s.name for s in self.inputs), strict=True))
        return [f"{names.get(name or '', name or '')}={list(shape)}" for name, shape in shapes]

    def feed_from(self, inputs: Any) -> Any:
        """Samples with nested or plain arguments, as flat tuples."""
        if isinstance(inputs, list):
            return [self.feed_from(item) for item in inputs]
        if isinstance(inputs, str | os.PathLike | None):
            return inputs
        arrays = [x for x in pytree.tree_leaves(as_arrays(inputs)) if isinstance(x, np.ndarray)]
        is_flat = isinstance(inputs, Mapping) and inputs.keys() == {s.name for s in self.inputs}
        return inputs if is_flat else tuple(arrays)

    def outline(self) -> Outline | None:
        if not (trace := self._trace and self._trace()):
            return None
        return TorchOutline(trace, [spec.name for spec in self.inputs], trace.outputs, self._device)

    def accepts(self, feed: Tensors) -> bool:
        model, tensors = self._flat.model, self._as_tensors(feed)
        if isinstance(model, FoldedModule):
            return model.takes(tensors)
        try:
            if guards := guards_of(model):
                guards(*pytree.tree_leaves(self._flat.calling.unflatten(tensors)))
        except AssertionError:
            return False
        return True

    def state(self) -> list[str]:
        with full_precision():
            return carried_state(self._flat, self._tensors)

    def open(self, inner: Sequence[str] = ()) -> Run:
        return partial(self._run, is_later=False)

    def open_later(self) -> Run:
        return partial(self._run, is_later=True)

    def _run(self, feed: Tensors, is_later: bool) -> Tensors:
        try:
            with full_precision(), repeatable(self._flat.model):
                if is_later:
                    warm_up(self._flat, self._as_tensors(feed))
                nest, results = self._flat.run(self._as_tensors(feed))
                outputs = [to_numpy(real_copy(y)) for y in results]
        except Exception as error:
            raise failure(error, explain(error)) from error
        names, wanted = output_names(nest), self._output_names or []
        if self._exported and len(self._exported) == len(names):
            return {name: y for name, y in zip(self._exported, outputs, strict=True) if name}
        if len(wanted) == len(names) and (self._by_position or set(wanted) != set(names)):
            names = wanted
        arrays = dict(zip(names, outputs, strict=True))
        # ONNX has no place for plain values, so only two modules are compared on them.
        for position, value in () if wanted else nest.plain.items():
            self.constant_outputs.add(name := f"plain value {position}")
            arrays[name] = _plain_array(value)
        return arrays

    def open_for_timing(self, threads: int) -> Run:
        torch.set_num_threads(threads or torch.get_num_threads())

        def run(feed: Tensors) -> Tensors:
            try:
                with torch.no_grad():
                    # Fetching the results waits for a GPU to finish.
                    results = self._flat(*self._as_tensors(feed))
                    return {str(index): to_numpy(y) for index, y in enumerate(results)}
            except Exception as error:
                raise CannotRun(explain(error)) from error

        return run

    def _as_tensors(self, feed: Tensors) -> list[Tensor]:
        pairs = zip(self.inputs, self._tensors, strict=True)
        return [like(feed[spec.name], example) for spec, example in pairs]


def _plain_array(value: Any) -> Any:
    return (
        np.array(value, np.float32) if isinstance(value, float) else np.array(repr(value), object)
    )

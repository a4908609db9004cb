"""A PyTorch module that is ours to run, with the tensors of an example call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from bnfold.errors import GuardError, InputError
from bnfold.inputs.images import ImageFormat
from bnfold.report.messages import Refuse
from bnfold.torch_model.arrays import from_numpy, type_name
from bnfold.torch_model.calling import Call, Calling, Flat, Nest
from bnfold.torch_model.compat.internals import pytree
from bnfold.torch_model.compat.tf32 import full_precision
from bnfold.torch_model.trace.capture import Axes, ModelFails, batch_axes, dimension, run_example
from bnfold.torch_model.trace.copies import eval_copy, typical_tensor
from bnfold.torch_model.trace.rebinding import OriginalUntouched


@dataclass(frozen=True)
class SourceModule:
    """The user's own module, which must not be changed."""

    module: nn.Module
    # What the model itself says about its input, if anything.
    shape: tuple[int, ...] | None = None
    example: Any = None
    images: ImageFormat | None = None
    # It came from a file or a hub, so its user may not know its type.
    is_loaded: bool = False
    # Its library has put the checkpoint into it already.
    has_given_weights: bool = False

    @staticmethod
    def of(module: nn.Module) -> SourceModule:
        """timm and Lightning models carry their own input."""
        config, shape = getattr(module, "pretrained_cfg", {}), None
        if size := config.get("input_size"):
            # The configuration is that of the pretrained weights, whatever `in_chans` was.
            first = dict(module.named_modules()).get(config.get("first_conv"))
            channels = getattr(module, "in_chans", getattr(first, "in_channels", size[0]))
            shape = 1, channels, *size[1:]
        images = ImageFormat.fitting(config.get("mean"), config.get("std"), shape)
        return SourceModule(module, shape, getattr(module, "example_input_array", None), images)

    @staticmethod
    def of_program(program: ExportedProgram) -> SourceModule:
        example = program.example_inputs and Call(*program.example_inputs)
        return SourceModule(program.module(), example=example)

    @property
    def traced_shapes(self) -> list[tuple[int | str, ...]] | None:
        """Those that the module of an ExportedProgram declares, as an ONNX file does."""
        if not isinstance(self.module, fx.GraphModule):
            return None
        values = [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]
        return [tuple(map(dimension, x.shape)) for x in values if isinstance(x, Tensor)] or None

    @property
    def unexpected_precision(self) -> str | None:
        """A 16-bit type that its user may not know of."""
        name = type_name(typical_tensor(self.module).dtype)
        return name if self.is_loaded and name.endswith("16") else None


@dataclass(frozen=True)
class Trace:
    """A graph that can be run, with the user's names for its nodes. One name has one meaning."""

    module: fx.GraphModule
    labels: dict[str, str]
    outputs: list[str]


@dataclass(frozen=True)
class TorchModel:
    flat: Flat
    example: list[Tensor]
    # Names mark the dynamic sizes. Without shapes, any size may be tried.
    shapes: Sequence[tuple[int | str, ...]] | None = None
    # For the check by regions.
    trace: Trace | None = None
    # A name for each tensor that it returns, or None for one that an export leaves out.
    output_names: Sequence[str | None] | None = None
    # What it returns for the example, if it has run on that.
    returns: Nest | None = None

    def run(self, tensors: list[Tensor] | None = None) -> tuple[Nest, list[Tensor]]:
        """On these or the example. Raises ModelFails."""
        return run_example(self.flat, tensors or self.example)

    def takes(self, tensors: list[Tensor]) -> bool:
        with suppress(InputError):
            self.require_valid_indices(tensors)
            self.run(tensors)
            return True
        return False

    def with_module(self, module: nn.Module) -> TorchModel:
        return replace(self, flat=Flat(module, self.flat.calling))

    def copy(self, device: torch.device | None = None) -> TorchModel:
        moved = replace(self, example=[x.to(device) for x in self.example])
        return moved.with_module(eval_copy(self.flat.model, device))

    @cached_property
    def batch_axes(self) -> Axes:
        return batch_axes(self.flat, self.example)

    def free_shapes(self, axes: Axes, names: Sequence[str]) -> list[tuple[int | str, ...]]:
        """With a name on each of these axes. Inputs as long as the first share its batch."""

        def name_of(index: int, axis: int) -> str:
            is_as_long = (self.example[index].shape[axis],) == self.example[0].shape[:1]
            is_batch = axis in self.batch_axes[index] and is_as_long
            return "batch" if is_batch else f"{names[index]}_dim{axis}"

        return [
            tuple(name_of(i, axis) if axis in axes[i] else n for axis, n in enumerate(x.shape))
            for i, x in enumerate(self.example)
        ]

    def require_valid_indices(self, tensors: Sequence[Tensor]) -> None:
        """Raises ModelFails, where an index out of range would end a GPU's context for good."""
        if self._on_cpu:
            self._on_cpu.run([tensor.cpu() for tensor in tensors])

    @cached_property
    def _on_cpu(self) -> TorchModel | None:
        """None if it is there anyway, or cannot run there."""
        if all(tensor.is_cpu for tensor in self.example):
            return None
        other = self.copy(torch.device("cpu"))
        return other if other.takes(other.example) else None

    @staticmethod
    def of(module: nn.Module, example: Any, dtype: Any = None) -> TorchModel:
        """A private copy in eval mode. Arrays in the example become tensors that suit it."""
        original, module = module, eval_copy(module)
        if dtype is not None:
            wanted = getattr(torch, type_name(dtype), None)
            if wanted not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
                raise InputError(Refuse.BAD_DTYPE(given=dtype))
            module = module.to(wanted)
        typical = typical_tensor(module)

        def as_tensor(array: Any) -> Tensor:
            tensor = from_numpy(array).to(typical.device)
            return tensor.to(typical.dtype) if tensor.is_floating_point() else tensor

        example = dict(example) if isinstance(example, Mapping) else example
        calling, tensors = Calling.of(module, pytree.tree_map_only(np.ndarray, as_tensor, example))
        # Where some are on its device already, the others are meant to be elsewhere.
        if all(x.device != typical.device for x in tensors) and typical.numel():
            tensors = [x.to(typical.device) for x in tensors]
        if dtype is not None:
            tensors = [x.to(wanted) if x.is_floating_point() else x for x in tensors]
        flat = Flat(module, calling)
        returns = None
        # Whoever runs it next says why it fails, if that is not the reason.
        with suppress(ModelFails, GuardError), full_precision():
            returns, _ = run_example(flat, tensors, OriginalUntouched(original))
        return TorchModel(flat, tensors, returns=returns)


def computes_in_float16(model: SourceModule | TorchModel) -> bool:
    module = model.module if isinstance(model, SourceModule) else model.flat
    return typical_tensor(module).dtype == torch.float16

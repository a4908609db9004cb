"""Replace the moving statistics of a model's BatchNorms by those of a data set.

A layer's input depends on the statistics of the layers before it, so no single pass can be exact.
The first pass estimates all layers and finds their order. Each later pass measures one layer,
with those before it already final, and stops there.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnfold.errors import InputError, pass_on
from bnfold.nn.conversion import Model, require_module
from bnfold.nn.distributed import count_ranks
from bnfold.nn.layers import BatchNorm
from bnfold.nn.moments import channel_moments, pool_moments, values_per_channel
from bnfold.report.messages import some
from bnfold.torch_model.compat.internals import TorchBatchNorm, base_of, pytree, unwrapped
from bnfold.torch_model.frozen import is_frozen
from bnfold.torch_model.names import is_batch_norm

Forward = Callable[[Any, Any], object]


def recalibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    exact: bool = True,
    sync: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> Model:
    """Set each BatchNorm's statistics to those of its input over `batches`, in eval mode.

    Works in place, on any layer that is not frozen and that calls `F.batch_norm`, and returns
    the model. Modes are restored, and after an error so are the statistics.

    Args:
        model: Any module, also inside DistributedDataParallel or `torch.compile`.
        batches: Tensors, `(input, label, ...)` sequences or dicts of keyword arguments, of any
            sizes. An iterator is held in memory if `exact`, as it must be read repeatedly.
        forward: Called as `forward(model, batch)`, for batches of any other form.
        exact: Take one pass for each layer. `False` takes one in all, which gives an estimate.
        sync: Pool the batches of all ranks, each of which must make this call.
        process_group: The ranks that `sync` spans; all by default.

    Example:
        >>> import bnfold, torch
        >>> from torch import nn
        >>> batches = torch.tensor([[1.0], [3.0], [5.0], [7.0]]).split(2)
        >>> bnfold.nn.recalibrate(nn.BatchNorm1d(1), batches).running_mean
        tensor([4.])
    """
    require_module(model)
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise InputError(
            f"expected an iterable of batches, but got {type(batches).__name__}: "
            "pass a DataLoader, a list or tensor.split(batch_size)"
        )
    # DistributedDataParallel's forward would wait for ranks that have fewer batches.
    inner = unwrapped(model)
    layers = _find_layers(inner)
    if exact and isinstance(batches, Iterator):
        batches = list(batches)
    passes = _Passes(inner, layers, batches, forward or _forward_batch, sync, process_group)

    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        _eval_mode(inner),
        _restored_on_error(layers),
    ):
        reached = passes.estimate_all()
        if exact:
            for layer in reached:
                passes.measure(layer)
    if missed := [layer.name for layer in layers if layer not in reached]:
        warnings.warn(
            f"no batch reached {', '.join(missed)} in eval mode, by way of F.batch_norm: "
            "their statistics are unchanged",
            stacklevel=2,
        )
    return model


@dataclass(frozen=True)
class _Moments:
    """In float64 on the CPU, so that thousands of batches add no error, on any device."""

    count: int
    mean: Tensor
    var: Tensor

    @classmethod
    def of(cls, x: Tensor) -> _Moments:
        mean, var = channel_moments(x)
        return cls(values_per_channel(x), mean.cpu().double(), var.cpu().double())

    @classmethod
    def pooled(cls, parts: Iterable[_Moments | None]) -> _Moments | None:
        present = [part for part in parts if part is not None]
        if not present:
            return None
        mean, var = pool_moments(
            present[0].mean.new_tensor([part.count for part in present]),
            torch.stack([part.mean for part in present]),
            torch.stack([part.var for part in present]),
        )
        return cls(sum(part.count for part in present), mean, var)


@dataclass(eq=False)
class _Layer:
    name: str
    mean: Tensor
    var: Tensor
    unbiased: bool
    seen: _Moments | None = None
    # The most calls in one forward, and the most layers that ran before its first call.
    calls: int = 0
    depth: int = 0

    def add(self, x: Tensor) -> None:
        self.seen = _Moments.pooled([self.seen, _Moments.of(x)])

    def store(self) -> None:
        if self.seen is not None:
            count = self.seen.count
            correction = count / (count - 1) if self.unbiased and count > 1 else 1
            self.mean.copy_(self.seen.mean.view(self.mean.shape))
            self.var.copy_(self.seen.var.view(self.var.shape) * correction)


class _LayerMeasured(Exception):
    """Ends a forward whose remaining layers are of no interest."""


@dataclass
class _Passes:
    model: nn.Module
    layers: list[_Layer]
    batches: Iterable[Any]
    forward: Forward
    sync: bool
    group: dist.ProcessGroup | None

    def estimate_all(self) -> list[_Layer]:
        """Return the layers that the data reached, in the order in which they run."""
        calls: Counter[_Layer] = Counter()

        def observe(layer: _Layer, x: Tensor) -> None:
            if layer not in calls:
                layer.depth = max(layer.depth, len(calls))
            calls[layer] += 1
            layer.calls = max(layer.calls, calls[layer])
            layer.add(x)
            # Later layers then see the best estimate so far, whatever the old statistics were.
            layer.store()

        has_data = False
        for batch in self.batches:
            calls.clear()
            has_data |= all(x.numel() for x in pytree.tree_leaves(batch) if isinstance(x, Tensor))
            with _Observer(self.layers, observe):
                self.forward(self.model, batch)

        ranks = self._gather([(layer.seen, layer.calls, layer.depth) for layer in self.layers])
        for layer, findings in zip(self.layers, zip(*ranks, strict=True), strict=True):
            seen, most_calls, depths = zip(*findings, strict=True)
            layer.calls, layer.depth = max(most_calls), max(depths)
            if layer.calls:
                _settle(layer, seen)
        reached = [layer for layer in self.layers if layer.calls]
        if not reached and not has_data:
            raise InputError("no data reached a BatchNorm: are the batches empty?")
        if not reached:
            names = some([layer.name for layer in self.layers])
            raise InputError(f"no batch reached {names} in eval mode, by way of F.batch_norm")
        return sorted(reached, key=lambda layer: layer.depth)

    def measure(self, layer: _Layer) -> None:
        def observe(_: _Layer, x: Tensor) -> None:
            layer.add(x)
            if layer.calls == 1:
                raise _LayerMeasured

        layer.seen = None
        for batch in self.batches:
            with suppress(_LayerMeasured), _Observer([layer], observe):
                self.forward(self.model, batch)
        _settle(layer, self._gather(layer.seen))

    def _gather(self, own: Any) -> list[Any]:
        gathered = [own] * (count_ranks(self.group) if self.sync else 1)
        if len(gathered) > 1:
            dist.all_gather_object(gathered, own, self.group)
        return gathered


def _settle(layer: _Layer, ranks: Iterable[_Moments | None]) -> None:
    layer.seen = _Moments.pooled(ranks)
    if layer.seen is None:
        raise InputError(
            f"the batches reached {layer.name} on the first pass but not on a later one: "
            "pass them as a list, or use exact=False"
        )
    if layer.seen.count < 2:
        raise InputError(f"{layer.name} needs more than one value per channel: pass more data")
    layer.store()
    if not (layer.mean.isfinite().all() and layer.var.isfinite().all()):
        raise InputError(f"the statistics of {layer.name} are not finite: check the batches")


class _Observer(TorchFunctionMode):
    """Shows `observe` what each layer normalizes.

    A module hook would not do: a subclass may transpose or reshape its input first.
    """

    def __init__(self, layers: list[_Layer], observe: Callable[[_Layer, Tensor], None]) -> None:
        super().__init__()
        self.layers = {id(layer.mean): layer for layer in layers}
        self.observe = observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and args[1] is not None:
            x, mean = args[:2]
            layer = self.layers.get(id(mean)) or self.layers.get(id(base_of(mean)))
            if layer is not None and x.numel() > 0:
                if mean.numel() != layer.mean.numel():
                    raise InputError(
                        f"{layer.name} uses {mean.numel()} of its {layer.mean.numel()} channels, "
                        "and one set of statistics cannot serve every width: freeze it first"
                    )
                if x.shape[1:2] != mean.shape:
                    raise InputError(
                        f"{layer.name} has {len(mean)} channels, "
                        f"but its input has shape {tuple(x.shape)}"
                    )
                self.observe(layer, x)
        return pass_on(func, args, kwargs)


def _find_layers(model: nn.Module) -> list[_Layer]:
    layers: dict[int, _Layer] = {}
    for name, module in model.named_modules():
        if not is_frozen(module) and (statistics := _statistics_of(module)):
            unbiased = module.unbiased if isinstance(module, BatchNorm) else True
            layers.setdefault(id(statistics[0]), _Layer(name or "the model", *statistics, unbiased))
    if not layers:
        raise InputError(
            "the model has no BatchNorm module that keeps statistics and is not frozen"
        )
    return list(layers.values())


def _statistics_of(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    mean: Tensor | None
    var: Tensor | None
    if isinstance(module, TorchBatchNorm):
        mean, var = module.running_mean, module.running_var
    elif _is_hand_written(module) and list(module.parameters(recurse=False)):
        # One without parameters is a frozen BN of another library's.
        buffers = list(module.named_buffers(recurse=False))
        mean, var = (next((x for n, x in buffers if word in n), None) for word in ("mean", "var"))
    else:
        return None
    return None if mean is None or var is None else (mean, var)


def _is_hand_written(module: nn.Module) -> bool:
    is_instance_norm = isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d)
    return is_batch_norm(module) and not is_instance_norm


def _forward_batch(model: nn.Module, batch: Any) -> object:
    device = next(model.parameters(), next(model.buffers())).device
    if isinstance(batch, Mapping):
        moved = {key: v.to(device) if isinstance(v, Tensor) else v for key, v in batch.items()}
        return model(**moved)
    x = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(x, Tensor):
        raise InputError(
            "a batch must be a tensor, an (input, label) pair or a dict of keyword arguments, "
            f"but its input is {type(x).__name__}: pass forward=lambda model, batch: ..."
        )
    return model(x.to(device))


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        # A model may override train() to do more than set the flags.
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training


@contextmanager
def _restored_on_error(layers: list[_Layer]) -> Iterator[None]:
    saved = [(buffer, buffer.clone()) for layer in layers for buffer in (layer.mean, layer.var)]
    try:
        yield
    except BaseException:
        for buffer, values in saved:
            buffer.copy_(values)
        raise

"""Give models of either format their runners, with the same names for the same tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from bnfold.errors import CannotRun, UndecidedError
from bnfold.inputs.plan import InputPlan
from bnfold.onnx_model.io.saving import on_disk
from bnfold.onnx_model.model import OnnxModel
from bnfold.options import CheckOptions, InputOptions
from bnfold.runtime.onnx_draws import with_fixed_draws
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.providers import SessionSettings, resolve_provider
from bnfold.runtime.runner import Runner

if TYPE_CHECKING:
    import torch

    from bnfold.torch_model.model import SourceModule, TorchModel

Model: TypeAlias = "OnnxModel | TorchModel | SourceModule"


@contextmanager
def onnx_runner(
    model: OnnxModel, provider: str, options: CheckOptions, *, keeps_draws: bool = False
) -> Iterator[OnnxRunner]:
    settings = SessionSettings.of(options)
    with (
        on_disk(model if keeps_draws else with_fixed_draws(model)) as readable,
        closing(OnnxRunner(readable, resolve_provider(provider), settings=settings)) as runner,
    ):
        yield runner


def device_of(provider: str, options: CheckOptions, *, beside_onnx: bool) -> torch.device | None:
    """Where a module has to be moved to, if anywhere.

    Unless each side is given a provider, it moves for "cuda" alone, and not when that is meant
    for an ONNX model.
    """
    from bnfold.runtime.torch_runner import device_for

    if options.reference_provider is not None:
        return device_for(provider)
    if beside_onnx:
        return None
    device = device_for(provider)
    return None if device.type == "cpu" else device


@contextmanager
def paired_runners(
    models: Sequence[Model],
    inputs: InputOptions,
    options: CheckOptions,
    *,
    by_position: bool = False,
    keeps_draws: bool = False,
) -> Iterator[tuple[list[Runner], InputPlan]]:
    """A runner for each model, and the inputs for the first, which is the reference."""
    providers = [options.provider_of_reference] + [options.provider] * (len(models) - 1)
    with ExitStack() as stack:
        runners: dict[int, Runner] = {}
        modules: dict[int, TorchModel | SourceModule] = {}
        for index, model in enumerate(models):
            if isinstance(model, OnnxModel):
                opened = onnx_runner(model, providers[index], options, keeps_draws=keeps_draws)
                runners[index] = stack.enter_context(opened)
            else:
                modules[index] = model
        onnx = next(iter(runners.values()), None)
        flat_inputs = inputs
        for index, module in modules.items():
            from bnfold.runtime.torch_runner import TorchRunner
            from bnfold.torch_model.pairs import with_complex_inputs_as_pairs

            device = device_of(providers[index], options, beside_onnx=onnx is not None)
            ours = _with_example(module, [*modules.values()], onnx, inputs)
            runner = TorchRunner(with_complex_inputs_as_pairs(ours) if onnx else ours, device)
            if runners:
                runner.take_names_from(next(iter(runners.values())), by_position=by_position)
            runners[index] = runner
            flat_inputs = runner.in_own_terms(inputs)
        plan = InputPlan.of(flat_inputs, runners[0].inputs, runners[0].example)
        yield [runners[index] for index in range(len(models))], plan


def _with_example(
    module: TorchModel | SourceModule,
    modules: list[TorchModel | SourceModule],
    onnx: Runner | None,
    inputs: InputOptions,
) -> TorchModel:
    """A module that says nothing of its input borrows from another model."""
    from bnfold.torch_model.examples import has_example, implied_example
    from bnfold.torch_model.model import SourceModule, TorchModel

    if isinstance(module, TorchModel):
        return module
    sources = [other for other in modules if isinstance(other, SourceModule)]
    donor = next((other for other in (module, *sources) if has_example(other, inputs)), None)
    if not onnx or (donor and not inputs.shapes) or inputs.samples is not None:
        example = implied_example(replace(donor or module, module=module.module), inputs)
        model = TorchModel.of(module.module, example)
        shapes = next(filter(None, (other.traced_shapes for other in sources)), None)
        return replace(model, shapes=shapes) if len(shapes or ()) == len(model.example) else model
    try:
        feed = InputPlan.of(inputs, onnx.inputs, None).running_feed(onnx.open())
    except CannotRun as error:
        raise UndecidedError(f"the ONNX model could not be run: {error}") from error
    return TorchModel.of(module.module, tuple(feed.values()))

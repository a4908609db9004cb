"""Give models of either format their runners, with the same names for the same tensors."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from bnfold.errors import UndecidedError
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.saving import on_disk
from bnfold.report import Check
from bnfold.verification.check import Folds, Plan, check
from bnfold.verification.generated import SIGNALS, generate
from bnfold.verification.onnx_runner import OnnxRunner
from bnfold.verification.providers import resolve_provider
from bnfold.verification.runner import CannotRun, Run, Runner, Tensors
from bnfold.verification.settings import Settings
from bnfold.verification.sizes import first_choices


def check_models(models: Sequence[Any], settings: Settings, folds: Folds | None = None) -> Check:
    """Compare the second model with the first. `folds` is for bnfold's own work."""
    unfolded = [folds.unfolded] if folds and folds.unfolded else []
    with runners_for([*models, *unfolded], settings, bool(unfolded)) as (runners, settings):
        reference, candidate, *stand_in = runners
        reference.stand_in = next(iter(stand_in), None)
        if folds and isinstance(candidate, OnnxRunner):
            # A tensor from an inlined function has no name in the original.
            original = reference.stand_in or reference
            known = [
                n for n in folds.boundaries if n in original.parents and n in candidate.parents
            ]
            is_all = bool(known) if stand_in else known == folds.boundaries
            folds = replace(folds, boundaries=known, are_covered=folds.are_covered and is_all)
        elif folds and settings.provider.lower().startswith("cuda"):
            folds = Folds([], False)
        return check(reference, candidate, Plan.of(settings, reference, folds))


@contextmanager
def runners_for(
    models: Sequence[Any], settings: Settings, is_export: bool = False
) -> Iterator[tuple[list[Runner], Settings]]:
    """Each is an OnnxModel, a TorchModel or a Found. The settings come back in their names."""
    with ExitStack() as stack:
        runners: dict[int, Runner] = {
            i: OnnxRunner(stack.enter_context(on_disk(model)), resolve_provider(settings.provider))
            for i, model in enumerate(models)
            if isinstance(model, OnnxModel)
        }
        partner, flattened = next(iter(runners.values()), None), settings
        modules = {i: model for i, model in enumerate(models) if i not in runners}
        for index, model in modules.items():
            from bnfold.verification.torch_runner import TorchRunner, device_for

            model = _with_example(model, list(modules.values()), partner, settings)
            runner = TorchRunner(model, None if partner else device_for(settings.provider))
            if runners:
                runner.take_names_from(partner or runners[min(modules)], by_position=is_export)
            runners[index] = runner
            shape = runner.renamed(settings.shapes) if is_export else settings.shape
            flattened = replace(settings, inputs=runner.feed_from(settings.inputs), shape=shape)
        yield [runners[index] for index in range(len(models))], flattened


def _with_example(
    found: Any, modules: list[Any], partner: Runner | None, settings: Settings
) -> Any:
    """A module that says nothing of its input borrows from another model."""
    from bnfold.torch_model.model import TorchModel
    from bnfold.verification.torch_runner import has_example, implied_example

    if isinstance(found, TorchModel):
        return found
    donor = next((other for other in (found, *modules) if has_example(other, settings)), None)
    if not partner or (donor and not settings.shapes) or settings.inputs is not None:
        example = implied_example(replace(donor or found, module=found.module), settings)
        return TorchModel.of(found.module, example)
    try:
        feed = running_feed(partner, partner.open(), settings)
    except CannotRun as error:
        raise UndecidedError(f"the ONNX model could not be run: {error}") from error
    return TorchModel.of(found.module, tuple(feed.values()))


def running_feed(runner: Runner, run: Run, settings: Settings) -> Tensors:
    plan, errors = Plan.of(settings, runner), []
    if plan.samples or (runner.example and not plan.shapes):
        return plan.samples[0].feed if plan.samples else runner.example or {}
    for shapes in first_choices(runner.inputs, plan.shapes[0] if plan.shapes else {}):
        feed = generate(runner.inputs, shapes, SIGNALS[0], runner.example)
        try:
            run(feed)
            return feed
        except CannotRun as error:
            errors.append(error)
    raise errors[0]

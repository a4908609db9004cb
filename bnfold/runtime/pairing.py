"""Give models of either format their runners, with the same names for the same tensors."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from typing import Any

from bnfold.errors import UndecidedError
from bnfold.inputs.plan import Given
from bnfold.inputs.shapes import first_choices
from bnfold.inputs.signals import SIGNALS, generate
from bnfold.onnx_model.analysis.names import ends, rename_ends
from bnfold.onnx_model.io.saving import on_disk
from bnfold.onnx_model.model import OnnxModel
from bnfold.provenance import Provenance
from bnfold.report.records import Check, Regions
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.providers import CPU, resolve_provider
from bnfold.runtime.raw_input_runner import FromFrames
from bnfold.runtime.runner import CannotRun, Run, Runner, Tensors
from bnfold.verification.judge import Case, check
from bnfold.verification.regions.graph import Outline
from bnfold.verification.regions.onnx_graph import OnnxOutline
from bnfold.verification.settings import Settings


def check_models(
    reference: Any, candidate: Any, settings: Settings, provenance: Provenance | None = None
) -> Check:
    """`provenance` is for bnfold's own work."""
    if provenance and provenance.parts is not None:
        return _check_in_parts(reference, candidate, settings, provenance)
    found = _check(reference, candidate, settings, provenance)
    # PyTorch's devices go by other names.
    ran_on = {found.provider, found.reference_provider or CPU} - {CPU}
    suspects = " or ".join(sorted(name for name in ran_on if name.endswith("ExecutionProvider")))
    if found.verdict != "different" or not (found.inputs and suspects):
        return found
    # A kernel may be wrong where the models are not.
    on_cpu = replace(settings, provider="cpu", reference_provider=None)
    if not _check(reference, candidate, on_cpu, provenance):
        return found
    blame = f"on the CPU the models agree, so this comes from {suspects}"
    return replace(found, reason=f"{found.reason}; {blame}")


def _check_in_parts(reference: Any, candidate: Any, settings: Settings, whole: Provenance) -> Check:
    """Each part on what the example gave it, and then the whole for its wiring."""
    checks, own = [], replace(settings, inputs=None, shape=None)
    for name, (original, result, provenance) in (whole.parts or {}).items():
        part = _check(original, result, own, provenance)
        if not part:
            return replace(part, reason=f"in {name}, {part.reason}")
        checks.append(
            replace(part, holds_for=tuple(f"{x} (of what {name} is given)" for x in part.holds_for))
        )
    found = _check(reference, candidate, settings, whole)
    counts = (astuple(part.regions)[:3] for part in checks if part.regions)
    inner = (tensor for part in checks for tensor in part.tensors if tensor.role == "inner")
    return replace(
        found,
        tensors=(*inner, *found.tensors),
        regions=Regions(*map(sum, zip((0, 0, 0), *counts, strict=True))),  # type: ignore[arg-type]
        holds_for=tuple(words for part in checks for words in part.holds_for),
    )


def _check(
    reference: Any, candidate: Any, settings: Settings, provenance: Provenance | None
) -> Check:
    if settings.by_position and all(isinstance(m, OnnxModel) for m in (reference, candidate)):
        rename_ends(candidate.proto.graph, *ends(reference.proto.graph))
        candidate.content = None
    unfolded = [provenance.unfolded] if provenance and provenance.unfolded else []
    with runners_for([reference, candidate, *unfolded], settings, provenance) as (
        runners,
        settings,
    ):
        before = 2 if unfolded else 0
        a, b = (_outline(runners[at]) for at in (before, 1))
        onnx = (found for found in (b, a) if isinstance(found, OnnxOutline))
        chosen = next((outline.after("choose") for outline in onnx), set())
        outlines = (a, b) if a and b and type(a) is type(b) else None
        spans = runners[before].provider != runners[1].provider
        return check(Case(runners[0], runners[1], outlines, provenance, chosen, spans), settings)


def _outline(runner: Any) -> Outline | None:
    runner = runner.inner if isinstance(runner, FromFrames) else runner
    return OnnxOutline.of(runner) if isinstance(runner, OnnxRunner) else runner.outline()


@contextmanager
def runners_for(
    models: Sequence[Any], settings: Settings, provenance: Provenance | None = None
) -> Iterator[tuple[list[Runner], Settings]]:
    """Each is an OnnxModel, a TorchModel or a SourceModule. The settings come back in their names.

    The second is the candidate, and all others count as references.
    """
    providers = [settings.provider_of(is_reference=index != 1) for index in range(len(models))]
    with ExitStack() as stack:
        runners: dict[int, Runner] = {
            i: OnnxRunner(stack.enter_context(on_disk(model)), resolve_provider(providers[i]))
            for i, model in enumerate(models)
            if isinstance(model, OnnxModel)
        }
        is_export = bool(provenance and provenance.unfolded)
        if provenance and provenance.raw_input:
            runners[1] = FromFrames(runners[1], provenance.raw_input)
        partner, flattened = next(iter(runners.values()), None), settings
        modules = {i: model for i, model in enumerate(models) if i not in runners}
        for index, model in modules.items():
            from bnfold.runtime.torch_runner import TorchRunner, device_for

            model = _with_example(model, list(modules.values()), partner, settings)
            # Unless each side is given a provider, a module moves for "cuda" alone, and not
            # when that is meant for an ONNX model.
            is_chosen = settings.reference_provider is not None
            device = device_for(providers[index]) if is_chosen or not partner else None
            runner = TorchRunner(model, device if is_chosen or str(device) == "cuda" else None)
            if runners:
                runner.take_names_from(
                    partner or runners[min(modules)], by_position=is_export or settings.by_position
                )
            runners[index] = runner
            shape = runner.renamed(settings.shapes) if is_export else settings.shape
            flattened = replace(settings, inputs=runner.feed_from(settings.inputs), shape=shape)
        yield [runners[index] for index in range(len(models))], flattened


def _with_example(
    found: Any, modules: list[Any], partner: Runner | None, settings: Settings
) -> Any:
    """A module that says nothing of its input borrows from another model."""
    from bnfold.runtime.torch_runner import has_example, implied_example
    from bnfold.torch_model.model import TorchModel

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
    given, errors = Given.of(settings, runner), []
    if given.samples or (runner.example and not given.shapes):
        return given.samples[0].feed if given.samples else runner.example or {}
    for shapes in first_choices(runner.inputs, given.shapes[0] if given.shapes else {}):
        feed = generate(runner.inputs, shapes, SIGNALS[0], runner.example)
        try:
            run(feed)
            return feed
        except CannotRun as error:
            errors.append(error)
    raise errors[0]

"""`bnfold.verify`, and timing models side by side."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from bnfold.api.checking import Settings, Shape, onnx_subject
from bnfold.api.sources import Named, open_model
from bnfold.errors import UndecidedError
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.reader import read
from bnfold.report import Check
from bnfold.verification.sizes import first_choices
from bnfold.verification.subject import CannotRun, Run, Subject, Tensors, format_shape
from bnfold.verification.timing import Latency, time_in_turns

if TYPE_CHECKING:
    from bnfold.torch_model.finding import Found

log = logging.getLogger(__name__)


def verify(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
) -> Check:
    """Compare two models, each an `nn.Module`, an `onnx.ModelProto` or an ONNX file.

    Args:
        inputs: What to run instead of generated inputs: an array or a tensor, a tuple or a dict of
            them, a list of such samples, or a file or a folder.
        shape: Sizes for dynamic dimensions, such as `"1x3x224x224"` or `{"x": (1, 3, 224, 224)}`.
        provider: The onnxruntime provider, such as "cuda".
        rtol, atol: Replace the measured limit with `atol + rtol * size of the channel`.

    Returns:
        A check that is true only if the verdict is "equivalent".
    """
    return verify_models(reference, candidate, Settings(inputs, shape, provider, rtol, atol))


def verify_models(reference: Any, candidate: Any, settings: Settings) -> Check:
    opened = [open_model(reference), open_model(candidate)]
    with _subjects(opened, settings) as ((a, b), flattened):
        check = flattened.run(a, b)
    if check.verdict == "undecided":
        _name_any_damage(opened)
    return check


def _name_any_damage(models: Sequence[OnnxModel | Found]) -> None:
    """Reading a model as a fold does finds causes that onnxruntime words badly, or misses."""
    for model in models:
        if isinstance(model, OnnxModel):
            with model.named():
                read(model)


@dataclass(frozen=True)
class Timing:
    provider: str
    shape: str
    latency: Latency


def time_models(models: Sequence[Any], settings: Settings, threads: int, runs: int) -> list[Timing]:
    opened = [open_model(model) for model in models]
    titles = [model.text if isinstance(model, Named) else "a model" for model in models]
    with _subjects(opened, settings) as (subjects, flattened):
        with _running(titles[0], opened[:1]):
            first = subjects[0].open_for_timing(threads)
            feed = _running_feed(subjects[0], first, flattened)
        calls: list[Callable[[], object]] = []
        for index, subject in enumerate(subjects):
            # Models from different tools may name the same inputs differently.
            names = [spec.name for spec in subject.inputs]
            own = (
                feed if set(names) == feed.keys() else dict(zip(names, feed.values(), strict=False))
            )
            with _running(titles[index], [opened[index]]):
                calls.append(partial(subject.open_for_timing(threads) if index else first, own))
                calls[-1]()
        log.info("Timing")
        with _running("a model", []):
            latencies = time_in_turns(calls, runs)
    shape = " and ".join(format_shape(x.shape) for x in feed.values())
    return [Timing(s.provider, shape, found) for s, found in zip(subjects, latencies, strict=True)]


@contextmanager
def _running(title: str, suspects: Sequence[OnnxModel | Found]) -> Iterator[None]:
    try:
        yield
    except CannotRun as error:
        _name_any_damage(suspects)
        raise UndecidedError(f"{title} could not be run: {error}") from error


def _running_feed(subject: Subject, run: Run, settings: Settings) -> Tensors:
    from bnfold.verification.generated import KINDS, generate

    plan, errors = settings.plan(subject), []
    if plan.samples or (subject.example and not plan.shapes):
        return plan.samples[0].feed if plan.samples else subject.example or {}
    for shapes in first_choices(subject.inputs, plan.shapes[0] if plan.shapes else {}):
        feed = generate(subject.inputs, shapes, KINDS[0], subject.example)
        try:
            run(feed)
            return feed
        except CannotRun as error:
            errors.append(error)
    raise errors[0]


@contextmanager
def _subjects(
    opened: Sequence[OnnxModel | Found], settings: Settings
) -> Iterator[tuple[list[Subject], Settings]]:
    with ExitStack() as stack:
        subjects = {
            index: stack.enter_context(onnx_subject(model, settings.onnx_provider()))
            for index, model in enumerate(opened)
            if isinstance(model, OnnxModel)
        }
        partner = next(iter(subjects.values()), None)
        modules = {i: model for i, model in enumerate(opened) if not isinstance(model, OnnxModel)}
        flattened = settings
        for index, found in modules.items():
            from bnfold.api import pytorch

            # A module that says nothing of its input borrows from another model.
            donor = next(
                (f for f in (found, *modules.values()) if pytorch.has_example(f, settings)), None
            )
            example = (
                _example_for(partner, settings)
                if partner and (not donor or settings.shapes) and settings.inputs is None
                else None
            )
            flat, tensors = pytorch.prepare(
                replace(donor or found, module=found.module), example, settings
            )
            device = None if partner else pytorch.device_for(settings.provider)
            subjects[index] = subject = pytorch.TorchSubject.on(device, flat, tensors)
            if partner or index != min(modules):
                subject.take_names_from(partner or subjects[min(modules)])
            flattened = replace(settings, inputs=subject.feed_from(settings.inputs))
        yield [subjects[index] for index in range(len(opened))], flattened


def _example_for(subject: Subject, settings: Settings) -> tuple[Any, ...]:
    try:
        feed = _running_feed(subject, subject.open(), settings)
    except CannotRun as error:
        raise UndecidedError(f"the ONNX model could not be run: {error}") from error
    return tuple(feed.values())

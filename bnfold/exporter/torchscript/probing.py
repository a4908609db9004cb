"""Find out which of a trace's decisions matter, by tracing again with other answers.

One does not if every other answer gives the same graph, or makes the code raise at once.
"""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from bnfold.errors import failing_with, pass_on, reraise_own_bug
from bnfold.exporter.torchscript.decisions import Decision, DecisionRecorder, Site
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.compat.internals import pytree, traced_operations
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import ModelFails, NotTraceable, explain
from bnfold.torch_model.trace.state import repeatable

log = logging.getLogger(__name__)

Answer = Callable[[Tensor], Tensor]

# Past any real size, and yet a list of that length fits into memory.
_HUGE = 2**24
# An error message may need a few operations.
_OPERATIONS_BEFORE_A_RAISE = 8


class Influence(Enum):
    NONE = auto()
    # All that matters is that a number is not zero, as in `if len(boxes):`.
    ZERO = auto()
    FULL = auto()


def numbers_read(model: TorchModel) -> dict[Site, str]:
    """What each site reads, as text."""
    recorder, _ = _first_trace(model)
    found = (decision for decision in recorder.decisions.values() if decision.kind != "branch")
    return {each.site: str([value.tolist() for _, value in each.readings]) for each in found}


def numbers_that_change(model: TorchModel, other_example: list[Tensor]) -> set[Site]:
    own = numbers_read(model)
    with suppress(NotTraceable, ModelFails):
        model.require_valid_indices(other_example)
        others = numbers_read(replace(model, example=other_example))
        return {site for site in own if others.get(site) != own[site]}
    return set()


def influences(model: TorchModel, sites: Collection[Site]) -> dict[Site, Influence]:
    """One that this trace does not come by has full influence."""
    recorder, graph = _first_trace(model)

    def is_harmless(site: Site, answer: Answer) -> bool:
        probe = _Probe(recorder, site, answer)
        try:
            return _trace(model, probe) == graph and probe.order == recorder.order
        except _TakesAnotherPath:
            return False
        except Exception as error:
            reraise_own_bug(error)
            return probe.has_raised_at_once(error)

    found = dict.fromkeys(sites, Influence.FULL)
    for site, decision in recorder.decisions.items():
        if site not in found:
            continue
        log.info("Trying other answers at %s", site)
        if not decision.is_told or not all(is_harmless(site, a) for a in _answers(decision)):
            found[site] = Influence.FULL
        elif decision.kind == "number" and not is_harmless(site, torch.zeros_like):
            found[site] = Influence.ZERO
        else:
            found[site] = Influence.NONE
    return found


def _answers(decision: Decision) -> Iterator[Answer]:
    """Apart from zero. The numbers in the code itself are the likeliest thresholds."""
    if decision.kind == "branch":
        yield torch.logical_not
        return
    yield lambda x: x + 1
    thresholds = sorted(set(decision.site.numbers) - {0})
    if decision.readings[0][1].is_floating_point():
        numbers = [_HUGE, -_HUGE, *(n + abs(n) / 1000 for n in thresholds)]
    else:
        numbers = [_HUGE, *(int(n) + more for n in thresholds if 0 < n < _HUGE for more in (0, 1))]
    for number in numbers:
        yield lambda x, number=number: torch.full_like(x, number)  # type: ignore[misc]


class _TakesAnotherPath(BaseException):
    """It ends a probe, past any handler of the model's."""


class _Probe(DecisionRecorder):
    def __init__(
        self, first: _Probe | None = None, site: Site | None = None, other: Answer | None = None
    ) -> None:
        super().__init__()
        self._first, self._site, self._other = first, site, other
        self._operations = 0
        # The counts of decisions and operations when the other answer was first given.
        self._answered_at: tuple[int, int] | None = None

    def answer(self, site: Site, traced: Tensor) -> Tensor:
        is_expected = not self._first or self._first.order[len(self.order) - 1 :][:1] == [site]
        # A number may be read for an error message.
        if not is_expected and self.decisions[site].kind == "branch":
            raise _TakesAnotherPath
        if site != self._site or not self._other:
            return traced
        self._answered_at = self._answered_at or (len(self.order), self._operations)
        return self._other(traced)

    def compute(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._operations += 1
        if self._first and self._operations > 2 * self._first._operations + 100:
            raise _TakesAnotherPath
        # A tensor of a huge size need not be made to see whether the graph uses it.
        if any(type(x) is int and x == _HUGE for x in pytree.tree_leaves((args, kwargs))):
            args, kwargs = pytree.tree_map_only(
                int, lambda n: 1 if n == _HUGE else n, (args, kwargs)
            )
        try:
            return pass_on(func, args, kwargs)
        except Exception as error:
            # An operation fails on values that do not go with the answer. Other values may.
            if self._answered_at:
                raise _TakesAnotherPath from error
            raise

    def has_raised_at_once(self, error: Exception) -> bool:
        """The code that asked has raised, as an assert does, whichever time it asks."""
        if not (self._answered_at and self._first and self._site):
            return False
        decisions, operations = self._answered_at
        lines = {frame.f_code: line for frame, line in traceback.walk_tb(error.__traceback__)}
        raised_at = lines.get(self._site.code)
        if raised_at is None:
            return False
        is_in_message = (
            site.code is self._site.code and site.line >= raised_at
            for site in self.order[decisions:]
        )
        decision = self._first.decisions[self._site]
        outcomes = {str(value.tolist()) for _, value in decision.readings}
        return (
            all(is_in_message)
            and self._operations - operations <= _OPERATIONS_BEFORE_A_RAISE
            and (decision.kind != "branch" or len(outcomes) == 1)
        )


class _Recorded(Flat):
    def __init__(self, flat: Flat, recorder: DecisionRecorder) -> None:
        super().__init__(flat.model, flat.calling)
        self._recorder = recorder

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with self._recorder:
            return super().forward(*tensors)


def _first_trace(model: TorchModel) -> tuple[_Probe, list[object]]:
    recorder = _Probe()
    with failing_with(lambda error: NotTraceable(explain(error))):
        return recorder, _trace(model, recorder)


def _trace(model: TorchModel, recorder: DecisionRecorder) -> list[object]:
    with repeatable(model.flat.model):
        example = tuple(tensor.clone() for tensor in model.example)
        return traced_operations(_Recorded(model.flat, recorder), example)

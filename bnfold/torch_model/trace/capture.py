"""Trace a module with torch.export, with as many dynamic dimensions as it allows."""

import logging
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from bnfold.errors import InputError, first_line, pass_on, reraise_own_bug
from bnfold.guards.sizes import ShapeGuards
from bnfold.guards.state import carried_state
from bnfold.torch_model.arrays import all_agree
from bnfold.torch_model.calling import Flat, Nest
from bnfold.torch_model.compat.internals import (
    conditions_so_far,
    depends_on_values,
    export,
    is_models_own,
    recorded_conditions,
)
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.conditions import Conditions
from bnfold.torch_model.trace.normalizing import fills_to_shifts, inline_disabled_autocasts
from bnfold.torch_model.trace.state import repeatable

log = logging.getLogger(__name__)

# The dynamic axes of each input.
Axes = list[Sequence[int]]
# Plain convolutional networks stay under 3,000, and windowed attention goes far over.
_MAX_GUARD_CHARACTERS = 8000
_PLUMBING = ("inner", "wrapper", "run_path", "_run_code", "_run_module_code")
_ON_VALUES = "its control flow depends on the values in a tensor"


class NotTraceable(InputError):
    """A tracer cannot take the model whole."""


class CaptureFails(NotTraceable):
    """torch.export cannot."""


class ModelFails(InputError):
    """Its own code has raised an error."""


@dataclass
class Capture:
    flat: Flat
    program: ExportedProgram
    returns: Nest
    # The same as traced, where a size that is returned is no plain value.
    traced_returns: Nest
    # What was traced. A size of one would have been taken as fixed, so the batch may be doubled.
    traced: list[Tensor]
    axes: Axes
    # The attributes and buffers through which one call changes the next.
    state: list[str]
    # The device types for which its code turns autocast off somewhere.
    without_autocast: set[str]

    @cached_property
    def conditions(self) -> Conditions:
        inputs = self.program.graph.find_nodes(op="placeholder")[-len(self.traced) :]
        shapes = [tuple(map(dimension, node.meta["val"].shape)) for node in inputs]
        return Conditions.of(shapes, recorded_conditions(self.program))

    def shape_guards(self, names: Sequence[str] = ()) -> ShapeGuards:
        shapes = [tuple(tensor.shape) for tensor in self.traced]
        return ShapeGuards(self.conditions, shapes, names or self.flat.calling.nest.names)


def dimension(size: Any) -> int | str:
    """A number, or the expression that gives it at run time."""
    text = str(size)
    return int(text) if text.isdecimal() else text


def all_axes(tensors: Sequence[Tensor]) -> Axes:
    return [range(tensor.dim()) for tensor in tensors]


def batch_axes(flat: Flat, example: Sequence[Tensor]) -> Axes:
    """The first of each input, unless only a later one lets the batch grow, as in RNN state."""
    usual: Axes = [range(min(x.dim(), 1)) for x in example]
    choices = [usual]
    for axis in 1, 2:
        fits = [
            x.dim() > axis and x.shape[axis : axis + 1] == example[0].shape[:1] for x in example
        ]
        if any(fits[1:]):
            choices.append([(axis,) if i and fits[i] else own for i, own in enumerate(usual)])
    for axes in choices if len(choices) > 1 else ():
        with suppress(InputError):
            run_example(flat, with_double_batch(example, axes))
            return axes
    return usual


def with_double_batch(example: Sequence[Tensor], axes: Axes) -> list[Tensor]:
    """An input of another length along its axis does not share the first one's batch."""
    return [
        torch.cat([x, x], own[0]) if own and (x.shape[own[0]],) == example[0].shape[:1] else x
        for x, own in zip(example, axes, strict=True)
    ]


def no_axes(tensors: Sequence[Tensor]) -> Axes:
    return [() for _ in tensors]


def capture(
    flat: Flat, example: list[Tensor], choices: Sequence[Axes], *, is_strict: bool = False
) -> Capture:
    """Use the first choice of dynamic axes that gives a faithful trace."""
    log.info("Capturing the model")
    with torch.no_grad(), quietly():
        returns, expected = run_example(flat, example)
        state, batch = carried_state(flat, example), batch_axes(flat, example)
        tries = ((axes, x) for axes in choices for x in _examples_to_trace(example, axes, batch))
        for axes, traced in tries:
            try:
                is_watched = axes is not choices[-1] and not is_strict
                with _simple_sizes_only(flat) if is_watched else nullcontext():
                    captured = _trace(flat, returns, traced, axes, state, is_strict)
                if expected and [x.shape for x in traced] != [x.shape for x in example]:
                    _require_the_same(captured.program.module(), example, expected)
                return captured
            except Exception as error:
                reraise_own_bug(error)
                failure = error
                # Fixed sizes would not help.
                if depends_on_values(error):
                    break
    cause = explain(failure)
    if state:
        cause = f"forward keeps state in {', '.join(state)}, and {cause}"
    raise CaptureFails(f"the model cannot be captured: {cause}") from failure


def run_example(
    flat: Flat, example: list[Tensor], watcher: TorchFunctionMode | None = None
) -> tuple[Nest, list[Tensor]]:
    try:
        with repeatable(flat.model):
            tensors = [tensor.clone() for tensor in example]
            with watcher or nullcontext():
                returns, outputs = flat.run(tensors)
            return returns, [output.clone() for output in outputs]
    except InputError:
        raise
    except Exception as error:
        reraise_own_bug(error)
        raise ModelFails(f"the model fails on the example: {explain(error)}") from error


@contextmanager
def _simple_sizes_only(flat: Flat) -> Iterator[None]:
    """Give up a trace whose conditions on the sizes pile up: torch can take hours to solve them."""
    lengths: list[int] = []

    def watch(module: nn.Module, args: tuple[Any, ...]) -> None:
        sizes: list[Any] = [size for x in args if isinstance(x, Tensor) for size in x.shape]
        if symbolic := [size for size in sizes if isinstance(size, torch.SymInt)]:
            guards = conditions_so_far(symbolic[0])
            lengths.extend(len(str(guard.expr)) for guard in guards[len(lengths) :])
            if sum(lengths) > _MAX_GUARD_CHARACTERS:
                raise InputError("its conditions on dynamic sizes are too intricate")

    modules = (m for m in flat.model.modules() if not isinstance(m, torch.jit.ScriptModule))
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(watch))
        yield


def _examples_to_trace(example: list[Tensor], axes: Axes, batch: Axes) -> Iterator[list[Tensor]]:
    single = [
        index
        for index, (x, own) in enumerate(zip(example, batch, strict=True))
        if own and own[0] in axes[index] and x.shape[own[0]] == 1
    ]
    # All inputs may share the batch, or the later ones may be broadcast over it.
    for doubled in [single, single[:1]] if len(single) > 1 else [single]:
        yield [
            torch.cat([x.detach()] * 2, batch[i][0]) if i in doubled else x.detach().clone()
            for i, x in enumerate(example)
        ]


def _trace(
    flat: Flat,
    returns: Nest,
    traced: list[Tensor],
    axes: Axes,
    state: list[str],
    is_strict: bool = False,
) -> Capture:
    dynamic = tuple(dict.fromkeys(chosen, Dim.AUTO) for chosen in axes)
    with repeatable(flat.model):
        nests = [returns]
        root = flat if is_strict else _Faithful(flat, state, lambda nest: nests.append(nest))
        program = export(root, tuple(traced), None, (dynamic,), strict=is_strict)
    without_autocast = inline_disabled_autocasts(program)
    fills_to_shifts(program)
    program.graph_module.recompile()
    return Capture(flat, program, returns, nests[-1], traced, axes, state, without_autocast)


def _require_the_same(traced: nn.Module, example: list[Tensor], expected: list[Tensor]) -> None:
    """Code that treats a batch of one differently must be traced with a batch of one."""
    with repeatable(traced):
        returned = traced(*(tensor.clone() for tensor in example))
        if not all_agree(expected, [y for y in returned if isinstance(y, Tensor)]):
            raise InputError("its code treats a batch of one apart")


def recapture(earlier: Capture, module: nn.Module) -> Capture:
    """Trace a changed copy of the model in the same way."""
    flat = Flat(module, earlier.flat.calling)
    with quietly():
        return _trace(flat, earlier.returns, earlier.traced, earlier.axes, earlier.state)


class _Faithful(Flat):
    """Has the trace record what torch would leave out of it."""

    def __init__(self, flat: Flat, state: list[str], note: Callable[[Nest], None]) -> None:
        super().__init__(flat.model, flat.calling)
        self._state, self._note_returns = state, note

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        before = {name: x for name, x in self.model.named_buffers() if name in self._state}
        with _RecordContiguous():
            returns, outputs = self.run(tensors)
        self._note_returns(returns)
        # torch only sees a buffer being assigned in the outermost module.
        for name, old in before.items():
            new = self.model.get_buffer(name)
            if new is not old and str(new.shape) == str(old.shape):
                old.copy_(new)
        return tuple(outputs)


class _RecordContiguous(TorchFunctionMode):
    """torch leaves it out where it does nothing, but for another memory format it makes a copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            # Without an alias, the trace would take the result and the operand for one tensor.
            func, args = torch.ops.aten.contiguous.default, (torch.ops.aten.alias(args[0]),)
        return pass_on(func, args, kwargs)


def explain(error: BaseException) -> str:
    """The cause in one line, and the last line of the user's own code that led to it."""
    cause = _ON_VALUES if depends_on_values(error) else first_line(error)
    # This goes into reports, which must not tell of the user's folders.
    cause = re.sub(r"""[^\s"'(=]*[/\\](?=[\w.-]+\.py\b)""", "", cause)
    return cause + users_line(traceback.extract_tb(error.__traceback__))


def users_line(frames: Sequence[traceback.FrameSummary]) -> str:
    """The innermost that is not torch's or bnfold's, on a line of its own."""
    for frame in reversed(frames):
        is_plumbing = frame.filename.startswith("<") or frame.name in _PLUMBING
        if frame.line and is_models_own(frame.filename) and not is_plumbing:
            return f"\n  {Path(frame.filename).name}:{frame.lineno}: {frame.line}"
    return ""

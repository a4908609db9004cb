"""Whether a module's code could go another way than it went for the example."""

import inspect
from enum import IntEnum

from bnfold.guards.sizes import ShapeGuards
from bnfold.torch_model.trace.capture import Capture
from bnfold.torch_model.trace.recording import Recording


class Branching(IntEnum):
    NONE = 0
    # It reads a type, a setting or a fixed size, and a branch on those leaves no mark in a trace.
    POSSIBLE = 1
    # It has a flag or tests a size, or is part of a model that cannot be traced.
    KNOWN = 2


def branching_of(captured: Capture, recording: Recording) -> Branching:
    if _has_flags(captured) or (recording.reads_sizes and _has_size_conditions(captured)):
        return Branching.KNOWN
    if recording.reads_types or recording.reads_settings:
        return Branching.POSSIBLE
    if recording.reads_sizes and _has_fixed_sizes(captured):
        return Branching.POSSIBLE
    return Branching.NONE


def _has_flags(captured: Capture) -> bool:
    """`forward` takes more than the example's tensors."""
    calling = captured.flat.calling
    declared = inspect.signature(captured.flat.model.forward).parameters
    return bool(calling.nest.plain) or not declared.keys() <= set(calling.arguments)


def _has_size_conditions(captured: Capture) -> bool:
    names = captured.flat.calling.nest.names
    return bool(ShapeGuards(captured.conditions, captured.traced_shapes, names).notable())


def _has_fixed_sizes(captured: Capture) -> bool:
    """Besides the channels."""
    return any(sum(isinstance(size, int) for size in shape) > 1 for shape in captured.shapes)

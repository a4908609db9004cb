"""Whether a weight that is computed from constants is a normalized form of one stored tensor."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

# A normalization takes about a dozen steps.
_MAX_STEPS = 64


@dataclass(frozen=True)
class Step:
    """A constant, as either reader knows it."""

    # What it is computed from, and the results of the nodes that read it.
    operands: Sequence[Hashable]
    readers: Sequence[Hashable]
    # It divides by something, or is a normalization as a whole.
    divides: bool
    # Zero unless it is stored.
    stored_bytes: int


def is_normalized(weight: Hashable, size: int, describe: Callable[..., Step]) -> bool:
    """Then storing its `size` bytes frees as many."""
    steps: dict[Hashable, Step] = {}
    pending = [weight]
    while pending and len(steps) < _MAX_STEPS:
        if (key := pending.pop()) not in steps:
            steps[key] = describe(key)
            pending += steps[key].operands
    if pending or not any(step.divides for step in steps.values()):
        return False
    # Whatever is read from outside stays, and so does all that it is computed from.
    needed = [key for key in steps if key != weight and not steps.keys() >= {*steps[key].readers}]
    for key in needed:
        needed += [operand for operand in steps[key].operands if operand not in needed]
    freed = sum(step.stored_bytes for key, step in steps.items() if key not in needed)
    return len(steps[weight].readers) == 1 and freed >= size

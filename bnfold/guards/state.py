"""Whether one call of a module changes what later calls return. A trace holds that constant."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bnfold.errors import reraise_own_bug
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.trace.state import Snapshot, repeatable, same_randomness

# State that shows on every tenth call shows within these.
_NEXT_CALLS = 10
_LATE_CALLS = 4


def warm_up(flat: Flat, tensors: Sequence[Tensor]) -> None:
    """The two calls before a later one: on other values, and then on these."""
    _results(flat, [x * 0.5 + 0.25 if x.is_floating_point() else x for x in tensors])
    _results(flat, tensors)


def carried_state(flat: Flat, example: Sequence[Tensor]) -> list[str]:
    """What forward changes, if that changes what it returns later. A cache does not."""
    names: list[str] = []
    try:
        with repeatable(flat.model) as snapshot:
            first = _results(flat, example)
            names = snapshot.changed()
            if names:
                warm_up(flat, example)
                later = Snapshot(flat.model)
                _require_the_same(flat, example, first, calls=1)
                if later.changed():
                    _require_the_same(flat, example, first, _NEXT_CALLS)
                    snapshot.skip_ahead(calls_so_far=4 + _NEXT_CALLS)
                    _require_the_same(flat, example, first, _LATE_CALLS)
    except Exception as error:
        reraise_own_bug(error)
        return names
    return []


def _require_the_same(
    flat: Flat, example: Sequence[Tensor], first: list[Tensor], calls: int
) -> None:
    for _ in range(calls):
        torch.testing.assert_close(_results(flat, example), first, equal_nan=True)


def _results(flat: Flat, example: Sequence[Tensor]) -> list[Tensor]:
    with same_randomness(flat):
        return [torch.as_tensor(y).clone() for y in flat(*(x.clone() for x in example))]

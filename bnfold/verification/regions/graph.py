"""A graph of either format, as far as the check needs to know it to cut it into regions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bnfold.runtime.runner import Runner, Tensor, Tensors

# "size" reads nothing but a shape. "jump" and "quantize" can turn a rounding error into a whole
# step, and "choose" into another order. "clip" can hide a difference in its input, and "normalize"
# can rightly cancel one.
Effect = Literal["size", "jump", "choose", "quantize", "clip", "normalize"]


@dataclass(eq=False)
class Step:
    op: str
    inputs: list[str]
    outputs: list[str]
    # All else that decides what it computes, apart from its bodies.
    settings: Any
    source: Any
    effect: Effect | None = None
    # For control flow: what its bodies read from outside, and their bytes.
    captured: Sequence[str] = ()
    bodies: Sequence[bytes] = ()
    has_branches: bool = False


class Outline:
    def __init__(self, inputs: list[str], outputs: list[str], steps: list[Step]) -> None:
        self.inputs, self.outputs, self.steps = inputs, outputs, steps
        self.producers = {name: step for step in steps for name in step.outputs if name}
        # The tensors that depend on the values of the inputs, in running order.
        self.variables = dict.fromkeys(inputs)
        for step in steps:
            if self.variables_read_by(step):
                self.variables |= dict.fromkeys(filter(None, step.outputs))

    def after(self, *effects: Effect) -> set[str]:
        """The tensors that depend on a step with one of these effects."""
        found: set[str] = set()
        for step in self.steps:
            operands = self.variables_read_by(step)
            if operands and (step.effect in effects or not found.isdisjoint(operands)):
                found.update(step.outputs)
        return found

    def variables_read_by(self, step: Step) -> list[str]:
        names = () if step.effect == "size" else (*step.inputs, *step.captured)
        return [name for name in names if name in self.variables]

    def can_cut(self, name: str) -> bool:
        """It is a plain tensor, which can be read off one run and fed to another."""
        raise NotImplementedError

    def stores_the_same(self, name: str, other: Any, other_name: str) -> bool:
        """Whether a constant of this graph has the bytes of one of the other."""
        raise NotImplementedError

    def array(self, name: str) -> Tensor | None:
        """The values of a constant."""
        return None

    def observe(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        """Run the whole graph, and return these tensors."""
        raise NotImplementedError

    def part(
        self,
        steps: list[Step],
        example: Tensors,
        writes: Sequence[str],
        jitter: Callable[[Tensor], Tensor] | None = None,
    ) -> Runner:
        """A model of these steps. It reads tensors with the names, types and ranks of `example`."""
        raise NotImplementedError

    def made_up(self, steps: list[Step], names: Sequence[str]) -> Iterator[Tensors]:
        """Values that these steps may accept for these tensors, the likeliest first."""
        return iter(())

    def bodies(self, step: Step, other: Any, other_step: Step) -> list[tuple[Outline, Outline]]:
        """The bodies of two steps side by side, or none if they cannot be lined up."""
        return []

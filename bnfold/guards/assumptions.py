"""A trace follows one example. Each thing that it took from that example is one such record."""

from dataclasses import dataclass
from typing import Any, Literal

from bnfold.report.messages import Message


@dataclass(frozen=True)
class Assumption:
    kind: Literal["size", "branch", "number", "type", "state"]
    # The inputs for which it holds, or for state the attribute's name. A file may quote these.
    words: Message | str
    # The user's line of code, which goes into the report alone.
    line: str | None = None

    # What a guard tests: a Python expression of `shapes[input][axis]`, a boolean output of the
    # graph, or the type of an input. State cannot be tested.
    expression: str | None = None
    output: str | None = None
    dtypes: tuple[Any, ...] = ()

    # A guard on a number that changes with the input's values lets little but the example through.
    follows_values: bool = False
    follows_batch: bool = False

    def __str__(self) -> str:
        return f"{self.words}, at {self.line}" if self.line else str(self.words)

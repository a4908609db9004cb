"""How far long work has come. It is told through logging, and a command shows it.

A record at INFO starts a stage. One at DEBUG names a step within it, or carries a `Count`.
"""

import logging
from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")


class Count(NamedTuple):
    unit: str
    done: int
    total: int

    def __str__(self) -> str:
        return f"{self.done:,} of {self.total:,} {self.unit}"


def counted(items: Collection[Item], unit: str) -> Iterator[Item]:
    try:
        for done, item in enumerate(items):
            log.debug(Count(unit, done, len(items)))
            yield item
    finally:
        log.debug(Count(unit, len(items), len(items)))

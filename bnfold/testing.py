"""The check as an assertion, for your own test suite."""

from typing import Any

from bnfold.api import verify
from bnfold.report.records import Check

__all__ = ["assert_equivalent"]


def assert_equivalent(reference: Any, candidate: Any, inputs: Any = None, **options: Any) -> Check:
    """Raise AssertionError unless `bnfold.verify` says "equivalent". The arguments are its own."""
    __tracebackhide__ = True
    check = verify(reference, candidate, inputs, **options)
    if not check:
        raise AssertionError(str(check))
    return check

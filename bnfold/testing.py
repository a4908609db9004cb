"""The check as an assertion, for your own test suite."""

from __future__ import annotations

from typing import Any

from bnfold.api.functions import AnyModel, Inputs, verify
from bnfold.report.records import Check

__all__ = ["assert_equivalent"]


def assert_equivalent(
    reference: AnyModel, candidate: AnyModel, inputs: Inputs | None = None, **options: Any
) -> Check:
    """Raise AssertionError unless `bnfold.verify` says "equivalent". The arguments are its own.

    Example:
        >>> from torch import nn
        >>> from bnfold.testing import assert_equivalent
        >>> assert_equivalent(nn.ReLU6(), nn.Hardtanh(0, 6), shape="2x8").verdict
        'equivalent'
    """
    __tracebackhide__ = True
    check = verify(reference, candidate, inputs, **options)
    if not check:
        raise AssertionError(str(check))
    return check

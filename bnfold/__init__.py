"""Fold BatchNorm out of PyTorch and ONNX models, and check that they still compute the same."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bnfold.errors import BnfoldError, BnfoldWarning, NotEquivalentError, UndecidedError

if TYPE_CHECKING:
    from bnfold.api import FoldResult, export, fold, load, verify
    from bnfold.report.records import Check, Report

__all__ = [
    "BnfoldError",
    "BnfoldWarning",
    "Check",
    "FoldResult",
    "NotEquivalentError",
    "Report",
    "UndecidedError",
    "export",
    "fold",
    "load",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `bnfold --help` loads neither onnx nor torch.
    if name in ("nn", "testing"):
        return import_module(f"bnfold.{name}")
    if name in ("Check", "Report"):
        return getattr(import_module("bnfold.report.records"), name)
    if name in __all__:
        return getattr(import_module("bnfold.api"), name)
    raise AttributeError(f"module 'bnfold' has no attribute {name!r}")

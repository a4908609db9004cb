"""Read, plan, write, verify, save: the only package that knows every part."""

from bnfold.api.comparing import verify
from bnfold.api.exporting import export
from bnfold.api.folding import FoldResult, fold

__all__ = ["FoldResult", "export", "fold", "verify"]

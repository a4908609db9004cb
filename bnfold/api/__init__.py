"""The public functions, and the one pipeline behind them.

It may import every package but `cli`, and has no logic of its own.
"""

from bnfold.api.comparing import verify
from bnfold.api.folding import export, fold, load
from bnfold.api.pipeline import FoldResult

__all__ = ["FoldResult", "export", "fold", "load", "verify"]

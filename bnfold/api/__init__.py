"""The public functions, and the jobs behind them and behind the commands.

It may import every package but `cli`.
"""

from bnfold.api.functions import export, fold, load, verify
from bnfold.api.result import FoldResult

__all__ = ["FoldResult", "export", "fold", "load", "verify"]

"""The command line: flags and rendering. The work is imported only once a command runs.

It imports `api`, and of the plain modules `report`, `errors` and `atomic`.
"""

from bnfold.cli.commands import main

__all__ = ["main"]

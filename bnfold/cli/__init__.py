"""The command line: flags and rendering. The work is imported only once a command runs.

It imports `api`, `report` and the plain modules beside this package.
"""

from bnfold.cli.commands import main

__all__ = ["main"]

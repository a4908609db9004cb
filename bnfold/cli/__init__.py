"""The command line. It parses and prints; the work is imported only once a command runs."""

from bnfold.cli.commands import main

__all__ = ["main"]

"""A command's help: its options by topic, and then examples."""

from collections import defaultdict
from inspect import cleandoc
from typing import Any

import click

_ORDER = (
    "Output", "PyTorch models", "Inputs", "Export", "Folding", "ONNX files", "Precision", "Check",
    "Timing",
)  # fmt: skip


class Option(click.Option):
    topic = "Output"


class Command(click.Command):
    def __init__(self, *args: Any, examples: str, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.examples = cleandoc(examples).splitlines()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        by_topic = defaultdict(list)
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                by_topic[option.topic if isinstance(option, Option) else "Output"].append(record)
        for topic in sorted(by_topic, key=_ORDER.index):
            with formatter.section(topic):
                formatter.write_dl(by_topic[topic])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for example in self.examples:
                formatter.write(f"  {example}\n")

"""An option is a keyword to a Python caller, and a flag on the command line.

Wordings write it as `<shape>`, `<verify=False>` or `<opset={opset}>`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_command_line = ContextVar("is_command_line", default=False)
# The flags that do not follow from their keyword.
_IRREGULAR = {
    "runtimes": "--runtime",
    "keep_class=True": "an output that ends in .safetensors",
    "outputs": "--only-output",
    "model_args": "--model-arg",
}


@contextmanager
def spelled_as_flags() -> Iterator[None]:
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def spell_options(wording: str) -> str:
    spell = _as_flag if _is_command_line.get() else _as_keyword
    return re.sub(r"<(\w[^<>]*)>", lambda match: spell(match[1]), wording)


def _as_keyword(option: str) -> str:
    return option if "=" in option else f"{option}="


def _as_flag(option: str) -> str:
    if option in _IRREGULAR:
        return _IRREGULAR[option]
    keyword, _, value = option.partition("=")
    name = keyword.replace("_", "-")
    if value == "False":
        return f"--no-{name}"
    if value in ("", "True"):
        return f"--{name}"
    return f"--{name} " + value.strip("'")

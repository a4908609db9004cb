"""The ways in which an attempt can fail, where another may do better."""

import re
import traceback

from bnfold.errors import root_cause
from bnfold.torch_model.compat.internals import source_of_node
from bnfold.torch_model.trace.capture import NotTraceable, users_line


class FixesSizes(NotTraceable):
    """The trace has fixed an axis that was to be dynamic, and that the model does not fix."""


class FreezesNumber(NotTraceable):
    """The trace has made a constant of a number that follows from the input's values."""


class BadFile(NotTraceable):
    """The model was traced, but the file cannot be cleaned up, does not load, or is wrong."""


def translation_failure(error: Exception) -> NotTraceable:
    """With the user's line, which torch has in the node that it was translating."""
    cause: BaseException | None = error
    source, frames = "", traceback.extract_tb(error.__traceback__)
    while cause:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            source = source_of_node(frame.f_locals.get("node")) or source
        cause = cause.__cause__
    return NotTraceable(root_cause(error) + users_line(_frames_in(source) or frames))


def _frames_in(text: str) -> list[traceback.FrameSummary]:
    """As Python prints them, or as TorchScript does, which starts with the innermost."""
    found = re.findall(r'File "(.+)", line (\d+), in (\S+)', text)
    found += re.findall(r"^(.+)\((\d+)\): (\S+)$", text, re.MULTILINE)[::-1]
    return [traceback.FrameSummary(file, int(line), name) for file, line, name in found]

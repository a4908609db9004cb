"""Where each model's result goes. All of that is settled before any work starts."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.errors import InputError, os_errors_as
from bnfold.files import is_same_place

if TYPE_CHECKING:
    from bnfold.api.sources import NamedModel


def destinations(
    sources: Sequence[NamedModel], output: str | None, *, of_modules: str
) -> list[Path]:
    """`output` is a file or a folder, and `of_modules` the usual suffix for a PyTorch model."""
    folder = Path(output) if output and _is_folder(output) else None
    if output and not folder:
        if len(sources) > 1:
            raise InputError(f"several models need a folder: write -o {output}/ if that is one")
        return [Path(output)]
    paths = [_default(s, folder, of_modules if s.is_pytorch else ".onnx") for s in sources]
    _require_apart(sources, paths)
    if folder:
        with os_errors_as(f"cannot make the folder {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
    return paths


def _is_folder(output: str) -> bool:
    with os_errors_as(f"cannot write {output}"):
        return output.endswith(("/", os.sep)) or Path(output).is_dir()


def _default(source: NamedModel, folder: Path | None, suffix: str) -> Path:
    path = Path(source.text)
    if source.is_pytorch and not path.is_file():
        name = re.split(r"[:/]", source.text.rstrip("/"))[-1]
        return (folder or Path()) / f"{name}.folded{suffix}"
    output = (folder or path.parent) / f"{path.stem}.folded{suffix}"
    if is_same_place(output, path):
        raise InputError(f"cannot write {output}: it is {path} by a link; name an output with -o")
    return output


def _require_apart(sources: Sequence[NamedModel], paths: Sequence[Path]) -> None:
    read = {_place(Path(source.text)) for source in sources}
    writers: dict[str, NamedModel] = {}
    for source, path in zip(sources, paths, strict=True):
        if earlier := writers.get(_place(path)):
            raise InputError(f"both {earlier.text} and {source.text} would be written to {path}")
        if _place(path) in read:
            raise InputError(
                f"the result of {source.text} would replace {path}, which is one of the models: "
                "leave that out, or name another folder with -o"
            )
        writers[_place(path)] = source


def _place(path: Path) -> str:
    """Most disks of macOS and Windows ignore case."""
    return os.path.realpath(path).casefold()

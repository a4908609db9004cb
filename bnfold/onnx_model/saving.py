"""Write an ONNX model so that an earlier one at the same path stays whole until the last step."""

from __future__ import annotations

import hashlib
import mmap
import re
from contextlib import suppress
from pathlib import Path

from bnfold import protos
from bnfold.atomic import replacing, require_writable, scratch_beside
from bnfold.errors import InputError
from bnfold.onnx_model.model import MIN_EXTERNAL_BYTES, OnnxModel, point_to

# Runtimes can map a tensor into memory if it starts on such a boundary.
_ALIGNMENT = 2**16
_MIN_ALIGNED_BYTES = 2**20
_DIGITS = 12


def save(model: OnnxModel, path: Path) -> None:
    if path.resolve() in model.source_files[1:]:
        raise InputError(f"cannot write {path}: it holds the weights of {model.source_files[0]}")
    if not model.needs_data_file:
        with replacing(path) as stream:
            stream.writelines(model.pieces())
        return
    require_writable(path)
    outline = model.copy()
    stale = [file for file in _own_data_files(path) if _mentions(path, file.name)]
    data_file, is_new = _write_data(outline, path)
    try:
        with replacing(path) as stream:
            stream.write(outline.proto.SerializeToString())
    except BaseException:
        if data_file and is_new and not _mentions(path, data_file.name):
            data_file.unlink()
        raise
    models = [file for file in path.parent.iterdir() if file.suffix.lower() == ".onnx"]
    for file in stale:
        # The model being saved may still read from it, and so may a copy of the earlier one.
        is_read = file == data_file or file.resolve() in model.source_files
        if not is_read and not any(_mentions(other, file.name) for other in models):
            file.unlink()


def _write_data(model: OnnxModel, path: Path) -> tuple[Path | None, bool]:
    """Move the large tensors to a file named after its content, so that it overwrites no other."""
    digest, placed = hashlib.sha256(), []
    with scratch_beside(path) as (scratch, stream):
        for tensor in protos.tensors(model.proto):
            size, is_elsewhere = protos.byte_count(tensor), model.is_elsewhere(tensor)
            if size >= MIN_EXTERNAL_BYTES and (is_elsewhere or tensor.HasField("raw_data")):
                if size >= _MIN_ALIGNED_BYTES:
                    stream.write(bytes(-stream.tell() % _ALIGNMENT))
                placed.append((tensor, stream.tell()))
                digest.update(b"%d," % stream.tell())
                for chunk in model.chunks(tensor):
                    digest.update(chunk)
                    stream.write(chunk)
                    del chunk  # Free this weight before the next one is computed.
            elif is_elsewhere:
                model.embed(tensor)
        if not placed:
            return None, False
        stream.close()
        data_file = path.with_name(f"{path.name}.{digest.hexdigest()[:_DIGITS]}.data")
        is_new = not data_file.exists()
        scratch.replace(data_file)
    for tensor, offset in placed:
        point_to(tensor, data_file.name, offset)
    return data_file, is_new


def _own_data_files(path: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{_DIGITS}}}\.data")
    return [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]


def _mentions(model_file: Path, name: str) -> bool:
    with (
        suppress(OSError, ValueError),
        model_file.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(name.encode()) >= 0
    return False

"""Write an ONNX model so that an earlier one at the same path stays whole until the last step."""

import glob
import hashlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnx import serialization

from bnfold.errors import InputError, os_errors_as
from bnfold.files import is_same_place, replacing, require_writable, scratch_beside, turn_in
from bnfold.onnx_model import protos
from bnfold.onnx_model.io.loading import load
from bnfold.onnx_model.model import MIN_EXTERNAL_BYTES, OnnxModel, point_to
from bnfold.report.messages import Refuse

# Runtimes can map a tensor into memory if it starts on such a boundary.
_ALIGNMENT = 2**16
_MIN_ALIGNED_BYTES = 2**20
_DIGITS = 12


def require_binary_suffix(path: Path) -> None:
    """onnx and onnxruntime choose a parser by the suffix."""
    suffix = path.suffix.lower()
    named = serialization.registry.get_format_from_file_extension(suffix)
    if suffix == ".ort" or named not in (None, "protobuf"):
        raise InputError(Refuse.OTHER_ONNX_FORMAT(path=path, suffix=suffix))


def save(model: OnnxModel, path: Path, staged: Path | None = None) -> None:
    """`staged` is where it has been saved already, under the same name in a folder of its own."""
    require_binary_suffix(path)
    if any(is_same_place(path, file) for file in model.source_files[1:]):
        raise InputError(f"cannot write {path}: it holds the weights of {model.source_files[0]}")
    require_writable(path)
    # Another writer must not take a new data file for an old one, before its model is in place.
    with turn_in(path.parent):
        _replace(model, path, staged)


def _replace(model: OnnxModel, path: Path, staged: Path | None) -> None:
    pattern = f"{glob.escape(_data_prefix(path))}.{'[0-9a-f]' * _DIGITS}.data"
    earlier = [file for file in path.parent.glob(pattern) if _mentions(path, file.name)]
    if staged:
        moved = _move(staged, path)
        earlier = [file for file in earlier if file not in moved]
    elif model.needs_data_file:
        data_file = _write_with_data(model.copy(), path)
        earlier = [file for file in earlier if file != data_file]
    else:
        with replacing(path) as stream:
            stream.writelines(model.pieces())
    for file in earlier:
        # The model being saved may still read from it, and so may a copy of the earlier one.
        models = filter(_may_be_a_model, path.parent.iterdir())
        is_read = file.resolve() in model.source_files
        if not is_read and not any(_mentions(other, file.name) for other in models):
            # The output is complete by now, so a file that cannot be removed is no failure.
            with suppress(OSError):
                file.unlink()


def _move(staged: Path, path: Path) -> list[Path]:
    """Its data file goes first, and is returned."""
    with os_errors_as(f"cannot write {path}"):
        others = [file for file in staged.parent.iterdir() if file != staged]
        moved = [file.replace(path.with_name(file.name)) for file in others]
        if path.exists():
            shutil.copymode(path, staged)
        staged.replace(path)
    return moved


@contextmanager
def on_disk(model: OnnxModel) -> Iterator[OnnxModel]:
    """The model as a runtime can read it: one that needs a data file gets a temporary one."""
    with ExitStack() as stack:
        if model.needs_data_file and (model.pending or not model.folder):
            try:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bnfold-"))
                save(model, path := Path(folder) / "model.onnx")
            except (OSError, InputError) as error:
                raise InputError(
                    f"the check needs a temporary copy of the model, and TMPDIR says where: {error}"
                ) from error
            model = load(path)
        yield model


def _write_with_data(model: OnnxModel, path: Path) -> Path | None:
    data_file, is_new = _write_data(model, path)
    try:
        with replacing(path) as stream:
            stream.write(model.proto.SerializeToString())
    except BaseException:
        if data_file and is_new and not _mentions(path, data_file.name):
            data_file.unlink()
        raise
    return data_file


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
        data_file = path.with_name(f"{_data_prefix(path)}.{digest.hexdigest()[:_DIGITS]}.data")
        is_new = not data_file.exists()
        scratch.replace(data_file)
    for tensor, offset in placed:
        point_to(tensor, data_file.name, offset)
    return data_file, is_new


def _data_prefix(path: Path) -> str:
    """A location in a model has to be UTF-8, and a file name does not."""
    return os.fsencode(path.name).decode(errors="replace")


def _may_be_a_model(file: Path) -> bool:
    """Under any name. Protobuf holds less than 2 GiB, and a model starts with its IR version."""
    try:
        if not file.is_file() or file.stat().st_size >= 2**31:
            return False
        with file.open("rb") as stream:
            return stream.read(1) == b"\x08" or file.suffix.lower() == ".onnx"
    except OSError:
        return False


def _mentions(model_file: Path, name: str) -> bool:
    with (
        suppress(OSError, ValueError),
        model_file.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(name.encode()) >= 0
    return False

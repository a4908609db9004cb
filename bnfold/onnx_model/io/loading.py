"""Open an ONNX file, or say why it cannot be opened."""

import mmap
import os
import re
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from bnfold.errors import InputError, naming, os_errors_as
from bnfold.onnx_model import protos
from bnfold.onnx_model.io.streaming import without_weights
from bnfold.onnx_model.io.validation import validate
from bnfold.onnx_model.model import MIN_EXTERNAL_BYTES, OnnxModel, point_to
from bnfold.onnx_model.passes.spatial import fix_spatial
from bnfold.report.messages import Refuse

_IMPOSTORS = (
    (rb"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to fetch the model"),
    (rb'[<{]?\s*"?ir_?[vV]ersion', "the text form of one; save it as .onnx with `onnx.save`"),
    (rb"<", "a web page; download the raw file"),
)
_CHECKPOINT_SIGNATURES = (b"PK\x03\x04", b"\x80")


def load(path: Path) -> OnnxModel:
    """Read the graph, and leave external data on disk."""
    with naming(path):
        content = path.read_bytes()
        model = OnnxModel(_parse(content), source_files=(path,))
        validate(model.proto)
        _locate_external_data(model, path)
        model.content = None if model.folder else content
        fix_spatial(model)
        return model


def load_in_place(path: Path) -> OnnxModel:
    """A valid file without a data file, whose large weights stay where they are."""
    with path.open("rb") as stream:
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return OnnxModel(without_weights(memoryview(content), path.name), path.parent)


def adopt(proto: ModelProto) -> OnnxModel:
    """A private copy of a caller's model."""
    model = OnnxModel(proto).copy()
    validate(model.proto)
    for tensor in protos.tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            raise InputError(
                f"the data of tensor {tensor.name} is in a file that was not loaded: "
                "pass the model's path instead"
            )
    fix_spatial(model)
    return model


def _parse(content: bytes) -> ModelProto:
    if not content:
        raise InputError("the file is empty")
    try:
        proto = ModelProto.FromString(content)
        if proto.HasField("graph"):
            return proto
    except DecodeError:
        pass
    start = content[:64].removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, description in _IMPOSTORS:
        if re.match(signature, start):
            raise InputError(f"this is no ONNX model but {description}")
    if start.startswith(_CHECKPOINT_SIGNATURES):
        raise InputError(Refuse.CHECKPOINT_AS_MODEL(what="a PyTorch checkpoint or another archive"))
    if content[8:10] == b'{"':
        raise InputError(Refuse.CHECKPOINT_AS_MODEL(what="a safetensors checkpoint"))
    raise InputError(
        "this is no ONNX model, or it is truncated, damaged or nested too deeply to be parsed"
    )


def _locate_external_data(model: OnnxModel, path: Path) -> None:
    external = [t for t in protos.tensors(model.proto) if t.data_location == TensorProto.EXTERNAL]
    if not external:
        return
    # In the Hugging Face cache, the model and its data are links into one folder of blobs.
    folders = [path.parent.resolve(), path.resolve().parent]
    places = [_place(tensor, folders, path.resolve()) for tensor in external]
    files = dict.fromkeys(file for file, _ in places)
    model.folder = Path(os.path.commonpath([file.parent for file in files]))
    model.source_files += tuple(files)
    for tensor, (file, offset) in zip(external, places, strict=True):
        point_to(tensor, file.relative_to(model.folder).as_posix(), offset)
        if protos.byte_count(tensor) < MIN_EXTERNAL_BYTES:
            model.embed(tensor)


def _is_in_store(*files: Path) -> bool:
    """They are blobs of one store that files each under the start of its hash, as in `ab/abcd`."""
    are_blobs = (
        re.fullmatch(r"([0-9a-f]{2,})/\1[0-9a-f]{16,}", "/".join(f.parts[-2:])) for f in files
    )
    return all(are_blobs) and len({file.parent.parent for file in files}) == 1


def _place(tensor: TensorProto, folders: list[Path], model_file: Path) -> tuple[Path, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    about = f"the external data of tensor {tensor.name}, {location!r},"
    # Windows' rules see both kinds of separator, and drives.
    spelled = PureWindowsPath(location)
    if not location or "\0" in location or spelled.anchor or ".." in spelled.parts:
        raise InputError(f"{about} must be a relative path without '..'")
    with os_errors_as(f"{about} cannot be read"):
        file = next((f / location for f in folders if (f / location).is_file()), None)
    if file is None:
        raise InputError(f"{about} is missing")
    file = file.resolve()
    if not any(map(file.is_relative_to, folders)) and not _is_in_store(file, model_file):
        raise InputError(f"{about} leads outside the model's folder")
    needed = protos.byte_count(tensor)
    offset, length = entries.get("offset") or "0", entries.get("length") or str(needed)
    if not re.fullmatch(r"\d{1,20},\d{1,20}", f"{offset},{length}") or int(length) < needed:
        raise InputError(
            f"{about} has offset {offset:.24} and length {length:.24} for {needed} bytes"
        )
    if (size := file.stat().st_size) < int(offset) + needed:
        raise InputError(f"{about} is too short: {size} bytes of {int(offset) + needed}")
    return file, int(offset)

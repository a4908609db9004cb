"""Work on a serialized model piece by piece, so that its weights are not copied.

protobuf would need all weights in the message, and then two more copies of them to write it. So
the message is serialized without them, and each is computed and spliced in when its turn comes.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto

from bnfold.onnx_model import protos

Chunk = bytes | memoryview
_VARINT, _FIXED64, _SIZED = 0, 1, 2
_PATH_TO_WEIGHTS = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)
_MIN_WEIGHT_BYTES = 2**16


def spliced(
    model: ModelProto, missing: Iterable[str], data: Callable[[TensorProto], Iterable[Chunk]]
) -> Iterator[Chunk]:
    """`missing` names the initializers whose raw data comes from `data`."""
    names = set(missing)
    for number, whole, content in _fields(memoryview(model.SerializeToString())):
        if number != ModelProto.GRAPH_FIELD_NUMBER or not names:
            yield whole
            continue
        tensors = iter(model.graph.initializer)
        total = 0
        pieces: list[tuple[Chunk, TensorProto | None]] = []
        for inner, piece, header in _fields(content):
            tensor = next(tensors) if inner == GraphProto.INITIALIZER_FIELD_NUMBER else None
            if tensor is None or tensor.name not in names:
                pieces.append((piece, None))
                total += len(piece)
                continue
            size = protos.byte_count(tensor)
            start = bytes(header) + _opening(TensorProto.RAW_DATA_FIELD_NUMBER, size)
            pieces.append((_opening(inner, len(start) + size) + start, tensor))
            total += len(pieces[-1][0]) + size
        yield _opening(number, total)
        for chunk, tensor in pieces:
            yield chunk
            if tensor is not None:
                yield from data(tensor)


def spliced_size(message: ModelProto | GraphProto, missing: Container[str]) -> int:
    """Weight by weight, which is ten times as fast as protobuf's count for the whole."""
    total = 0
    for field, content in message.ListFields():
        items: Any = [content] if isinstance(content, int | str | bytes | GraphProto) else content
        for item in items:
            if isinstance(item, int):
                total += len(_varint(field.number << 3) + _varint(item % 2**64))
                continue
            if isinstance(item, str | bytes):
                size = len(item.encode() if isinstance(item, str) else item)
            else:
                size = spliced_size(item, missing) if field.name == "graph" else item.ByteSize()
            if isinstance(item, TensorProto) and item.name in missing:
                data = protos.byte_count(item)
                size += len(_opening(TensorProto.RAW_DATA_FIELD_NUMBER, data)) + data
            total += len(_opening(field.number, size)) + size
    return total


def without_weights(content: Chunk, location: str) -> ModelProto:
    """A serialized model whose large initializers point into its own file, as external data."""

    def pointer(offset: int, size: int) -> bytes:
        tensor = TensorProto(data_location=TensorProto.EXTERNAL)
        for key, value in {"location": location, "offset": offset, "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor.SerializeToString()

    def pieces(message: memoryview, start: int, path: tuple[int, ...]) -> Iterator[Chunk]:
        for number, whole, inner in _fields(message):
            start += len(whole)
            if number != path[0] or len(inner) < _MIN_WEIGHT_BYTES:
                yield whole
            elif path[1:]:
                smaller = b"".join(pieces(inner, start - len(inner), path[1:]))
                yield _opening(number, len(smaller)) + smaller
            else:
                yield pointer(start - len(inner), len(inner))

    return ModelProto.FromString(b"".join(pieces(memoryview(content), 0, _PATH_TO_WEIGHTS)))


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, all of its bytes, and those of its content."""
    end = 0
    while end < len(message):
        start = end
        key, content = _read_varint(message, start)
        if key & 7 == _SIZED:
            size, content = _read_varint(message, content)
            end = content + size
        elif key & 7 == _VARINT:
            end = _read_varint(message, content)[1]
        else:
            end = content + (8 if key & 7 == _FIXED64 else 4)
        yield key >> 3, message[start:end], message[content:end]


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if message[at - 1] < 0x80:
            return value, at


def _opening(number: int, size: int) -> bytes:
    return _varint(number << 3 | _SIZED) + _varint(size)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)

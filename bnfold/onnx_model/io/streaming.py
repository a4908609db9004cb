"""Serialize a model piece by piece, computing each folded weight only when its turn comes.

protobuf would need all weights in the message, and then two more copies of them to write it. So
the message is serialized without them, and they are spliced in. The bytes come out the same.
"""

from collections.abc import Callable, Iterable, Iterator

from onnx import GraphProto, ModelProto, TensorProto

from bnfold.onnx_model import protos

Chunk = bytes | memoryview
_VARINT, _FIXED64, _SIZED = 0, 1, 2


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

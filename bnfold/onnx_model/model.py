"""An ONNX model whose large tensors may still be on disk, or not yet computed."""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from bnfold.errors import InputError, first_line, naming
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.functions import Functions
from bnfold.onnx_model.io.streaming import spliced, spliced_size, without_weights
from bnfold.report.entries import Size
from bnfold.report.messages import Message

# Protobuf cannot hold 2 GiB. The margin is for the graph itself.
MAX_INLINE_BYTES = 2**31 - 2**26
# Smaller tensors stay in the model file, where shape inference can read them.
MIN_EXTERNAL_BYTES = 1024
_COPY_BYTES = 2**24


@dataclass
class OnnxModel:
    proto: ModelProto
    # What the locations of external tensors are relative to, if there are any.
    folder: Path | None = None
    # The file it was read from, and then its data files.
    source_files: tuple[Path, ...] = ()
    # Initializers whose values are fetched when written. A fold computes its own only then, so that
    # one is in memory at a time.
    pending: dict[str, Callable[[], NDArray[Any]]] = field(default_factory=dict)
    # The serialized model, where it is at hand anyway.
    content: bytes | None = None
    # What had to be read otherwise than it was written.
    warnings: list[Message] = field(default_factory=list)
    # It is saved with a data file, though its tensors have been read in since.
    had_data_file: bool = False

    @property
    def needs_data_file(self) -> bool:
        return bool(self.folder) or self.had_data_file or self.tensor_bytes() > MAX_INLINE_BYTES

    def named(self) -> AbstractContextManager[None]:
        """Put the name of its file, if it has one, in front of any error."""
        return naming(self.source_files[0]) if self.source_files else nullcontext()

    def edit(self) -> GraphProto:
        """Its graph, for a change in place."""
        self.content = None
        return self.proto.graph

    def pieces(self) -> Iterable[bytes | memoryview]:
        """The bytes of the model file."""
        return [self.content] if self.content else spliced(self.proto, self.pending, self.chunks)

    def serialized(self) -> bytes:
        if not self.content:
            stream = io.BytesIO()
            stream.writelines(self.pieces())
            self.content = stream.getvalue()
        return self.content

    def copy(self) -> OnnxModel:
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return OnnxModel(proto, self.folder, self.source_files, self.pending.copy())

    def inlined(self) -> OnnxModel:
        """Without functions of its own. It shares what it can with this one."""
        proto = Functions(self.proto).inlined(everything=True)
        return OnnxModel(proto, self.folder, self.source_files, self.pending)

    def snapshot(self, *, may_point_to_file: bool) -> OnnxModel:
        """A copy that will not be changed, and so can go on using the file or the bytes read."""
        if may_point_to_file and self.content and self.source_files:
            file = self.source_files[0].resolve()
            if file.is_file() and file.name.isascii():
                proto = without_weights(self.content, file.name)
                return OnnxModel(proto, file.parent, self.source_files)
        return replace(self.copy(), content=self.content)

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        if compute := self.pending.get(tensor.name):
            return compute().reshape(tensor.dims)
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            path, offset = self._place(tensor)
            stored = np.fromfile(path, np.uint8, protos.byte_count(tensor), offset=offset)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if stored.size == dtype.itemsize * math.prod(tensor.dims):
                return stored.view(dtype).reshape(tensor.dims)
            # Several values share a byte, which onnx knows how to undo.
            packed = TensorProto(
                data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(stored)
            )
            return numpy_helper.to_array(packed)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"tensor {tensor.name} is damaged: {first_line(error)}") from error

    def retype(self, tensor: TensorProto, source: OnnxModel, elem_type: int, name: str) -> None:
        """Convert a tensor that was copied from `source`. One that is not in memory stays out."""
        old, dtype = copy.deepcopy(tensor), helper.tensor_dtype_to_np_dtype(elem_type)
        tensor.CopyFrom(TensorProto(name=name, data_type=elem_type, dims=old.dims))
        is_initializer = any(other is tensor for other in self.proto.graph.initializer[::-1])
        if is_initializer and source.is_elsewhere(old) and len(old.dims) > 1:
            self.pending[name] = lambda: source.array(old).astype(dtype)
        else:
            self.pending.pop(name, None)
            tensor.raw_data = source.array(old).astype(dtype).tobytes()

    def is_elsewhere(self, tensor: TensorProto) -> bool:
        return tensor.data_location == TensorProto.EXTERNAL or tensor.name in self.pending

    def chunks(self, tensor: TensorProto) -> Iterator[bytes | memoryview]:
        """The raw data of a tensor."""
        if tensor.name in self.pending:
            yield self.pending[tensor.name]().reshape(-1).view(np.uint8).data
        elif tensor.data_location == TensorProto.EXTERNAL:
            (path, offset), left = self._place(tensor), protos.byte_count(tensor)
            with path.open("rb") as stream:
                stream.seek(offset)
                while left:
                    if not (chunk := stream.read(min(left, _COPY_BYTES))):
                        raise InputError(f"{path} ends before tensor {tensor.name} does")
                    left -= len(chunk)
                    yield chunk
        else:
            yield tensor.raw_data

    def embed(self, tensor: TensorProto) -> None:
        tensor.raw_data = b"".join(self.chunks(tensor))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        self.pending.pop(tensor.name, None)

    def native(self) -> ModelProto:
        """The model with all its data in memory. The caller may change it."""
        for tensor in protos.tensors(self.proto):
            if self.is_elsewhere(tensor):
                self.embed(tensor)
        self.folder = self.content = None
        return self.proto

    def size(self, *, as_read: bool = False) -> Size:
        ops = [node.op_type for node in protos.nodes(self.proto)]
        if as_read and self.source_files:
            total = sum(path.stat().st_size for path in self.source_files)
        elif self.needs_data_file:
            total = self.tensor_bytes()
        else:
            total = spliced_size(self.proto, self.pending)
        return Size(len(ops), ops.count("Conv") + ops.count("ConvTranspose"), total)

    def tensor_bytes(self) -> int:
        return sum(map(protos.byte_count, protos.tensors(self.proto)))

    def _place(self, tensor: TensorProto) -> tuple[Path, int]:
        assert self.folder
        entries = {entry.key: entry.value for entry in tensor.external_data}
        return self.folder / entries["location"], int(entries.get("offset") or 0)


def point_to(tensor: TensorProto, location: str, offset: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    entries = {"location": location, "offset": offset, "length": protos.byte_count(tensor)}
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))

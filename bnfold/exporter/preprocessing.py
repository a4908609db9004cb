"""Put the preparation of a picture into the model, so that a camera's frame goes straight in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bnfold.errors import InputError
from bnfold.onnx_model import protos

_FLAGS = ("uint8", "float32", "nhwc", "bgr")
# These treat every channel alike, unless one of their constants does not.
_CHANNELWISE = ("Add", "Sub", "Mul", "Div", "Identity", "Cast")


@dataclass(frozen=True)
class RawInput:
    """The model's own input is `(pixels - mean) / std`, with RGB pixels from 0 to 1, as NCHW."""

    flags: frozenset[str]
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    # That of the model's own input.
    dtype: np.dtype[Any]

    @staticmethod
    def of(flags: str | Sequence[str], mean: Any, std: Any, example: NDArray[Any]) -> RawInput:
        words = flags.replace(",", " ").split() if isinstance(flags, str) else flags
        chosen = frozenset(word.lower() for word in words)
        if not chosen or not chosen <= set(_FLAGS) or chosen >= {"uint8", "float32"}:
            raise InputError(f"--raw-input takes uint8 or float32, nhwc and bgr, not {flags!r}")
        if (
            example.ndim != 4
            or example.dtype.kind in "iub"
            or ("bgr" in chosen and example.shape[1] != 3)
        ):
            wanted = "Nx3xHxW" if "bgr" in chosen else "NxCxHxW"
            found = "x".join(map(str, example.shape))
            raise InputError(f"--raw-input needs a first input of floats, {wanted}, not {found}")
        channels, numbers = (
            example.shape[1],
            [np.array(x, np.float64).reshape(-1) for x in (mean, std)],
        )
        is_sound = all(x.size in (1, channels) and np.isfinite(x).all() for x in numbers)
        if not (is_sound and numbers[1].all()):
            raise InputError(f"--mean and --std take one number or {channels}, and --std no zero")
        mean, std = (np.broadcast_to(x, channels).reshape(-1, 1, 1) for x in numbers)
        return RawInput(chosen, mean, std, example.dtype)

    def frame_of(self, x: NDArray[Any]) -> NDArray[Any]:
        """The raw input for one of the model's own. The check holds the nodes against this."""
        pixels = self._pixels(x)[:, ::-1] if "bgr" in self.flags else self._pixels(x)
        pixels = pixels.transpose(0, 2, 3, 1) if "nhwc" in self.flags else pixels
        dtype = next((name for name in _FLAGS[:2] if name in self.flags), x.dtype)
        return np.ascontiguousarray(pixels, dtype)

    def nearest(self, x: NDArray[Any]) -> NDArray[Any]:
        """The nearest input of the model's own that a frame can stand for."""
        return ((self._pixels(x) / self._white - self.mean) / self.std).astype(x.dtype)

    def add_to(self, model: ModelProto) -> None:
        """As nodes, in place. A fold then takes from them what it can."""
        graph, value = model.graph, model.graph.input[0]
        tensor, own = value.type.tensor_type, f"{value.name}_prepared"
        dtype, is_bgr = helper.tensor_dtype_to_np_dtype(tensor.elem_type), "bgr" in self.flags
        raw_types = {"uint8": TensorProto.UINT8, "float32": TensorProto.FLOAT}
        raw_type = next(
            (t for flag, t in raw_types.items() if flag in self.flags), tensor.elem_type
        )
        order = slice(None, None, -1 if is_bgr else 1)
        scale, shift = 1 / (self._white * self.std[order]), -self.mean[order] / self.std[order]
        steps: list[tuple[str, list[NDArray[Any]], dict[str, Any]]] = [
            *[("Transpose", [], {"perm": [0, 3, 1, 2]})] * ("nhwc" in self.flags),
            *[("Cast", [], {"to": tensor.elem_type})] * (raw_type != tensor.elem_type),
            *[("Mul", [scale.astype(dtype)], {})] * bool((scale != 1).any()),
            *[("Add", [shift.astype(dtype)], {})] * bool(shift.any()),
        ]
        if is_bgr and not _reverse_channels(graph, value.name):
            steps.append(("Gather", [np.array([2, 1, 0])], {"axis": 1}))
        for names in (n.input for g in protos.graphs(graph) for n in g.node) if steps else ():
            names[:] = [own if name == value.name else name for name in names]
        x = value.name
        for index, (op, constants, settings) in enumerate(steps):
            name = f"raw_input.{op.lower()}"
            operands = [f"{name}.constant"] * len(constants)
            graph.initializer.extend(map(numpy_helper.from_array, constants, operands))
            y = own if index == len(steps) - 1 else f"{name}.output"
            graph.node.insert(index, helper.make_node(op, [x, *operands], [y], name, **settings))
            x = y
        tensor.elem_type = raw_type
        if "nhwc" in self.flags:
            tensor.shape.dim.append(tensor.shape.dim.pop(1))

    @property
    def _white(self) -> float:
        return 255.0 if "uint8" in self.flags else 1.0

    def _pixels(self, x: NDArray[Any]) -> NDArray[np.float64]:
        pixels = (x.astype(np.float64) * self.std + self.mean) * self._white
        return np.clip(np.round(np.nan_to_num(pixels)), 0, 255) if "uint8" in self.flags else pixels


def _reverse_channels(graph: GraphProto, name: str) -> bool:
    """Have the readers of a tensor take its channels in reverse, if their constants allow that."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    reversed_tensors, flips = {name}, list[tuple[NodeProto, int]]()
    for node in graph.node:
        if reversed_tensors.isdisjoint(protos.reads(node)) or node.op_type in ("Shape", "Size"):
            continue
        op, rest = (
            protos.op_of(node),
            [i for i, n in enumerate(node.input) if n not in reversed_tensors],
        )
        constants = [i for i in rest if node.input[i] in stored]
        if op == "Conv" and 1 in constants and protos.attributes(node).get("group", 1) == 1:
            flips.append((node, 1))
            continue
        if op == "Pad" and constants[:1] == [1] and len(node.input) < 4:
            if numpy_helper.to_array(stored[node.input[1]])[1::4].any():
                return False
        elif op not in _CHANNELWISE or constants != rest:
            return False
        flips += [(node, i) for i in constants if stored[node.input[i]].dims[-3:-2] == [3]]
        reversed_tensors.update(node.output)
    if any(value.name in reversed_tensors for value in graph.output):
        return False
    for node, index in flips:
        values = np.flip(numpy_helper.to_array(stored[node.input[index]]), -3)
        node.input[index] += f"_bgr{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(values, node.input[index]))
    return True

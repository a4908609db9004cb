"""Operators that torch's exporter writes wrongly, or so that they do not load, in simpler ones."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.export import ExportedProgram

from bnfold.torch_model.fold.context import arguments
from bnfold.torch_model.trace.aliasing import op_name

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def split_with_sizes(x: Tensor, split_sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """torch writes a sequence, on which onnxscript's optimizer fails if the sizes are dynamic."""
    ends = list(accumulate(split_sizes))
    return [aten.slice(x, dim, start, end) for start, end in zip([0, *ends], ends, strict=False)]


def split(x: Tensor, split_size: int, dim: int = 0) -> list[Tensor]:
    # The trace has a condition for this count already.
    count = int((x.shape[dim] + split_size - 1) // split_size)
    return split_with_sizes(x, [split_size] * count, dim)


def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return split(x, (x.shape[dim] + chunks - 1) // chunks, dim)


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """torch writes a mean as an overwrite."""
    if reduce != "mean":
        return NotImplemented
    zeros = torch.zeros_like(x)
    sums, counts = (zeros.scatter_add(dim, index, y) for y in (src, torch.ones_like(src)))
    rounding = None if x.is_floating_point() else "floor"
    if include_self:
        return torch.div(sums + x, counts + 1, rounding_mode=rounding)
    return torch.where(counts > 0, torch.div(sums, counts.clamp(min=1), rounding_mode=rounding), x)


def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    """ScatterND takes no 32-bit indices."""
    if not any(map(_is_int32, indices)):
        return NotImplemented
    return aten.index_put(x, _widened(indices), values, accumulate)


def index(x: Tensor, indices: Indices) -> Any:
    """Nor does GatherND."""
    return aten.index(x, _widened(indices)) if any(map(_is_int32, indices)) else NotImplemented


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """torch writes -pi where y is zero and x negative."""
    angle = torch.where((x == 0) & (y == 0), 0, torch.atan(y / x))
    turned = torch.where(_has_minus_sign(y), angle - torch.pi, angle + torch.pi)
    return torch.where(_has_minus_sign(x), turned, angle)


def log_sigmoid(x: Tensor) -> Tensor:
    """torch writes the logarithm of a Sigmoid, which onnxruntime rounds to zero below -18."""
    return -F.softplus(-x)


def avg_pool(
    sides: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """torch leaves out the divisor. Once the input is padded, all windows have the same count."""
    if divisor_override is None:
        return NotImplemented
    stride, amounts = stride or kernel_size, list[int]()
    for size, step, pad in zip(kernel_size, stride, padding or [0] * sides, strict=True):
        # Rounding up adds a window, unless that would start in the padding.
        amounts[:0] = pad, min(pad + step - 1, size - 1) if ceil_mode else pad
    means = getattr(F, f"avg_pool{sides}d")(F.pad(x, amounts), kernel_size, stride)
    return means * (math.prod(kernel_size) / divisor_override)


def istft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """torch's overlap-add does not load. Here it and the inverse DFT are transposed layers."""
    pairs = torch.view_as_real(spectrum)
    pairs = pairs if spectrum.dim() == 3 else pairs[None]
    window = pairs.new_ones(win_length or n_fft) if window is None else window
    margin = n_fft - window.shape[0]
    window, hop = F.pad(window, (margin // 2, margin - margin // 2)), hop_length or n_fft // 4

    # The first half of a real signal's spectrum says all, and its inner bins count twice.
    bins, times = (torch.arange(n, device=pairs.device) for n in (n_fft // 2 + 1, n_fft))
    angles = (bins[:, None] * times % n_fft).to(pairs.dtype) * (2 * torch.pi / n_fft)
    counts = 1 + ((bins > 0) & (2 * bins < n_fft)).to(pairs.dtype)[:, None]
    scale = counts * window / (n_fft**0.5 if normalized else n_fft)
    basis = torch.cat([angles.cos() * scale, -angles.sin() * scale])[:, None]
    frames = torch.cat(pairs[:, : n_fft // 2 + 1].unbind(-1), 1)

    signal = F.conv_transpose1d(frames, basis, stride=hop)[:, 0]
    ones = torch.ones_like(frames[:1, :1])
    envelope = F.conv_transpose1d(ones, (window * window)[None, None], stride=hop)[:, 0]
    start = n_fft // 2 if center else 0
    end = signal.shape[1] - start if length is None else start + length
    signal = signal[:, start:end] / envelope[:, start:end]
    if length is not None:
        signal = F.pad(signal, (0, length - signal.shape[1]))
    return signal if spectrum.dim() == 3 else signal[0]


def _has_minus_sign(x: Tensor) -> Tensor:
    """Zero may have one too."""
    return (x < 0) | (1 / x < 0)


def _is_int32(index: Any) -> bool:
    index = index.meta["val"] if isinstance(index, fx.Node) else index
    return index is not None and index.dtype == torch.int32


def _widened(indices: Indices) -> Indices:
    return [x.long() if x is not None and _is_int32(x) else x for x in indices]


def _has_int32_indices(node: fx.Node) -> bool:
    return any(map(_is_int32, arguments(node).get("indices", ())))


def _has_divisor(node: fx.Node) -> bool:
    return arguments(node)["divisor_override"] is not None


def _has_dynamic_pieces(node: fx.Node) -> bool:
    axis = arguments(node)["dim"]
    return any(isinstance(piece.shape[axis], torch.SymInt) for piece in node.meta["val"])


# For each operator: whether a node needs mending, and the decompositions that do that.
_SPLITS = {
    aten.split.Tensor: split,
    aten.split_with_sizes.default: split_with_sizes,
    aten.chunk.default: chunk,
}
_MENDS: dict[str, tuple[Any, dict[Any, Any]]] = {
    **dict.fromkeys(["split", "split_with_sizes", "chunk"], (_has_dynamic_pieces, _SPLITS)),
    "scatter_reduce": (
        lambda node: arguments(node)["reduce"] == "mean",
        {aten.scatter_reduce.two: scatter_reduce},
    ),
    "index_put": (_has_int32_indices, {aten.index_put.default: index_put}),
    "index": (_has_int32_indices, {aten.index.Tensor: index}),
    "atan2": (lambda node: True, {aten.atan2.default: atan2}),
    "arctan2": (lambda node: True, {aten.arctan2.default: atan2}),
    "log_sigmoid": (lambda node: True, {aten.log_sigmoid.default: log_sigmoid}),
    "avg_pool2d": (_has_divisor, {aten.avg_pool2d.default: partial(avg_pool, 2)}),
    "avg_pool3d": (_has_divisor, {aten.avg_pool3d.default: partial(avg_pool, 3)}),
    "istft": (lambda node: not arguments(node)["return_complex"], {aten.istft.default: istft}),
}


def with_mended_operators(program: ExportedProgram) -> ExportedProgram:
    """Decomposing traces it again, so that is only done where it is needed."""
    table: dict[Any, Any] = {}
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if op_name(node) in _MENDS:
                is_needed, decompositions = _MENDS[op_name(node)]
                table |= decompositions if is_needed(node) else {}
    return program.run_decompositions(table) if table else program

"""The tools' own time and memory, and how bnfold's grow with depth and size."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import starmap
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from PIL import Image

import bnfold
from benchmarks.models.corpus import BY_NAME
from benchmarks.tools import COMMANDS, print_table, run_tool
from bnfold.onnx_model.model import point_to
from models.graphs import Net

_TURNS = 15
_DEPTH_TURNS = 3


def side_by_side(folder: Path) -> None:
    source = BY_NAME["resnet50"].path
    turns = [
        {tool: run_tool(tool, source, folder / "out.onnx") for tool in COMMANDS}
        for _ in range(_TURNS)
    ]
    assert all(cost.succeeded for turn in turns for cost in turn.values())
    seconds = {tool: median(turn[tool].seconds for turn in turns) for tool in COMMANDS}
    memory = {tool: median(turn[tool].mebibytes for turn in turns) for tool in COMMANDS}
    base = "onnxslim --model-check"
    print_table(
        ["ResNet-50", "seconds", "ratio", "MiB", "ratio"],
        (
            [
                t,
                f"{seconds[t]:.2f}",
                f"{seconds[t] / seconds[base]:.2f}",
                f"{memory[t]:.0f}",
                f"{memory[t] / memory[base]:.2f}",
            ]
            for t in COMMANDS
        ),
    )


def many_images(folder: Path) -> None:
    source, rng = BY_NAME["mobilenetv3_large_100"].path, np.random.default_rng(0)
    (images := folder / "images").mkdir()

    def row(count: int) -> list[str]:
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(
                images / f"{index}.png"
            )
        cost = run_tool("bnfold", source, folder / "out.onnx", "--inputs", str(images))
        assert cost.succeeded
        return [f"{count:,}", f"{cost.seconds:.0f}", f"{cost.mebibytes:.0f}"]

    print_table(["Images for MobileNetV3", "seconds", "MiB"], map(row, (100, 1000)))


def residual_path(blocks: int, *, signed: bool) -> onnx.ModelProto:
    net = Net()
    x = net.conv(net.image(16), 16, 16)
    for _ in range(blocks):
        gamma = net.signed(16) if signed else abs(net.signed(16))
        x = net.Add(
            x,
            net.Conv(net.Relu(net.bn(x, 16, gamma)), 0.01 * net.weight(16, 16, 3, 3), pads=[1] * 4),
        )
    return net.model(net.pointwise(x, 16, 16))


def dense_block(layers: int, *, ends_in_bn: bool, growth: int = 4) -> onnx.ModelProto:
    """As in torchvision's DenseNet, each layer concatenates all that came before."""
    net = Net()
    features = [net.conv(net.image(growth), growth, growth)]
    for _ in range(layers):
        width = growth * len(features)
        x = net.Relu(net.bn(net.Concat(*features, axis=1), width))
        x = net.Relu(net.bn(net.pointwise(x, width, 4 * growth), 4 * growth))
        features.append(net.conv(x, 4 * growth, growth))
    x = net.Concat(*features, axis=1)
    x = net.Relu(net.bn(x, growth * len(features))) if ends_in_bn else x
    return net.model(net.GlobalAveragePool(x))


def depth(folder: Path) -> None:
    def row(title: str, build: Callable[[int], onnx.ModelProto], *depths: int) -> list[str]:
        paths = [folder / "shallow.onnx", folder / "deep.onnx"]
        for path, count in zip(paths, depths, strict=True):
            onnx.save(build(count), path)
        whole = [
            [run_tool("bnfold --no-verify", p, folder / "out.onnx").seconds for p in paths]
            for _ in range(_DEPTH_TURNS)
        ]
        inside = [[_seconds_to_fold(path) for path in paths] for _ in range(_DEPTH_TURNS)]
        cells = [
            f"{a:.2f} s, {b:.2f} s: {b / a:.1f}x"
            for a, b in (np.median(whole, 0), np.median(inside, 0))
        ]
        return [title, "{:,} and {:,}".format(*depths), *cells]

    graphs = [
        ("residual, gammas of both signs", partial(residual_path, signed=True), 300, 3000),
        ("residual, positive gammas", partial(residual_path, signed=False), 300, 3000),
        ("dense, ending in a BN", partial(dense_block, ends_in_bn=True), 100, 400),
        ("dense, ending in the output", partial(dense_block, ends_in_bn=False), 100, 400),
    ]
    print_table(["Graph", "blocks", "whole process", "`bnfold.fold` alone"], starmap(row, graphs))


def _seconds_to_fold(path: Path) -> float:
    start = time.perf_counter()
    bnfold.fold(path, verify=False)
    return time.perf_counter() - start


def large(folder: Path, op: str, layers: int = 40, width: int = 4096) -> None:
    """Of Gemm nodes, or of 1x1 convolutions, whose weights onnxruntime would reorder."""
    net, is_conv = Net(), op == "Conv"
    x = net.input("n", width, 4, 4) if is_conv else net.input("n", width)
    with (folder / "large.data").open("wb") as data:
        for index in range(layers):
            dims = [width, width, 1, 1] if is_conv else [width, width]
            weight = onnx.TensorProto(name=f"w{index}", data_type=1, dims=dims)
            point_to(weight, "large.data", data.tell())
            (net.rng.standard_normal((width, width), np.float32) / width**0.5).tofile(data)
            net.initializers.append(weight)
            y = net.Conv(x, weight.name) if is_conv else net.Gemm(x, weight.name, transB=1)
            # A residual path keeps forty layers from amplifying rounding errors.
            x = net.Add(x, net.Sin(net.bn(y, width, gamma=net.signed(width) / 4)))
    onnx.save(net.model(x), folder / "large.onnx")

    def row(tool: str) -> list[str]:
        cost = run_tool(tool, folder / "large.onnx", folder / "out.onnx")
        assert cost.succeeded
        return [tool, f"{cost.seconds:.0f}", f"{cost.mebibytes:.0f}"]

    size = (folder / "large.data").stat().st_size / 2**30
    print_table(
        [f"{size:.1f} GiB in {layers} {op} layers", "seconds", "MiB"],
        map(row, ("bnfold --no-verify", "bnfold")),
    )


def main() -> None:
    of_large = [partial(large, op=op) for op in ("Gemm", "Conv")]
    for measure in side_by_side, many_images, depth, *of_large:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder))


if __name__ == "__main__":
    main()

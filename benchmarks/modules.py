"""Folding and exporting PyTorch modules: reach, and speed in eager mode."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import onnx
import onnxslim
import torch
from torch.fx.experimental.optimization import fuse

import bnfold
from benchmarks.models.architectures import seeded
from benchmarks.models.corpus import ZOO, Model
from benchmarks.tools import print_table
from bnfold.options import LoadOptions
from bnfold.runtime.timing import time_interleaved
from bnfold.torch_model.load.finding import find

TRAINED = ("timm:resnet50.a1_in1k", "hf:microsoft/resnet-50", "hf:facebook/detr-resnet-50")


def norms(report: bnfold.Report, *statuses: str) -> int:
    return sum(layer.kind == "batch_norm" and layer.status in statuses for layer in report.layers)


def _left(report: bnfold.Report) -> str:
    assert report.check and report.after
    return f"{norms(report, 'kept')} / {report.after.convolutions}"


def _row(module: torch.nn.Module, x: torch.Tensor) -> tuple[list[object], torch.nn.Module]:
    graph, own_class = (bnfold.fold(module, x, keep_class=keep) for keep in (False, True))
    with tempfile.TemporaryDirectory() as folder:
        exported = bnfold.export(module, x, path := Path(folder) / "out.onnx")
        nodes = len(onnx.load(path).graph.node)
    dynamic = torch.export.ShapesCollection()
    dynamic[pair := torch.cat([x, x])] = {0: torch.export.Dim.AUTO}
    shapes = dynamic.dynamic_shapes(module, (pair,))
    default = torch.onnx.export(module, (pair,), dynamic_shapes=shapes, verbose=False)
    cells = [
        *map(_left, (graph.report, own_class.report, exported)),
        f"{nodes} ({len(default.model.graph)})",
    ]
    return [norms(graph.report, "kept", "folded"), *cells], graph.model


def _zoo_row(model: Model) -> list[object]:
    module, x = seeded(model.name, model.shape), torch.tensor(model.live_input())
    cells, folded = _row(module, x)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        _, latency = time_interleaved([partial(module, x), partial(folded, x)], 40)
    torch.set_num_threads(threads)
    return [model.name, *cells, f"{latency.speedup:.2f}"]


def _trained_row(name: str) -> list[object]:
    torch.manual_seed(0)
    return [
        name,
        *_row(find(name, LoadOptions()).module.eval(), torch.randn(1, 3, 224, 224))[0],
    ]


def _unchecked_row(model: Model) -> list[object]:
    module, x = seeded(model.name, model.shape), torch.randn(2, *model.shape[1:])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "out.onnx"

        def by_torchscript() -> None:
            torch.onnx.export(
                module, (x,), path, dynamo=False, dynamic_axes={"x": [0]}, input_names=["x"]
            )
            onnx.save(onnxslim.slim(onnx.load(path)), path)

        pairs = [
            (partial(bnfold.export, module, x, path), by_torchscript),
            (partial(bnfold.fold, module, x), partial(fuse, module)),
        ]
        return [model.name, *(f"{time_interleaved(pair, 3)[1].speedup:.0f}" for pair in pairs)]


def unchecked_peers() -> None:
    """They check nothing, and are much faster."""
    headings = ["bnfold's time over", "TorchScript's exporter and onnxslim", "torch.fx's fuser"]
    print_table(headings, map(_unchecked_row, ZOO[:3]))


def main() -> None:
    headings = ["BNs", "`fold`", "`keep_class`", "`export`", "ONNX nodes (torch's default)"]
    print_table(["Model", *headings, "Eager speed"], map(_zoo_row, ZOO))
    print_table(["Trained model", *headings], map(_trained_row, TRAINED))
    unchecked_peers()


if __name__ == "__main__":
    main()

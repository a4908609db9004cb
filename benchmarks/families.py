"""Models that are no image classifiers, through `fold` and `export`, beside torch's exporter.

Each result is judged at another batch and size than the example's, without bnfold's own check.
"""

from __future__ import annotations

import gc
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnxslim
import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import bnfold
from benchmarks.models import networks
from benchmarks.models.architectures import calibrated
from benchmarks.modules import norms
from benchmarks.tools import print_table
from bnfold.api.sources import NamedModel
from bnfold.options import LoadOptions
from models.graphs import run

_RIGHT = 1e-3
Example = tuple[Tensor, ...]


@dataclass(frozen=True)
class Family:
    build: Callable[[], nn.Module]
    # From a batch and a size.
    inputs: Callable[[int, int], Example]
    # The example's, and the one that is judged.
    sizes: tuple[int, int]
    batches: tuple[int, int] = (2, 3)
    rounds: int = 3


def _images(channels: int, count: int = 1, rank: int = 2) -> Callable[[int, int], Example]:
    return lambda batch, n: tuple(torch.randn(count, batch, channels, *[n] * rank))


def _lengths(batch: int, length: int) -> Tensor:
    return torch.linspace(length, length / 2, batch).long()


def _yolo(name: str) -> nn.Module:
    """By way of a checkpoint as ultralytics saves it: the whole module, in float16."""
    import ultralytics

    yolo = ultralytics.YOLO(f"{name}.yaml")
    calibrated(yolo.model, torch.randn(4, 3, 96, 96))
    with tempfile.TemporaryDirectory() as folder:
        yolo.save(path := f"{folder}/{name}.pt")
        return NamedModel(path, LoadOptions(trust=True)).open().module.float()


class _Raft(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.raft = torchvision.models.optical_flow.raft_large()

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.raft(first, second, num_flow_updates=2)[-1]


FAMILIES = {
    "YOLO11n": Family(partial(_yolo, "yolo11n"), _images(3), (160, 224)),
    "YOLO11n-seg": Family(partial(_yolo, "yolo11n-seg"), _images(3), (160, 224)),
    "RAFT, 2 updates": Family(_Raft, _images(3, count=2), (128, 160)),
    "U-Net 2D": Family(partial(networks.UNet, 2, (16, 32, 64, 128)), _images(1), (64, 96)),
    "U-Net 3D": Family(partial(networks.UNet, 3, (8, 16, 32)), _images(1, rank=3), (16, 24)),
    "Conformer with lengths": Family(
        networks.Conformer, lambda b, n: (torch.randn(b, n, 80), _lengths(b, n)), (50, 77)
    ),
    "ECAPA with lengths": Family(
        networks.Ecapa, lambda b, n: (torch.randn(b, 80, n), _lengths(b, n)), (100, 133)
    ),
    "GraphSAGE": Family(
        networks.GraphSage,
        lambda b, n: (torch.randn(10 * b, 16), *torch.randint(10 * b, (2, n))),
        (50, 90),
    ),
    "iSTFTNet vocoder": Family(networks.Vocoder, _images(80, rank=1), (32, 45)),
    "Tabular, ghost BN": Family(
        networks.Tabular,
        lambda b, n: (torch.randn(b * n, 12), torch.randint(10, (b * n, 3))),
        (8, 30),
    ),
    "Siamese": Family(networks.Siamese, _images(3, count=2), (32, 48)),
    "DCGAN generator": Family(networks.generator, _images(100), (4, 6)),
    "CRNN": Family(networks.Crnn, lambda b, n: (torch.randn(b, 1, 32, n),), (64, 100)),
}
# These are there for their time.
RESNETS = {
    f"ResNet-50, batch {batch}": Family(
        partial(timm.create_model, "resnet50"), _images(3), (224, 224), (batch, 3), rounds=9
    )
    for batch in (1, 2)
}


def _error(want: list[Tensor], got: list[Tensor]) -> float:
    if [x.shape for x in want] != [x.shape for x in got]:
        return np.inf
    return max(float((a - b).abs().max() / a.abs().max()) for a, b in zip(want, got, strict=True))


def _fair_start() -> float:
    """Neither exporter is to pay for collecting what the other has left."""
    gc.collect()
    return time.perf_counter()


class _Trial:
    def __init__(self, family: Family, folder: Path) -> None:
        torch.manual_seed(0)
        self._path = folder / "out.onnx"
        self.example, self._other = map(family.inputs, family.batches, family.sizes)
        self._build = lambda: self._seeded(family)
        self._want = self._tensors(self._build()(*self._other))
        pairs = zip(self.example, self._other, strict=True)
        self._axes = [[i for i in range(a.dim()) if a.shape[i] != b.shape[i]] for a, b in pairs]

    def by_fold(self) -> str:
        result = bnfold.fold(self._build(), self.example)
        way = "whole" if result.report.parts is None else "in parts"
        verdict = self._judged(lambda: self._tensors(result.model(*self._other)))
        found = norms(result.report, "kept", "folded")
        return f"{norms(result.report, 'kept')} of {found} left, {way}, {verdict}"

    def by_export(self) -> tuple[str, float | None]:
        model, names = self._build(), [f"x{index}" for index in range(len(self.example))]
        dynamic = dict(zip(names, self._axes, strict=True))
        start = _fair_start()
        try:
            report = bnfold.export(
                model, self.example, self._path, input_names=names, dynamic=dynamic
            )
        except bnfold.BnfoldError:
            return "**refused**", None
        seconds = time.perf_counter() - start
        way = report.exporter + f", {len(report.guards)} guards" * bool(report.guards)
        return f"{norms(report, 'kept')} left, {way}, {self._judged(self._run_file)}", seconds

    def by_torch(self) -> tuple[str, float | None]:
        model = self._build()
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in self._axes)
        start = _fair_start()
        try:
            torch.onnx.export(model, self.example, self._path, dynamic_shapes=shapes)
        except Exception:
            return "fails", None
        seconds, verdict = time.perf_counter() - start, self._judged(self._run_file)
        start = time.perf_counter()
        try:
            onnxslim.slim(str(self._path), str(self._path.with_name("slim.onnx")))
        except Exception:
            return verdict, None
        return verdict, seconds + time.perf_counter() - start

    def _seeded(self, family: Family) -> nn.Module:
        torch.manual_seed(1)
        return calibrated(family.build(), *family.inputs(4, family.sizes[0]))

    def _run_file(self) -> list[Tensor]:
        names = [value.name for value in onnx.load(self._path).graph.input]
        feed = {name: x.numpy() for name, x in zip(names, self._other, strict=True)}
        return list(map(torch.tensor, run(str(self._path), feed)))

    def _judged(self, results: Callable[[], list[Tensor]]) -> str:
        try:
            error = _error(self._want, results())
        except Exception:
            return "raises"
        return f"{error:.0e}" if error < _RIGHT else f"**wrong**, {error:.0e}"

    @staticmethod
    def _tensors(returned: object) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(returned) if isinstance(leaf, Tensor)]


@torch.no_grad()
def _row(name: str, family: Family) -> tuple[list[str], float | None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        trial = _Trial(family, Path(folder))
        ratios = []
        for _ in range(family.rounds):
            theirs, base = trial.by_torch()
            ours, seconds = trial.by_export()
            if not (base and seconds):
                break
            ratios.append(seconds / base)
        ratio = median(ratios) if ratios else None
        spread = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""
        return [name, trial.by_fold(), ours, theirs, spread], ratio


def _rows(names: list[str]) -> Iterator[list[str]]:
    # The first export in a process pays for imports.
    _row("", FAMILIES["DCGAN generator"])
    ratios = []
    for name in names:
        cells, ratio = _row(name, (FAMILIES | RESNETS)[name])
        ratios += [ratio] if ratio and name in FAMILIES else []
        yield cells
    yield ["Median, without ResNet-50", "", "", "", f"{median(ratios or [np.nan]):.2f}"]


def main(names: list[str] | None = None) -> None:
    logging.disable(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        headings = ["Model", "`fold`", "`export`", "`torch.onnx.export`", "Time"]
        print_table(headings, _rows(names or [*FAMILIES, *RESNETS]))


if __name__ == "__main__":
    main(sys.argv[1:])

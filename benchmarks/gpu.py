"""Folds checked on a GPU, and what they gain there. Needs a CUDA device and onnxruntime-gpu."""

from __future__ import annotations

import sys
from functools import partial

import onnxruntime as ort
import torch

import bnfold
from benchmarks.architectures import seeded
from benchmarks.corpus import ZOO, Model
from benchmarks.tools import print_table
from bnfold.api import jobs
from bnfold.api.sources import open_model
from bnfold.options import InputOptions, parse_shapes
from bnfold.runtime.providers import CUDA
from bnfold.runtime.timing import time_interleaved

_BATCHES = (1, 32)
_TURNS = 60


def _in_onnxruntime(model: Model) -> list[str]:
    folded = bnfold.fold(model.path, verify=False).model
    check = bnfold.verify(model.path, folded, provider="cuda")
    speeds = []
    for batch in _BATCHES:
        inputs = InputOptions(shapes=parse_shapes((batch, *model.shape[1:])))
        sources = [open_model(model.path), open_model(folded)]
        speeds.append(jobs.bench(sources, ["original", "folded"], inputs, "cuda", 1, _TURNS)[1])
    return [check.verdict, *(f"{timing.latency.speedup:.2f}" for timing in speeds)]


@torch.no_grad()
def _in_pytorch(model: Model) -> list[str]:
    def run(module: torch.nn.Module, x: torch.Tensor) -> None:
        module(x)
        torch.cuda.synchronize()

    module = seeded(model.name, model.shape).cuda()
    inputs = [torch.randn(batch, *model.shape[1:]).cuda() for batch in _BATCHES]
    result = bnfold.fold(module, inputs[0])
    assert result.report.check is not None
    speeds = [
        time_interleaved([partial(run, module, x), partial(run, result.model, x)], _TURNS)[1]
        for x in inputs
    ]
    return [result.report.check.verdict, *(f"{latency.speedup:.2f}" for latency in speeds)]


def main() -> None:
    if not torch.cuda.is_available() or CUDA not in ort.get_available_providers():
        print("Not run: this needs a CUDA device and onnxruntime-gpu.", file=sys.stderr)
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, ort {ort.__version__}")
    batches = [f"batch {batch}" for batch in _BATCHES]
    print_table(
        ["Model", "onnxruntime", *batches, "PyTorch", *batches],
        ([model.name, *_in_onnxruntime(model), *_in_pytorch(model)] for model in ZOO),
    )


if __name__ == "__main__":
    main()

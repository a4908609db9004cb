"""Folds checked on whatever GPU is there, and what they gain on it."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import partial

import onnxruntime as ort
import torch

import bnfold
from benchmarks.models.architectures import seeded
from benchmarks.models.corpus import BY_NAME, Model
from benchmarks.tools import print_table
from bnfold.api import jobs
from bnfold.api.sources import open_model
from bnfold.options import CheckOptions, InputOptions, parse_shapes
from bnfold.runtime.providers import resolve_provider
from bnfold.runtime.timing import time_interleaved

MODELS = ("resnet50", "mobilenetv3_large_100", "repvgg_a0")
_BATCHES = (1, 32)
_TURNS = 30


def gpu_provider() -> str | None:
    for name in ("cuda", "webgpu"):
        with suppress(bnfold.BnfoldError):
            return resolve_provider(name)
    return None


def in_onnxruntime(model: Model, provider: str, batches: tuple[int, ...], turns: int) -> list[str]:
    single = bnfold.fold(model.path, provider=provider)
    half = bnfold.fold(single.model, provider=provider, dtype="float16", keep_io_types=True)
    cells = [model.name]
    for batch in batches:
        inputs = InputOptions(shapes=parse_shapes((batch, *model.shape[1:])))
        sources = [open_model(each) for each in (model.path, single.model, half.model)]
        titles, running = ["original", "folded", "float16"], CheckOptions(provider=provider)
        timings = jobs.bench(sources, titles, inputs, running, 1, turns)
        cells.append(" / ".join(f"{timing.latency.speedup:.2f}" for timing in timings[1:]))
    return cells


@torch.no_grad()
def _in_pytorch(model: Model) -> list[str]:
    def run(module: torch.nn.Module, x: torch.Tensor) -> None:
        module(x)
        torch.cuda.synchronize()

    module = seeded(model.name, model.shape).cuda()
    inputs = [torch.randn(batch, *model.shape[1:]).cuda() for batch in _BATCHES]
    folded = bnfold.fold(module, inputs[0]).model
    speeds = [
        time_interleaved([partial(run, module, x), partial(run, folded, x)], _TURNS)[1]
        for x in inputs
    ]
    return [model.name, *(f"{latency.speedup:.2f}" for latency in speeds)]


def main() -> None:
    """Every result has passed its check there, or this raises."""
    models, provider = [BY_NAME[name] for name in MODELS], gpu_provider()
    batches = [f"Batch {batch}" for batch in _BATCHES]
    if provider:
        rows = (in_onnxruntime(model, provider, _BATCHES, _TURNS) for model in models)
        print_table([f"{provider}, {ort.__version__}: folded / float16", *batches], rows)
    if torch.cuda.is_available():
        title = f"torch {torch.__version__}, {torch.cuda.get_device_name()}: folded"
        print_table([title, *batches], map(_in_pytorch, models))
    elif not provider:
        print("Not run: neither onnxruntime nor torch finds a GPU.", file=sys.stderr)


if __name__ == "__main__":
    main()

"""bnfold's results against onnxslim's in three runtimes: float32, one thread, batch 1, in turns."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

import bnfold
from benchmarks.int8 import quantized
from benchmarks.models.corpus import REROUTED, TRAINED, ZOO, Model
from benchmarks.tools import in_onnxruntime, interleaved_speeds, print_table, run_tool
from bnfold.onnx_model.protos import opset_of
from bnfold.targets.adapters import TARGETS, Loading

Array = NDArray[np.float32]
Call = Callable[[], Array]
_HARD_SWISH_OPSET = 14
# Relative to the largest output. Past it, a runtime has misread the file.
_SAME_NUMBERS = 1e-3


def _in_target(runtime: str, path: Path, x: Array) -> Call:
    graph = onnx.load(path).graph
    run = TARGETS[runtime].load(Loading(path, [graph.output[0].name], threads=1))
    return lambda: run({graph.input[0].name: x})[0]


RUNTIMES = {"onnxruntime": in_onnxruntime} | {
    name: partial(_in_target, name) for name in ("openvino", "ncnn")
}


def results_of(model: Model, folder: Path) -> list[Path]:
    """onnxslim's, bnfold's, and where that raises the opset, bnfold's with `--opset 14`."""
    paths = [folder / f"{name}.onnx" for name in ("slim", "default", "raised")]
    assert run_tool("onnxslim", model.path, paths[0]).succeeded
    bnfold.fold(model.path, verify=False).save(paths[1])
    if opset_of(onnx.load(model.path)) >= _HARD_SWISH_OPSET:
        return paths[:2]
    bnfold.fold(model.path, verify=False, opset=_HARD_SWISH_OPSET).save(paths[2])
    return paths


def _error(found: Array, wanted: Array) -> float:
    if found.size != wanted.size:
        return np.inf
    return float(np.abs(found.reshape(wanted.shape) - wanted).max() / np.abs(wanted).max())


def _cells(start: Callable[[Path, Array], Call], paths: list[Path], x: Array, y: Array) -> str:
    calls, errors = [], []
    for path in paths:
        try:
            calls.append(start(path, x))
            errors.append(_error(calls[-1](), y))
        except RuntimeError:
            errors.append(np.inf)
    if failed := [p.stem for p, e in zip(paths, errors, strict=True) if not e < _SAME_NUMBERS]:
        return "not converted" if len(failed) == len(paths) else f"wrong: {', '.join(failed)}"
    speeds = " / ".join(f"{latency.speedup:.2f}" for latency in interleaved_speeds(calls)[1:])
    return f"{speeds} ({max(errors[1:]):.0e})"


def _row(model: Model) -> list[str]:
    x = model.live_input()
    y = in_onnxruntime(model.path, x)()
    with tempfile.TemporaryDirectory() as folder:
        paths = results_of(model, Path(folder))
        return [model.name, *(_cells(start, paths, x, y) for start in RUNTIMES.values())]


def _rerouted_row(model: Model) -> list[str]:
    """With `--simplify`, since the file computes where `chunk` cuts at run time."""
    x = model.live_input()
    y = in_onnxruntime(model.path, x)()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{name}.onnx" for name in ("slim", "ours")]
        assert run_tool("onnxslim", model.path, paths[0]).succeeded
        bnfold.fold(model.path, simplify=True).save(paths[1])
        cells = [_cells(start, paths, x, y) for start in RUNTIMES.values()]
        int8 = (quantized(onnx.load(path), x, per_channel=True) for path in paths)
        calls = [in_onnxruntime(each.SerializeToString(), x) for each in int8]
    return [model.name, *cells, f"{interleaved_speeds(calls)[1].speedup:.2f}"]


def rerouted() -> None:
    print_table(["Shuffles and strides", *RUNTIMES, "INT8"], map(_rerouted_row, REROUTED))


def main() -> None:
    models = (model for model in TRAINED + ZOO if model.name != "quantized")
    print_table(["Default / `--opset 14` (error)", *RUNTIMES], map(_row, models))
    rerouted()


if __name__ == "__main__":
    main()

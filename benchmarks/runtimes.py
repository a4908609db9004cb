"""bnfold's results against onnxslim's in three runtimes: float32, one thread, batch 1, in turns."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import ncnn
import numpy as np
import onnx
from numpy.typing import NDArray

import bnfold
from benchmarks.models.corpus import TRAINED, ZOO, Model
from benchmarks.tools import in_onnxruntime, interleaved_speeds, print_table, run_tool
from bnfold.onnx_model.protos import opset_of

Array = NDArray[np.float32]
Call = Callable[[], Array]
_HARD_SWISH_OPSET = 14
# Relative to the largest output. Past it, a runtime has misread the file.
_SAME_NUMBERS = 1e-3


def in_openvino(path: Path, x: Array) -> Call:
    # Without this package, OpenVINO sends no usage data.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(x.shape))
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([x])[0]


def in_ncnn(path: Path, x: Array) -> Call:
    converter = Path(find_spec("pnnx").origin).with_name("pnnx")
    flags = f"inputshape={list(x.shape)}".replace(" ", ""), "fp16=0"
    subprocess.run([converter, path.name, *flags], cwd=path.parent, capture_output=True, check=True)
    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    param, weights = (str(path.with_suffix(suffix)) for suffix in (".ncnn.param", ".ncnn.bin"))
    if net.load_param(param) or net.load_model(weights):
        raise RuntimeError(f"ncnn cannot load {param}")
    picture = ncnn.Mat(x[0]).clone()

    def run() -> Array:
        with net.create_extractor() as extractor:
            extractor.input("in0", picture)
            return np.array(extractor.extract("out0")[1])

    return run


RUNTIMES = {"onnxruntime": in_onnxruntime, "OpenVINO": in_openvino, "ncnn": in_ncnn}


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
        except (RuntimeError, subprocess.CalledProcessError):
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


def main() -> None:
    models = (model for model in TRAINED + ZOO if model.name != "quantized")
    print_table(["Default / `--opset 14` (error)", *RUNTIMES], map(_row, models))


if __name__ == "__main__":
    main()

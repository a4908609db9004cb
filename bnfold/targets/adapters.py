"""One adapter for each runtime: it loads a file, and returns a function that runs that.

All compute in float32. Unless a run is timed, they also avoid Winograd's convolutions, which lose
about three digits and would hide or feign a fault.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnfold.arrays import Array, Arrays

# It takes the inputs in the order of the file, and returns the outputs so.
Call = Callable[[Arrays], list[Array]]


class Loading(NamedTuple):
    # The file lies in a folder that the adapter may write to.
    path: Path
    outputs: list[str]
    # For a timed run; 0 stands for every core.
    threads: int | None = None


def opencv(file: Loading) -> Call:
    import cv2

    if file.threads:
        cv2.setNumThreads(file.threads)
    net = cv2.dnn.readNetFromONNX(str(file.path))
    net.enableWinograd(file.threads is not None)

    def run(feed: Arrays) -> list[Array]:
        for name, x in feed.items():
            net.setInput(cv2.Mat(x, wrap_channels=False), name)
        return list(net.forward(file.outputs))

    return run


def openvino(file: Loading) -> Call:
    # Without this package, OpenVINO sends no usage data.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from openvino import Core

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": file.threads or 0}
    if file.threads in (None, 1):
        # With one thread, it would otherwise drop every error, and return its last result.
        settings["NUM_STREAMS"] = 0

    @cache
    def request(shapes: tuple[tuple[int, ...], ...] | None) -> Any:
        model = (core := Core()).read_model(file.path)
        if shapes:
            model.reshape(dict(enumerate(map(list, shapes))))
        return core.compile_model(model, "CPU", settings).create_infer_request()

    def run(feed: Arrays) -> list[Array]:
        # It is fastest where it knows the sizes.
        shapes = None if file.threads is None else tuple(x.shape for x in feed.values())
        return list(request(shapes).infer(list(feed.values())).to_tuple())

    return run


def ncnn(file: Loading) -> Call:
    import ncnn

    @cache
    def converted(shapes: str) -> Any:
        _run_pnnx(file.path, shapes)
        net = ncnn.Net()
        net.opt.num_threads = file.threads or net.opt.num_threads
        net.opt.use_winograd_convolution = file.threads is not None
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_storage = False
        param, weights = (str(file.path.with_suffix(f".ncnn.{end}")) for end in ("param", "bin"))
        if net.load_param(param) or net.load_model(weights):
            raise RuntimeError("ncnn cannot load what pnnx has written")
        return net

    def run_one(arrays: list[Array]) -> list[Array]:
        types = {"float32": "f32", "float16": "f16", "int64": "i64", "int32": "i32", "uint8": "u8"}
        shapes = ",".join(f"{list(x.shape)}{types.get(x.dtype.name, '')}" for x in arrays)
        with converted(shapes.replace(" ", "")).create_extractor() as extractor:
            for index, x in enumerate(arrays):
                values = (x[0] if x.ndim > 1 and len(x) == 1 else x).astype(
                    "f" if x.dtype.kind in "fu" else "i"
                )
                extractor.input(f"in{index}", ncnn.Mat(values).clone())
            results = [extractor.extract(f"out{index}") for index in range(len(file.outputs))]
            if any(status for status, _ in results):
                raise RuntimeError("ncnn has not computed an output")
            return [np.array(y) for _, y in results]

    def run(feed: Arrays) -> list[Array]:
        """ncnn has no batch, so the rows go one by one."""
        arrays = list(feed.values())
        if len({x.shape[:1] for x in arrays}) > 1 or min(x.ndim for x in arrays) < 2:
            return run_one(arrays)
        rows = [run_one([x[row : row + 1] for x in arrays]) for row in range(len(arrays[0]))]
        return [np.stack(pieces) for pieces in zip(*rows, strict=True)]

    return run


def _run_pnnx(path: Path, shapes: str) -> None:
    """By its program, since its Python package would import torch."""
    package = find_spec("pnnx")
    assert package and package.origin
    program = str(Path(package.origin).with_name("pnnx"))
    command = [program, path.name, f"inputshape={shapes}", "fp16=0"]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, errors="replace")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"pnnx fails with status {done.returncode}, after saying: {last}")


class Target(NamedTuple):
    load: Callable[[Loading], Call]
    # The modules of its extra, of which the first is the runtime itself.
    modules: tuple[str, ...]
    # pnnx removes a guard on sizes, and ncnn cannot compute one on values.
    keeps_guards: bool = True


TARGETS = {
    "opencv": Target(opencv, ("cv2",)),
    "openvino": Target(openvino, ("openvino",)),
    "ncnn": Target(ncnn, ("ncnn", "pnnx"), keeps_guards=False),
}

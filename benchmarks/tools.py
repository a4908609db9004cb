"""Each tool as a whole process, with its defaults, and what running it costs."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from bnfold.runtime.timing import Latency, time_interleaved

_SECONDS_PER_MODEL = 5
_ORT = (
    "import sys, onnxruntime as ort; o = ort.SessionOptions(); "
    "o.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC; "
    "o.optimized_model_filepath = sys.argv[2]; ort.InferenceSession(sys.argv[1], o)"
)
_SCRIPT = (
    "import sys, onnx, onnxscript.optimizer as o; "
    "onnx.save(o.optimize(onnx.load(sys.argv[1])), sys.argv[2])"
)
_COPY = "import sys, onnx; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"
COMMANDS = {
    "bnfold": ["-m", "bnfold", "fold", "IN", "-o", "OUT"],
    "bnfold --no-verify": ["-m", "bnfold", "fold", "IN", "-o", "OUT", "--no-verify"],
    "onnxslim": ["-m", "onnxslim", "IN", "OUT"],
    "onnxslim --model-check": ["-m", "onnxslim", "IN", "OUT", "--model-check"],
    "onnxsim": ["-m", "onnxsim", "IN", "OUT"],
    "onnxscript": ["-c", _SCRIPT, "IN", "OUT"],
    "onnxruntime": ["-c", _ORT, "IN", "OUT"],
    "onnx.load + onnx.save": ["-c", _COPY, "IN", "OUT"],
}
# A child inherits its parent's peak memory, so a small process stands between us and the tool.
_METER = (
    "import resource, subprocess, sys; "
    "status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


@dataclass(frozen=True)
class Cost:
    succeeded: bool
    seconds: float
    mebibytes: float


def run_tool(tool: str, source: Path, target: Path, *flags: str) -> Cost:
    arguments = [{"IN": str(source), "OUT": str(target)}.get(word, word) for word in COMMANDS[tool]]
    target.unlink(missing_ok=True)
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _METER, sys.executable, *arguments, *flags],
        capture_output=True,
        text=True,
    )
    per_mebibyte = 2**20 if sys.platform == "darwin" else 2**10
    succeeded = not done.returncode and target.exists()
    return Cost(succeeded, time.perf_counter() - start, int(done.stdout) / per_mebibyte)


def in_onnxruntime(
    model: Path | bytes, x: NDArray[np.float32]
) -> Callable[[], NDArray[np.float32]]:
    """A call that runs the model on one thread, and returns its first output."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(model, options)
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)[0]


def interleaved_speeds(calls: Sequence[Callable[[], object]]) -> list[Latency]:
    """At least 30 turns, and more where they are short."""
    turn = sum(latency.median_ms for latency in time_interleaved(calls, 1))
    return time_interleaved(calls, max(30, int(1e3 * _SECONDS_PER_MODEL / turn)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row at a time, so that a long run shows its progress."""
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)

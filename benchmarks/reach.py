"""What each tool leaves, whether its result is right, and how fast that runs in onnxruntime."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxslim

import bnfold
from benchmarks.models.corpus import TRAINED, ZOO, Model
from benchmarks.tools import in_onnxruntime, interleaved_speeds, print_table, run_tool

TOOLS = ["bnfold --no-verify", "onnxslim", "onnxsim", "onnxscript", "onnxruntime"]
COLUMNS = ["original", "bnfold", *TOOLS[1:]]
PLOT = Path("docs/img/reach.svg")


@dataclass
class Result:
    norms: int
    convolutions: int
    verdict: str
    # Against onnxslim's output.
    speed: float = np.nan


def measure(model: Model, folder: Path) -> dict[str, Result]:
    paths = {"original": model.path}
    for tool, column in zip(TOOLS, COLUMNS[1:], strict=True):
        if run_tool(tool, model.path, target := folder / f"{column}.onnx").succeeded:
            paths[column] = target
    results, calls = {}, {}
    x = model.live_input()
    for column, path in sorted(paths.items(), key=lambda item: item[0] != "onnxslim"):
        ops = [node.op_type for node in onnx.load(path).graph.node]
        verdict = (
            "equivalent" if column == "original" else bnfold.verify(model.path, path, x).verdict
        )
        convolutions = ops.count("Conv") + ops.count("ConvTranspose")
        results[column] = Result(ops.count("BatchNormalization"), convolutions, verdict)
        if verdict == "equivalent":
            calls[column] = in_onnxruntime(path, x)
    latencies = interleaved_speeds(list(calls.values()))
    for column, latency in zip(calls, latencies, strict=True):
        results[column].speed = latency.speedup if "onnxslim" in calls else np.nan
    return results


def _left(result: Result | None) -> str:
    if not result:
        return "failed"
    remark = "" if result.verdict == "equivalent" else f" ({result.verdict})"
    return f"{result.norms} / {result.convolutions}{remark}"


def _speed(result: Result | None) -> str:
    return f"{result.speed:.2f}" if result and np.isfinite(result.speed) else "-"


def plot(results: dict[str, dict[str, Result]]) -> None:
    from matplotlib import pyplot

    def fewest(row: dict[str, Result]) -> int:
        return min(row[column].norms for column in COLUMNS[2:] if column in row)

    rows = {name: row for name, row in results.items() if fewest(row)}
    figure, axes = pyplot.subplots(figsize=(7, 0.45 * len(rows) + 1), layout="constrained")
    places = np.arange(len(rows))
    for shift, label, color, counts in (
        (
            -0.2,
            "best of onnxslim, onnxsim, onnxscript, onnxruntime",
            "#a5aab3",
            map(fewest, rows.values()),
        ),
        (0.2, "bnfold", "#1f6fd0", (row["bnfold"].norms for row in rows.values())),
    ):
        axes.bar_label(
            axes.barh(places + shift, list(counts), 0.4, label=label, color=color), padding=3
        )
    axes.set(yticks=places, yticklabels=list(rows), xlabel="BatchNorm layers left")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bnfold"}):
        figure.savefig(PLOT, metadata={"Date": None})


def _simplified_row(model: Model) -> list[object]:
    source = onnx.load(model.path)
    slim, ours = onnxslim.slim(onnx.load(model.path)), bnfold.fold(source, simplify=True).model
    counts = [sum(n.op_type != "Constant" for n in m.graph.node) for m in (source, slim, ours)]
    return [model.name, *counts, bnfold.verify(source, slim).verdict]


def simplified() -> None:
    headings = ["Nodes apart from Constants", "As it came", "onnxslim", "`--simplify`"]
    print_table([*headings, "onnxslim's file"], map(_simplified_row, TRAINED))


def main() -> None:
    results: dict[str, dict[str, Result]] = {}

    def left_by(model: Model) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            row = results[model.name] = measure(model, Path(folder))
        return [model.name, *(_left(row.get(column)) for column in COLUMNS)]

    print_table(["BNs / convolutions", *COLUMNS], map(left_by, ZOO + TRAINED))
    # `runtimes` has bnfold's speed.
    others = [column for column in COLUMNS if column not in ("onnxslim", "bnfold")]
    print_table(
        ["Speed against onnxslim's", *others],
        ([name, *(_speed(row.get(column)) for column in others)] for name, row in results.items()),
    )
    plot(results)
    simplified()


if __name__ == "__main__":
    main()

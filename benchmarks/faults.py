"""Does the check find planted faults in trained models, and does it spare correct folds?"""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import bnfold
from benchmarks.models.corpus import BY_NAME, TRAINED, ZOO, Model
from benchmarks.tools import print_table, run_tool
from models.graphs import run

FAULTS = ("dropped shift", "wrong epsilon", "one wrong channel")


def faulty_copies(model: onnx.ModelProto, fault: str) -> Iterator[tuple[onnx.ModelProto, float]]:
    """One copy for each BN, with the largest change to one of its numbers."""
    for index, node in enumerate(model.graph.node):
        if node.op_type != "BatchNormalization":
            continue
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        tensors = {
            n.output[0]: n.attribute[0].t for n in copy.graph.node if n.op_type == "Constant"
        }
        tensors |= {tensor.name: tensor for tensor in copy.graph.initializer}
        if fault == "wrong epsilon":
            next(a for a in copy.graph.node[index].attribute if a.name == "epsilon").f = 1e-3
            yield copy, 1e-3
        else:
            tensor = tensors[node.input[2 if fault == "dropped shift" else 1]]
            values = (before := numpy_helper.to_array(tensor)).copy()
            values[slice(None) if fault == "dropped shift" else values.argmax()] = 0
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
            yield copy, float(np.abs(values - before).max())


def planted(model: Model, fault: str) -> list[object]:
    original, x = onnx.load(model.path), model.live_input()
    feed = {original.graph.input[0].name: x}
    (want,) = run(original, feed)
    large: Counter[str] = Counter()
    small: Counter[str] = Counter()
    missed = []
    for copy, change in faulty_copies(original, fault):
        is_large = np.abs(run(copy, feed)[0] - want).max() > 1e-3 * np.ptp(want)
        verdicts = dict.fromkeys(
            bnfold.verify(original, copy, given).verdict for given in (None, x)
        )
        (large if is_large else small)[" then ".join(verdicts)] += 1
        missed += [change] * ("equivalent" in verdicts)
    return [model.name, fault, _tally(large), _tally(small), f"{max(missed):.0e}" if missed else ""]


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) or "none"


def false_alarms(tool: str) -> list[object]:
    generated, given, errors = Counter[str](), Counter[str](), []
    with tempfile.TemporaryDirectory() as folder:
        for model in ZOO + TRAINED:
            folded = Path(folder) / "out.onnx"
            if not run_tool(tool, model.path, folded).succeeded:
                raise RuntimeError(f"{tool} failed on {model.name}")
            for counts, inputs in (generated, None), (given, model.live_input()):
                check = bnfold.verify(model.path, folded, inputs)
                counts[check.verdict if check else f"{check.verdict} ({model.name})"] += 1
                errors += [t.max_rel_error for t in check.tensors if check and t.role == "inner"]
    return [tool, _tally(generated), _tally(given), f"{max(errors):.0e}"]


def main() -> None:
    print_table(
        ["Model", "Fault", "Output moves by over 1e-3", "By less", "Largest change missed"],
        (planted(BY_NAME[name], fault) for name in ("ocr3_det", "ocr_cls") for fault in FAULTS),
    )
    print_table(
        ["Correct folds by", "Generated inputs", "A live input", "Largest error of a region"],
        map(false_alarms, ("bnfold --no-verify", "onnxruntime", "onnxslim")),
    )


if __name__ == "__main__":
    main()

"""Is each model right in OpenCV, OpenVINO and ncnn, as it came and after a fold?"""

import tempfile
from pathlib import Path

import bnfold
from benchmarks.models.corpus import TRAINED, ZOO, Model
from benchmarks.tools import print_table
from bnfold.targets.adapters import TARGETS


def _state(model: Model, path: Path, runtime: str) -> str:
    check = bnfold.verify(path, path, model.live_input(), shape=model.shape, runtimes=runtime)
    if check.verdict != "different":
        return "right" if check else "undecided"
    return "wrong" if check.first_divergence else "fails"


def _row(model: Model) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        bnfold.fold(model.path, verify=False).save(folded := Path(folder) / "folded.onnx")
        states = ([_state(model, path, name) for path in (model.path, folded)] for name in TARGETS)
        return [model.name, *(", then ".join(dict.fromkeys(pair)) for pair in states)]


def main() -> None:
    print_table(["As it came, then folded", *TARGETS], map(_row, TRAINED + ZOO))


if __name__ == "__main__":
    main()

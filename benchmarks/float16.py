"""Conversion to float16, beside onnxruntime's converter alone and after onnxslim."""

from __future__ import annotations

import logging
import warnings

import numpy as np
import onnx
import onnxslim
from onnxruntime.transformers.float16 import convert_float_to_float16

import bnfold
from benchmarks.models.corpus import BY_NAME, TRAINED, Model
from benchmarks.tools import print_table
from bnfold.onnx_model.model import OnnxModel
from bnfold.runtime.rounding import with_real_rounding
from models.graphs import run

_ZOO = ("resnet50", "mobilenetv3_large_100", "efficientnet_b0", "densenet121")


def _by_onnxruntime(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.onnx_model import OnnxModel as Sortable

    converted = Sortable(convert_float_to_float16(model))
    converted.topological_sort()
    return converted.model


def _row(model: Model) -> list[str]:
    source, x = onnx.load(model.path), model.live_input()
    feed = {source.graph.input[0].name: x}
    want = run(source, feed)[0]

    def error(half: onnx.ModelProto) -> str:
        """The mean, relative to the largest output."""
        got = run(with_real_rounding(OnnxModel(half)).native(), feed)[0]
        return f"{np.abs(got - want).mean() / np.abs(want).max():.1e}"

    result = bnfold.fold(model.path, dtype="float16")
    assert result.report.float16
    peers = (onnx.load(model.path), onnxslim.slim(onnx.load(model.path)))
    return [
        model.name,
        error(result.model),
        *(error(_by_onnxruntime(peer)) for peer in peers),
        f"{result.model.ByteSize() / source.ByteSize():.2f}",
        str(len(result.report.float16.kept_in_float32)),
    ]


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    models = [m for m in TRAINED if m.name != "quantized"] + [BY_NAME[name] for name in _ZOO]
    errors = ["Error: bnfold", "onnxruntime's converter", "the same after onnxslim"]
    print_table(["Model", *errors, "Size", "Nodes in float32"], map(_row, models))


if __name__ == "__main__":
    main()

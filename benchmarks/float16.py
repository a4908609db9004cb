"""Conversion to float16 beside onnxruntime's converter, and the faults that its check finds."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np
import onnx
import onnxslim
from numpy.typing import NDArray
from onnx import numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

import bnfold
from benchmarks.models.corpus import BY_NAME, TRAINED, Model
from benchmarks.tools import print_table
from bnfold.onnx_model import protos
from bnfold.onnx_model.model import OnnxModel
from bnfold.runtime.rounding import with_real_rounding
from models.graphs import run

_FAULTY = ("ocr_cls", "ocr3_rec", "orientation", "mobilenetv3_large_100")
_FACTORS = (1.01, 1.03, 1.1)
_ZOO = ("resnet50", "mobilenetv3_large_100", "efficientnet_b0", "densenet121")


def _by_onnxruntime(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.onnx_model import OnnxModel as Sortable

    converted = Sortable(convert_float_to_float16(model))
    converted.topological_sort()
    return converted.model


def _other_inputs(x: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Of the same kind, so that the error is measured on one that the conversion has not seen."""
    return [x[..., ::-1].copy(), x[..., ::-1, :].copy()]


def _renamed(model: onnx.ModelProto) -> onnx.ModelProto:
    """With no inner name in common with its source, as after some other tools."""
    copy = OnnxModel(model).copy().proto
    inner = {name for node in copy.graph.node for name in node.output if name}
    inner -= {value.name for value in copy.graph.output}
    protos.rename(copy.graph.node, {name: f"{name} renamed" for name in inner}, writes=True)
    copy.graph.ClearField("value_info")
    return copy


def _faulty_copies(half: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """Ten layers in turn, each with its weight too large by each factor."""
    stored = protos.stored_tensors(half.graph)
    weights = [n.input[1] for n in half.graph.node if n.op_type == "Conv" and n.input[1] in stored]
    for index, factor in product(np.linspace(0, len(weights) - 1, 10).astype(int), _FACTORS):
        copy = _renamed(half)
        tensor = protos.stored_tensors(copy.graph)[weights[index]]
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(
            numpy_helper.from_array((values * factor).astype(values.dtype), tensor.name)
        )
        yield copy


def _planted(model: Model) -> list[object]:
    source, x = onnx.load(model.path), model.live_input()
    feed = {source.graph.input[0].name: x}
    want = run(source, feed)[0]

    def error(half: onnx.ModelProto) -> float:
        return np.abs(run(with_real_rounding(OnnxModel(half)).native(), feed)[0] - want).max()

    def verdict(half: onnx.ModelProto) -> str:
        return bnfold.verify(source, half, x, shape=x.shape, dtype="float16").verdict

    right = bnfold.fold(source, x, dtype="float16").model
    rounding, large, small = error(right), Counter[bool](), Counter[bool]()
    for copy in _faulty_copies(right):
        (large if error(copy) >= 10 * rounding else small)[verdict(copy) == "different"] += 1
    caught = [f"{each[True]} of {each.total()}" for each in (large, small)]
    return [model.name, verdict(_renamed(right)), *caught]


def _row(model: Model) -> list[str]:
    source, x = onnx.load(model.path), model.live_input()
    feed = {source.graph.input[0].name: x}
    want = run(source, feed)[0]

    def error(half: onnx.ModelProto) -> str:
        """The mean, relative to the largest output."""
        got = run(with_real_rounding(OnnxModel(half)).native(), feed)[0]
        return f"{np.abs(got - want).mean() / np.abs(want).max():.1e}"

    result = bnfold.fold(model.path, dtype="float16", inputs=_other_inputs(x))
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
    print_table(
        ["Model", "The right file", "Caught: faults of ten times the rounding", "Smaller ones"],
        (_planted(BY_NAME[name]) for name in _FAULTY),
    )


if __name__ == "__main__":
    main()

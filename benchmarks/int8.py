"""bnfold's and onnxslim's outputs after onnxruntime's static quantizer: error and time."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxslim
import torch
from onnxruntime import quantization
from PIL import Image, ImageDraw, ImageFont
from torch import nn

import bnfold
from benchmarks.models.architectures import seeded
from benchmarks.models.corpus import TRAINED, ZOO, Model
from benchmarks.modules import norms
from benchmarks.tools import in_onnxruntime, print_table
from bnfold.runtime.timing import time_interleaved
from models import networks
from models.digits import load_split
from models.fitting import fit
from models.graphs import run

# One calibration can be lucky, so each figure is the mean over several.
_CALIBRATIONS = 4
_TURNS = 40


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, name: str, batch: np.ndarray) -> None:
        self._feeds = iter([{name: batch}])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantized(model: onnx.ModelProto, batch: np.ndarray, *, per_channel: bool) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder) / "float.onnx")
        quantization.quantize_static(
            source,
            target := Path(folder) / "int8.onnx",
            _Batches(model.graph.input[0].name, batch),
            per_channel=per_channel,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(target)


def _decibels(
    original: onnx.ModelProto, prepared: onnx.ModelProto, data: np.ndarray, per_channel: bool
) -> float:
    """The float output's power over that of the error, on the half that did not calibrate."""
    calibration, test = np.array_split(data, 2)
    feed = {original.graph.input[0].name: test}
    want, ratios = run(original, feed)[0], []
    for batch in np.array_split(calibration, _CALIBRATIONS):
        got = run(quantized(prepared, batch, per_channel=per_channel), feed)[0]
        ratios.append(np.square(want).sum() / np.square(want - got).sum())
    return float(np.mean(10 * np.log10(ratios)))


def _quality_row(name: str, model: onnx.ModelProto, data: np.ndarray) -> list[object]:
    prepared = [
        onnxslim.slim(onnx.ModelProto.FromString(model.SerializeToString())),
        *(_folded(model, **options) for options in ({}, {"fold_all": True}, {"equalize": True})),
    ]
    cells = []
    for per_channel in True, False:
        known: dict[bytes, float] = {}
        for form in prepared:
            if (key := form.SerializeToString()) not in known:
                known[key] = _decibels(model, form, data, per_channel)
            cells.append(f"{known[key]:.1f}")
    return [name, *cells]


def _folded(model: onnx.ModelProto, **options: bool) -> onnx.ModelProto:
    """The quantizer only sees weights that are initializers, which PaddleOCR's are not."""
    folded = bnfold.fold(model, verify=False, **options).model
    for node in [node for node in folded.graph.node if node.op_type == "Constant"]:
        if node.attribute[0].name == "value":
            folded.graph.initializer.append(node.attribute[0].t)
            folded.graph.initializer[-1].name = node.output[0]
            folded.graph.node.remove(node)
    return folded


def _reference_networks() -> Iterator[tuple[str, onnx.ModelProto, np.ndarray]]:
    train, _ = load_split()
    for make in networks.cnn, networks.residual, networks.branches:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            bnfold.export(fit(make(), train, 400), train.images[:2], path, fold=False)
            yield make.__name__, onnx.load(path), train.images[:1024].numpy()


def _trained_models() -> Iterator[tuple[str, onnx.ModelProto, np.ndarray]]:
    for model in TRAINED:
        if model.name != "quantized":
            proto = onnx.load(model.path)
            # Steps for each channel need opset 13.
            if proto.opset_import[0].version < 13:
                proto = onnx.version_converter.convert_version(proto, 13)
            yield model.name, proto, np.stack([_page(model, seed) for seed in range(16)])


def _page(model: Model, seed: int) -> np.ndarray:
    rng, (_, channels, height, width) = np.random.default_rng(seed), model.shape
    page = Image.new("L", (width, height), int(rng.integers(200, 256)))
    for top in range(8, max(height - 30, 9), 44):
        line = "".join(rng.choice(list("abcdefghiklmnorstu 0123456789"), 20))
        ImageDraw.Draw(page).text((6, top), line, int(rng.integers(60)), ImageFont.load_default(27))
    return np.repeat(np.float32(page)[None] / 127.5 - 1, channels, 0)


def _time_ratio(first: onnx.ModelProto, second: onnx.ModelProto, x: np.ndarray) -> str:
    """The second's time over the first's."""
    calls = [in_onnxruntime(model.SerializeToString(), x) for model in (first, second)]
    return f"{1 / time_interleaved(calls, _TURNS)[1].speedup:.2f}"


def _time_row(model: Model) -> list[object]:
    x, forms = (
        model.live_input(),
        (onnxslim.slim(onnx.load(model.path)), _folded(onnx.load(model.path))),
    )
    pairs = ([quantized(form, x, per_channel=each) for form in forms] for each in (True, False))
    return [model.name, *(_time_ratio(*pair, x) for pair in pairs)]


def _qat_resnet18() -> nn.Module:
    """Fake quantizers on each weight and after each activation, and the BNs left as they are."""
    from torch.ao import quantization as ao
    from torch.ao.nn import qat

    model = seeded("torchvision:resnet18", (1, 3, 224, 224))
    config = ao.QConfig(
        activation=ao.FakeQuantize.with_args(quant_min=0, quant_max=255),
        weight=ao.FakeQuantize.with_args(
            observer=ao.MovingAveragePerChannelMinMaxObserver,
            quant_min=-127,
            quant_max=127,
            dtype=torch.qint8,
            qscheme=torch.per_channel_symmetric,
        ),
    )
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d):
            layer.qconfig = config
            model.set_submodule(path, qat.Conv2d.from_float(layer))
        elif isinstance(layer, nn.ReLU | nn.MaxPool2d) or path.endswith(("bn2", "downsample.1")):
            model.set_submodule(path, nn.Sequential(layer, config.activation()))
    model = nn.Sequential(config.activation(), model).eval()
    model(torch.randn(4, 3, 224, 224))
    return model.apply(ao.disable_observer)


def _qat_row() -> list[object]:
    x = torch.randn(1, 3, 224, 224)
    with tempfile.TemporaryDirectory() as folder:
        bnfold.export(_qat_resnet18(), x, path := Path(folder) / "qat.onnx", fold=False)
        original = onnx.load(path)
    result = bnfold.fold(original)
    counts = norms(result.report, "kept", "folded"), norms(result.report, "kept")
    return ["ResNet-18", *counts, _time_ratio(original, result.model, x.numpy())]


def main() -> None:
    logging.disable(logging.WARNING)
    forms = ["onnxslim", "bnfold", "`--fold-all`", "`--equalize`"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        print_table(["Trained quantized", "BNs", "Left", "Time against the unfolded"], [_qat_row()])
        print_table(
            ["dB", f"Per channel: {forms[0]}", *forms[1:], f"Per tensor: {forms[0]}", *forms[1:]],
            (
                _quality_row(*row)
                for rows in (_reference_networks, _trained_models)
                for row in rows()
            ),
        )
        print_table(["Time against onnxslim's", "Per channel", "Per tensor"], map(_time_row, ZOO))


if __name__ == "__main__":
    main()

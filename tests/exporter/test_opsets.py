"""An export takes opset 17 if it can, and else the lowest that works."""

import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnfold
from tests.api.test_deploying import spoiled
from tests.modules import Custom, bn, conv, image, needs_newer_torch, trained
from tests.nets import ops
from tests.torch_model.examples import of

GRID = torch.rand(1, 3, 3, 2)
LAST = {
    "means": (17, lambda y: y.mean((2, 3)) + y.amax((2, 3)) + y.norm(dim=(2, 3)) + y.max()),
    "even pieces": (17, lambda y: torch.mul(*y.chunk(2, 1))),
    "uneven pieces": (17, lambda y: y.chunk(3, 2)[2]),
    "resize": (17, lambda y: F.interpolate(F.avg_pool2d(y, 2), scale_factor=3, mode="bilinear")),
    "pad": (17, lambda y: F.pad(y, [1, 2, 0, 1], mode="reflect")),
    "sampling": (17, lambda y: F.grid_sample(y[:1], GRID, align_corners=False)),
    "spectrum": (17, lambda y: torch.fft.rfft(y).abs()),
    "activations": (17, lambda y: F.mish(F.gelu(y))),
    "bits": (18, lambda y: y + (y.long() & 3)),
    "antialias": pytest.param(
        18,
        lambda y: F.interpolate(y, (4, 4), mode="bilinear", antialias=True),
        marks=needs_newer_torch,
    ),
    "wrap": (19, lambda y: F.pad(y, [1] * 4, mode="circular")),
    "slower if spelled out": (20, lambda y: F.gelu(y, approximate="tanh")),
}


@pytest.mark.parametrize(("opset", "last"), LAST.values(), ids=LAST)
def test_the_default_is_the_lowest_that_works(path, opset, last):
    report = bnfold.export(trained(of(lambda m, x: last(m.bn(m.conv(x))))), image(), path)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    found = report.exporter, model.opset_import[0].version, model.ir_version
    assert found == ("torch.export", opset, 8 if opset < 19 else 9)
    assert not model.graph.value_info
    layer = next(node for node in model.graph.node if node.op_type == "Conv")
    assert onnx.helper.get_node_attr_value(layer, "kernel_shape") == [3, 3]


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_onnxruntime_fuses_a_gelu_again(path, form):
    bnfold.export(nn.Sequential(nn.Linear(8, 8), nn.GELU(form)), torch.randn(2, 8), path)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.fused", 4
    ort.InferenceSession(path, options)
    assert ops(onnx.load(f"{path}.fused")).total() == 2


@needs_newer_torch
def test_two_pieces_of_a_dynamic_width_are_not_declared_alike(path):
    def forward(m, x):
        left, right = m.conv(x).split((x.shape[3] + 1) // 2, 3)
        return left.amax(3) * right.amax(3)

    report = bnfold.export(of(forward), image(), path, dynamic=[0, 3], shape="3x4x8x11")
    assert (report.exporter, report.guards) == ("torch.export", ())


def recognizer():
    model = Custom(lambda m, x: m.rnn(m.cnn(x).mean(2).permute(2, 0, 1))[0])
    model.cnn, model.rnn = nn.Sequential(conv(), bn()), nn.LSTM(4, 64, bidirectional=True)
    return trained(model)


def test_no_constant_is_left_to_run_time(tmp_path):
    bnfold.export(recognizer(), image(), path := tmp_path / "m.onnx", dynamic=[0, 3])
    graph = onnx.load(path).graph
    stored = {tensor.name for tensor in graph.initializer}
    assert not [node.op_type for node in graph.node if stored.issuperset(node.input)]


def test_an_export_does_without_a_wrong_clean_up(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxslim.slim", spoiled)
    assert bnfold.export(recognizer(), image(), tmp_path / "m.onnx").exporter == "torch.export"

"""A QAT export is compared with the user's own quantizers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import qat

import bnfold
from bnfold.exporter.fake_quantizers import FrozenQuantizer
from tests.modules import bn, conv, image, trained
from tests.nets import run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def observed(quantizer):
    """It has seen its range, and has never quantized."""
    model = nn.Sequential(conv(), quantizer).apply(quantization.disable_fake_quant)
    model(image())
    return model.apply(quantization.disable_observer).apply(quantization.enable_fake_quant).eval()


def with_float_zero_points():
    scheme = torch.per_channel_affine_float_qparams
    observer = quantization.PerChannelMinMaxObserver
    return quantization.FakeQuantize(observer, 0, 15, dtype=torch.quint8, ch_axis=1, qscheme=scheme)


@pytest.mark.parametrize(
    "make", [quantization.default_fused_act_fake_quant, with_float_zero_points]
)
def test_the_file_has_the_parameters_that_the_quantizer_would_use(make, tmp_path):
    bnfold.export(model := observed(make()), x := image(), tmp_path / "m.onnx")
    (got,) = run(tmp_path / "m.onnx", {"input": x.numpy()})
    # A value at a tie may move by a step.
    assert np.mean(np.abs(got - model(x).detach().numpy()) > 1e-4) < 0.01


def test_a_fault_in_our_own_rewrite_is_found(monkeypatch, tmp_path):
    monkeypatch.setattr(FrozenQuantizer, "forward", lambda self, x: x.round())
    with pytest.raises(bnfold.NotEquivalentError):
        bnfold.export(observed(quantization.default_fake_quant()), image(), tmp_path / "m.onnx")


def test_weights_with_equal_zero_points_load_and_fold(tmp_path):
    weights = quantization.default_per_channel_weight_fake_quant.with_args(quant_min=-127)
    config = quantization.QConfig(nn.Identity, weights)
    layers = [quantization.default_fake_quant()]
    for _ in range(2):
        layer = qat.Conv2d(4, 4, 3, padding=1, bias=False, qconfig=config)
        layers += [layer, bn(), nn.ReLU(), quantization.default_fake_quant()]
    model = trained(nn.Sequential(*layers))
    model(image())
    model.apply(quantization.disable_observer)
    report = bnfold.export(model, image(), tmp_path / "m.onnx")
    assert [layer.status for layer in report.layers] == ["folded"] * 2

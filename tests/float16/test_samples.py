"""A conversion goes by real data, by a range that is known, or not at all."""

import numpy as np
import onnx
import pytest
import timm
import torch
from torch import nn

import bnfold
from bnfold.float16 import accuracy, planning
from tests import modules
from tests.float16.test_conversion import RNG, fitted, in_true_float16, kept
from tests.nets import block, build, run


def test_floats_without_inputs_are_refused_by_name(cli):
    onnx.save(block(), "m.onnx")
    assert "--inputs" in cli("fold", "m.onnx", "--dtype", "float16", status=2).stderr
    export = "export", "tests.modules:network", "--shape", "1x3x8x8", "--dtype", "float16"
    assert "--inputs" in cli(*export, status=2).stderr
    cli(*export, "--raw-input", "uint8")
    cli(*export, "--raw-input", "float32,nhwc", "--mean", "0.5", "--std", "0.2")


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_small_integers_are_tried_over_their_whole_range(dtype):
    def make(n):
        x = n.Cast(n.input("n", 1, 512, dtype=dtype), to=1)
        spectrum = n.Conv(x, 9 * n.weight(8, 1, 64), strides=[32])
        return n.Tanh(n.Conv(n.Log(n.Add(n.Abs(spectrum), np.array(1e3))), n.weight(4, 8, 1) / 9))

    model, limits = build(make), np.iinfo(dtype)
    x = RNG.integers(limits.min, limits.max, (1, 1, 512), dtype)
    half = bnfold.fold(model, dtype="float16").model
    np.testing.assert_allclose(in_true_float16(half, x), run(model, {"x": x}), atol=2e-2)


def test_a_hubs_image_model_gets_images_as_its_preprocessing_makes_them(cli):
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pt")
    options = "--weights", "weights.pt", "--dtype", "float16", "--verbose"
    done = cli("export", "timm:test_resnet", *options)
    assert "an image of text 1x3x160x160" in done.stdout


COLUMNS = {
    "prices": lambda: torch.tensor([40, 6e4, 3e5]) * (1 + torch.randn(256, 3) / 3),
    "places and years": lambda: (
        torch.tensor([47.37, 8.54, 2010]) + torch.randn(256, 3) * torch.tensor([0.05, 0.05, 5])
    ),
}


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize("first", [nn.Identity, lambda: nn.Linear(3, 3)], ids=["BN", "Linear"])
@pytest.mark.parametrize("columns", COLUMNS.values(), ids=COLUMNS)
def test_an_example_of_noise_does_not_stand_for_the_data_of_a_bn(columns, first):
    torch.manual_seed(0)
    layers = first(), nn.BatchNorm1d(3), nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 4)
    model, example = fitted(nn.Sequential(*layers), data := columns()), torch.randn(2, 3)
    with pytest.raises(bnfold.BnfoldError, match=r"statistics of 1 .*keep_io_types=True"):
        bnfold.export(model, example, "m.onnx", dtype="float16")
    bnfold.export(model, example, "m.onnx", dtype="float16", keep_io_types=True)
    want, (got,) = model(data).detach().numpy(), in_true_float16(onnx.load("m.onnx"), data)
    assert np.abs(got - want).max() < 2e-2 * np.abs(want).max()


def test_what_only_a_faint_input_shows_stays_in_float32():
    def make(n):
        small = n.Mul(n.Tanh(n.input("n", 64)), np.array(1e-3))
        return n.MatMul(n.Mul(n.Sign(small), np.array(2.0)), n.weight(64, 4))

    model, x = build(make), RNG.standard_normal((8, 64), "f")
    result = bnfold.fold(model, x, dtype="float16", keep_io_types=True)
    assert ("Sign", "float16 would lose too much here") in kept(result)
    faint = x / 1000
    np.testing.assert_allclose(
        in_true_float16(result.model, faint), run(model, {"x": faint}), atol=0.1
    )


def test_a_faint_input_that_no_choice_of_nodes_saves_is_refused(monkeypatch):
    def make(n):
        y = n.MatMul(n.input("n", 64), n.weight(64, 64))
        return n.MatMul(n.Log(n.Add(n.Mul(y, y), np.array(1e-12))), n.weight(64, 4))

    monkeypatch.setattr(planning, "beyond_gpus", lambda layout: {})
    monkeypatch.setattr(accuracy, "_MAX_ROUNDS", 0)
    with pytest.raises(bnfold.BnfoldError, match="for a zero or a faint input"):
        bnfold.fold(
            build(make), 9 * RNG.standard_normal((8, 64), "f"), dtype="float16", keep_io_types=True
        )


def test_an_input_that_the_file_refuses_is_not_left_out(tmp_path):
    model = modules.trained(
        modules.Custom(lambda m, x: m.c(x) if x.max() < 9 else x, c=modules.conv())
    )
    x, options = modules.image(), {"dtype": "float16", "verify": False}
    with pytest.raises(bnfold.BnfoldError, match=r"has to be measured.*guard"):
        bnfold.export(model, x, tmp_path / "m.onnx", inputs=[x, 100 * x], **options)


def test_frames_of_an_unusual_size_need_a_shape():
    model = build(lambda n: n.Reshape(n.conv(n.input(1, 3, "h", "w"), 3), [1, 4, 50, 50]))
    options = {"raw_input": "uint8", "dtype": "float16", "verify": False}
    with pytest.raises(bnfold.BnfoldError, match="pass shape="):
        bnfold.fold(model, **options)
    assert bnfold.fold(model, shape="1x3x50x50", **options).report.float16

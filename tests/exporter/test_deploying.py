"""An exported file that is ready to deploy."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnfold
from tests.modules import Custom, bn, conv, image, network, trained
from tests.nets import ops, run

MEAN, STD = np.array([0.48, 0.46, 0.41]), np.array([0.23, 0.22, 0.25])
PICTURE = torch.randn(1, 3, 8, 10)
FIRST_LAYERS = {
    "padded": (lambda m, x: m.conv(x), {"Add": 1}),
    "unpadded": (lambda m, x: m.point(x), {}),
    "reflected": (lambda m, x: m.point(F.pad(x * m.gain, (1, 1, 1, 1), "reflect")), {"Pad": 1}),
    "by colour": (lambda m, x: m.point(x.tanh()), {"Mul": 1, "Add": 1, "Gather": 1, "Tanh": 1}),
}


def model_with(forward):
    model = Custom(forward, conv=conv(3), point=conv(3, kernel=1))
    model.register_buffer("gain", torch.tensor([0.5, -1, 2]).view(3, 1, 1))
    return model


@pytest.mark.parametrize(("forward", "left"), FIRST_LAYERS.values(), ids=FIRST_LAYERS)
def test_a_camera_frame_goes_straight_in(forward, left, tmp_path):
    model, path = model_with(forward), tmp_path / "m.onnx"
    bnfold.export(
        model, PICTURE, path, raw_input="uint8,nhwc,bgr", mean=MEAN, std=STD, dynamic="all"
    )
    frames = np.random.default_rng(0).integers(0, 256, (3, 6, 7, 3), np.uint8)
    x = torch.tensor((frames[..., ::-1] / 255 - MEAN) / STD).permute(0, 3, 1, 2).float()
    torch.testing.assert_close(torch.tensor(run(path, {"x": frames})[0]), model(x))
    assert ops(onnx.load(path)) == {"Transpose": 1, "Cast": 1, "Conv": 1} | left


def test_float_pixels_run_from_0_to_1(tmp_path):
    model, x = model_with(lambda m, x: m.conv(x)), torch.rand(2, 3, 8, 10)
    bnfold.export(model, PICTURE, tmp_path / "m.onnx", raw_input="float32", mean=[0.5], std=[0.25])
    (got,) = run(tmp_path / "m.onnx", {"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(got), model((x - 0.5) / 0.25))


def test_the_check_sees_a_wrong_order_of_colours(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "bnfold.onnx_model.deploy.preprocessing._reverse_channels", lambda *arguments: True
    )
    with pytest.raises(bnfold.NotEquivalentError):
        bnfold.export(conv(3), PICTURE, tmp_path / "m.onnx", raw_input="bgr")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"raw_input": "rgb"}, "takes uint8 or float32"),
        ({"raw_input": "bgr"}, "Nx3xHxW, not 2x4x8x8"),
        ({"raw_input": "uint8", "std": [1, 2]}, "one number or 4"),
        ({"outputs": ["scores"]}, "no output scores; it has output"),
    ],
)
def test_bad_options_are_named(options, message, tmp_path):
    with pytest.raises(bnfold.BnfoldError, match=message):
        bnfold.export(conv(), image(), tmp_path / "m.onnx", **options)


def test_a_choice_of_outputs_and_metadata(tmp_path):
    def forward(m, x):
        return {"aux": m.aux(x), "maps": (y := m.body(x)), "scores": y.mean((2, 3))}

    model = trained(Custom(forward, aux=conv(), body=nn.Sequential(conv(), bn())))
    options = {
        "outputs": ["scores", "maps"],
        "output_names": ["p"],
        "metadata": {"names": "猫,dog"},
    }
    bnfold.export(model, image(), tmp_path / "m.onnx", **options)
    written = onnx.load(tmp_path / "m.onnx")
    assert ([v.name for v in written.graph.output], ops(written)["Conv"]) == (["p", "maps"], 1)
    assert {p.key: p.value for p in written.metadata_props} == {"names": "猫,dog"}
    torch.testing.assert_close(
        torch.tensor(run(written, {"x": image().numpy()})[0]), model(image())["scores"]
    )


@pytest.mark.parametrize("opset", range(11, 18))
def test_older_opsets_with_a_bn_left(opset, tmp_path):
    model = trained(nn.Sequential(nn.Tanh(), bn(3), network()))
    bnfold.export(model, PICTURE, tmp_path / "m.onnx", opset=opset)
    written = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert (written.opset_import[0].version, ops(written)["BatchNormalization"]) == (opset, 1)
    assert written.ir_version <= 8


def test_dynamic_dimensions_have_short_names(tmp_path):
    model = nn.Sequential(conv(stride=2), conv(stride=2))
    bnfold.export(model, image(size=32), tmp_path / "m.onnx", dynamic="all")
    graph = onnx.load(tmp_path / "m.onnx").graph
    names = [
        [d.dim_param for d in v.type.tensor_type.shape.dim]
        for v in (*graph.output, *graph.value_info)
    ]
    assert names[0] == ["batch", "", "output_dim2", "output_dim3"]
    assert all(name.isidentifier() for shape in names for name in shape if name)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--mean=0.5", "would do nothing"),
        ("--mean=0.5 --inputs=x.npy", "would do nothing"),
        ("--mean=124 --raw-input=uint8", "124 looks like 0 to 255"),
        ("--std=58 --raw-input=uint8", "58 looks like 0 to 255"),
    ],
)
def test_a_normalization_that_cannot_be_meant_is_refused(cli, more, cause):
    np.save("x.npy", np.zeros((1, 3, 8, 8), np.float32))
    words = "export", "tests.modules:network", "--shape=1x3x8x8", *more.split()
    assert cause in cli(*words, status=2).stderr

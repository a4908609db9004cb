"""What was right in OpenCV or OpenVINO before bnfold is right there after it."""

from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import SqueezeExcitation

import bnfold
from bnfold.targets.adapters import TARGETS, Loading
from tests import modules
from tests.engine.kinds import KINDS
from tests.exporter.test_guards import ON_SIZES, model_of, rescales
from tests.nets import build, needs_opencv_5, noise, run

both = pytest.mark.parametrize("runtime", ["opencv", "openvino"])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def run_in(runtime, path, feed):
    outputs = [value.name for value in onnx.load(path).graph.output]
    return TARGETS[runtime].load(Loading(path, outputs))(feed)


def is_right_in(runtime, model, path):
    onnx.save(model, path)
    feed = noise(model, 2)
    with suppress(Exception):
        pairs = zip(run_in(runtime, path, feed), run(model, feed), strict=True)
        return all(
            np.allclose(a.reshape(b.shape), b, atol=1e-4 * np.abs(b).max()) for a, b in pairs
        )
    return False


def squeeze_excite(n):
    y = n.Relu(n.bn(n.conv(n.image())))
    shifted = n.Add(n.pointwise(n.GlobalAveragePool(y)), np.array(3.0))
    gate = n.Div(n.Clip(shifted, np.array(0.0), np.array(6.0)), np.array(6.0))
    return n.pointwise(n.Mul(y, gate))


@both
def test_every_kind_of_fold_is_right_wherever_its_source_is(tmp_path, runtime):
    right = set()
    for name, make in (KINDS | {"squeeze-excite": squeeze_excite}).items():
        model, path = build(make), tmp_path / "m.onnx"
        if is_right_in(runtime, bnfold.fold(model, verify=False).model, path):
            right.add(name)
        else:
            assert not is_right_in(runtime, model, path), name
    assert "squeeze-excite" in right
    assert len(right) > 0.8 * len(KINDS)


def test_torchs_hard_sigmoid_gate_is_right_in_opencv(tmp_path):
    gate = SqueezeExcitation(4, 4, scale_activation=nn.Hardsigmoid)
    model = modules.trained(nn.Sequential(modules.conv(), modules.bn(), gate, modules.conv()))
    assert bnfold.export(model, modules.image(), tmp_path / "m.onnx", runtimes="opencv").check


OUTPUTS = {
    "float": F.relu,
    "int64": lambda y: y.argmax(1),
    "uint8": lambda y: y.argmax(1).to(torch.uint8),
    "bool": lambda y: y > 0,
    "one bool": lambda y: y.sum() > 0,
}


@pytest.mark.parametrize("last", OUTPUTS.values(), ids=OUTPUTS)
@pytest.mark.parametrize("forward", [rescales, ON_SIZES["bound"][0]], ids=["values", "sizes"])
@needs_opencv_5
def test_a_guarded_file_runs_inside_its_guards_and_gives_nothing_plausible_outside(
    tmp_path, forward, last
):
    model, path = model_of(lambda f, x: last(forward(f, x))), tmp_path / "m.onnx"
    x = modules.image()
    assert bnfold.export(model, x, path, verify=False).guards
    for runtime in "opencv", "openvino":
        (inside,), wanted = run_in(runtime, path, {"x": x.numpy()}), model(x).detach()
        np.testing.assert_allclose(inside.reshape(wanted.shape).astype("f"), wanted, atol=1e-4)
        try:
            (outside,) = run_in(runtime, path, {"x": 100 * modules.image(5).numpy()})
        except Exception:
            continue
        assert np.isnan(outside).all() or outside.max() < -(2**30)


@pytest.mark.parametrize("threads", [None, 1])
def test_openvino_raises_for_a_guarded_mask_also_with_one_thread(tmp_path, threads):
    model, path = model_of(lambda f, x: OUTPUTS["uint8"](rescales(f, x))), tmp_path / "m.onnx"
    bnfold.export(model, x := modules.image(), path, verify=False)
    run = TARGETS["openvino"].load(Loading(path, ["output"], threads))
    run({"x": x.numpy()})
    with pytest.raises(RuntimeError):
        run({"x": 100 * x.numpy()})

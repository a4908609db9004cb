"""The check on onnxruntime's CUDA provider."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnfold
from bnfold.onnx_model.model import OnnxModel
from bnfold.verification.onnx_runner import OnnxRunner
from bnfold.verification.providers import CUDA
from tests.engine.test_folds import FOLDS
from tests.gpu import needs_cuda_provider, on_gpus
from tests.nets import block, build, noise, run

pytestmark = [*on_gpus(1), needs_cuda_provider]


@pytest.mark.parametrize("make", FOLDS.values(), ids=FOLDS)
def test_every_kind_of_fold_passes(make):
    check = bnfold.fold(build(make), provider="cuda").report.check
    assert (check.verdict, check.provider) == ("equivalent", CUDA)


def test_float16_passes():
    model = build(lambda n: n.Relu(n.bn(n.conv(n.image()))), dtype=np.float16)
    assert bnfold.fold(model, provider="cuda").report.check.notes == ()


def test_one_channel_that_is_off_by_a_thousandth_is_found():
    faulty = block()
    gamma = next(t for t in faulty.graph.initializer if t.name == faulty.graph.node[-1].input[1])
    values = numpy_helper.to_array(gamma) * np.float32([1, 1, 1.001, 1])
    gamma.CopyFrom(numpy_helper.from_array(values, gamma.name))
    assert "in channel 2" in bnfold.verify(block(), faulty, provider="cuda").reason


def test_tf32_is_off_for_the_check_and_on_for_timing():
    model = build(lambda n: n.Gemm(n.input(256, 256), n.weight(256, 256)))
    runner = OnnxRunner(OnnxModel(model), CUDA)
    feed = noise(model, 1)
    (want,) = run(model, feed)
    plain, deployed, timed = (
        np.abs(opened(feed)[model.graph.output[0].name] - want).max()
        for opened in (runner.open(), runner.open_deployed(), runner.open_for_timing(1))
    )
    assert max(plain, deployed) < 2e-5
    assert timed > 1e-4


def test_nodes_left_to_the_cpu_are_counted():
    model = build(lambda n: n.Det(n.bn(n.conv(n.input("n", 4, 3, 3)))))
    assert f"{CUDA} left 1 of the nodes" in str(bnfold.fold(model, provider="cuda").report.check)


@pytest.mark.parametrize("command", ["fold m.onnx", "verify m.onnx m.onnx", "bench m.onnx"])
def test_commands_find_the_cuda_libraries_without_torch(tmp_path, command):
    """In this process, importing torch has loaded them already."""
    onnx.save(block(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    done = subprocess.run(
        [sys.executable, "-m", "bnfold", *command.split(), "--provider", "cuda", "--json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    printed = json.loads(done.stdout)
    assert (printed.get("check") or printed["models"][0])["provider"] == CUDA

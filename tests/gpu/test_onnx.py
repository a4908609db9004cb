"""The check on whichever of onnxruntime's GPU providers is there."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import bnfold
from bnfold.onnx_model.model import OnnxModel
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.providers import CPU, CUDA, WEBGPU, SessionSettings, Tuning, open_session
from tests import modules
from tests.engine.foldable import einsum_with_an_ellipsis
from tests.engine.kinds import KINDS
from tests.engine.ops.test_casts import narrowed, widened
from tests.exporter.test_guards import model_of, rescales
from tests.float16.test_conversion import overflowing
from tests.gpu import PROVIDER, needs_cuda_provider, on_a_provider
from tests.nets import block, build, noise, run
from tests.targets.test_folds import OUTPUTS

pytestmark = on_a_provider
against_either = pytest.mark.parametrize("reference", [None, "cpu"], ids=["itself", "the cpu"])


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_kind_of_fold_passes(make):
    check = bnfold.fold(build(make), provider=PROVIDER).report.check
    assert (check.verdict, check.provider, check.reference_provider) == (
        "equivalent",
        PROVIDER,
        PROVIDER,
    )


def test_a_float32_bn_in_a_float16_model_passes():
    model = build(lambda n: narrowed(n, widened(n, n.conv(n.image()), n.bn)), dtype=np.float16)
    report = bnfold.fold(model, provider=PROVIDER).report
    assert (report.check.verdict, report.after.nodes) == ("equivalent", 1)


@against_either
def test_float16_passes(reference):
    model = build(lambda n: n.Relu(n.bn(n.conv(n.image()))), dtype=np.float16)
    check = bnfold.fold(model, provider=PROVIDER, reference_provider=reference).report.check
    assert not [note for note in check.notes if "float32" in note or "CPU" in note]


@against_either
@pytest.mark.parametrize("keep_io_types", [False, True])
def test_a_conversion_to_float16_is_checked_there(reference, keep_io_types):
    options = {
        "provider": PROVIDER,
        "reference_provider": reference,
        "keep_io_types": keep_io_types,
    }
    x = np.random.default_rng(0).standard_normal((8, 16), "f")
    cases = [("models/digits.onnx", x.reshape(2, 1, 8, 8)), (overflowing(), x)]
    # With float32 ends, nothing of the second can be converted.
    for model, given in cases[:1] if keep_io_types else cases:
        check = bnfold.fold(model, given, dtype="float16", **options).report.check
        assert (check.provider, "CPU" in str(check.notes)) == (PROVIDER, False)


def test_an_overflow_in_float16_is_named_there():
    check = bnfold.verify(
        overflowing(), overflowing(np.float16), provider=PROVIDER, dtype="float16"
    )
    assert "overflows float16" in check.reason


@against_either
def test_one_channel_that_is_off_by_a_thousandth_is_found(reference):
    faulty = block()
    gamma = next(t for t in faulty.graph.initializer if t.name == faulty.graph.node[-1].input[1])
    values = numpy_helper.to_array(gamma) * np.float32([1, 1, 1.001, 1])
    gamma.CopyFrom(numpy_helper.from_array(values, gamma.name))
    check = bnfold.verify(block(), faulty, provider=PROVIDER, reference_provider=reference)
    assert (check.verdict, "in channel 2" in check.reason) == ("different", True)
    assert PROVIDER not in check.reason


def test_an_index_out_of_range_is_no_evidence():
    model = build(lambda n: n.bn(n.Gather(n.weight(9, 4), n.input(64, dtype=np.int64))))
    assert bnfold.fold(model, provider=PROVIDER).report.check


def test_a_wrong_kernel_is_found_and_laid_to_the_provider():
    """onnxruntime-ep-webgpu 0.4 has one for this equation."""
    model = build(einsum_with_an_ellipsis)
    feed = noise(model, 2)
    (found,) = OnnxRunner(OnnxModel(model), PROVIDER).open()(feed).values()
    check = bnfold.verify(model, model, provider=PROVIDER, reference_provider="cpu")
    assert bool(check) == np.allclose(found, *run(model, feed), atol=1e-4)
    assert check or check.reason.endswith(f"this comes from {PROVIDER}")


def test_a_trained_model_computes_what_it_does_on_the_cpu():
    check = bnfold.verify(*["models/digits.onnx"] * 2, provider=PROVIDER, reference_provider="cpu")
    assert (check.verdict, check.provider, check.reference_provider) == (
        "equivalent",
        PROVIDER,
        CPU,
    )
    assert (check.regions.changed, check.regions.run) == (0, check.regions.total)


@against_either
def test_an_export_is_checked_there(reference, tmp_path):
    options = {"provider": PROVIDER, "reference_provider": reference}
    model, x = modules.network(), torch.randn(2, 3, 8, 8)
    check = bnfold.export(model, x, tmp_path / "m.onnx", **options).check
    assert (check.provider, check.reference_provider) == (PROVIDER, "PyTorch (cpu)")


@needs_cuda_provider
def test_tf32_is_off_for_the_check_and_on_for_timing():
    model = build(lambda n: n.Gemm(n.input(256, 256), n.weight(256, 256)))
    runner = OnnxRunner(OnnxModel(model), CUDA)
    feed = noise(model, 1)
    (want,) = run(model, feed)
    plain, deployed, timed = (
        np.abs(opened(feed)[model.graph.output[0].name] - want).max()
        for opened in (runner.open(), runner.open_optimized(), runner.open_for_timing(1))
    )
    assert max(plain, deployed) < 2e-5
    assert timed > 1e-4


def test_nodes_left_to_the_cpu_are_named():
    model = build(lambda n: n.Det(n.bn(n.conv(n.input("n", 4, 3, 3)))))
    check = bnfold.fold(model, provider=PROVIDER).report.check
    assert f"{PROVIDER} left 1 of the nodes to the CPU: Det" in check.notes


def test_a_model_that_is_left_to_the_cpu_as_a_whole_is_refused():
    with pytest.raises(bnfold.BnfoldError, match="none of the model's nodes"):
        bnfold.fold(build(lambda n: n.Det(n.input(2, 3, 3))), provider=PROVIDER)


def command(words, folder, **environment):
    """In a new process, where torch has loaded no CUDA library and no plugin is registered."""
    onnx.save(block(), folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    return subprocess.run(
        [sys.executable, "-m", "bnfold", *words.split(), "--provider", PROVIDER, "--json"],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("words", ["fold m.onnx", "verify m.onnx m.onnx", "bench m.onnx --runs 2"])
def test_commands_start_the_provider_themselves(tmp_path, words):
    done = command(words, tmp_path)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    record = printed.get("check") or printed["models"][0]
    assert record["provider"] == PROVIDER
    is_software = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER" in os.environ and PROVIDER == WEBGPU
    assert ("software driver" in str(record["notes"])) == is_software


@pytest.mark.skipif(sys.platform != "linux", reason="hides the device as Linux lets one")
def test_no_device_is_an_error_that_says_so(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "VK_DRIVER_FILES": "none", "VK_ICD_FILENAMES": "none"}
    done = command("fold m.onnx", tmp_path, **hidden)
    assert (done.returncode, "driver" in done.stderr) == (2, True)
    assert not (tmp_path / "m.folded.onnx").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_guarded_export_passes_though_the_provider_does_not_raise(tmp_path):
    model = modules.Custom(lambda m, x: m.conv(x / 255 if x.max() > 10 else x), conv=modules.conv())
    report = bnfold.export(model, modules.image(), tmp_path / "m.onnx", provider=PROVIDER)
    assert (len(report.guards), "raises an error on large noise" in str(report.check)) == (1, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("last", OUTPUTS.values(), ids=OUTPUTS)
def test_outside_its_guards_a_file_gives_nothing_plausible(tmp_path, last):
    model, path = model_of(lambda f, x: last(rescales(f, x))), tmp_path / "m.onnx"
    bnfold.export(model, modules.image(), path, verify=False)
    session, _ = open_session(path.read_bytes(), None, PROVIDER, Tuning(), SessionSettings())
    session.run(None, {"x": modules.image().numpy()})
    try:
        (outside,) = session.run(None, {"x": 100 * modules.image().numpy()})
    except Exception:
        return
    assert np.isnan(outside).all() or outside.max() < -(2**30)

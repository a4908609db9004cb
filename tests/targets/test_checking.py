"""`--runtime`: the final file is judged in other runtimes too."""

import json
import os
import signal
from pathlib import Path

import onnx
import pytest
import torch

import bnfold
from bnfold import errors
from bnfold.targets import process
from tests import modules
from tests.exporter.test_guards import ON_SIZES, model_of
from tests.nets import block, build, needs_opencv_5

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ALL = ["opencv", "openvino", "ncnn"]


@needs_opencv_5
def test_a_fold_is_checked_in_each_and_leaves_no_files(cli, tmp_path, monkeypatch):
    onnx.save(block(), "m.onnx")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("HOME", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    done = cli("fold", "m.onnx", "--json", *(f"--runtime={name}" for name in ALL))
    results = json.loads(done.stdout)["check"]["runtimes"]
    assert [(each["name"], each["verdict"]) for each in results] == [(n, "equivalent") for n in ALL]
    assert all(0 <= each["max_rel_error"] < 1e-5 for each in results)
    assert sorted(p.name for p in tmp_path.rglob("*")) == ["m.folded.onnx", "m.onnx", "scratch"]


@pytest.mark.parametrize("options", [{"raw_input": "uint8,nhwc"}, {"dtype": "float16"}])
def test_an_export_is_checked_as_the_file_takes_its_input(tmp_path, options):
    model, x = modules.trained(modules.network()), torch.rand(2, 3, 8, 8)
    report = bnfold.export(model, x, tmp_path / "m.onnx", runtimes=["openvino"], **options)
    assert [each.name for each in report.check.runtimes] == ["openvino"]
    assert "in openvino: equivalent" in str(report)


def gated(n, slope):
    y = n.pointwise(n.input(1, 4, 8, 8))
    gate = n.HardSigmoid(n.pointwise(n.GlobalAveragePool(y)), alpha=slope, beta=0.5)
    return n.pointwise(n.Mul(y, gate))


@pytest.mark.parametrize(
    ("slope", "words"), [(1 / 6, "fails there too"), (0.1666667, "is right there")]
)
@needs_opencv_5
def test_a_wrong_result_names_the_runtime_the_tensor_and_the_originals_state(slope, words):
    original, wrong = build(lambda n: gated(n, slope)), build(lambda n: gated(n, 1 / 6))
    check = bnfold.verify(original, wrong, runtimes="opencv")
    assert (check.verdict, check.runtimes[0].verdict) == ("different", "different")
    assert all(text in check.reason for text in ("in opencv", "from a Mul", words))


def test_a_file_that_does_not_load_is_not_written(cli):
    onnx.save(build(lambda n: n.Det(n.MatMul(n.input(2, 3, 3), n.weight(3, 3)))), "m.onnx")
    done = cli("fold", "m.onnx", "--runtime", "openvino", "-o", "out.onnx", status=1)
    assert ("Det" in done.stderr, Path("out.onnx").exists()) == (True, False)


def test_ncnn_is_said_to_lose_guards(tmp_path):
    with pytest.raises(bnfold.NotEquivalentError, match="guards, which ncnn would lose"):
        bnfold.export(
            model_of(ON_SIZES["bound"][0]), modules.image(), tmp_path / "m.onnx", runtimes="ncnn"
        )


@pytest.mark.parametrize(
    ("code", "words"),
    [("os.abort()", f"crashes, with status -{signal.SIGABRT:d}"), ("time.sleep(99)", "no answer")],
)
@pytest.mark.skipif(os.name != "posix", reason="the status is a signal's")
def test_a_crash_or_a_hang_is_a_verdict(tmp_path, monkeypatch, code, words):
    (tmp_path / "cv2.py").write_text(f"import os, time\n{code}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process, "SECONDS", 5)
    check = bnfold.verify(block(), block(), runtimes="opencv")
    assert (check.verdict, words in check.reason) == ("different", True)


def test_a_missing_runtime_names_its_extra(cli, monkeypatch):
    onnx.save(block(), "m.onnx")
    monkeypatch.setattr(errors, "find_spec", lambda name: name != "pnnx" or None)
    assert "'.[ncnn]'" in cli("fold", "m.onnx", "--runtime", "ncnn", status=2).stderr


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bnfold.fold(block(), runtimes="tvm"), "takes opencv, openvino or ncnn"),
        (lambda: bnfold.fold(block(), runtimes="opencv", verify=False), "goes with the check"),
        (lambda: bnfold.fold(modules.conv(), modules.image(), runtimes="opencv"), "for ONNX files"),
        (lambda: bnfold.verify(block(), modules.conv(), runtimes="opencv"), "for ONNX files"),
    ],
)
def test_a_runtime_that_would_not_run_is_refused(call, words):
    with pytest.raises(bnfold.BnfoldError, match=words):
        call()


@needs_opencv_5
def test_bench_times_each_model_in_each_runtime(cli):
    onnx.save(block(), "m.onnx")
    done = cli("bench", "m.onnx", "m.onnx", "--runs=3", "--json", *(f"--runtime={n}" for n in ALL))
    rows = json.loads(done.stdout)["models"]
    assert [row["provider"] for row in rows[2::2]] == ALL
    assert all(row["median_ms"] > 0 for row in rows)

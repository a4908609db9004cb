import os
import socket
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from click.testing import CliRunner

import bnfold
from bnfold.nn.layers import BatchNorm
from models import compare, finetune, train
from models.digits import load_split
from models.fitting import fit
from models.networks import NETWORKS
from models.trial import Trial

ROOT = Path(__file__).parent.parent
DEMO_MODEL = ROOT / "models" / "digits.onnx"
TRAIN, TEST = load_split()


def count_batch_norms(path):
    return sum(node.op_type == "BatchNormalization" for node in onnx.load(path).graph.node)


@pytest.fixture(scope="module", params=NETWORKS)
def trained(request):
    torch.manual_seed(0)
    return fit(NETWORKS[request.param](), TRAIN, steps=60)


def test_a_reference_network_learns(trained):
    assert TEST.accuracy(trained(TEST.images)) > 0.9


def test_a_reference_network_exports_and_folds_with_the_same_predictions(trained, tmp_path):
    path, folded_path = tmp_path / "model.onnx", tmp_path / "folded.onnx"
    bnfold.export(trained, TEST.images[:2], path, fold=False, input_names=["image"])
    bnfold.fold(path).save(folded_path)

    layers = sum(isinstance(module, BatchNorm) for module in trained.modules())
    assert count_batch_norms(path) == layers
    assert count_batch_norms(folded_path) < layers
    assert bnfold.verify(path, folded_path)
    predictions = trained(TEST.images).argmax(1)
    assert torch.equal(train.run_onnx(path, TEST.images).argmax(1), predictions)
    assert torch.equal(train.run_onnx(folded_path, TEST.images).argmax(1), predictions)


def test_a_reference_network_folds_in_pytorch_with_the_same_predictions(trained):
    result = bnfold.fold(trained, TEST.images)
    assert result.report.check
    assert any(layer.status == "folded" for layer in result.report.layers)
    assert torch.equal(result.model(TEST.images).argmax(1), trained(TEST.images).argmax(1))


def test_the_demo_model_is_small_and_holds_no_source_paths():
    content = DEMO_MODEL.read_bytes()
    assert len(content) < 500_000
    assert b"networks.py" not in content
    assert b"site-packages" not in content


def test_the_demo_model_is_accurate_and_folds_completely(tmp_path):
    folded_path = tmp_path / "folded.onnx"
    bnfold.fold(DEMO_MODEL).save(folded_path)
    logits = train.run_onnx(DEMO_MODEL, TEST.images)
    assert (count_batch_norms(DEMO_MODEL), count_batch_norms(folded_path)) == (3, 0)
    assert TEST.accuracy(logits) >= 0.97
    assert torch.equal(train.run_onnx(folded_path, TEST.images).argmax(1), logits.argmax(1))


def test_the_script_trains_the_same_model_alone_and_under_torchrun(tmp_path):
    alone, together = tmp_path / "alone.onnx", tmp_path / "together.onnx"
    result = CliRunner().invoke(train.main, ["--steps", "10", "-o", str(alone)])
    assert result.exit_code == 0, result.output
    assert result.stdout.count("0 of 450 predictions changed") == 3

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [*torchrun, *address, "-m", "models.train", "--steps=10", f"--output={together}"],
        cwd=ROOT,
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback},
        check=True,
        timeout=300,
    )
    logits = [train.run_onnx(path, TEST.images) for path in (alone, together)]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-3)


def test_fine_tuning_reaches_the_same_accuracy_both_ways():
    lines = CliRunner().invoke(finetune.main, ["--steps=40"]).stdout.splitlines()
    before, plain, frozen = (float(line.split()[-1].strip("%")) for line in lines)
    assert before + 20 < plain == pytest.approx(frozen, abs=0.5)


def test_the_comparison_prints_every_setting_and_draws_its_plot(tmp_path):
    plot = tmp_path / "plot.png"
    result = CliRunner().invoke(compare.main, ["--seeds=1", "--steps=20", f"--plot={plot}"])
    assert result.exit_code == 0, result.output
    assert result.stdout.count("| relu |") == result.stdout.count("| sigmoid |") == 6
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_comparison_counts_seeds_that_miss_the_target():
    trials = [
        Trial([1, 4], [10, 20], [1, 1], scores) for scores in ([0.96, 0.9], [0.5, 0.96], [0.5, 0.6])
    ]
    assert compare.summarize(trials) == ["20 (10 to never)", "82.0 (60.0 to 96.0)", "18.0", "0.25"]

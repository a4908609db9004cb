"""What the user docs show, and so what programs may rely on. Entries are added, never changed."""

import inspect
import json
from operator import attrgetter

import onnx
import pytest

import bnfold
from bnfold.cli import main
from tests.nets import block

CHECKING = "shape provider reference_provider rtol atol provider_options custom_ops dtype"
FOLDING = (
    "keep adjacent_only merge fold_all equalize kept_as opset verify inputs keep_io_types "
    + CHECKING
)
LAYER = "num_features eps decay", "affine unbiased sync process_group device dtype"
# The arguments that may be given by position, and the other keywords.
FUNCTIONS = {
    "fold": ("model example_inputs", f"{FOLDING} freeze_initializers keep_class"),
    "export": (
        "module example_inputs path",
        f"{FOLDING} fold guards dynamic input_names output_names outputs metadata "
        "raw_input mean std",
    ),
    "verify": ("reference candidate inputs", f"{CHECKING} by_position"),
    "load": ("model path", ""),
    "FoldResult.save": ("self path", ""),
    "Report.to_dict": ("self", ""),
    "Report.to_json": ("self", ""),
    "testing.assert_equivalent": ("reference candidate inputs", CHECKING),
    "nn.BatchNorm1d": LAYER,
    "nn.BatchNorm2d": LAYER,
    "nn.BatchNorm3d": LAYER,
    "nn.batch_norm": (
        "x gamma beta moving_mean moving_var",
        "training eps decay unbiased sync process_group",
    ),
    "nn.convert": ("model", "sync process_group"),
    "nn.freeze": ("model example_inputs", ""),
    "nn.unfreeze": ("model", ""),
    "nn.revert": ("model", ""),
    "nn.recalibrate": ("model batches", "forward exact sync process_group"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments(name):
    signature = inspect.signature(attrgetter(name)(bnfold))
    positional, keywords = map(str.split, FUNCTIONS[name])
    bound = signature.bind(*positional, **dict.fromkeys(keywords))
    assert [bound.arguments[argument] for argument in positional] == positional


def test_errors():
    assert issubclass(bnfold.NotEquivalentError, bnfold.BnfoldError)
    assert issubclass(bnfold.UndecidedError, bnfold.BnfoldError)


ANY_COMMAND = (
    "--weights --weights-key --model-arg --trust --shape --inputs --mean --std --json --quiet"
)
PLANNING = "--keep --adjacent-only --no-merge --fold-all --equalize --kept-as --opset"
RUNNING = "--provider --provider-option --custom-ops"
JUDGING = "--reference-provider --rtol --atol --report --dtype " + RUNNING
FLAGS = {
    "fold": f"-o --no-verify --keep-io-types {PLANNING} {JUDGING} --freeze-initializers",
    "export": f"-o --no-verify --keep-io-types {PLANNING} {JUDGING} --dynamic --input-name "
    "--output-name --only-output --raw-input --dtype --metadata --no-fold --no-guards",
    "verify": f"{JUDGING} --by-position",
    "inspect": f"{PLANNING} --freeze-initializers --report",
    "bench": f"{RUNNING} --threads --runs",
}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    found = {flag for option in main.commands[command].params for flag in option.opts}
    assert found >= {*ANY_COMMAND.split(), *FLAGS[command].split()}


def test_exit_codes(cli, monkeypatch):
    onnx.save(block(0), "a.onnx")
    onnx.save(block(1), "b.onnx")
    unknown = block()
    unknown.graph.node[2].op_type = "Unknown"
    onnx.save(unknown, "c.onnx")
    for status, other in enumerate(["a.onnx", "b.onnx", "absent.onnx", "c.onnx"]):
        cli("verify", "a.onnx", other, status=status)
    monkeypatch.setattr("bnfold.api.jobs.verify", None)
    assert "Traceback" in cli("verify", "a.onnx", "a.onnx", status=70).stderr


def test_report_keys(cli):
    onnx.save(block(), "m.onnx")
    report = json.loads(cli("fold", "m.onnx", "--json").stdout)
    timings = json.loads(cli("bench", "m.onnx", "--json", "--runs", 1).stdout)
    assert report == bnfold.fold("m.onnx").report.to_dict()
    assert report["format"] == timings["format"] == 1
    for record, keys in [
        (
            report,
            "format layers arithmetic before after check warnings parts exporter equalized guards "
            "float16",
        ),
        (report["layers"][0], "name kind status reason form"),
        (report["before"], "nodes convolutions bytes"),
        (
            report["check"],
            "verdict provider reason first_divergence inputs tensors notes regions holds_for "
            "reference_provider",
        ),
        (report["check"]["regions"], "total changed run not_run"),
        (
            report["check"]["tensors"][0],
            "name role input live max_abs_error max_rel_error "
            "channel error limit cosine top1_agreement",
        ),
        (timings, "format shape threads runs models"),
        (timings["models"][0], "name provider median_ms spread_ms speedup notes"),
    ]:
        assert set(record) >= set(keys.split())

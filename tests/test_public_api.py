"""What programs may rely on. Entries can be added here, and never changed or removed."""

import inspect
import json

import onnx

import bnfold
from bnfold.cli import main
from tests.nets import block

CHECKING = "shape=None, provider='cpu', rtol=None, atol=None"
PLANNING = "keep=(), adjacent_only=False, merge=True"
FOR_INT8 = "fold_all=False, equalize=False, kept_as=None"


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def test_names():
    assert set(bnfold.__all__) == {
        *("fold", "export", "verify", "load", "FoldResult", "Report", "Check"),
        *("BnfoldError", "NotEquivalentError", "UndecidedError"),
    }
    assert all(getattr(bnfold, name) for name in bnfold.__all__)
    assert bnfold.testing.__all__ == ["assert_equivalent"]
    assert set(bnfold.nn.__all__) == {
        *("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "batch_norm"),
        *("convert", "revert", "recalibrate"),
    }
    assert all(
        issubclass(e, bnfold.BnfoldError)
        for e in (bnfold.NotEquivalentError, bnfold.UndecidedError)
    )


def test_arguments():
    assert signature(bnfold.fold) == (
        f"model, example_inputs=None, *, {PLANNING}, freeze_initializers=False, keep_class=False, "
        f"verify=True, inputs=None, {CHECKING}, {FOR_INT8}, opset=None, reference_provider=None"
    )
    assert signature(bnfold.export) == (
        "module, example_inputs, path, *, fold=True, opset=None, dynamic='batch', input_names=(), "
        f"output_names=(), {PLANNING}, verify=True, inputs=None, {CHECKING}, "
        f"dtype=None, raw_input=None, mean=None, std=None, outputs=(), metadata=None, {FOR_INT8}"
        ", reference_provider=None"
    )
    assert signature(bnfold.load) == "model, path"
    assert signature(bnfold.verify) == (
        f"reference, candidate, inputs=None, *, {CHECKING}, by_position=False, "
        "reference_provider=None"
    )
    assert (
        signature(bnfold.testing.assert_equivalent)
        == "reference, candidate, inputs=None, **options"
    )
    assert signature(bnfold.FoldResult.save) == "self, path"
    assert signature(bnfold.nn.BatchNorm2d) == (
        "num_features, eps=1e-05, decay=0.9, *, affine=True, unbiased=False, sync=False, "
        "process_group=None, device=None, dtype=None"
    )
    assert signature(bnfold.nn.batch_norm) == (
        "x, gamma, beta, moving_mean, moving_var, *, training, eps=1e-05, decay=0.9, "
        "unbiased=False, sync=False, process_group=None"
    )
    assert signature(bnfold.nn.convert) == ("model, *, sync=False, process_group=None")
    assert signature(bnfold.nn.revert) == ("model")
    assert signature(bnfold.nn.recalibrate) == (
        "model, batches, *, forward=None, exact=True, sync=True, process_group=None"
    )


def test_flags():
    shared = "--weights --trust --shape --inputs --mean --std --provider --json -q --quiet"
    shared += " --weights-key --model-arg"
    planning, limits = "--keep --adjacent-only --no-merge", "--rtol --atol --report"
    limits += " --reference-provider"
    planning += " --fold-all --equalize --kept-as"
    writing = f"model -o --output --no-verify {planning} {limits}"
    expected = {
        "fold": f"{writing} --freeze-initializers --opset",
        "export": f"{writing} --opset --dynamic --input-name --output-name --no-fold "
        "--dtype --raw-input --only-output --metadata",
        "verify": f"reference candidate {limits} --by-position",
        "inspect": f"model {planning} --freeze-initializers --opset --report",
        "bench": "models --threads --runs",
    }
    found = {
        name: {flag for p in command.params for flag in p.opts}
        for name, command in main.commands.items()
    }
    assert found == {name: set(f"{flags} {shared}".split()) for name, flags in expected.items()}


def test_exit_codes(cli, monkeypatch):
    onnx.save(block(0), "a.onnx")
    onnx.save(block(1), "b.onnx")
    unknown = block()
    unknown.graph.node[2].op_type = "Unknown"
    onnx.save(unknown, "c.onnx")
    for status, other in enumerate(["a.onnx", "b.onnx", "absent.onnx", "c.onnx"]):
        cli("verify", "a.onnx", other, status=status)
    monkeypatch.setattr("bnfold.api.comparing.verify_models", None)
    assert "Traceback" in cli("verify", "a.onnx", "a.onnx", status=70).stderr


def test_report_keys(cli):
    onnx.save(block(), "m.onnx")
    report = json.loads(cli("fold", "m.onnx", "--json").stdout)
    timings = json.loads(cli("bench", "m.onnx", "--json", "--runs", 1).stdout)
    assert report == bnfold.fold("m.onnx").report.to_dict()
    assert report["format"] == timings["format"] == 1
    for record, keys in [
        (report, "format layers arithmetic before after check warnings parts exporter equalized"),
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
        assert set(record) == set(keys.split())

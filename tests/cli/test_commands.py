import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import onnx
import pytest

from tests.nets import block, build, ops

HOSTILE = '<script>alert("x")</script>[bold]\x1b[2J'


@pytest.fixture
def model(cli):
    onnx.save(
        build(lambda n: n.bn(n.conv(n.bn(n.image(), name=HOSTILE), name=HOSTILE + "2"), name="bn")),
        "m.onnx",
    )


def test_fold_prints_a_summary_and_writes_beside_the_source(cli, model):
    text = cli("fold", "m.onnx").stdout
    for part in (
        "2 found, 1 folded, 1 kept",
        "nodes      3 -> 2",
        "bytes",
        "pads with zeros",
        "largest error",
        "wrote m.folded.onnx",
    ):
        assert part in text
    assert "limit" not in text and "limit" in cli("fold", "m.onnx", "--verbose").stdout
    assert '<script>alert("x")</script>[bold]\\x1b[2J' in text
    assert ops(onnx.load("m.folded.onnx"))["BatchNormalization"] == 1


def test_json_goes_to_stdout_and_to_a_file_and_quiet_is_quiet(cli, model):
    printed = json.loads(cli("fold", "m.onnx", "--json").stdout)
    assert cli("fold", "m.onnx", "--quiet", "--report", "r.json").output == ""
    assert json.loads(Path("r.json").read_text()) == printed
    assert [(layer["name"], layer["status"]) for layer in printed["layers"]] == [
        (HOSTILE, "kept"),
        ("bn", "folded"),
    ]


def test_the_page_stands_alone_and_names_stay_text(cli, model):
    cli("fold", "m.onnx", "--report", "r.html")
    tags, links, text = [], [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(name for name, _ in attributes if name in ("src", "href"))

        handle_data = staticmethod(text.append)

    Reader().feed(Path("r.html").read_text())
    assert (tags.count("svg"), "script" in tags, links) == (2, False, [])
    assert {"Equivalent", HOSTILE.replace("\x1b", "\\x1b")} <= set(text)


def test_verify_exits_by_the_verdict_and_reports_either_way(cli):
    onnx.save(block(0), "a.onnx")
    onnx.save(block(1), "b.onnx")
    assert cli("verify", "a.onnx", "a.onnx").stdout.startswith("equivalent")
    assert json.loads(cli("verify", "a.onnx", "b.onnx", "--json", status=1).stdout)["check"][
        "first_divergence"
    ]
    cli("verify", "a.onnx", "b.onnx", "--report", "r.html", status=1)
    assert "Different" in Path("r.html").read_text()


def test_inspect_lists_every_layer_and_writes_nothing(cli, model):
    text = cli("inspect", "m.onnx").stdout
    assert "fold  bn" in text
    assert "pads with zeros" in text
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_kept_layers_are_grouped_by_cause_and_inspect_names_them_all(cli):
    def make(n):
        y = n.Relu(n.image())
        for index in range(5):
            y = n.Relu(n.bn(y, name=f"bn{index}"))
        return n.bn(n.Tanh(y, name="squash"), name="odd")

    onnx.save(build(make), "m.onnx")
    assert (
        "kept  5 layers  the shift is blocked ahead and behind by a Relu, which is not linear\n"
        "                bn0, bn1, and 3 more\n"
        "kept  odd  the shift is blocked ahead by the graph output"
    ) in cli("fold", "m.onnx").stdout
    lines = cli("inspect", "m.onnx").stdout.splitlines()
    kept = [line.split()[1] for line in lines if line.startswith("kept")]
    assert kept == ["bn0", "bn1", "bn2", "bn3", "bn4", "odd"]


def test_bench_gives_a_row_for_each_model(cli, model):
    report = json.loads(
        cli("bench", "m.onnx", "m.onnx", "--runs", 3, "--shape", "2x4x8x8", "--json").stdout
    )
    assert (report["shape"], len(report["models"]), report["models"][0]["speedup"]) == (
        "2x4x8x8",
        2,
        1,
    )
    assert "median ms" in cli("bench", "m.onnx", "--runs", 1).stdout


def run_without(packages, *arguments):
    code = f"import sys; sys.modules.update(dict.fromkeys({packages})); import bnfold.__main__"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_help_needs_neither_onnx_nor_torch():
    assert "Usage" in run_without(["onnx", "torch", "numpy"], "fold", "--help").stdout


def test_onnx_needs_no_torch_and_the_rest_names_its_extra(cli, model):
    assert run_without(["torch"], "fold", "m.onnx").returncode == 0
    for missing, extra in ("torch", "torch"), ("timm", "hub"):
        done = run_without([missing], "export", "timm:resnet18")
        assert (done.returncode, f"the '{extra}' extra" in done.stderr) == (2, True), done.stderr

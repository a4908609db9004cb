"""Several models, progress, and streams that misbehave."""

import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import bnfold
from bnfold.api import jobs
from bnfold.cli import main
from bnfold.report.records import describe_check
from tests.nets import block, build

BNFOLD = [sys.executable, "-m", "bnfold"]
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices")


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(block(0), "a.onnx")
    onnx.save(block(1), "b.onnx")
    Path("broken.onnx").write_text("no model")


def cli(command):
    return CliRunner().invoke(main, command.split())


def written():
    return sorted(path.as_posix() for path in Path().rglob("*.folded.*"))


def test_a_bad_model_stops_no_other_and_the_table_has_all():
    result = cli("fold a.onnx broken.onnx b.onnx -o out/")
    assert result.exit_code == 2
    assert written() == ["out/a.folded.onnx", "out/b.folded.onnx"]
    assert [line.split() for line in result.stdout.splitlines()[-3:]] == [
        ["a.onnx", "2", "->", "0", "5", "->", "3", "equivalent"],
        ["broken.onnx", "error"],
        ["b.onnx", "2", "->", "0", "5", "->", "3", "equivalent"],
    ]


def test_a_wrong_result_is_worse_than_a_bad_input():
    result = cli("fold broken.onnx a.onnx --rtol 1e-12 --atol 0")
    assert (result.exit_code, written()) == (1, [])
    assert result.stdout.endswith("different\n")


def test_json_has_one_line_for_each_model():
    first, second = map(json.loads, cli("fold a.onnx broken.onnx --json").stdout.splitlines())
    assert (first["output"], first["check"]["verdict"]) == ("a.folded.onnx", "equivalent")
    assert (second["model"], second["output"], second["exit_status"]) == ("broken.onnx", None, 2)
    assert "no ONNX model" in second["error"]


def test_inspect_takes_several_models():
    result = cli("inspect a.onnx b.onnx")
    assert (result.exit_code, result.stdout.count("not checked"), written()) == (0, 2, [])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("fold a.onnx other/a.onnx -o out/", "would be written to out/a.folded.onnx"),
        ("fold a.onnx a.folded.onnx", "one of the models"),
        ("fold a.onnx b.onnx -o both.onnx", "need a folder"),
        ("fold a.onnx b.onnx --report r.json", "one report"),
    ],
)
def test_two_results_for_one_path_are_refused_before_any_work(command, cause):
    result = cli(command)
    assert (result.exit_code, written()) == (2, [])
    assert cause in result.stderr


def test_verbose_logs_the_stages_and_leaves_stdout_alone():
    result = cli("fold a.onnx --verbose --json")
    assert json.loads(result.stdout)["check"]
    stages = [line.split()[2] for line in result.stderr.splitlines()]
    assert stages == ["Loading", "Folding", "Checking", "Writing", "Done"]


@pytest.mark.parametrize("name", main.commands)
def test_help_has_topics_and_an_example(name):
    text = cli(f"{name} --help").stdout
    assert "\nInputs:\n" in text
    assert f"Examples:\n  bnfold {name} " in text


@posix
def test_a_terminal_gets_bars_and_colour_and_a_pipe_neither():
    import pty

    Path("inputs").mkdir()
    for index in range(3):
        np.save(f"inputs/{index}.npy", np.random.default_rng(index).random((1, 4, 8, 8), "f"))
    command = [*BNFOLD, "fold", "a.onnx", "b.onnx", "--inputs", "inputs"]
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Errno"):
            while True:
                shown += terminal.read(2**16)
    assert b"1 of 2 models" in shown
    assert b"\x1b[32m\x1b[1mequivalent" in shown
    piped = subprocess.run(command, capture_output=True, check=True)
    assert b"\x1b" not in piped.stdout + piped.stderr


def status(command, **streams):
    return subprocess.run([*BNFOLD, *command.split()], check=False, **streams).returncode


@posix
def test_a_closed_pipe_leaves_the_status_true():
    read, write = os.pipe()
    os.close(read)
    assert status("verify a.onnx a.onnx", stdout=write) == 0
    assert status("verify a.onnx b.onnx", stdout=write) == 1
    os.close(write)


@posix
def test_full_and_closed_streams():
    with Path("/dev/full").open("w") as full:
        assert (status("fold a.onnx", stdout=full), written()) == (2, [])
        assert status("fold --unknown", stderr=full) == 2
        assert status("fold a.onnx --verbose", stderr=full) == 0
    assert status("fold b.onnx", preexec_fn=lambda: os.close(2)) == 0


def test_a_name_that_the_code_page_lacks():
    Path("a.onnx").rename("模型.onnx")
    assert status("fold 模型.onnx", env=os.environ | {"PYTHONIOENCODING": "cp1252"}) == 0


@pytest.mark.parametrize("instead", [ImportError("initialization failed"), None])
def test_ctrl_c_that_a_library_turns_into_something_else(monkeypatch, instead):
    def fold(*arguments, real=jobs.fold, **keywords):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if instead:
                raise instead from None
        return real(*arguments, **keywords)

    monkeypatch.setattr(jobs, "fold", fold)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert (cli("fold a.onnx b.onnx").exit_code, written()) == (130, [])
    finally:
        signal.signal(signal.SIGINT, before)


def test_sigterm_leaves_no_copy_of_the_model(monkeypatch):
    monkeypatch.setattr(
        "bnfold.api.file_jobs.check_pair", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    before = sorted(Path().iterdir())
    assert (cli("fold a.onnx").exit_code, sorted(Path().iterdir())) == (130, before)


def test_a_line_break_in_a_name_starts_no_line():
    onnx.save(build(lambda n: n.Tanh(n.bn(n.Tanh(n.image()), name="bn\nequivalent\n"))), "a.onnx")
    assert "kept  bn\\nequivalent\\n  " in cli("inspect a.onnx").stdout


def test_onnx_text_is_named():
    onnx.save(block(), "a.textproto")
    assert "the text form" in cli("fold a.textproto").stderr


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_images_are_read_one_at_a_time_and_the_report_stays_short(dtype):
    model = build(lambda n: n.bn(n.conv(n.input(1, 3, 128, 128), 3)))
    peaks, rng = [], np.random.default_rng(0)
    Path("images").mkdir()
    for count in (5, 60):
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(f"images/{index}.png")
        tracemalloc.start()
        check = bnfold.fold(model, inputs="images", dtype=dtype).report.check
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 55 * 3 * 128 * 128
    assert (check.input_count, len(check.inputs)) == (60, 20)
    assert "59.png 1x3x128x128; and 40 more" in describe_check(check, verbose=True)


@pytest.mark.parametrize("is_external", [False, True])
def test_reading_the_model_does_not_change_what_is_saved(is_external):
    model = build(lambda n: n.bn(n.conv(n.image(), 4, 64), 64))
    onnx.save(model, "m.onnx", save_as_external_data=is_external)
    result, saved = bnfold.fold("m.onnx"), []
    for folder in map(Path, ["before", "after"]):
        folder.mkdir()
        result.save(folder / "m.onnx")
        saved.append({path.name: path.read_bytes() for path in folder.iterdir()})
        assert result.model.graph.node
    assert saved[0] == saved[1]

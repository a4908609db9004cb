import json
import os
import subprocess
import sys
import types
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

import bnfold
from bnfold.runtime import nvidia, onnx_runner, providers
from bnfold.runtime.providers import CPU, CUDA, TENSORRT, Tuning
from tests import modules
from tests.features import COUNTS_NODES
from tests.gpu import HAS_CUDA_PROVIDER, PROVIDER
from tests.nets import block, build

OTHER = "OtherExecutionProvider"


@pytest.fixture
def other_provider(monkeypatch):
    """The CPU under another name, which runs each operator in `swaps` as another."""
    swaps = {}

    def open_session(content, folder, provider, tuning, settings):
        model = onnx.ModelProto.FromString(content)
        for node in model.graph.node if provider == OTHER else ():
            node.op_type = swaps.get(node.op_type, node.op_type)
        return providers.open_session(model.SerializeToString(), folder, CPU, tuning, settings)

    monkeypatch.setattr(onnx_runner, "open_session", open_session)
    monkeypatch.setattr(providers, "_installed", lambda: {"cpu": CPU, "other": OTHER})
    monkeypatch.setattr(providers, "_require_start", lambda provider: None)
    return swaps


def hidden_relu(n):
    """A wrong Relu moves the output by less than its limit."""
    x = n.bn(n.conv(n.image()))
    return n.Add(x, n.Mul(n.Sin(n.Relu(x)), np.array(1e-4)))


def test_both_models_run_on_one_provider_by_default(other_provider):
    other_provider["Relu"] = "LeakyRelu"
    check = bnfold.verify(*[build(hidden_relu)] * 2, provider="other")
    assert (check.verdict, check.reference_provider, check.regions.run) == ("equivalent", OTHER, 0)


@pytest.mark.parametrize("job", [bnfold.fold, lambda m, **k: bnfold.verify(m, m, **k)])
def test_with_two_providers_what_is_identical_is_run_too(other_provider, job):
    def check():
        try:
            result = job(build(hidden_relu), provider="other", reference_provider="cpu")
        except bnfold.NotEquivalentError as error:
            return error.report.check
        return result if isinstance(result, bnfold.Check) else result.report.check

    right = check()
    assert (right.verdict, right.provider, right.reference_provider) == ("equivalent", OTHER, CPU)
    assert right.regions.run == right.regions.total > right.regions.changed
    assert f"ran on {OTHER}, against {CPU}" in str(right)
    other_provider["Relu"] = "LeakyRelu"
    wrong = check()
    assert (wrong.verdict, wrong.first_divergence.split("_")[0]) == ("different", "relu")
    assert wrong.reason.endswith(f"on the CPU the models agree, so this comes from {OTHER}")


def test_an_identical_operator_that_one_provider_lacks_is_not_passed_over(other_provider):
    other_provider["Relu"] = "Unknown"
    assert not bnfold.verify(*[build(hidden_relu)] * 2, provider="other", reference_provider="cpu")


def test_an_export_is_compared_with_its_unfolded_self_on_the_other_provider(other_provider, cli):
    words = "export tests.modules:network --shape 2x3x8x8 --provider other --json"
    check = json.loads(cli(*words.split(), "--reference-provider", "cpu").stdout)["check"]
    assert (check["provider"], check["reference_provider"]) == (OTHER, "PyTorch (cpu)")
    assert check["regions"]["run"] == check["regions"]["total"]
    refusal = cli(*words.split(), "--reference-provider", "other", status=2).stderr
    assert "cannot run PyTorch models" in refusal


@pytest.mark.skipif(HAS_CUDA_PROVIDER, reason="CUDA is installed")
@pytest.mark.parametrize(
    "command",
    ["fold m.onnx", "verify m.onnx m.onnx", "bench m.onnx", "export tests.modules:network"],
)
def test_an_absent_provider_is_an_error_that_says_how_to_get_it(cli, command):
    onnx.save(block(), "m.onnx")
    assert (
        "pip install 'onnxruntime-gpu"
        in cli(*command.split(), "--provider", "cuda", status=2).stderr
    )


@pytest.mark.skipif(HAS_CUDA_PROVIDER, reason="CUDA is installed")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_provider_that_does_not_start_is_not_replaced_by_the_cpu(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA])
    with pytest.raises(bnfold.BnfoldError, match="would run on the CPU"):
        bnfold.verify(block(), block(), provider="cuda")


@pytest.mark.skipif(
    "AzureExecutionProvider" not in ort.get_available_providers(), reason="not built in"
)
def test_a_provider_that_takes_no_node_is_not_reported_as_having_run():
    if COUNTS_NODES:
        with pytest.raises(bnfold.BnfoldError, match="none of the model's nodes"):
            bnfold.verify(block(), block(), provider="azure")
    else:
        assert "does not say which nodes" in str(bnfold.verify(block(), block(), provider="azure"))


@pytest.mark.skipif(bool(PROVIDER), reason="there is a device")
def test_webgpu_names_the_missing_device_or_else_its_extra(cli):
    onnx.save(block(), "m.onnx")
    message = cli("fold", "m.onnx", "--provider", "webgpu", status=2).stderr
    assert ("Vulkan" if find_spec("onnxruntime_ep_webgpu") else "'.[webgpu]'") in message
    assert "--no-verify" not in message


def driver(version, status=0):
    def get_version(pointer):
        pointer._obj.value = version

    return SimpleNamespace(cuDriverGetVersion=get_version, cuInit=lambda flags: status)


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (None, "No NVIDIA driver"),
        (driver(12040), "supports CUDA 12.4, and this onnxruntime needs CUDA 13"),
        (driver(13000, status=100), "no usable GPU (CUDA error 100)"),
        (driver(13010), "libraries of CUDA 13 and cuDNN"),
    ],
)
def test_each_reason_that_cuda_does_not_start_has_its_own_advice(monkeypatch, found, advice):
    monkeypatch.setattr(nvidia, "_driver", lambda: found)
    assert advice in nvidia.how_to_start("13.0", tensorrt=False)


def python(script, folder, **environment):
    kept = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", script]
    return subprocess.run(
        command, cwd=folder, env=kept | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("is_removed", "damage"), [(False, "has overwritten"), (True, "also removes files")]
)
@pytest.mark.skipif(HAS_CUDA_PROVIDER, reason="CUDA is installed")
@pytest.mark.parametrize(("wheel", "provider"), [("gpu", "cuda"), ("directml", "dml")])
def test_damage_to_a_gpu_wheel_is_recognized(tmp_path, is_removed, damage, wheel, provider):
    (folder := tmp_path / f"onnxruntime_{wheel}-1.23.0.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: onnxruntime-{wheel}")
    if is_removed:
        (tmp_path / "onnxruntime.py").touch()
    onnx.save(block(), tmp_path / "m.onnx")
    script = f"from bnfold.cli import main; main('fold m.onnx --provider {provider}'.split())"
    done = python(script, tmp_path, ORT_DISABLE_TELEMETRY="1")
    assert (done.returncode, f"{damage} " in done.stderr, wheel in done.stderr) == (2, True, True)


def test_timed_outputs_stay_on_the_gpu_that_was_asked_for():
    session = mock.Mock(get_outputs=lambda: [types.SimpleNamespace(name="y")])
    providers.bound_run(session, CUDA, providers.SessionSettings({CUDA: {"device_id": "1"}}))
    session.io_binding().bind_output.assert_called_once_with("y", "cuda", 1)


SAYS_WHAT_ONNXRUNTIME_WOULD_READ = """
import os, sys
class Stop:
    def find_spec(self, name, *rest):
        if name == "onnxruntime":
            found = map(os.environ.get, ["ORT_DISABLE_TELEMETRY", "NVIDIA_TF32_OVERRIDE"])
            os.write(1, str(tuple(found)).encode())
            os._exit(0)
sys.meta_path.insert(0, Stop())
import bnfold, bnfold.cli
"""


@pytest.mark.parametrize(
    ("call", "environment", "read"),
    [
        ("bnfold.cli.main(['fold', 'm.onnx'])", {}, ("1", None)),
        ("bnfold.cli.main(['fold', 'm.onnx'])", {"ORT_DISABLE_TELEMETRY": "0"}, ("0", None)),
        ("bnfold.cli.main(['fold', 'm.onnx', '--provider', 'tensorrt'])", {}, ("1", "0")),
        ("bnfold.cli.main(['fold', 'm.onnx', '--provider', 'cuda'])", {}, ("1", "0")),
        ("bnfold.cli.main(['bench', 'm.onnx', '--provider', 'tensorrt'])", {}, ("1", None)),
        ("bnfold.fold('m.onnx', provider='tensorrt')", {}, ("1", None)),
        ("bnfold.fold('m.onnx')", {"ORT_DISABLE_TELEMETRY": "0"}, ("0", None)),
    ],
)
def test_the_environment_that_onnxruntime_finds(tmp_path, monkeypatch, call, environment, read):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    onnx.save(block(), tmp_path / "m.onnx")
    done = python(SAYS_WHAT_ONNXRUNTIME_WOULD_READ + call, tmp_path, **environment)
    assert done.stdout == str(read)


def test_telemetry_is_turned_off_in_an_onnxruntime_that_was_imported_before(tmp_path):
    onnx.save(block(), tmp_path / "m.onnx")
    script = (
        "import os, onnxruntime, bnfold; del os.environ['ORT_DISABLE_TELEMETRY']; "
        "onnxruntime.disable_telemetry_events = lambda: print('off'); bnfold.fold('m.onnx')"
    )
    assert python(script, tmp_path, ORT_DISABLE_TELEMETRY="1").stdout == "off\n"


@pytest.mark.parametrize(("override", "is_noted"), [("0", False), ("1", True)])
def test_a_check_says_if_tensorrt_kept_tf32(monkeypatch, override, is_noted):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert ("TF32" in str(providers.caveats(TENSORRT, Tuning()))) == is_noted
    assert "TF32" not in str(providers.caveats(TENSORRT, Tuning(is_timed=True)))


def test_bench_says_when_it_timed_a_float32_copy(cli):
    onnx.save(build(lambda n: n.conv(n.image()), dtype=np.float64), "m.onnx")
    assert "note: m.onnx: onnxruntime cannot run" in cli("bench", "m.onnx", "--runs", 1).stdout


def test_tf32_is_off_during_the_check_and_restored(request):
    def switches():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    seen = set()
    model = modules.Custom(lambda m, x: seen.add(switches()) or x.sin())
    assert bnfold.verify(model, model, modules.image())
    assert (seen, switches()) == ({(False, False)}, (True, True))


def test_a_providers_options_reach_its_sessions_alone(monkeypatch):
    seen, real = [], providers.InferenceSession

    def session(model, options, chosen, **more):
        seen.append(chosen)
        return real(model, options, chosen, **more)

    monkeypatch.setattr(providers, "InferenceSession", session)
    assert bnfold.fold(block(), provider_options={"use_arena": False}).report.check
    assert seen == [[(CPU, {"use_arena": "0"})]] * len(seen)
    settings = providers.SessionSettings({TENSORRT: {"device_id": "1"}})
    assert providers._choose(CPU, None, Tuning(), settings) == [(CPU, {})]


def test_a_library_of_custom_operators_is_loaded_into_every_session(cli, monkeypatch):
    onnx.save(block(), "m.onnx")
    assert "absent.so" in cli("fold", "m.onnx", "--custom-ops", "absent.so", status=2).stderr
    loaded = []
    monkeypatch.setattr(
        providers.ort.SessionOptions,
        "register_custom_ops_library",
        lambda _, path: loaded.append(path),
    )
    cli("fold", "m.onnx", "--custom-ops", "ops.so")
    assert len(loaded) > 4
    assert {Path(path).name for path in loaded} == {"ops.so"}

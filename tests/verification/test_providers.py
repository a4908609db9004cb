import onnx
import onnxruntime as ort
import pytest
import torch

import bnfold
from bnfold.verification.providers import CUDA
from tests import modules
from tests.gpu import HAS_CUDA_PROVIDER
from tests.nets import block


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
    with pytest.raises(bnfold.BnfoldError, match="none of the model's nodes"):
        bnfold.verify(block(), block(), provider="azure")


def test_tf32_is_off_during_the_check_and_restored(request):
    def switches():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    seen = set()
    model = modules.Custom(lambda m, x: seen.add(switches()) or x.sin())
    assert bnfold.verify(model, model, modules.image())
    assert (seen, switches()) == ({(False, False)}, (True, True))

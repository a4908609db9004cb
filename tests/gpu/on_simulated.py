"""PyTorch's side of a GPU, on a simulated one. `test_simulated.py` runs these."""

import pytest
import torch
from torch import nn

import bnfold
from bnfold.api import module_jobs
from bnfold.exporter.interface import is_free_axis
from bnfold.runtime import torch_runner
from bnfold.torch_model.model import TorchModel
from tests.gpu.simulated import DEVICE
from tests.modules import Custom, bn, conv, image, trained
from tests.torch_model.examples import both_modes, of


@pytest.fixture(autouse=True)
def cuda_means_simulated(monkeypatch):
    def device_for(provider):
        return DEVICE if provider == "cuda" else torch.device(provider)

    for module in torch_runner, module_jobs:
        monkeypatch.setattr(module, "device_for", device_for)


def network():
    return trained(nn.Sequential(conv(), bn(), nn.Tanh(), conv(kernel=1)))


def with_positions():
    def forward(m, x):
        return x + m.table(m.ones.new_ones(x.shape[1]).cumsum(0) - 1)

    model = Custom(forward, table=nn.Embedding(9, 4))
    model.register_buffer("ones", torch.ones(1, dtype=torch.int64))
    return model


@both_modes
@pytest.mark.parametrize("reference", [None, "cpu"])
def test_a_fold_is_checked_there(keep_class, reference):
    options = {"provider": "cuda", "reference_provider": reference, "keep_class": keep_class}
    assert "simulated" in bnfold.fold(network(), image(), **options).report.check.provider


def test_a_tensor_input_follows_the_module():
    assert bnfold.verify(network().to(DEVICE), network().to(DEVICE), image())


def test_the_devices_that_a_program_names_are_moved():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) + torch.ones(8, device=x.device)))
    program = torch.export.export(model, (image(),)).module()
    assert bnfold.verify(model, program, image(), provider="cuda")


def test_no_index_out_of_range_reaches_the_device():
    model = with_positions()
    assert bnfold.verify(model, model, shape="2x9x4", provider="cuda")
    placed = TorchModel.of(model.to(DEVICE), torch.randn(2, 9, 4))
    assert [is_free_axis(placed, 0, axis) for axis in (0, 1)] == [True, False]

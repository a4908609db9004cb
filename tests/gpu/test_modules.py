"""PyTorch modules that live on a GPU, or are checked on one."""

import copy

import pytest
import torch
from torch import nn

import bnfold
from bnfold.nn import recalibrate
from bnfold.runtime.providers import CUDA
from bnfold.torch_model.compat.tf32 import full_precision
from tests.gpu import needs_cuda_provider, on_gpus
from tests.modules import Custom, bn, conv, fold, image, kept, trained
from tests.torch_model.examples import NORMS, both_modes, of

pytestmark = on_gpus(1)


def network():
    return trained(nn.Sequential(conv(), bn(), nn.Tanh(), bn(), conv(kernel=1)))


@both_modes
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_every_kind_of_norm_folds(norm, keep_class):
    with full_precision():
        model = trained(nn.Sequential(conv(), norm())).cuda()
        result = fold(model, image().cuda(), keep_class=keep_class)
    assert (kept(result), result.report.check.provider) == ({}, "PyTorch (cuda:0)")


@both_modes
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_16_bit_types_fold(dtype, keep_class):
    model = network().to("cuda", dtype, memory_format=torch.channels_last)
    assert not kept(fold(model, image().to("cuda", dtype), tolerance=0.1, keep_class=keep_class))


def test_branches_merge():
    model = of(lambda m, x: m.conv(x) + m.other(x) + m.bn(x))
    with full_precision():
        assert fold(trained(model).cuda(), image().cuda()).report.after.convolutions == 1


@pytest.mark.filterwarnings("error")
def test_a_recurrent_layer_absorbs():
    rnn = nn.LSTM(4, 3, bidirectional=True, batch_first=True)
    model = Custom(lambda m, x: m.rnn(m.bn(x).transpose(1, 2))[0], rnn=rnn, bn=nn.BatchNorm1d(4))
    with full_precision():
        assert not kept(fold(trained(model).cuda(), torch.randn(2, 4, 5).cuda()))


def test_tf32_neither_fails_the_check_nor_stays_off(request):
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    model = trained(nn.Sequential(conv(256, 256), bn(256), nn.Linear(16, 256))).cuda()
    x = torch.randn(4, 256, 16, 16).cuda()
    result = bnfold.fold(model, x)
    assert max(tensor.max_rel_error for tensor in result.report.check.tensors) < 2e-5
    assert (result.model(x) - model(x)).abs().max() > 1e-4


@both_modes
def test_a_module_on_the_cpu_is_checked_on_cuda_and_stays_where_it_is(keep_class):
    result = fold(network(), provider="cuda", keep_class=keep_class)
    assert result.report.check.provider == "PyTorch (cuda:0)"
    assert not result.model(image()).is_cuda


def test_the_result_moves_to_the_cpu_and_saves(tmp_path):
    model, x = network(), image()
    result = bnfold.fold(copy.deepcopy(model).cuda(), x.cuda())
    result.save(tmp_path / "m.pt2")
    with full_precision():
        loaded = torch.export.load(tmp_path / "m.pt2").module()
        torch.testing.assert_close(loaded(x.cuda()).cpu(), model(x))
    torch.testing.assert_close(result.model.cpu()(x), model(x))


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=needs_cuda_provider)])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_export_from_either_device_is_checked_on_either(device, provider, tmp_path):
    model, path = network().to(device), tmp_path / "m.onnx"
    report = bnfold.export(model, image().to(device), path, provider=provider)
    assert (report.check.verdict, report.check.provider == CUDA) == (
        "equivalent",
        provider != "cpu",
    )
    assert bnfold.verify(model, path, provider=provider)


def test_a_random_model_is_checked_and_the_generator_left_alone():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) + torch.rand(1, device=x.device))).cuda()
    state = torch.cuda.get_rng_state()
    assert not bnfold.fold(model, image(1).cuda()).report.warnings
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_recalibrating_moves_batches_to_the_device():
    on_cpu, on_gpu = network(), network().cuda()
    with full_precision():
        for model in on_cpu, on_gpu:
            recalibrate(model, [image(2), image(3)])
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)

"""Modules as people write them."""

import pytest
import torch
from torch import nn

import bnfold
from tests.modules import Custom, bn, conv, fold, image, kept, needs_newer_torch, trained
from tests.torch_model.examples import both_modes, of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("compiled", [torch.jit.script, lambda m: torch.jit.trace(m, image())])
@both_modes
@needs_newer_torch
def test_scripted_and_traced_children(compiled, keep_class, tmp_path):
    child = compiled(trained(nn.Sequential(conv(), bn(), nn.SiLU())))
    model = trained(nn.Sequential(conv(), bn(), child, conv(), bn()))
    result = fold(model, keep_class=keep_class)
    assert set(kept(result)) <= {"2.1"}
    assert len(result.report.layers) == 3
    assert not [x for x in result.save(tmp_path / "m.onnx").layers if x.status == "kept"]


@both_modes
def test_an_exception_that_forward_catches(keep_class):
    def forward(m, x):
        try:
            y = m.conv(x, lengths=None)
        except TypeError:
            y = m.conv(x)
        return m.bn(y)

    result = fold(trained(of(forward)), keep_class=keep_class)
    assert (result.report.parts, kept(result)) == (None, {})


def test_a_container_with_batchnorm_in_its_name():
    container = type("ConvBatchNormAct", (nn.Sequential,), {})(conv(), bn(), nn.ReLU())
    model = Custom(lambda m, x: m.block(x) if x.max() < 50 else x, block=container)
    layers = bnfold.fold(trained(model), image()).report.layers
    assert [(layer.name, layer.status) for layer in layers] == [("block.1", "folded")]

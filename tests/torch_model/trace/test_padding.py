import numpy as np
import pytest
import torch
from torch import nn

import bnfold
from tests.modules import trained
from tests.nets import run

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Tagger(nn.Module):
    def __init__(self, *, is_nested=True, masks_output=False):
        super().__init__()
        self.stem = trained(nn.Sequential(nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8)))
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=is_nested)
        self.masks_output = masks_output

    def forward(self, x, padding):
        y = self.encoder(self.stem(x).transpose(1, 2), src_key_padding_mask=padding)
        return y * ~padding[..., None] if self.masks_output else y


def batch(*lengths):
    return torch.randn(len(lengths), 4, 6), torch.arange(6) >= torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("example", [(6, 3), (6, 6)])
@pytest.mark.parametrize("options", [{}, {"is_nested": False}, {"masks_output": True}])
def test_an_export_has_what_inference_gives_at_padded_positions(tmp_path, options, example):
    model, path = Tagger(**options).eval(), tmp_path / "m.onnx"
    bnfold.export(model, batch(*example), path)
    x, padding = batch(2, 5, 6)
    # torch does not pack a batch that is padded on the left.
    for mask in padding, padding.flip(1):
        (found,) = run(str(path), {"x": x.numpy(), "padding": mask.numpy()})
        with torch.no_grad():
            np.testing.assert_allclose(found, model(x, mask), atol=1e-4)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_fold_keeps_both_behaviours(has_gradients):
    model, other = Tagger().eval(), batch(2, 5, 6)
    result = bnfold.fold(model, batch(6, 6))
    assert [layer.status for layer in result.report.layers if layer.name == "stem.1"] == ["folded"]
    with torch.set_grad_enabled(has_gradients):
        torch.testing.assert_close(result.model(*other), model(*other), atol=1e-4, rtol=0)


def test_an_additive_mask_of_zeros_is_tried_with_padding(tmp_path):
    model, path = Tagger().eval(), tmp_path / "m.onnx"
    x, padding = batch(6, 3)
    blank = torch.zeros(padding.shape)
    mask = blank.masked_fill(padding, -torch.inf)
    bnfold.export(model, (x, blank), path)
    folded = bnfold.fold(model, (x, blank)).model
    (found,) = run(str(path), {"x": x.numpy(), "padding": mask.numpy()})
    with torch.no_grad():
        for result in found, folded(x, mask):
            np.testing.assert_allclose(result, model(x, mask), atol=1e-4)

import numpy as np
import pytest
import torch
from torch import nn

import bnfold
from tests.modules import trained
from tests.nets import run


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


def test_an_export_is_refused_by_name_where_padding_shows(tmp_path):
    with pytest.raises(bnfold.BnfoldError, match=r"of encoder, .* enable_nested_tensor=False"):
        bnfold.export(Tagger().eval(), batch(6, 3), tmp_path / "m.onnx")


@pytest.mark.parametrize("remedy", [{"is_nested": False}, {"masks_output": True}])
def test_either_remedy_exports(tmp_path, remedy):
    model, path = Tagger(**remedy).eval(), tmp_path / "m.onnx"
    bnfold.export(model, batch(6, 3), path)
    x, padding = batch(2, 5, 6)
    (found,) = run(str(path), {"x": x.numpy(), "padding": padding.numpy()})
    with torch.no_grad():
        np.testing.assert_allclose(found, model(x, padding), atol=1e-4)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_fold_keeps_both_behaviours(has_gradients):
    model, other = Tagger().eval(), batch(2, 5, 6)
    result = bnfold.fold(model, batch(6, 3))
    assert [layer.status for layer in result.report.layers if layer.name == "stem.1"] == ["folded"]
    with torch.set_grad_enabled(has_gradients):
        torch.testing.assert_close(result.model(*other), model(*other), atol=1e-4, rtol=0)

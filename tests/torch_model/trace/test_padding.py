import numpy as np
import pytest
import torch
from torch import nn

import bnfold
from bnfold.torch_model.folded_module import FoldedModule
from tests.modules import trained
from tests.nets import run

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Tagger(nn.Module):
    def __init__(self, *, is_nested=True, masks_output=False):
        super().__init__()
        self.stem = trained(nn.Sequential(nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8)))
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=is_nested)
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


class FindsItsPadding(Tagger):
    """By a mark in the features, which no generated input has."""

    def forward(self, x):
        return super().forward(x, (x == -100).all(1)).mean(1)


def test_padding_that_cannot_be_guessed(tmp_path):
    model, path = FindsItsPadding().eval(), tmp_path / "m.onnx"
    x, padding = batch(2, 5, 6)
    padded = x.masked_fill(padding[:, None], -100)
    bnfold.export(model, x, path)
    folded = bnfold.fold(model, x).model
    (found,) = run(str(path), {"x": padded.numpy()})
    with torch.no_grad():
        for result in found, folded(padded):
            np.testing.assert_allclose(result, model(padded), atol=1e-4)


def test_an_example_that_is_padded_on_the_left(tmp_path):
    model, path = FindsItsPadding().eval(), tmp_path / "m.onnx"
    x, padding = batch(2, 5)
    padded = x.masked_fill(padding[:, None], -100)
    bnfold.export(model, padded.flip(2), path)
    (found,) = run(str(path), {"x": padded.numpy()})
    with torch.no_grad():
        np.testing.assert_allclose(found, model(padded), atol=1e-4)


class NeverPacks(nn.TransformerEncoder):
    def forward(self, x, src_key_padding_mask):
        return self.layers[0](x, None, src_key_padding_mask)


def test_an_encoder_with_a_forward_of_its_own_gets_no_zeros(tmp_path):
    model, path = Tagger(), tmp_path / "m.onnx"
    model.encoder = NeverPacks(model.encoder.layers[0], 1)
    bnfold.export(model.eval(), batch(6, 6), path)
    x, padding = batch(2, 5, 6)
    (found,) = run(str(path), {"x": x.numpy(), "padding": padding.numpy()})
    with torch.no_grad():
        np.testing.assert_allclose(found, model(x, padding), atol=1e-4)


class KeepsByFloats(Tagger):
    def forward(self, x, keeps):
        return super().forward(x, keeps == 0)


def test_a_fold_is_a_graph_where_padding_is_seen_not_to_show():
    model, (x, padding) = KeepsByFloats(masks_output=True).eval(), batch(2, 5, 6)
    folded = bnfold.fold(model, (x, torch.ones(padding.shape))).model
    assert isinstance(folded, FoldedModule)
    with torch.no_grad():
        keeps = (~padding).float()
        torch.testing.assert_close(folded(x, keeps), model(x, keeps), atol=1e-4, rtol=0)


class ReadsFirstPosition(Tagger):
    def forward(self, x, padding):
        return super().forward(x, padding)[:, 0]


def test_padding_that_shows_only_for_an_empty_sequence():
    model, other = ReadsFirstPosition().eval(), batch(0, 5, 6)
    folded = bnfold.fold(model, batch(6, 6)).model
    with torch.no_grad():
        torch.testing.assert_close(folded(*other), model(*other), atol=1e-4, rtol=0)


class Asserts(Tagger):
    def forward(self, x, padding):
        assert x.isfinite().all()
        return super().forward(x, padding)


@pytest.mark.filterwarnings("ignore")
def test_the_torchscript_exporter_has_the_zeros_too(tmp_path):
    model, path = Asserts().eval(), tmp_path / "m.onnx"
    assert bnfold.export(model, batch(6, 6), path).exporter == "TorchScript"
    x, padding = batch(2, 5, 6)
    (found,) = run(str(path), {"x": x.numpy(), "padding": padding.numpy()})
    with torch.no_grad():
        np.testing.assert_allclose(found, model(x, padding), atol=1e-4)


class ReadsSecondPosition(Tagger):
    def forward(self, x, lengths):
        return super().forward(x, torch.arange(6) >= lengths[:, None])[:, 1]


def test_padding_that_shows_only_for_a_very_short_sequence():
    model, x, lengths = ReadsSecondPosition().eval(), torch.randn(2, 4, 6), torch.tensor([1, 6])
    folded = bnfold.fold(model, (x, torch.tensor([6, 6]))).model
    with torch.no_grad():
        torch.testing.assert_close(folded(x, lengths), model(x, lengths), atol=1e-4, rtol=0)

"""Padding that the example lacks: masks, token ids, lengths and offsets."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bnfold
from bnfold.exporter import dynamo, torchscript
from bnfold.exporter.torchscript.rewriting import Rewriting
from tests.exporter.test_attempts import Two, assert_right
from tests.modules import Custom

pytestmark = pytest.mark.filterwarnings("ignore")


def attention(*, is_additive=False):
    def forward(m, ids):
        y, mask = m.table(ids)[:, None], (ids != 0)[:, None, None]
        if is_additive:
            mask = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)
        return F.scaled_dot_product_attention(y, y, y, attn_mask=mask)

    return Custom(forward, table=nn.Embedding(1000, 8))


IDS = torch.arange(1, 13).reshape(2, 6)
WITH_AN_EMPTY_ROW = torch.tensor([[5, 9, 0, 0, 0, 0], [0] * 6])


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_query_whose_keys_are_all_masked_gives_zeros(path, is_additive):
    model = attention(is_additive=is_additive)
    assert bnfold.export(model, IDS, path, inputs=IDS).exporter == "torch.export"
    assert_right(path, model, WITH_AN_EMPTY_ROW)


def test_masked_attention_goes_to_float16(path):
    assert bnfold.export(attention(), IDS, path, dtype="float16").check


def test_the_check_tries_an_empty_sequence(path, monkeypatch):
    monkeypatch.setattr(dynamo, "PROGRAM_PASSES", ())
    bnfold.export(model := attention(), IDS, path)
    assert_right(path, model, WITH_AN_EMPTY_ROW)


def attending_by_a_layer():
    def forward(m, ids):
        y = m.table(ids).transpose(0, 1)
        return m.layer(y, y, y, key_padding_mask=ids == 0, need_weights=False)[0]

    return Custom(forward, table=nn.Embedding(1000, 8), layer=nn.MultiheadAttention(8, 2)).eval()


def by_torchscript(model):
    inner = model.function
    model.function = lambda m, ids: inner(m, ids) if ids.max() < 2000 else -inner(m, ids)
    return model


@pytest.mark.parametrize("make", [lambda: attention(is_additive=True), attending_by_a_layer])
def test_an_additive_mask_in_the_torchscript_exporter(path, make):
    model = by_torchscript(make())
    assert bnfold.export(model, IDS, path).exporter == "TorchScript"
    assert_right(path, model, WITH_AN_EMPTY_ROW)


def test_nan_for_an_empty_sequence_is_refused(path, monkeypatch):
    monkeypatch.setattr(torchscript.tracing, "zero_fully_masked_weights", lambda model: None)
    with pytest.raises(bnfold.NotEquivalentError, match=r"NaN .* on an empty sequence"):
        bnfold.export(by_torchscript(attention(is_additive=True)), IDS, path)


def recurrent(*, keeps_length=False):
    def forward(m, x, lengths):
        packed, _ = m.gru(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        total = x.size(1) if keeps_length else None
        y, lengths = pad_packed_sequence(packed, batch_first=True, total_length=total)
        return y, y.mean(1), lengths

    return Two(forward, gru=nn.GRU(4, 5, batch_first=True))


@pytest.mark.parametrize("keeps_length", [False, True])
def test_unpacked_sequences_are_as_long_as_the_longest(path, keeps_length):
    model, x = recurrent(keeps_length=keeps_length), torch.randn(2, 8, 4)
    bnfold.export(model, (x, torch.tensor([8, 5])), path)
    assert_right(path, model, x, torch.tensor([2, 3]))


def test_the_check_tries_shorter_sequences(path, monkeypatch):
    monkeypatch.setattr(Rewriting, "_trimmed", lambda _, y, lengths, *__: (y, lengths.int().long()))
    with pytest.raises(bnfold.NotEquivalentError, match="on shorter sequences"):
        bnfold.export(recurrent(), (torch.randn(2, 8, 4), torch.tensor([8, 5])), path)


def test_bags_with_offsets_are_exercised(path):
    model = Two(lambda m, ids, offsets: m.bags(ids, offsets), bags=nn.EmbeddingBag(20, 4))
    ids = torch.randint(20, (32,), generator=torch.Generator().manual_seed(0))
    bnfold.export(model, (ids, torch.tensor([0, 16])), path)
    assert_right(path, model, ids[:20], torch.tensor([0, 3, 11]))


causal_mask = nn.Transformer.generate_square_subsequent_mask


def decoding(forward):
    layer = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)
    return Two(forward, decoder=nn.TransformerDecoder(layer, 1)).eval()


def test_a_decoder_that_makes_its_causal_mask_takes_any_length(path):
    model = decoding(lambda m, x, y: m.decoder(x, y, tgt_mask=causal_mask(x.size(1))))
    example = torch.randn(2, 5, 8), torch.randn(2, 7, 8)
    assert not bnfold.export(model, example, path, dynamic="all").guards
    assert_right(path, model, torch.randn(3, 9, 8), torch.randn(3, 4, 8))


def test_a_mask_that_is_causal_in_the_example_need_not_stay_so(path):
    model = decoding(lambda m, x, mask: m.decoder(x, x.flip(1), tgt_mask=mask))
    x, mask = torch.randn(2, 5, 8), causal_mask(5)
    assert not bnfold.export(model, (x, mask), path).guards
    assert_right(path, model, x, mask.T.contiguous())
    torch.testing.assert_close(bnfold.fold(model, (x, mask)).model(x, mask.T), model(x, mask.T))

"""cuDNN wants a recurrent layer's weights in one block. On a CPU, only the call can be seen."""

import pytest
import torch
from torch import nn

from bnfold.torch_model.trace.copies import eval_copy
from tests.modules import Custom, fold, trained

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
    "gru": lambda: nn.GRU(4, 3),
    "relu": lambda: nn.RNN(4, 3, nonlinearity="relu"),
}


@pytest.fixture
def flattened(monkeypatch):
    """Each layer that was flattened, by the parameters that it had then."""
    layers = {}

    def record(layer):
        layers[frozenset(layer.parameters())] = layer

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", record)
    return layers


def test_a_copy_is_flattened(flattened):
    copy = eval_copy(nn.Sequential(nn.GRU(4, 3)))
    assert frozenset(copy.parameters()) in flattened


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_a_folded_graph_is_flattened_as_the_layer_would_be(flattened, make):
    model = Custom(
        lambda m, x: m.rnn(m.bn(x).permute(2, 0, 1))[0], rnn=make(), bn=nn.BatchNorm1d(4)
    )
    graph = fold(trained(model), torch.randn(2, 4, 6)).model
    layer = flattened[frozenset(graph.parameters())]
    for setting in "mode", "input_size", "hidden_size", "num_layers", "proj_size", "bidirectional":
        assert getattr(layer, setting) == getattr(model.rnn, setting)
    assert [(name, x.shape) for name, x in layer.named_parameters()] == [
        (name, x.shape) for name, x in model.rnn.named_parameters()
    ]

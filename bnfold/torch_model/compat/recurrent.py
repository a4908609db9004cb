"""Recurrent weights in one block of memory. cuDNN otherwise warns, and copies them on each call."""

from operator import attrgetter
from typing import Any

from torch import fx, nn

from bnfold.torch_model.trace.aliasing import op_name

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def flatten_recurrent_weights(module: nn.Module) -> None:
    """A copy of a layer has lost that order, and a traced graph has no layer to restore it."""
    for inner in module.modules():
        if isinstance(inner, nn.RNNBase):
            inner.flatten_parameters()
        elif isinstance(inner, fx.GraphModule):
            for node in (node for node in inner.graph.nodes if op_name(node) in RECURRENT):
                _flatten_call(inner, node)


def _flatten_call(graph: fx.GraphModule, node: fx.Node) -> None:
    """Lend the weights to a layer of the same form, which moves them in place."""
    given: Any = node.args
    # A packed input has one more argument ahead of the list.
    at = 2 if isinstance(given[2], list) else 3
    stored, has_biases, layers, _, _, is_bidirectional = given[at : at + 6]
    if any(weight.op != "get_attr" for weight in stored):
        return
    weights = [attrgetter(str(weight.target))(graph) for weight in stored]
    kind = op_name(node)
    hidden = len(weights[0]) // {"lstm": 4, "gru": 3}.get(kind, 1)
    layer = nn.RNNBase(
        kind.upper(),
        weights[0].shape[1],
        hidden,
        layers,
        has_biases,
        bidirectional=is_bidirectional,
        proj_size=weights[1].shape[1] % hidden,
        device="meta",
    )
    names = [name for name, _ in layer.named_parameters()]
    for name, source, weight in zip(names, stored, weights, strict=True):
        # The original module may share the old tensor, and must keep its own block.
        own = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        path, _, attribute = str(source.target).rpartition(".")
        setattr(graph.get_submodule(path), attribute, own)
        setattr(layer, name, own)
    layer.flatten_parameters()

"""Even out the ranges of weights between neighbouring layers, for one INT8 scale per tensor.

A positive scale k on a channel multiplies the row that writes it and divides the columns that read
it. With `k = sqrt(column's peak / row's peak)`, each relative to its layer's, the two become equal.
"""

from contextlib import suppress

import numpy as np

from bnfold.engine.ir.change import Array, Component, along, compact, same
from bnfold.engine.ir.graph import Blocked, Changes, Graph, Value
from bnfold.engine.ops.linear import Linear
from bnfold.engine.solver.barriers import Barriers
from bnfold.engine.solver.propagation import Propagation, TooFar
from bnfold.engine.solver.transaction import Transaction, absorbers
from bnfold.options import FoldOptions

_MAX_SWEEPS = 100
_MAX_VISITS = 32
# A change of less than this factor in every channel is not worth making.
_SETTLED = 1.05
# The tensor between the layers has one scale too, so a nearly dead channel must not move far. A
# peak counts as at least this share of its layer's, which needs no memory of earlier moves.
_FLOOR = 1 / 16


def equalize(graph: Graph, options: FoldOptions) -> bool:
    # A table or a normalization's gamma, whose input has no name, is no partner for a layer.
    linear = (n for n in graph.remaining(Linear) if n.inputs[0].name)
    layers = [n for n in linear if not (n.locked or n.is_recurrent or n.weight.quantization)]
    before = {layer: layer.state for layer in graph.remaining(Linear)}
    links = {layer: link for layer in layers if (link := _link(layer))}
    for _ in range(_MAX_SWEEPS):
        moved = False
        for layer, (values, readers) in links.items():
            gain = _balance(layer, readers)
            if np.maximum(gain, 1 / gain).max() > _SETTLED:
                changes = Changes(Component.SCALE)
                changes.update(dict.fromkeys(values, compact(along(layer.axis, gain))))
                with suppress(Blocked), Transaction() as transaction:
                    transaction.apply(changes)
                    moved = True
        if not moved:
            break
    changed = [layer for layer, state in before.items() if layer.state is not state]
    for layer in changed:
        layer.before_equalizing = before[layer]
    return bool(changed)


def _link(layer: Linear) -> tuple[list[Value], list[Linear]] | None:
    """The tensors that a scale on its output reaches as it is, and the layers that read them."""
    if layer.weight.out_channels < 2:
        return None
    trial = along(layer.axis, np.linspace(2, 3, layer.weight.out_channels))
    try:
        changes = Propagation(layer, Component.SCALE, Barriers(), _MAX_VISITS).run(
            layer.outputs[0], trial
        )
    except (Blocked, TooFar):
        return None
    others = absorbers(changes, layer)
    readers = [n for n in others if isinstance(n, Linear) and n.outputs[0] not in changes]
    is_plain = all(
        change.shape == trial.shape and same(change, trial) for change in changes.values()
    )
    return (list(changes), readers) if is_plain and readers and readers == others else None


def _balance(layer: Linear, readers: list[Linear]) -> Array:
    rows = layer.channel_peaks(layer.state)
    columns = [reader.channel_peaks(reader.state, of_input=True) for reader in readers]
    theirs, ours = np.max([peaks / peaks.max() for peaks in columns], axis=0), rows / rows.max()
    ratios = np.maximum(theirs, _FLOOR) / np.maximum(ours, _FLOOR)
    return np.sqrt(np.where((theirs > 0) & (ours > 0), ratios, 1.0))

"""Merge linear layers in sequence into one, where that takes less arithmetic."""

from collections.abc import Iterator

from bnfold.engine.ir.graph import Graph, Node, remove
from bnfold.engine.ops.kernels import as_layer, composed, kernel_of
from bnfold.engine.ops.linear import Linear
from bnfold.options import FoldOptions

# An inverted bottleneck pays only as a whole: three layers, and any padding between them.
_LONGEST_SEQUENCE = 5


def merge_sequences(graph: Graph, options: FoldOptions) -> bool:
    return graph.rewire(_merge_sequence_ending_at)


def _merge_sequence_ending_at(last: Node) -> Iterator[Node]:
    sequence = [last]
    kernel = kernel_of(last) if isinstance(last, Linear) else None
    while (
        kernel
        and len(sequence) < _LONGEST_SEQUENCE
        and (between := sequence[0].inputs[0]).is_private
    ):
        if not (first := between.producer) or not (earlier := kernel_of(first)):
            return
        sequence.insert(0, first)
        kernel = composed(earlier, kernel)
        # Pooling or padding at either end is cheap, and stays what it is.
        if kernel and isinstance(first, Linear) and kernel.merged_work < kernel.work:
            # The weight is kept, or a long sequence would work out each step again and again.
            if merged := as_layer(kernel, first.inputs[0], last.outputs[0], keeps_weight=True):
                for node in sequence:
                    remove(node)
                yield merged
            return

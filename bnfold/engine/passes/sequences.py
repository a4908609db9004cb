"""Merge linear layers in a row into one, where that takes less arithmetic."""

from collections.abc import Iterator

from bnfold.engine.ir.graph import Graph, Node, remove
from bnfold.engine.ops.kernels import as_layer, composed, kernel_of
from bnfold.engine.ops.linear import Linear

# An inverted bottleneck pays only as a whole: three layers, and any padding between them.
_LONGEST_ROW = 5


def merge_sequences(graph: Graph) -> bool:
    return graph.rewire(_merge_row_ending_at)


def _merge_row_ending_at(last: Node) -> Iterator[Node]:
    row, kernel = [last], kernel_of(last) if isinstance(last, Linear) else None
    while kernel and len(row) < _LONGEST_ROW and (between := row[0].inputs[0]).is_private:
        if not (first := between.producer) or not (earlier := kernel_of(first)):
            return
        row, kernel = [first, *row], composed(earlier, kernel)
        # Pooling or padding at either end is cheap, and stays what it is.
        if kernel and isinstance(first, Linear) and kernel.merged_work < kernel.work:
            # The weight is kept, or a long row would work out each step again and again.
            if merged := as_layer(kernel, first.inputs[0], last.outputs[0], keeps_weight=True):
                for node in row:
                    remove(node)
                yield merged
            return

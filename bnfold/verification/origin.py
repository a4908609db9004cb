"""Find the operation at which a module and its export part.

No names are needed: a result is right if any tensor of the graph has its values. One without such
a match may only have been fused into a later one, so it counts if nothing that follows has one.
"""

from collections import defaultdict

from bnfold.arrays import Array, Arrays, agree, is_float
from bnfold.errors import CannotRun
from bnfold.runtime.runner import Operation, Runner


def first_unmatched(module: Runner, graph: Runner, feed: Arrays) -> Operation | None:
    by_size: dict[int, list[Array]] = defaultdict(list)
    try:
        operations = module.operations(feed)
        for tensor in graph.all_tensors(feed).values():
            by_size[tensor.size].append(tensor.ravel())
    except (CannotRun, MemoryError):
        return None
    cleared: set[int] = set()
    for index in reversed(range(len(operations))):
        result = operations[index].result.ravel()
        # A mask or a constant can match by chance.
        is_telling = is_float(result.dtype) and (result != result[:1]).any()
        if index in cleared or any(agree(result, other) for other in by_size[result.size]):
            cleared.update(operations[index].operands if index in cleared or is_telling else ())
            cleared.add(index)
    return next((each for index, each in enumerate(operations) if index not in cleared), None)

"""The engine's passes in their order, run until nothing changes."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from bnfold.engine.edits import Edit, list_edits
from bnfold.engine.ir.graph import Graph, Node
from bnfold.engine.ir.reasons import Cause
from bnfold.engine.ops.affine import Affine
from bnfold.engine.passes.affine_folding import (
    change_forms,
    fold_adjacent,
    fold_anywhere,
    shorten_chains,
)
from bnfold.engine.passes.branches import merge_branches
from bnfold.engine.passes.equalizing import equalize
from bnfold.engine.passes.hard_swish import fuse_hard_swish
from bnfold.engine.passes.mixing import fold_square_layers
from bnfold.engine.passes.resolution import move_pointwise_layers
from bnfold.engine.passes.sequences import merge_sequences
from bnfold.engine.passes.shuffles import absorb_shuffles
from bnfold.engine.passes.strides import move_strides
from bnfold.engine.passes.weights import store_normalized_weights
from bnfold.options import FoldOptions


@dataclass(frozen=True)
class Pass:
    # It keeps the engine's invariant, and returns whether it made progress.
    run: Callable[[Graph, FoldOptions], bool]
    is_wanted: Callable[[FoldOptions], bool]
    # After progress, all passes start over, so a later one only gets what no earlier one can take.
    starts_over: bool = True
    # It adds or reconnects nodes, which not every writer can write.
    rewires: bool = False


def _always(options: FoldOptions) -> bool:
    return True


def _unless_adjacent_only(options: FoldOptions) -> bool:
    return not options.adjacent_only


def _if_merging(options: FoldOptions) -> bool:
    return options.merge and not options.adjacent_only


def _if_equalizing(options: FoldOptions) -> bool:
    return options.equalize


def _if_kept_as(options: FoldOptions) -> bool:
    return options.kept_as is not None


PASSES = (
    # First, before any constant of a hard-swish has moved away.
    Pass(fuse_hard_swish, _unless_adjacent_only, starts_over=False, rewires=True),
    Pass(store_normalized_weights, _unless_adjacent_only, starts_over=False),
    # It opens no way for another of its kind, so it need not start over.
    Pass(fold_adjacent, _always, starts_over=False),
    Pass(merge_branches, _if_merging, rewires=True),
    Pass(fold_anywhere, _unless_adjacent_only),
    Pass(shorten_chains, _unless_adjacent_only),
    # Late, since each of the layers may have a BN to absorb.
    Pass(merge_sequences, _if_merging, rewires=True),
    Pass(fold_square_layers, _if_merging, rewires=True),
    Pass(move_pointwise_layers, _if_merging, rewires=True),
    # Last of these, since they lay a layer out anew.
    Pass(absorb_shuffles, _if_merging, rewires=True),
    Pass(move_strides, _if_merging, rewires=True),
    Pass(equalize, _if_equalizing, starts_over=False),
    Pass(change_forms, _if_kept_as, starts_over=False),
)


def matches(name: str, pattern: str) -> bool:
    """A pattern names a layer, or a module with all the layers in it."""
    return name == pattern or any(fnmatchcase(name, pattern + tail) for tail in ("", "[./]*"))


def fold_graph(graph: Graph, options: FoldOptions) -> list[Edit]:
    """Fold until nothing more folds, so that folding the result again changes nothing."""
    for node in graph.remaining(Node):
        if any(matches(node.name, pattern) for pattern in options.keep):
            node.locked = Cause("kept")
    possible = (one for one in PASSES if graph.capabilities.can_rewire or not one.rewires)
    passes = [one for one in possible if one.is_wanted(options)]
    # Infinities stand for a division by a zero scale, and are caught where they land.
    with np.errstate(all="ignore"):
        while _run_until_progress(passes, graph, options):
            pass
    for affine in graph.remaining(Affine):
        affine.reason = affine.locked or affine.reason or Cause("not_adjacent")
    return list_edits(graph)


def _run_until_progress(passes: list[Pass], graph: Graph, options: FoldOptions) -> bool:
    for one in passes:
        has_progressed = one.run(graph, options)
        if has_progressed and one.starts_over:
            return True
    return False

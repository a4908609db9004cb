"""Choose the nodes that stay in float32, convert the others, and say what was done."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

from bnfold.errors import InputError
from bnfold.float16 import ranges
from bnfold.float16.accuracy import GOOD_ENOUGH, Opener, Trials
from bnfold.float16.converter import convert
from bnfold.float16.layout import Ends, Layout
from bnfold.float16.ranges import Reasons
from bnfold.onnx_model import protos
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.entries import Float16, WideNode
from bnfold.report.messages import Refuse, Stays
from bnfold.runtime.runner import Runner

log = logging.getLogger(__name__)

# A node with a larger constant does not stay in float32 just to save a cast.
_MAX_VALUES_FOR_A_CAST = 2**10


def to_float16(
    model: OnnxModel,
    wide_ends: Ends,
    runner: Runner,
    opener: Opener,
    feeds: ranges.Feeds,
    loud_feeds: ranges.Feeds,
) -> tuple[OnnxModel, Float16]:
    """`runner` runs `model`, and takes each of the feeds. Without any, only constants count.

    The model may never get the like of `loud_feeds`, so they only show what would overflow.
    """
    log.info("Converting to float16")
    layout = Layout(model, wide_ends)
    peaks = ranges.activation_peaks(layout, runner, feeds)
    _require_ends_in_range(layout, peaks)
    reasons = ranges.counting(layout) | ranges.out_of_range(layout, peaks)
    loud_peaks = ranges.activation_peaks(layout, runner, loud_feeds)
    reasons = ranges.overflowing_if_loud(layout, loud_peaks) | reasons
    if feeds:
        lossy = _lossy_nodes(layout, set(reasons), Trials(runner, opener, feeds))
        reasons = dict.fromkeys(lossy, Stays.LOSSY()) | reasons
    reasons = dict.fromkeys(_cast_savers(layout, set(reasons)), Stays.SAVES_A_CAST()) | reasons
    halves = {
        name: peak for name, peak in peaks.items() if layout.is_written_in_half(name, reasons)
    }
    largest = max(halves, key=halves.__getitem__, default=None)
    record = Float16(
        kept_in_float32=tuple(_wide_nodes(layout, reasons)),
        largest_activation=largest,
        share_of_range=halves[largest] / ranges.LARGEST if largest else None,
    )
    return convert(layout, reasons), record


def _require_ends_in_range(layout: Layout, peaks: dict[str, float]) -> None:
    kept = layout.wide_ends.inputs | layout.wide_ends.outputs
    for name in (*layout.inputs, *layout.outputs):
        if name not in kept and peaks.get(name, 0) > ranges.LARGEST:
            raise InputError(Refuse.END_OUT_OF_RANGE(name=name, peak=peaks[name]))


def _lossy_nodes(layout: Layout, wide: set[int], trials: Trials) -> set[int]:
    lossy, error = trials.lossy_nodes(layout, wide)
    rounded = [name for name in layout.inputs if layout.is_float(name)]
    rounded = [name for name in rounded if layout.is_written_in_half(name, wide)]
    if error > GOOD_ENOUGH and rounded:
        exact = Layout(layout.model, replace(layout.wide_ends, inputs=frozenset(layout.inputs)))
        if trials.lossy_nodes(exact, wide)[1] < error / 4:
            raise InputError(Refuse.INPUT_TOO_FINE(names=", ".join(rounded), error=error))
    return lossy


def _cast_savers(layout: Layout, wide: set[int]) -> set[int]:
    """Light nodes between others in float32, where leaving them so takes fewer casts."""
    added: set[int] = set()
    for start in range(len(layout.nodes)):
        before, chain = wide | added, set[int]()
        for position in _light_chain(layout, start, before):
            chain.add(position)
            touched = {n for p in chain for n in (*layout.nodes[p].input, *layout.nodes[p].output)}
            now, then = (
                sum(layout.needs_cast(name, nodes) for name in touched)
                for nodes in (before, before | chain)
            )
            if then < now:
                added |= chain
                break
    return added


def _light_chain(layout: Layout, position: int, wide: set[int]) -> Iterator[int]:
    """From a node that reads float32, for as long as each has a single reader."""
    if not any(layout.needs_cast(name, wide) for name in layout.nodes[position].input):
        return
    while position not in wide and layout.signatures[position]:
        node = layout.nodes[position]
        weights = (layout.stored[name] for name in node.input if name in layout.stored)
        is_layer = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
        if is_layer or any(math.prod(w.dims) > _MAX_VALUES_FOR_A_CAST for w in weights):
            return
        yield position
        readers = {reader for name in node.output for reader in layout.readers(name)}
        if len(readers) != 1:
            return
        (position,) = readers


def _wide_nodes(layout: Layout, reasons: Reasons) -> Iterator[WideNode]:
    for position, node in enumerate(layout.nodes):
        has_floats = any(map(layout.is_float, (*protos.reads(node), *node.output)))
        if not has_floats or node.op_type in ("Constant", "Shape", "Size"):
            continue
        reason = reasons.get(position) if layout.signatures[position] else Stays.NO_FORM()
        if reason:
            yield WideNode(node.name or node.output[0], node.op_type, str(reason))

"""Choose the nodes that stay in float32, convert the others, and say what was done."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from onnx import AttributeProto, NodeProto

from bnfold.errors import CannotRun, InputError
from bnfold.float16 import bodies, ranges
from bnfold.float16.accuracy import GOOD_ENOUGH, Opener, Trials
from bnfold.float16.converter import convert
from bnfold.float16.layout import Ends, Layout, Reasons
from bnfold.float16.statistics import Norm, needed_by_statistics
from bnfold.float16.sums import beyond_gpus
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames, ends
from bnfold.onnx_model.analysis.shapes import element_types
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names
from bnfold.report.entries import Float16, WideNode
from bnfold.report.messages import Message, Refuse, Stays, Warn
from bnfold.runtime.runner import Runner

log = logging.getLogger(__name__)

# A node with a larger constant does not stay in float32 just to save a cast.
_MAX_VALUES_FOR_A_CAST = 2**10
# On a zero or a faint input: relative to the usual outputs, and to what rounding alone does.
_MAX_QUIET_ERROR, _MAX_QUIET_MULTIPLE = 5e-2, 10


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known of the values in a model."""

    feeds: ranges.Feeds
    # A zero input and a faint one.
    quiet_feeds: ranges.Feeds = ()
    norms: Sequence[Norm] = ()
    # The BNs that were trained on other values than the feeds give them.
    unseen_norms: Sequence[Norm] = ()


@dataclass
class Conversion:
    opener: Opener
    # Whether the user wants the node of this name in float32.
    is_kept: Callable[[str], bool]
    fresh: FreshNames
    # What has been done so far, in the model and in its bodies.
    wide_nodes: list[WideNode] = field(default_factory=list)
    half_peaks: dict[str, float] = field(default_factory=dict)
    warnings: list[Message] = field(default_factory=list)
    # Some node with a float16 form reads a weight.
    has_plain_weight: bool = False

    def record(self) -> Float16:
        largest = max(self.half_peaks, key=self.half_peaks.__getitem__, default=None)
        return Float16(
            kept_in_float32=tuple(self.wide_nodes),
            largest_activation=largest,
            share_of_range=self.half_peaks[largest] / ranges.LARGEST if largest else None,
        )

    def convert(
        self, model: OnnxModel, runner: Runner, wide_ends: Ends, known: Evidence
    ) -> OnnxModel:
        """`runner` runs `model`, and takes each of the feeds."""
        feeds = [*known.feeds, *known.quiet_feeds]
        layout = Layout(self._with_bodies(model, runner, known), wide_ends)
        peaks = ranges.activation_peaks(layout, runner, feeds)
        _require_room_at_ends(layout, peaks, known.unseen_norms)
        kept = (position for position, node in enumerate(layout.nodes) if self.is_kept(node.name))
        reasons = (
            needed_by_statistics(layout, known.norms, known.unseen_norms)
            | beyond_gpus(layout)
            | ranges.counting(layout)
            | ranges.out_of_range(layout, peaks)
            | dict.fromkeys(kept, Stays.KEPT())
        )
        trials = Trials(runner, self.opener, known.feeds, known.quiet_feeds)
        reasons = dict.fromkeys(_lossy_nodes(layout, set(reasons), trials), Stays.LOSSY()) | reasons
        reasons = dict.fromkeys(_cast_savers(layout, set(reasons)), Stays.SAVES_A_CAST()) | reasons
        self.warnings += _quiet_warnings(layout, set(reasons), trials)
        self.half_peaks |= {n: x for n, x in peaks.items() if layout.is_written_in_half(n, reasons)}
        self.wide_nodes += _wide_nodes(layout, reasons)
        weights = (n for n, t in layout.stored.items() if layout.is_float(n) and len(t.dims) > 1)
        readers = (position for name in weights for position in layout.readers(name))
        self.has_plain_weight |= any(layout.signatures[position] for position in readers)
        return convert(layout, reasons, self.fresh)

    def _with_bodies(self, source: OnnxModel, runner: Runner, known: Evidence) -> OnnxModel:
        if not any(node.op_type in bodies.OPERATORS for node in source.proto.graph.node):
            return source
        model, types = source.copy(), element_types(source)
        for node in (node for node in model.proto.graph.node if node.op_type in bodies.OPERATORS):
            for item in (item for item in node.attribute if item.type == AttributeProto.GRAPH):
                body, name = bodies.as_model(source, item.g, types), node.name or node.output[0]
                reason = Stays.KEPT() if self.is_kept(node.name) else Stays.NO_FORM()
                if body and not self.is_kept(node.name):
                    reason = Stays.NOT_REACHED(body=item.name)
                    if half := self._of_body(node, item.name, body, runner, known):
                        bodies.put_back(model, item.g, half, self.fresh)
                        continue
                self.wide_nodes.append(WideNode(name, node.op_type, str(reason)))
        prune(model.proto, used_names(source.proto.graph))
        return model

    def _of_body(
        self, node: NodeProto, attribute: str, body: OnnxModel, outer: Runner, known: Evidence
    ) -> OnnxModel | None:
        """None if no feed reaches it, since nothing is known of its values then."""
        with suppress(CannotRun), self.opener(body) as runner:

            def feeds(of_outer: ranges.Feeds) -> ranges.Feeds:
                runs = (outer.all_tensors(read()) for read in of_outer)
                found = (bodies.feeds_of(node, attribute, body, runner.open(), x) for x in runs)
                return [partial(dict, feed) for each in found for feed in each]

            own = Evidence(feeds=feeds(known.feeds), quiet_feeds=feeds(known.quiet_feeds))
            if own.feeds:
                return self.convert(
                    body, runner, Ends(*map(frozenset, ends(body.proto.graph))), own
                )
        return None


def _require_room_at_ends(layout: Layout, peaks: dict[str, float], unseen: Sequence[Norm]) -> None:
    kept = layout.wide_ends.inputs | layout.wide_ends.outputs
    for name in (*layout.inputs, *layout.outputs):
        if name not in kept and peaks.get(name, 0) > ranges.LARGEST:
            raise InputError(Refuse.END_OUT_OF_RANGE(name=name, peak=peaks[name]))
    if unseen and any(
        layout.is_float(n) and layout.is_written_in_half(n, ()) for n in layout.inputs
    ):
        raise InputError(Refuse.UNSEEN_DATA(name=unseen[0].name))


def _lossy_nodes(layout: Layout, wide: set[int], trials: Trials) -> set[int]:
    lossy, error = trials.lossy_nodes(layout, wide)
    rounded = [name for name in layout.inputs if layout.is_float(name)]
    rounded = [name for name in rounded if layout.is_written_in_half(name, wide)]
    if error > GOOD_ENOUGH and rounded:
        exact = Layout(layout.model, replace(layout.wide_ends, inputs=frozenset(layout.inputs)))
        if trials.lossy_nodes(exact, wide)[1] < error / 4:
            raise InputError(Refuse.INPUT_TOO_FINE(names=", ".join(rounded), error=error))
    return lossy


def _quiet_warnings(layout: Layout, wide: set[int], trials: Trials) -> list[Message]:
    """A network may amplify any rounding on a flat image, as it does far from its training data."""
    if (error := trials.quiet_error(layout, wide)) <= _MAX_QUIET_ERROR:
        return []
    if error > _MAX_QUIET_MULTIPLE * trials.quiet_error_of_digits():
        raise InputError(Refuse.WRONG_IF_QUIET(error=min(error, 1)))
    return [Warn.SENSITIVE_IF_QUIET(error=error)]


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
        if not has_floats or node.op_type in ("Constant", "Shape", "Size", *bodies.OPERATORS):
            continue
        reason = reasons.get(position) if layout.signatures[position] else Stays.NO_FORM()
        if reason:
            yield WideNode(node.name or node.output[0], node.op_type, str(reason))

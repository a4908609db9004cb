"""The nodes that stay in float32 because float16 would lose too much there.

Ordinary rounding adds up slowly over all nodes, and no few of them are to blame. A node that takes
a large offset out of a small signal multiplies the error at once. Such nodes are tried in float32,
together with whatever feeds them, and stay so if that at least halves the error of the outputs.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from bnfold.arrays import Array, Arrays, is_float
from bnfold.float16.converter import convert
from bnfold.float16.layout import Layout
from bnfold.float16.ranges import Feeds, peak_of
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.progress import counted
from bnfold.runtime.rounding import with_real_rounding
from bnfold.runtime.runner import Runner

Opener = Callable[[OnnxModel], AbstractContextManager[Runner]]

# An error of the outputs, relative to their span, that is not worth any node in float32.
GOOD_ENOUGH = 1e-2
_ROUNDING = 2**-12
# A node is suspect if it multiplies the error by this much.
_JUMP = 8
_MAX_ROUNDS = 6
_NOT_FINITE = 1e30


class _Trial(NamedTuple):
    read: Callable[[], Arrays]
    # For some outputs, the least size that an error counts against.
    least_sizes: dict[str, float]


class Trials:
    """Runs of the model with some nodes in float32, and the others rounded as in float16."""

    def __init__(self, reference: Runner, opener: Opener, feeds: Feeds, quiet: Feeds) -> None:
        """An error on a `quiet` feed counts against the largest outputs of the others."""
        self._reference, self._opener = reference, opener
        # A probability hides an error, or overstates it.
        self._logits = [logits.name for logits in reference.logits.values()]
        self._judged = [*self._logits, *set(reference.outputs or ()) - reference.logits.keys()]
        least = dict.fromkeys(self._logits, 1.0)
        usual, run = dict(least), reference.open(self._logits)
        for results in (run(read()) for read in feeds) if quiet else ():
            floats = (name for name, y in results.items() if is_float(y.dtype))
            usual |= {name: max(usual.get(name, 0), peak_of(results[name])) for name in floats}
        self._quiet = [_Trial(read, usual) for read in quiet]
        self._trials = [_Trial(read, least) for read in feeds] + self._quiet

    def lossy_nodes(self, layout: Layout, wide: set[int]) -> tuple[set[int], float]:
        """Those to add to `wide`, and the error that is left then."""
        error, trial = self._worst(layout, wide, self._trials)
        states, feed = [(set[int](), error)], trial.read()
        wanted = self._reference.all_tensors(feed) if error > GOOD_ENOUGH else {}
        added: set[int] = set()
        for _ in range(_MAX_ROUNDS if wanted else 0):
            with self._opener(with_real_rounding(convert(layout, wide | added))) as runner:
                found = runner.all_tensors(feed)
            states.append((added, self._error(wanted, found, trial)))
            more = _suspects(layout, wide | added, wanted, found)
            if not more or states[-1][1] <= GOOD_ENOUGH / 2:
                break
            added = added | more
        best = min(error for _, error in states)
        enough = max(GOOD_ENOUGH / 2, 2 * best)
        return next(state for state in states if state[1] <= enough)

    def quiet_error(self, layout: Layout, wide: set[int]) -> float:
        return self._worst(layout, wide, self._quiet)[0] if self._quiet else 0.0

    def quiet_error_of_digits(self) -> float:
        """What would be left of it if float16 had the range of float32."""
        rounded = self._reference.rounded()
        return max(self._errors(rounded, self._quiet)) if rounded else 0.0

    def _worst(self, layout: Layout, wide: set[int], trials: list[_Trial]) -> tuple[float, _Trial]:
        with self._opener(with_real_rounding(convert(layout, wide))) as runner:
            errors = self._errors(runner, trials)
        return max(errors), trials[int(np.argmax(errors))]

    def _errors(self, runner: Runner, trials: list[_Trial]) -> list[float]:
        ours, theirs = (each.open(self._logits) for each in (self._reference, runner))
        feeds = ((trial.read(), trial) for trial in counted(trials, "inputs"))
        return [self._error(ours(feed), theirs(feed), trial) for feed, trial in feeds]

    def _error(self, wanted: Arrays, found: Arrays, trial: _Trial) -> float:
        errors = [0.0]
        for name in self._judged:
            if _are_comparable(wanted.get(name), found.get(name)):
                values, distances = _values_and_distances(wanted[name], found[name])
                size = max(
                    np.ptp(values) / 2, 0.1 * peak_of(values), trial.least_sizes.get(name, 0)
                )
                # A few values may jump after a steep activation, but none may be NaN.
                error = np.quantile(distances, 0.99 if distances.max() < _NOT_FINITE else 1)
                errors.append(float(error / size) if size else 0.0)
        return max(errors)


def _suspects(layout: Layout, wide: set[int], wanted: Arrays, found: Arrays) -> set[int]:
    errors = {
        name: _relative_error(values, found[name])
        for name, values in wanted.items()
        if _are_comparable(values, found.get(name))
    }
    jumps: dict[int, tuple[float, set[int]]] = {}
    for position, node in enumerate(layout.nodes):
        before = max(errors.get(name, 0) for name in (*node.input, ""))
        jump = max(errors.get(name, 0) for name in node.output) / max(before, _ROUNDING)
        if jump >= _JUMP and (feeding := _with_its_sources(layout, position, wide)):
            jumps[position] = jump, feeding
    largest = max((jump for jump, _ in jumps.values()), default=0)
    return {n for jump, feeding in jumps.values() if jump >= largest / 4 for n in feeding}


def _with_its_sources(layout: Layout, position: int, wide: set[int]) -> set[int]:
    """The node, and the nearest ones before it that still round."""
    seen, pending = {position}, [position]
    while pending:
        for name in filter(layout.is_float, layout.nodes[pending.pop()].input):
            source = layout.producers.get(name)
            if source is not None and source not in seen and name not in layout.stored:
                seen.add(source)
                pending += [source] if source in wide else []
    return seen - wide


def _are_comparable(wanted: Array | None, found: Array | None) -> bool:
    if wanted is None or found is None:
        return False
    return is_float(wanted.dtype) and wanted.size > 0 and wanted.shape == found.shape


def _values_and_distances(wanted: Array, found: Array) -> tuple[Array, Array]:
    is_finite = np.isfinite(wanted)
    values = np.where(is_finite, wanted, 0).astype(np.float64)
    with np.errstate(all="ignore"):
        distances = np.where(is_finite, np.abs(found - values), 0)
    return values, np.nan_to_num(distances, nan=_NOT_FINITE, posinf=_NOT_FINITE)


def _relative_error(wanted: Array, found: Array) -> float:
    values, distances = _values_and_distances(wanted, found)
    size = np.linalg.norm(values)
    return float(np.linalg.norm(distances) / size) if size else 0.0

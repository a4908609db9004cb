"""The stage that runs a checked file in the other runtimes that the user has named."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from onnx import NodeProto, helper

from bnfold.arrays import Arrays, agree, is_float
from bnfold.errors import CannotRun
from bnfold.onnx_model import protos
from bnfold.onnx_model.passes.pruning import prune
from bnfold.report.entries import RuntimeResult
from bnfold.report.messages import Differs
from bnfold.report.records import Check
from bnfold.runtime.adapted import Adapted
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.runner import Runner
from bnfold.targets.runner import target_runner
from bnfold.verification.comparing import differing_input
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import judge

log = logging.getLogger(__name__)


def with_runtimes(check: Check, whole: Comparison, runtimes: Sequence[str]) -> Check:
    """`check` is the verdict on `whole`, whose candidate is the file in onnxruntime."""
    for runtime in dict.fromkeys(runtimes):
        if not check:
            break
        with _moved(whole.candidate, runtime) as there:
            own = judge(comparison := replace(whole, candidate=there))
            feed = differing_input(comparison) if own.first_divergence else None
        errors = [tensor.max_rel_error for tensor in own.tensors if tensor.role == "output"]
        result = RuntimeResult(runtime, own.verdict, max(errors, default=None) if own else None)
        check = replace(check, runtimes=(*check.runtimes, result))
        if not own:
            reason = _reason(own, whole, runtime, feed)
            check = replace(
                check, verdict=own.verdict, reason=reason, first_divergence=own.first_divergence
            )
    return check


def _reason(check: Check, whole: Comparison, runtime: str, feed: Arrays | None) -> str:
    reason = Differs.IN_RUNTIME(runtime=runtime, reason=check.reason)
    if feed and (
        node := _first_wrong_node(
            _file_of(whole.candidate), runtime, whole.candidate.graph_feed(feed)
        )
    ):
        reason = Differs.FIRST_TENSOR(reason=reason, name=node.output[0], op=node.op_type)
    if check.verdict == "different" and isinstance(whole.reference, OnnxRunner):
        with _moved(whole.reference, runtime) as original:
            is_right = judge(replace(whole, candidate=original, purpose="wiring"))
        if is_right:
            return str(Differs.NOT_IN_ORIGINAL(reason=reason))
        return str(Differs.ALSO_IN_ORIGINAL(reason=reason))
    return str(reason)


@contextmanager
def _moved(runner: Runner, runtime: str) -> Iterator[Runner]:
    with target_runner(_file_of(runner), runtime) as there:
        yield runner.around(there) if isinstance(runner, Adapted) else there


def _file_of(runner: Runner) -> OnnxRunner:
    file = runner.inner if isinstance(runner, Adapted) else runner
    assert isinstance(file, OnnxRunner)
    return file


def _first_wrong_node(file: OnnxRunner, runtime: str, feed: Arrays) -> NodeProto | None:
    """By bisection, with the graph cut off after one node: further outputs would undo fusions."""
    log.info("Looking for the first tensor that differs in %s", runtime)
    with suppress(CannotRun):
        wanted = file.all_tensors(feed)
        nodes = [n for n in file.model.proto.graph.node if n.input and n.output[0] in wanted]
        nodes = [n for n in nodes if is_float(wanted[n.output[0]].dtype)]

        def is_wrong(node: NodeProto) -> bool:
            name, cut = node.output[0], file.model.copy()
            kind = helper.np_dtype_to_tensor_dtype(wanted[name].dtype)
            del cut.proto.graph.output[:]
            cut.proto.graph.output.append(helper.make_tensor_value_info(name, kind, None))
            prune(cut.proto, protos.defined_names(cut.proto.graph))
            with (
                closing(OnnxRunner(cut, file.provider)) as twin,
                target_runner(twin, runtime) as there,
            ):
                return not agree(wanted[name], there.open()(feed)[name])

        return next(iter(nodes[bisect_left(nodes, True, key=is_wrong) :]), None)
    return None

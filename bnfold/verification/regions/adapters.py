"""The graphs of two runners, where both have one of the same format."""

from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.raw_input_runner import RawInputRunner
from bnfold.runtime.runner import Runner
from bnfold.verification.numerics.tolerances import UserTolerance
from bnfold.verification.regions.check import RegionCheck
from bnfold.verification.regions.graph import GraphAdapter
from bnfold.verification.regions.onnx_graph import OnnxGraph


def region_check_for(
    reference: Runner, candidate: Runner, user: UserTolerance
) -> RegionCheck | None:
    if not _have_graphs_alike(reference, candidate):
        return None
    # On two providers, what is identical in the graphs may still differ.
    runs_all = reference.provider != candidate.provider
    return RegionCheck(_graph_of(reference), _graph_of(candidate), user, runs_all=runs_all)


def _have_graphs_alike(reference: Runner, candidate: Runner) -> bool:
    runners = reference, candidate
    are_onnx = all(isinstance(runner, OnnxRunner | RawInputRunner) for runner in runners)
    return are_onnx or all(getattr(runner, "trace", None) for runner in runners)


def _graph_of(runner: Runner) -> GraphAdapter:
    if isinstance(runner, RawInputRunner):
        return OnnxGraph.of(runner.inner)
    if isinstance(runner, OnnxRunner):
        return OnnxGraph.of(runner)
    from bnfold.runtime.torch_runner import TorchRunner
    from bnfold.verification.regions.torch_graph import TorchGraph

    assert isinstance(runner, TorchRunner)
    assert runner.trace
    return TorchGraph(runner.trace, [spec.name for spec in runner.inputs], runner.device)

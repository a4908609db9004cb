"""The graphs of two runners, where both have one of the same format."""

from bnfold.runtime.adapted import RawInputRunner
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.runtime.providers import CUDA, TENSORRT
from bnfold.runtime.runner import Runner
from bnfold.verification.numerics.limits import Tolerance
from bnfold.verification.regions.check import RegionCheck
from bnfold.verification.regions.graph import GraphAdapter
from bnfold.verification.regions.onnx_graph import OnnxGraph


def region_check_for(
    reference: Runner, candidate: Runner, tolerance: Tolerance
) -> RegionCheck | None:
    if not _have_graphs_alike(reference, candidate):
        return None
    # On two providers, what is identical in the graphs may still differ.
    runs_all = reference.provider != candidate.provider
    ours, theirs = (_graph_of(r, avoids_tensorrt=not runs_all) for r in (reference, candidate))
    return RegionCheck(ours, theirs, tolerance, runs_all=runs_all)


def _have_graphs_alike(reference: Runner, candidate: Runner) -> bool:
    runners = reference, candidate
    files = (runner.inner if isinstance(runner, RawInputRunner) else runner for runner in runners)
    are_onnx = type(reference) is type(candidate) and all(isinstance(f, OnnxRunner) for f in files)
    return are_onnx or all(getattr(runner, "trace", None) for runner in runners)


def _graph_of(runner: Runner, *, avoids_tensorrt: bool) -> GraphAdapter:
    """TensorRT would build two engines for each region, where only the fold is in question."""
    runner = runner.inner if isinstance(runner, RawInputRunner) else runner
    if isinstance(runner, OnnxRunner):
        is_moved = avoids_tensorrt and runner.provider == TENSORRT
        return OnnxGraph.of(runner.on(CUDA) if is_moved else runner)
    from bnfold.runtime.torch_runner import TorchRunner
    from bnfold.verification.regions.torch_graph import TorchGraph

    assert isinstance(runner, TorchRunner)
    assert runner.trace
    return TorchGraph(runner.trace, [spec.name for spec in runner.inputs], runner.device)

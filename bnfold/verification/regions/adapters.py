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
    runners = [r.inner if isinstance(r, RawInputRunner) else r for r in (reference, candidate)]
    are_onnx = type(reference) is type(candidate) and all(
        isinstance(r, OnnxRunner) for r in runners
    )
    if not (are_onnx or all(getattr(runner, "trace", None) for runner in runners)):
        return None
    # On two providers, what is identical in the graphs may still differ.
    runs_all = reference.provider != candidate.provider
    ours, theirs = (_graph_of(runner, avoids_tensorrt=not runs_all) for runner in runners)
    return RegionCheck(ours, theirs, tolerance, runs_all=runs_all)


def _graph_of(runner: Runner, *, avoids_tensorrt: bool) -> GraphAdapter:
    """TensorRT would build two engines for each region, where only the fold is in question."""
    if isinstance(runner, OnnxRunner):
        is_moved = avoids_tensorrt and runner.provider == TENSORRT
        return OnnxGraph.of(runner.on(CUDA) if is_moved else runner)
    from bnfold.runtime.torch_runner import TorchRunner
    from bnfold.verification.regions.torch_graph import TorchGraph

    assert isinstance(runner, TorchRunner)
    assert runner.trace
    return TorchGraph(runner.trace, [spec.name for spec in runner.inputs], runner.device)

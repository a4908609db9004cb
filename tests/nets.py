"""Small ONNX models with BN statistics far from the defaults, and a judge of their folds."""

from collections import Counter
from importlib.metadata import version

import numpy as np
import onnx
import pytest
from onnx import helper

import bnfold
from bnfold.onnx_model import protos
from models.graphs import Net, run


def build(make, **settings):
    net = Net(**settings)
    outputs = make(net)
    return net.model(*([outputs] if isinstance(outputs, str) else outputs))


def block(seed=0):
    """Conv, BN, ReLU, twice."""
    net = Net(seed)
    y = net.Relu(net.bn(net.conv(net.image(), name="conv1"), name="bn1"))
    return net.model(net.bn(net.conv(y, name="conv2"), name="bn2"))


def ops(model):
    return Counter(node.op_type for node in protos.nodes(model))


def noise(model, size):
    rng, stored = np.random.default_rng(size), {t.name for t in model.graph.initializer}
    return {
        value.name: rng.normal(
            size=[d.dim_value or size for d in value.type.tensor_type.shape.dim]
        ).astype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        for value in model.graph.input
        if value.name not in stored
    }


def assert_same(original, folded, tolerance=2e-5, sizes=(1, 3)):
    """Judged without bnfold's own check, so that neither can cover for the other."""
    for size in sizes:
        feed = noise(original, size)
        for want, got in zip(run(original, feed), run(folded, feed), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            limit = tolerance * max(float(np.abs(want).max()), 1)
            np.testing.assert_allclose(got, want, rtol=0, atol=limit)


def fold(model, tolerance=2e-5, sizes=(1, 3), verify=True, **options):
    """Fold, and assert all that every fold promises."""
    before = model.SerializeToString()
    result = bnfold.fold(model, verify=verify, **options)
    folded = result.model
    assert model.SerializeToString() == before
    onnx.checker.check_model(folded, full_check=True)
    assert folded.graph.output == model.graph.output
    assert folded.opset_import == model.opset_import
    # Inlining adds nodes, and so does a layer that is split over a Concat to go before a Resize.
    may_grow = model.functions or (ops(model)["Resize"] and options.get("merge", True))
    # A stride that passes a residual sum leaves a MaxPool.
    pools = ops(folded)["MaxPool"] - ops(model)["MaxPool"]
    assert may_grow or ops(folded).total() - pools <= ops(model).total()
    assert_same(model, folded, tolerance, sizes)
    assert all(layer.reason for layer in result.report.layers if layer.status == "kept")
    assert bnfold.fold(folded, verify=False, **options).model == folded
    assert bnfold.fold(model, verify=False, **options).model == folded
    return result


def reasons(result):
    return [layer.reason for layer in result.report.layers if layer.status == "kept"]


needs_opencv_5 = pytest.mark.skipif(
    version("opencv-python-headless") < "5",
    reason="OpenCV 4 loads few guards, and no Conv without a kernel_shape",
)

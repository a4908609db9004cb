"""A file is lowered to the opsets that NPUs take, or refused by name."""

import numpy as np
import onnx
import pytest

import bnfold
from tests.nets import assert_same, build

LOWERED = {
    "plain": lambda n, x: n.Reshape(n.Identity(x), n.Shape(x)),
    "some sizes": lambda n, x: n.Reshape(x, n.Concat([-1], n.Shape(x, start=2, end=-1), axis=0)),
    "resize by scales": lambda n, x: n.Resize(x, "", np.float32([1, 1, 2, 2])),
    "resize to sizes": lambda n, x: n.Resize(x, "", "", n.Mul(n.Shape(x), [1, 1, 2, 3])),
    "softmax of channels": lambda n, x: n.Softmax(x, axis=1),
    "softmax of rows": lambda n, x: n.LogSoftmax(x),
    "axes": lambda n, x: n.Squeeze(n.ReduceMean(n.ReduceSum(n.Unsqueeze(x, [0]), [3]), [4]), [0]),
    "activations": lambda n, x: n.HardSwish(n.Gelu(n.Mish(x))),
}


@pytest.mark.parametrize("opset", [11, 12, 13, 16])
@pytest.mark.parametrize("make", LOWERED.values(), ids=LOWERED)
def test_a_lowered_file_is_valid_and_the_same(make, opset):
    model = build(lambda n: make(n, n.conv(n.image())), opset=20)
    result = bnfold.fold(model, opset=opset, verify=False).model
    assert result.opset_import[0].version == opset
    onnx.checker.check_model(result, full_check=True)
    assert_same(model, result)


def by_channel(n, x):
    scales, zeros = np.float32([1, 2, 3, 4]), np.zeros(4, "u1")
    return n.DequantizeLinear(n.QuantizeLinear(x, scales, zeros), scales, zeros)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (by_channel, "QuantizeLinear has no scale for each channel"),
        (lambda n, x: n.RoiAlign(x, np.float32([[0, 0, 4, 4]]), [0]), "RoiAlign has no half_pixel"),
        (lambda n, x: n.Trilu(x), "it has no Trilu"),
    ],
)
def test_what_the_older_opset_cannot_say_is_refused(make, cause):
    with pytest.raises(bnfold.BnfoldError, match=cause):
        bnfold.fold(build(lambda n: make(n, n.image()), opset=17), opset=12, verify=False)

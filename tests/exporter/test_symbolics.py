"""A Function's `symbolic` is not dropped for a `forward` that only stands in for it."""

import random

import onnx
import pytest
import torch

import bnfold
from tests.modules import image, trained
from tests.nets import ops
from tests.torch_model.examples import of

pytestmark = pytest.mark.filterwarnings("ignore")


class Suppress(torch.autograd.Function):
    """As in YOLO's end-to-end exports."""

    @staticmethod
    def forward(ctx, boxes, scores, most):
        count = random.randint(1, 9)
        batches = torch.randint(0, scores.shape[0], (count,)).sort()[0]
        return torch.stack([batches, torch.zeros_like(batches), torch.arange(count)], 1)

    @staticmethod
    def symbolic(g, boxes, scores, most):
        return g.op("NonMaxSuppression", boxes, scores, most)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x.sigmoid()

    @staticmethod
    def symbolic(g, x):
        return g.op("Mul", x, g.op("Sigmoid", x))


class Plugin(Swish):
    @staticmethod
    def symbolic(g, x):
        return g.op("vendor::Swish", x)


def detects(m, x):
    cells = m.bn(m.conv(x)).flatten(2).transpose(1, 2)
    rows = Suppress.apply(cells, cells[..., 0].unsqueeze(1), torch.tensor([5]))
    return cells[rows[:, 0], rows[:, 2]]


def test_a_stand_in_is_refused_by_name_and_written_without_the_check(path):
    with pytest.raises(bnfold.BnfoldError, match=r"symbolic of Suppress.*verify=False"):
        bnfold.export(model := trained(of(detects)), image(), path)
    assert not path.exists()
    bnfold.export(model, image(), path, verify=False)
    found = ops(onnx.load(path))
    assert (found["NonMaxSuppression"], found["BatchNormalization"]) == (1, 0)


@pytest.mark.parametrize("function", [Swish, Plugin])
def test_any_other_function_is_exported_as_its_forward(path, function):
    report = bnfold.export(trained(of(lambda m, x: function.apply(m.conv(x)))), image(), path)
    assert (report.exporter, report.check.verdict) == ("torch.export", "equivalent")
    assert "forward" not in vars(Plugin)

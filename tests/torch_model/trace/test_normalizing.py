"""Code that says a simple thing in a roundabout way."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bnfold
from tests.modules import Custom, bn, conv, fold, image, kept, trained


def test_bns_fold_where_autocast_is_off_and_it_stays_off():
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.bn(self.conv(x.float()))

    model = trained(Custom(forward, conv=conv(), bn=bn()))
    result = fold(model)
    assert not kept(result)
    with torch.autocast("cpu"):
        torch.testing.assert_close(result.model(image()), model(image()), atol=1e-4, rtol=1e-4)


def bordered(norm, x, sides=4):
    y = F.pad(norm(x), [1] * 4)
    scale = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    fill = (norm.bias - norm.running_mean * scale).view(1, -1, 1, 1)
    y[:, :, :1, :] = fill
    y[:, :, -1:, :] = fill
    y[:, :, :, :1] = fill
    if sides == 4:
        y[:, :, :, -1:] = fill
    return y


def diverse_branches(sides):
    def forward(self, x):
        return self.plain(x) + self.wide(bordered(self.norm, self.point(x), sides))

    wide = nn.Sequential(conv(padding=0), bn())
    plain = nn.Sequential(conv(), bn())
    return trained(Custom(forward, plain=plain, point=conv(kernel=1), norm=bn(), wide=wide))


def test_dbb_with_its_filled_border_is_one_layer(tmp_path):
    model = diverse_branches(sides=4)
    assert fold(model).report.after.convolutions == 1
    assert bnfold.export(model, image(), tmp_path / "m.onnx").after.nodes == 1


def test_a_border_that_is_filled_in_part_stays_right():
    assert fold(diverse_branches(sides=3)).report.after.convolutions > 1


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_modules_pointwise_layer_goes_ahead_of_an_upsampling(mode):
    def forward(self, x):
        return self.mix(F.interpolate(self.wide(x).tanh(), scale_factor=2, mode=mode))

    model = Custom(forward, wide=conv(4, 64), mix=nn.Sequential(conv(64, 8, 1), bn(8)))
    result = fold(trained(model))
    assert not kept(result)

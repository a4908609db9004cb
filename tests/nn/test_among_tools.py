"""Other people's tools take bnfold's layers for torch's."""

import copy

import pytest
import timm.utils
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bnfold.nn import convert
from tests.nn.reference import off_centre, scramble

X = off_centre(6, 2, 4, 4)


def setting(**attributes):
    def tool(model):
        for layer in model.modules():
            for name, value in attributes.items() if isinstance(layer, nn.BatchNorm2d) else ():
                setattr(layer, name, copy.deepcopy(value))

    return tool


TOOLS = {
    "update_bn": lambda model: torch.optim.swa_utils.update_bn([X, 2 * X, X + 1], model),
    "timm's freeze": timm.utils.freeze,
    "convert_sync_batchnorm": nn.SyncBatchNorm.convert_sync_batchnorm,
    "reset": lambda model: model[1].reset_parameters(),
    "eval mode": setting(training=False),
    "no momentum": setting(momentum=0),
    "another momentum": setting(momentum=0.7),
    "plain average": setting(momentum=None),
    "no tracking": setting(track_running_stats=False),
    "no statistics": setting(track_running_stats=False, running_mean=None, running_var=None),
    "new tensors": setting(weight=nn.Parameter(-torch.ones(4)), running_var=torch.ones(4)),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_a_tool_does_the_same_to_both(tool):
    theirs = scramble(nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)))
    results = []
    for model in convert(copy.deepcopy(theirs)), theirs:
        tool(model)
        results.append([model(X), model(3 * X), model.eval()(X)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_torchs_own_fusion_reads_it():
    model = convert(scramble(nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)))).eval()
    torch.testing.assert_close(fuse_conv_bn_eval(*model)(X), model(X), rtol=1e-4, atol=1e-4)


def test_plain_torch_loads_its_checkpoint():
    theirs = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)).eval()
    ours = scramble(convert(copy.deepcopy(theirs)))
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(theirs(X), ours.eval()(X), rtol=1e-4, atol=1e-4)


def test_timm_averages_its_statistics_over_the_ranks(monkeypatch):
    reduced = []
    monkeypatch.setattr("torch.distributed.all_reduce", lambda x, op: reduced.append(x))
    timm.utils.distribute_bn(convert(nn.BatchNorm2d(4)), world_size=2, reduce=True)
    assert len(reduced) == 2

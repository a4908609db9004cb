import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from bnfold.errors import InputError
from bnfold.nn import BatchNorm1d, BatchNorm2d, BatchNorm3d, convert, revert
from tests.nn.reference import assert_near, off_centre, scramble


def network(**options):
    return scramble(
        nn.Sequential(
            nn.Conv2d(2, 4, 3),
            nn.BatchNorm2d(4, **options),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16, 6),
            nn.BatchNorm1d(6, **options),
        )
    )


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.3, "eps": 1e-2}, {"momentum": None}, {"affine": False}]
)
def test_training_continues_step_for_step_with_the_same_optimizer(options):
    original = network(**options)
    changed = copy.deepcopy(original)
    runs = [(model, torch.optim.Adam(model.parameters(), 0.01)) for model in (original, changed)]
    for step in range(12):
        if step == 3:
            assert convert(changed) is changed
            assert (type(changed[1]), type(changed[5])) == (BatchNorm2d, BatchNorm1d)
        if step == 9:
            assert revert(changed) is changed
            assert repr(changed) == repr(original)
        x = off_centre(5, 2, 4, 4)
        for model, optimizer in runs:
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            optimizer.step()
        assert all(map(torch.equal, changed.parameters(), original.parameters()))
        for index in (1, 5):
            assert_near(changed[index].running_mean, original[index].running_mean, 1e-6)
            assert_near(changed[index].running_var, original[index].running_var, 1e-6)
    assert list(changed.state_dict()) == list(original.state_dict())


def test_a_root_layer_is_converted():
    layer, x = scramble(nn.BatchNorm3d(4)).eval(), off_centre(2, 4, 2, 2, 2)
    expected = layer(x)
    assert type(convert(layer)) is BatchNorm3d
    assert torch.equal(layer(x), expected)


def test_sharing_freezing_modes_and_hooks_survive():
    layer, seen = nn.BatchNorm1d(4), []
    model = nn.Sequential(layer, nn.Tanh(), layer)
    layer.eval().weight.requires_grad_(False)
    handle = layer.register_forward_hook(lambda module, *_: seen.append(module.weight))
    convert(model)(off_centre(3, 4))
    handle.remove()
    model(off_centre(3, 4))
    assert model[0] is model[2]
    assert [weight is layer.gamma for weight in seen] == [True, True]
    assert (model.training, layer.training) == (True, False)
    assert (layer.gamma.requires_grad, layer.beta.requires_grad) == (False, True)


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class AlwaysFrozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class Preset(nn.BatchNorm2d):
    """Only chooses an argument."""

    def __init__(self, channels):
        super().__init__(channels, eps=1e-3)


def patched():
    layer = nn.BatchNorm2d(4)
    layer.forward = torch.relu
    return layer


@pytest.mark.parametrize(
    "build",
    [
        lambda: Activated(4),
        lambda: AlwaysFrozen(4),
        patched,
        lambda: nn.BatchNorm2d(4, track_running_stats=False),
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        lambda: prune.l1_unstructured(nn.BatchNorm2d(4), "weight", 0.5),
        lambda: parametrize.register_parametrization(nn.BatchNorm2d(4), "weight", nn.Softplus()),
        nn.LazyBatchNorm2d,
    ],
)
def test_a_layer_that_behaves_differently_is_left_alone(build):
    layer = build()
    cls, keys = type(layer), list(layer.state_dict())
    convert(nn.Sequential(layer))
    assert (type(layer), list(layer.state_dict())) == (cls, keys)


def test_a_subclass_that_only_chooses_arguments_is_converted():
    layer = convert(Preset(4))
    assert (type(layer), layer.eps) == (BatchNorm2d, 1e-3)


def test_revert_leaves_a_subclass_of_ours_alone():
    class Doubled(BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(revert(Doubled(4))) is Doubled


def test_revert_gives_a_checkpoint_for_plain_torch():
    ours, x = scramble(BatchNorm2d(4, decay=0.99)).eval(), off_centre(2, 4, 3, 3)
    expected, theirs = ours(x), nn.BatchNorm2d(4).eval()
    theirs.load_state_dict(revert(ours).state_dict())
    assert torch.equal(theirs(x), expected)
    assert ours.momentum == 0.01


def test_sync_batch_norm_stays_synchronized_both_ways():
    model, x = nn.SyncBatchNorm.convert_sync_batchnorm(network()), off_centre(5, 2, 4, 4)
    expected = model(x)
    assert convert(model)[1].sync
    assert torch.equal(model(x), expected)
    assert type(revert(model)[1]) is nn.SyncBatchNorm
    assert torch.equal(model(x), expected)


def test_sync_reaches_our_own_layers_and_names_those_it_cannot():
    model = nn.Sequential(nn.BatchNorm2d(4), BatchNorm2d(4), Activated(4))
    with pytest.warns(UserWarning, match="its own statistics in them: 2$"):
        convert(model, sync=True)
    assert (model[0].sync, model[1].sync) == (True, True)


@pytest.mark.parametrize("function", [convert, revert])
def test_refuses_what_is_no_module(function):
    with pytest.raises(InputError, match="got OrderedDict"):
        function(network().state_dict())

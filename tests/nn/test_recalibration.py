import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bnfold.errors import InputError
from bnfold.nn import BatchNorm1d, BatchNorm2d, freeze, recalibrate
from tests.nn.reference import assert_near, off_centre, scramble
from tests.torch_model.examples import Functional, HandWritten

SIZES = [1, 17, 0, 4, 18]


@pytest.fixture
def model():
    return scramble(
        nn.Sequential(
            nn.Conv2d(2, 4, 3),
            BatchNorm2d(4),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Flatten(),
            nn.Linear(16, 6),
            nn.BatchNorm1d(6),
            nn.Tanh(),
            nn.Linear(6, 3),
            BatchNorm1d(3),
        )
    )


@pytest.fixture
def images():
    # Drifts, so that the variance between batches matters.
    return off_centre(40, 2, 4, 4) + torch.linspace(0, 8, 40).reshape(-1, 1, 1, 1)


def assert_describes(layer, x, tolerance=1e-5):
    rows = x.double().movedim(1, -1).flatten(0, -2)
    correction = int(getattr(layer, "unbiased", True))
    assert_near(layer.running_mean, rows.mean(0), tolerance)
    assert_near(layer.running_var, rows.var(0, correction=correction), tolerance)


def assert_exact(model, images):
    for index in (1, 6, 9):
        assert_describes(model[index], model.eval()[:index](images))


@pytest.mark.parametrize(
    "batches_of",
    [
        lambda x: x.split(SIZES),
        lambda x: (batch for batch in x.split(SIZES)),
        lambda x: [(batch, "label") for batch in x.split(SIZES)],
        lambda x: [{"input": batch} for batch in x.split(SIZES)],
        lambda x: DataLoader(TensorDataset(x, torch.arange(len(x))), 7, shuffle=True),
    ],
    ids=["tensors", "generator", "pairs", "dicts", "loader"],
)
def test_every_layer_gets_the_statistics_of_its_input(model, images, batches_of):
    parameters = copy.deepcopy(list(model.parameters()))
    assert recalibrate(model, batches_of(images)) is model
    assert_exact(model, images)
    assert all(map(torch.equal, model.parameters(), parameters))


def test_forward_takes_any_other_batch(model, images):
    batches = [{"pixels": batch.numpy()} for batch in images.split(8)]
    recalibrate(model, batches, forward=lambda net, batch: net(torch.tensor(batch["pixels"])))
    assert_exact(model, images)


def test_a_compiled_model_is_recalibrated(model, images):
    compiled = torch.compile(model.eval(), backend="eager")
    compiled(images)
    recalibrate(compiled, images.split(8))
    assert_exact(model, images)


def test_one_pass_reads_the_data_once_and_comes_close(model):
    images, calls = off_centre(1024, 2, 4, 4), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    recalibrate(model, iter(images.split(64)), exact=False)
    assert len(calls) == 16
    assert_describes(model[1], model.eval()[:1](images))
    assert_describes(model[9], model[:9](images), 0.05)


def test_a_large_mean_does_not_swamp_the_variance():
    layer, x = BatchNorm1d(3), 1e3 + torch.randn(256, 3)
    assert_describes(recalibrate(layer, x.split(32)), x, 1e-4)


class Towers(nn.Module):
    """Declares its layers in the opposite order to their use, and calls one twice."""

    def __init__(self):
        super().__init__()
        self.last, self.shared = BatchNorm1d(3), BatchNorm1d(3)

    def features(self, x):
        return self.shared(x).relu() + self.shared(2 * x).tanh()

    def forward(self, x):
        return self.last(self.features(x))


def test_follows_the_order_of_calls_and_pools_a_shared_layer():
    model, x = scramble(Towers()), off_centre(30, 3)
    recalibrate(model, x.split(4)).eval()
    assert_describes(model.shared, torch.cat([x, 2 * x]))
    assert_describes(model.last, model.features(x))


def test_measures_what_a_subclass_really_normalizes():
    class ChannelsLast(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.transpose(1, 2)).transpose(1, 2)

    x = off_centre(10, 3, 3)
    assert_describes(recalibrate(ChannelsLast(3), x.split(4)), x.transpose(1, 2))


def test_a_layer_that_never_runs_is_named_and_kept():
    model = Towers()
    model.auxiliary = scramble(BatchNorm1d(3))
    before = copy.deepcopy(model.auxiliary.state_dict())
    with pytest.warns(UserWarning, match="no batch reached auxiliary"):
        recalibrate(model, [off_centre(8, 3)])
    torch.testing.assert_close(model.auxiliary.state_dict(), before)


def test_mixed_modes_are_restored(model, images):
    model[6].eval()
    modes = [module.training for module in model.modules()]
    recalibrate(model, [images])
    assert [module.training for module in model.modules()] == modes


class ReadableOnce:
    def __init__(self, batches):
        self.remaining = iter(batches)

    def __iter__(self):
        return self.remaining


@pytest.mark.parametrize(
    ("batches_of", "error", "message"),
    [
        (lambda x: [], InputError, "no data reached"),
        (lambda x: x, InputError, "iterable of batches"),
        (lambda x: [x, x.numpy()], InputError, "its input is ndarray"),
        (lambda x: [x[:1]], InputError, "6 needs more than one value"),
        (lambda x: [x, x * torch.nan], InputError, "statistics of 1 are not finite"),
        (lambda x: ReadableOnce([x]), InputError, "not on a later one"),
        (lambda x: [x, x[:, :1]], RuntimeError, "channels"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(model, images, batches_of, error, message):
    model[6].eval()
    modes, state = [m.training for m in model.modules()], copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        recalibrate(model, batches_of(images))
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_model_without_statistics_is_an_error():
    with pytest.raises(InputError, match="no BatchNorm module that keeps statistics"):
        recalibrate(nn.BatchNorm1d(3, track_running_stats=False), [off_centre(4, 3)])


def test_frozen_layers_are_left_alone():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    freeze(model[0])
    recalibrate(model, [off_centre(9, 2)])
    assert [bool(layer.running_mean.any()) for layer in model] == [False, True]


def test_a_module_that_calls_the_function_is_recalibrated_and_one_that_does_not_is_named():
    x = off_centre(9, 4, 2, 2)
    layer = recalibrate(Functional(), [x])
    torch.testing.assert_close(layer.moving_mean.flatten(), x.mean((0, 2, 3)))
    with pytest.raises(InputError, match="reached 0 in eval mode, by way of"):
        recalibrate(nn.Sequential(HandWritten()), [x])


def test_a_layer_that_uses_some_of_its_channels_is_named():
    class Slimmable(nn.BatchNorm1d):
        def forward(self, x):
            return nn.functional.batch_norm(x, self.running_mean[:2], self.running_var[:2])

    with pytest.raises(InputError, match="0 uses 2 of its 5 channels"):
        recalibrate(nn.Sequential(Slimmable(5)), [off_centre(9, 2)])

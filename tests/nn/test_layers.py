import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from bnfold.errors import InputError
from bnfold.nn import BatchNorm1d, BatchNorm2d, BatchNorm3d, batch_norm
from tests.gpu import on_gpus
from tests.nn.reference import ReferenceBatchNorm, assert_near, off_centre, scramble

SHAPES = [
    (BatchNorm1d, (2, 4)),
    (BatchNorm1d, (3, 4, 5)),
    (BatchNorm2d, (1, 4, 3, 2)),
    (BatchNorm3d, (2, 4, 2, 3, 2)),
]
DEVICES = ["cpu", pytest.param("cuda", marks=on_gpus(1))]


def assert_step_matches(layer, reference, x, tolerance, run=None):
    ours, theirs = x.detach().requires_grad_(), x.detach().cpu().double().requires_grad_()
    y, expected = (layer if run is None else run)(ours), reference(theirs)
    upstream = torch.randn(x.shape).to(y.dtype)
    assert_near(y, expected, tolerance)
    gradients = torch.autograd.grad(y, [ours, layer.gamma, layer.beta], upstream.to(x.device))
    wanted = torch.autograd.grad(expected, [theirs, *reference.parameters()], upstream.double())
    for gradient, wanted_gradient in zip(gradients, wanted, strict=True):
        assert_near(gradient, wanted_gradient, tolerance)
    assert_near(layer.moving_mean, reference.moving_mean, min(tolerance, 1e-5))
    assert_near(layer.moving_var, reference.moving_var, min(tolerance, 1e-5))
    return y


ALIASES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_var": "running_var",
}


def test_starts_as_the_identity_under_torchs_names():
    torch.testing.assert_close(BatchNorm2d(2).state_dict(), torch.nn.BatchNorm2d(2).state_dict())


@pytest.mark.parametrize(("alias", "name"), ALIASES.items())
def test_an_alias_can_be_read_and_set(alias, name):
    layer = BatchNorm2d(2)
    assert getattr(layer, alias) is getattr(layer, name)
    setattr(layer, alias, copy.deepcopy(getattr(scramble(other := BatchNorm2d(2)), name)))
    torch.testing.assert_close(layer.state_dict()[name], other.state_dict()[name])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
@pytest.mark.parametrize(("cls", "shape"), SHAPES)
def test_matches_the_reference_over_several_steps(cls, shape, dtype, tolerance, unbiased, device):
    layer = scramble(cls(4, eps=1e-2, decay=0.7, unbiased=unbiased, dtype=dtype))
    reference = ReferenceBatchNorm(layer)
    layer.to(device)
    for training in [True, True, True, False, True, False]:
        x = off_centre(*shape, dtype=dtype).to(device)
        assert_step_matches(layer.train(training), reference.train(training), x, tolerance)
    assert not layer.moving_mean.requires_grad
    assert not layer.moving_var.requires_grad


def test_tracks_a_variance_far_below_eps():
    layer, x = BatchNorm1d(3, decay=0), 1e-8 * torch.randn(16, 3)
    layer(x)
    assert_near(layer.moving_var / x.var(0, correction=0), torch.ones(3))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(3, 2), (2, 2, 2, 2)])
def test_first_and_second_derivatives(shape, training):
    layer = scramble(BatchNorm1d(2, dtype=torch.float64))
    inputs = (off_centre(*shape, dtype=torch.float64).requires_grad_(), layer.gamma, layer.beta)

    def function(x, gamma, beta):
        return batch_norm(x, gamma, beta, layer.moving_mean, layer.moving_var, training=training)

    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_can_run_twice_before_one_backward():
    layer = scramble(BatchNorm1d(4))
    reference, x = ReferenceBatchNorm(layer), off_centre(6, 4)
    for module in (layer, reference):
        module(module(x).tanh()).sin().sum().backward()
    assert_near(layer.gamma.grad, reference.gamma.grad, 1e-4)
    assert_near(layer.moving_var, reference.moving_var)


def test_decay_none_averages_all_batches():
    layer, batches = scramble(BatchNorm1d(4, decay=None)), off_centre(5, 6, 4)
    for x in batches:
        layer(x)
    assert_near(layer.moving_mean, batches.mean((0, 1)))
    assert_near(layer.moving_var, batches.var(1, correction=0).mean(0))


def test_an_empty_batch_leaves_the_statistics():
    layer = scramble(BatchNorm2d(4))
    before = layer.moving_mean.clone(), layer.moving_var.clone()
    assert layer(torch.empty(0, 4, 3, 3)).shape == (0, 4, 3, 3)
    torch.testing.assert_close((layer.moving_mean, layer.moving_var), before)


def test_sync_without_a_process_group_is_local():
    layer = scramble(BatchNorm1d(4, sync=True))
    assert_step_matches(layer, ReferenceBatchNorm(layer), off_centre(6, 4), 1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_statistics_stay_float32_under_autocast(dtype, device):
    layer = scramble(BatchNorm2d(4))
    reference, x = ReferenceBatchNorm(layer), off_centre(8, 4, 5, 5).to(device, dtype)
    with torch.autocast(device, dtype):
        y = assert_step_matches(layer.to(device), reference, x, 2e-2)
    assert y.dtype == dtype
    assert layer.moving_mean.dtype == layer.moving_var.dtype == torch.float32


@pytest.mark.parametrize("device", DEVICES)
def test_keeps_channels_last(device):
    layer = scramble(BatchNorm2d(4))
    reference = ReferenceBatchNorm(layer)
    x = off_centre(3, 4, 5, 5).to(device, memory_format=torch.channels_last)
    y = assert_step_matches(layer.to(device), reference, x, 1e-4)
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_compiles_without_a_graph_break():
    layer = scramble(BatchNorm2d(4))
    reference = ReferenceBatchNorm(layer)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for training, size in [(True, 2), (True, 3), (True, 5), (False, 2)]:
        x = off_centre(size, 4, 3, 3)
        assert_step_matches(layer.train(training), reference.train(training), x, 1e-4, compiled)


def test_decay_none_compiles_without_a_graph_break():
    layer, batches = scramble(BatchNorm1d(4, decay=None)), off_centre(3, 6, 4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for x in batches:
        compiled(x)
    assert_near(layer.moving_mean, batches.mean((0, 1)))


def test_eval_mode_is_one_operator():
    layer = scramble(BatchNorm2d(4)).eval()
    program = torch.export.export(
        layer, (off_centre(2, 4, 3, 3),), dynamic_shapes=[{0: torch.export.Dim("batch")}]
    )
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.aten.batch_norm.default]


def test_saves_no_more_for_backward_than_torch():
    def saved_bytes(layer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            layer(off_centre(4, 8, 6, 6).requires_grad_())
        return sum(sizes)

    assert 0 < saved_bytes(BatchNorm2d(8)) <= saved_bytes(nn.BatchNorm2d(8))


@pytest.mark.parametrize(
    ("cls", "shape", "message"),
    [
        (BatchNorm1d, (2, 4, 3, 3), r"BatchNorm1d expects .* \(N, C\) or \(N, C, L\)"),
        (BatchNorm2d, (4, 3, 3), r"\(N, C, H, W\), but got \(4, 3, 3\)"),
        (BatchNorm3d, (2, 4, 3, 3), r"\(N, C, D, H, W\)"),
        (BatchNorm2d, (2, 5, 3, 3), r"has 5 channels on axis 1, but .* \(4,\)"),
        (BatchNorm2d, (1, 4, 1, 1), "more than one value per channel"),
    ],
)
def test_a_bad_input_is_named_and_changes_nothing(cls, shape, message):
    layer = scramble(cls(4, decay=None))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(InputError, match=message):
        layer(torch.ones(shape))
    torch.testing.assert_close(layer.state_dict(), before)


@pytest.mark.parametrize(
    "setting", [{"num_features": 0}, {"eps": 0}, {"decay": 1.5}, {"decay": float("nan")}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        BatchNorm2d(**{"num_features": 4, **setting})


def test_loads_torch_checkpoints_without_changing_them():
    theirs = scramble(nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4))).eval()
    ours = nn.Sequential(nn.Conv2d(2, 4, 1), BatchNorm2d(4)).eval()
    state, x = theirs.state_dict(), off_centre(2, 2, 3, 3)
    ours.load_state_dict(state)
    assert torch.equal(ours(x), theirs(x))
    assert list(state) == list(theirs.state_dict())


@pytest.mark.parametrize("shape", [(1, 4), (1, 4, 1, 1)])
def test_loads_broadcast_shapes(shape):
    state, layer = scramble(BatchNorm2d(4)).state_dict(), BatchNorm2d(4)
    layer.load_state_dict({alias: state[name].reshape(shape) for alias, name in ALIASES.items()})
    torch.testing.assert_close(layer.state_dict(), state)


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"weight": torch.ones(1, 2, 2, 1)}, "size mismatch"), ({"gamma": torch.ones(4)}, "gamma")],
)
def test_refuses_a_checkpoint_that_does_not_fit(entry, message):
    layer = BatchNorm2d(4)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({**layer.state_dict(), **entry})


def test_importing_without_torch_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import bnfold.nn"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError" in result.stderr
    assert "'torch' extra" in result.stderr

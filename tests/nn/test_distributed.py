"""Each scenario runs on two ranks, and in one process on the joined batch, for comparison."""

import os
import socket
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from bnfold.errors import InputError
from bnfold.nn import BatchNorm1d, BatchNorm2d, convert, recalibrate
from tests.gpu import on_gpus
from tests.nn.reference import assert_near, off_centre, scramble

SPLITS = {"unequal": [5, 2], "single": [1, 6], "empty": [7, 0]}


def network(device):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3),
        BatchNorm2d(4, sync=True),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16, 3),
        nn.BatchNorm1d(3),
        nn.Tanh(),
        BatchNorm1d(3, decay=None, affine=False, sync=True),
    )
    return convert(scramble(model), sync=True).to(device, torch.float64)


def own_share(device, sizes, *shape, dtype=torch.float64):
    joined = off_centre(sum(sizes), *shape, dtype=dtype).to(device)
    return joined.split(sizes)[dist.get_rank()] if dist.is_initialized() else joined


def summed(values):
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def train(device, sizes):
    """Like every scenario, returns what is split over ranks, and what all ranks hold alike."""
    model = wrapped = network(device)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks > 1:
        wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        x = own_share(device, sizes, 2, 4, 4).requires_grad_()
        y = wrapped(x)
        optimizer.zero_grad()
        # DistributedDataParallel averages over ranks.
        (y.sin().sum() * ranks).backward()
        optimizer.step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [y, x.grad / ranks], [*gradients, *model.state_dict().values()]


def differentiate_twice(device, sizes):
    model = network(device)
    x = own_share(device, sizes, 2, 4, 4).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return [x.grad], [summed(model[1].gamma.grad)]


def calibrate(device, sizes):
    model = wrapped = network(device)
    if dist.is_initialized():
        wrapped = nn.parallel.DistributedDataParallel(model)
    x = own_share(device, sizes, 2, 4, 4)
    recalibrate(wrapped, x.split(2) if len(x) else [])
    return [], list(model.buffers())


def step_one_layer(device, dtype=torch.float32, compiled=False):
    torch.manual_seed(0)
    layer = scramble(BatchNorm2d(4, sync=True)).to(device)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    x = own_share(device, [5, 2], 4, 3, 3, dtype=dtype)
    x = x.to(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        y = run(x)
    assert y.dtype == dtype
    assert y.is_contiguous(memory_format=torch.channels_last)
    y.float().sin().sum().backward()
    return [y, x.grad], [layer.moving_mean, layer.moving_var]


def refuse_one_value(device):
    layer = BatchNorm1d(3, sync=True, device=device)
    with pytest.raises(InputError, match="more than one value per channel"):
        layer(own_share(device, [0, 1], 3, dtype=torch.float32))
    return [], list(layer.buffers())


def skip_no_values(device):
    layer = BatchNorm1d(3, sync=True, unbiased=True, device=device)
    return [layer(own_share(device, [0, 0], 3, dtype=torch.float32))], list(layer.buffers())


def stay_within_group(device):
    torch.manual_seed(0)
    group = dist.new_subgroups(1)[0] if dist.is_initialized() else None
    halves, results = off_centre(2, 4, 3).to(device), []
    for x in [halves[dist.get_rank()]] if group else halves:
        layer = BatchNorm1d(3, sync=True, process_group=group, device=device)
        results.append(layer(x))
        results.append(recalibrate(layer, [x], process_group=group).eval()(x))
        results.append(recalibrate(layer, [2 * x], sync=False)(x))
    return [torch.cat(results)], []


# Each scenario with its tolerance. What the ranks share is float32 or wider, even under autocast.
SCENARIOS = {
    **{
        f"{scenario.__name__}-{name}": (partial(scenario, sizes=sizes), 1e-9)
        for scenario in (train, differentiate_twice, calibrate)
        for name, sizes in SPLITS.items()
    },
    "autocast": (partial(step_one_layer, dtype=torch.bfloat16), 2e-2),
    "compiled": (partial(step_one_layer, compiled=True), 1e-5),
    "one-value": (refuse_one_value, 0),
    "no-values": (skip_no_values, 0),
    "subgroup": (stay_within_group, 1e-5),
}


def run_rank(rank, backend, device, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(
        backend, (folder / "store").as_uri(), timedelta(seconds=90), world_size=2, rank=rank
    )
    results = {name: scenario(device) for name, (scenario, _) in SCENARIOS.items()}
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(
    scope="module",
    params=[
        "gloo-cpu",
        pytest.param("gloo-cuda", marks=on_gpus(1)),
        # NCCL refuses two ranks on one device.
        pytest.param("nccl-cuda", marks=on_gpus(2)),
    ],
)
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    torch.multiprocessing.spawn(run_rank, (*request.param.split("-"), folder), nprocs=2)
    return [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in range(2)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_equal_one_process_on_the_joined_batch(ranks, name):
    scenario, tolerance = SCENARIOS[name]
    split, shared = scenario("cpu")
    (first_split, first_shared), (second_split, second_shared) = (rank[name] for rank in ranks)
    for first, second, expected in zip(first_split, second_split, split, strict=True):
        assert_near(torch.cat([first, second]), expected, tolerance)
    for first, second, expected in zip(first_shared, second_shared, shared, strict=True):
        assert torch.equal(first, second)
        assert_near(first, expected, min(tolerance, 1e-5))

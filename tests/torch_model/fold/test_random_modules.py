"""The twin of the random ONNX graphs. Set BNFOLD_MODULES=1000 for a long run."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.modules import Custom, bn, conv, fold, kept, trained
from tests.torch_model.examples import both_modes

# Each keeps the shape. These let any scale and any shift pass both ways.
OPEN = (
    lambda x: -F.dropout(x, 0.5, False),
    lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x: F.pad(x, (1, 0, 0, 0), "replicate")[..., :-1],
    lambda x: x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2),
    lambda x: x.permute(0, 2, 3, 1).contiguous().movedim(-1, 1),
    lambda x: F.interpolate(F.adaptive_avg_pool2d(x, 4), scale_factor=2.0),
)
OTHERS = (
    *(torch.relu, torch.tanh, F.leaky_relu),
    lambda x: x.clone().relu_(),
    lambda x: F.max_pool2d(x, 3, 1, 1),
    lambda x: F.avg_pool2d(x, 3, 1, 1),
    lambda x: F.pad(x, (1, 0), value=1.5)[..., :-1],
    lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    lambda x: x - x.amax(1, keepdim=True),
    lambda x: 1.5 - x * -0.7,
    lambda x: x.mT,
    lambda x: x * F.relu6(x + 3) / 6,
    lambda x: x.double().neg().float(),
    lambda x: F.group_norm(x, 2, eps=0.5),
    lambda x: torch.einsum("nihw,oi->nowh", x, torch.arange(16.0).view(4, 4).sin()),
    # With dynamic sizes, torch gives its channel count as an expression, which a cut cannot use.
    lambda x: F.pixel_shuffle(F.pixel_unshuffle(x, 2), 2),
)
JOINS = (torch.add, torch.sub, lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1))


def strided():
    return nn.Sequential(conv(kernel=1, stride=2), nn.Upsample(8))


def shuffled():
    shuffle = Custom(lambda m, x: OPEN[4](x).chunk(2, 1)[1])
    return nn.Sequential(conv(), nn.ReLU(), shuffle, conv(2))


class RandomModule(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.rng, self.layers, self.steps, self.foldable = (
            random.Random(seed),
            nn.ModuleList(),
            [],
            [],
        )
        self.add(conv(), 0)
        for _ in range(self.rng.randint(4, 12)):
            self.grow()
        self.plant(self.operand())

    def operand(self):
        last = len(self.steps)
        return last if self.rng.random() < 0.65 else self.rng.randint(0, last)

    def add(self, step, *operands):
        if isinstance(step, nn.Module):
            self.layers.append(step)
            step = len(self.layers) - 1
        self.steps.append((step, operands))
        return len(self.steps)

    def grow(self):
        pick = self.rng.choice
        layer = conv(kernel=pick([1, 3]), groups=pick([1, 2, 4]), bias=pick([True, False]))
        step = pick([layer, layer, bn(), bn(), pick(OPEN), pick(OTHERS), pick(JOINS)])
        self.add(step, *(self.operand() for _ in range(1 + (step in JOINS))))
        if self.rng.random() < 0.2:
            self.add(pick([strided, shuffled])(), len(self.steps))

    def plant(self, x):
        """A BN and a layer with nothing but open operations between them, in either order."""
        norm = bn()
        first, last = self.rng.choice([(conv(), norm), (norm, conv(kernel=1))])
        for step in (first, *self.rng.sample(OPEN, self.rng.randint(0, 3)), last):
            x = self.add(step, x)
        self.foldable = [name for name, layer in self.named_modules() if layer is norm]

    def forward(self, x):
        values = [x]
        for step, operands in self.steps:
            call = self.layers[step] if isinstance(step, int) else step
            values.append(call(*(values[index] for index in operands)))
        read = {index for _, operands in self.steps for index in operands}
        return [y for index, y in enumerate(values) if index not in read]


@both_modes
@pytest.mark.parametrize("seed", range(int(os.environ.get("BNFOLD_MODULES", 10))))
def test_folding_keeps_the_outputs_and_makes_the_known_folds(seed, keep_class):
    model = trained(RandomModule(seed), seed)
    if keep_class:
        fold(model, keep_class=True)
    result = fold(model, keep_class=keep_class, fold_all=keep_class)
    (planted,) = model.foldable
    assert planted in {layer.name for layer in result.report.layers} - kept(result).keys()

"""PyTorch modules with BN statistics far from the defaults, and a judge of their folds."""

import copy

import pytest
import torch
from torch import nn

import bnfold


def trained(module, seed=0):
    """Give every normalization in a module statistics and gammas that would expose a fault."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for layer in module.modules():
            tensors = dict(layer.named_parameters(recurse=False)) | dict(
                layer.named_buffers(recurse=False)
            )
            for name, tensor in tensors.items() if any("var" in key for key in tensors) else ():
                if "var" in name:
                    tensor.uniform_(0.3, 3)
                elif tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5).view(-1)[::2].neg_()
    return module.eval()


class Custom(nn.Module):
    """A module from a function of itself and its input."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def conv(ins=4, outs=4, kernel=3, **options):
    return nn.Conv2d(ins, outs, kernel, **{"padding": kernel // 2, "bias": False} | options)


def bn(channels=4, **options):
    return nn.BatchNorm2d(channels, **options)


def network():
    """A factory for the command line's tests."""
    torch.manual_seed(0)
    return nn.Sequential(
        conv(3), bn(), nn.ReLU(), conv(), bn(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )


def image(batch=2, size=8):
    return torch.randn(batch, 4, size, size, generator=torch.Generator().manual_seed(batch))


def fold(module, x=None, tolerance=1e-4, **options):
    """Fold, and compare without bnfold's own check as well."""
    x = image() if x is None else x
    state = copy.deepcopy(module.state_dict())
    result = bnfold.fold(module, x, **options)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    for batch in (x, torch.cat([x, -x, x[:1]])):
        given = batch.clone(), batch.clone()
        with torch.no_grad():
            got, want = result.model(given[0]), module(given[1])
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(given[0], given[1])
    return result


def kept(result):
    return {layer.name: layer.reason for layer in result.report.layers if layer.status == "kept"}


def is_exported():
    """For planting a fault that both of torch's exporters have."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


# torch 2.9 traces less. bnfold then refuses, guards or fixes a size, as docs/cli.md says.
needs_newer_torch = pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 traces less")

"""The definition of the layer as plain float64 arithmetic, and untidy values to try it on."""

import torch


class ReferenceBatchNorm(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.eps, self.decay, self.unbiased = layer.eps, layer.decay, layer.unbiased
        self.gamma = torch.nn.Parameter(layer.gamma.detach().double().clone())
        self.beta = torch.nn.Parameter(layer.beta.detach().double().clone())
        self.moving_mean = layer.moving_mean.double().clone()
        self.moving_var = layer.moving_var.double().clone()

    def forward(self, x):
        x = x.double().movedim(1, -1)
        mean, var = self.moving_mean, self.moving_var
        if self.training:
            rows = x.reshape(-1, x.shape[-1])
            mean = rows.mean(0)
            var = ((rows - mean) ** 2).mean(0)
            tracked = var * len(rows) / (len(rows) - 1) if self.unbiased else var
            self.moving_mean = self.decay * self.moving_mean + (1 - self.decay) * mean.detach()
            self.moving_var = self.decay * self.moving_var + (1 - self.decay) * tracked.detach()
        return (self.gamma * (x - mean) / torch.sqrt(var + self.eps) + self.beta).movedim(-1, 1)


@torch.no_grad()
def scramble(model):
    """Move every BatchNorm far from its defaults, with gammas of both signs."""
    for layer in model.modules():
        if getattr(layer, "running_mean", None) is not None:
            layer.running_mean.normal_(2, 3)
            layer.running_var.uniform_(0.05, 9)
            if layer.weight is not None:
                layer.weight.uniform_(0.5, 2)[::2].neg_()
                layer.bias.normal_()
    return model


def off_centre(*shape, dtype=torch.float32):
    return 3 * torch.randn(*shape, dtype=dtype) + 5


def assert_near(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu().double(), rtol=tolerance, atol=tolerance
    )

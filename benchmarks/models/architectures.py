"""PyTorch architectures with seeded weights that behave like trained ones."""

from __future__ import annotations

import inspect

import timm
import torch
import torchvision
import transformers
from torch import nn


class FaceUnit(nn.Module):
    """ArcFace's residual unit, which starts with a BN ahead of a zero-padded convolution."""

    def __init__(self, ins: int, outs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(ins),
            _normed(ins, outs, 3, 1),
            nn.PReLU(outs),
            _normed(outs, outs, 3, stride),
        )
        self.shortcut = nn.Identity() if stride == 1 else _normed(ins, outs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


def _normed(ins: int, outs: int, kernel: int, stride: int) -> nn.Module:
    return torchvision.ops.Conv2dNormActivation(ins, outs, kernel, stride, activation_layer=None)


def _iresnet18() -> nn.Module:
    network = nn.Sequential(_normed(3, 64, 3, 1), nn.PReLU(64))
    for ins, outs in (64, 64), (64, 128), (128, 256), (256, 512):
        network.extend([FaceUnit(ins, outs, 2), FaceUnit(outs, outs, 1)])
    return network.extend(
        [nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(25088, 512), nn.BatchNorm1d(512)]
    )


def _caffe_resnet50() -> nn.Module:
    """As in Caffe and Keras, a block's stride is in its first layer."""
    network = torchvision.models.resnet50()
    for stage in network.layer2, network.layer3, network.layer4:
        stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
    return network


class _Segformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.SegformerConfig(num_labels=19)
        self.net = transformers.SegformerForSemanticSegmentation(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x).logits


def _create(name: str) -> nn.Module:
    if name == "segformer_b0":
        return _Segformer()
    if name == "caffe_resnet50":
        return _caffe_resnet50()
    if name == "iresnet18":
        return _iresnet18()
    if not name.startswith("torchvision:"):
        return timm.create_model(name)
    build = torchvision.models.get_model_builder(name.partition(":")[2])
    known = inspect.signature(build).parameters
    return build(**{"weights_backbone": None} if "weights_backbone" in known else {})


@torch.no_grad()
def seeded(name: str, shape: tuple[int, ...]) -> nn.Module:
    """One gamma in four is negative, and the statistics are those of a batch of noise."""
    torch.manual_seed(1)
    model = _create(name)
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
            layer.momentum = 1.0
            layer.weight.uniform_(0.5, 1.5)[torch.rand_like(layer.weight) < 0.25] *= -1
            layer.bias.normal_(std=0.3)
    for path, parameter in model.named_parameters():
        # Layer scales start so small that they would hide their branch.
        if "layer_scale" in path or path.endswith("conv3.gain"):
            parameter.fill_(0.3)
    model.train()(torch.randn(8 if len(shape) == 4 else 2, *shape[1:]))
    return model.eval()


@torch.no_grad()
def calibrated(model: nn.Module, *example: torch.Tensor) -> nn.Module:
    """Gammas of both signs, and statistics that keep every layer's result near one."""

    def calibrate(layer: nn.Module, arguments: tuple[torch.Tensor]) -> None:
        values = arguments[0].transpose(0, 1).flatten(1)
        layer.running_mean.copy_(values.mean(1))
        layer.running_var.copy_(values.var(1) + values.var())
        layer.weight.uniform_(0.5, 1.5)[::4] *= -1
        layer.bias.normal_(std=0.3)

    layers = (m for m in model.eval().modules() if getattr(m, "running_var", None) is not None)
    hooks = [layer.register_forward_pre_hook(calibrate) for layer in layers]
    model(*example)
    for hook in hooks:
        hook.remove()
    return model

"""Networks of kinds that no installed library has, written after their papers."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _unit(rank: int, ins: int, outs: int, kernel: int = 3, dilation: int = 1) -> nn.Sequential:
    conv, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    padding = kernel // 2 * dilation
    return nn.Sequential(conv(ins, outs, kernel, 1, padding, dilation), norm(outs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, rank: int, widths: tuple[int, ...]) -> None:
        super().__init__()

        def twice(ins: int, outs: int) -> nn.Module:
            return nn.Sequential(_unit(rank, ins, outs), _unit(rank, outs, outs))

        steps, transposed = list(pairwise(widths[::-1])), getattr(nn, f"ConvTranspose{rank}d")
        self.pool = getattr(nn, f"MaxPool{rank}d")(2)
        self.down = nn.ModuleList(twice(*pair) for pair in pairwise((1, *widths)))
        self.up = nn.ModuleList(transposed(ins, outs, 2, 2) for ins, outs in steps)
        self.join = nn.ModuleList(twice(2 * outs, outs) for _, outs in steps)
        self.head = getattr(nn, f"Conv{rank}d")(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(self.pool(skips[-1])))
        x = skips.pop()
        for up, join in zip(self.up, self.join, strict=True):
            x = join(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class _ConformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = (
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.SiLU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(2)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, 4)
        self.convolution = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(1),
            nn.Conv1d(width, width, 15, padding=7, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = x + self.first(x) / 2
        y = self.norms[0](x)
        x = x + self.attention(y, y, y, key_padding_mask=padding, need_weights=False)[0]
        x = x + self.convolution(self.norms[1](x).permute(1, 2, 0)).permute(2, 0, 1)
        return self.norms[2](x + self.last(x) / 2)


class Conformer(nn.Module):
    """As torchaudio's, it reads the longest length as a number, and returns the lengths."""

    def __init__(self, width: int = 80) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_ConformerBlock(width) for _ in range(4))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        padding = torch.arange(int(lengths.max().item())) >= lengths[:, None]
        x = x.transpose(0, 1)
        for block in self.blocks:
            x = block(x, padding)
        return x.transpose(0, 1), lengths


def _delay(ins: int, outs: int, kernel: int = 1, dilation: int = 1) -> nn.Module:
    """Its BN comes after the activation, as in SpeechBrain."""
    conv = nn.Conv1d(ins, outs, kernel, 1, kernel // 2 * dilation, dilation, padding_mode="reflect")
    return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm1d(outs))


class _Res2Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.enter, self.leave = _delay(width, width), _delay(width, width)
        self.scales = nn.ModuleList(_delay(width // 4, width // 4, 3, dilation) for _ in range(3))
        self.gate = nn.Sequential(
            nn.Conv1d(width, 32, 1), nn.ReLU(), nn.Conv1d(32, width, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        first, *others = self.enter(x).chunk(4, 1)
        pieces = [first]
        for scale, piece in zip(self.scales, others, strict=True):
            pieces.append(scale(piece + pieces[-1]))
        y = self.leave(torch.cat(pieces, 1))
        return x + y * self.gate(y.mean(2, keepdim=True))


class Ecapa(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.stem = _delay(80, width, 5)
        self.blocks = nn.ModuleList(_Res2Block(width, dilation) for dilation in (2, 3, 4))
        self.join = _delay(3 * width, width)
        self.attention = nn.Sequential(_delay(width, 64), nn.Tanh(), nn.Conv1d(64, width, 1))
        self.head = nn.Sequential(nn.BatchNorm1d(2 * width), nn.Linear(2 * width, 192))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        features = [self.stem(x)]
        for block in self.blocks:
            features.append(block(features[-1]))
        x = self.join(torch.cat(features[1:], 1))
        padding = torch.arange(x.shape[2]) >= lengths[:, None, None]
        weights = self.attention(x).masked_fill(padding, -torch.inf).softmax(2)
        mean = (weights * x).sum(2, keepdim=True)
        spread = (weights * (x - mean) ** 2).sum(2).clamp(min=1e-6).sqrt()
        return self.head(torch.cat([mean[..., 0], spread], 1))


class GraphSage(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 64, 64, 8)) -> None:
        super().__init__()
        self.own, self.neighbours = (
            nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths)) for _ in range(2)
        )
        self.norms = nn.ModuleList(map(nn.BatchNorm1d, widths[1:]))

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        for own, neighbours, norm in zip(self.own, self.neighbours, self.norms, strict=True):
            index = targets[:, None].expand(-1, x.shape[1])
            zeros = torch.zeros_like(x)
            means = zeros.scatter_reduce(0, index, x[sources], "mean", include_self=False)
            x = F.elu(norm(own(x) + neighbours(means)))
        return x


class Vocoder(nn.Module):
    """iSTFTNet: a small HiFi-GAN that predicts a spectrum, with weight norm."""

    def __init__(self, widths: tuple[int, ...] = (128, 64, 32)) -> None:
        super().__init__()
        normed = nn.utils.parametrizations.weight_norm
        self.stem = _unit(1, 80, widths[0], 7)
        self.up = nn.ModuleList(normed(nn.ConvTranspose1d(*p, 8, 4, 2)) for p in pairwise(widths))
        self.mix = nn.ModuleList(normed(nn.Conv1d(n, n, 3, 1, 3, 3)) for n in widths[1:])
        self.head = normed(nn.Conv1d(widths[-1], 18, 7, padding=3))
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, mel: Tensor) -> Tensor:
        x = self.stem(mel)
        for up, mix in zip(self.up, self.mix, strict=True):
            x = up(F.leaky_relu(x, 0.1))
            x = x + mix(F.leaky_relu(x, 0.1))
        size, phase = self.head(x).chunk(2, 1)
        return torch.istft(torch.polar(size.exp(), phase.sin()), 16, 4, window=self.window)


class Tabular(nn.Module):
    """Embeddings beside numbers, and TabNet's ghost BN."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(10, 4) for _ in range(3))
        self.numbers, self.ghost = nn.BatchNorm1d(12), nn.BatchNorm1d(64)
        self.first, self.last = nn.Linear(24, 64), nn.Linear(32, 2)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        looked_up = [table(categories[:, i]) for i, table in enumerate(self.tables)]
        x = self.first(torch.cat([self.numbers(numbers), *looked_up], 1))
        x = torch.cat([self.ghost(piece) for piece in x.chunk(-(-x.shape[0] // 128))])
        return self.last(F.glu(x))


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(_unit(2, 3, 32), nn.MaxPool2d(2), _unit(2, 32, 64))
        self.head = nn.Sequential(_unit(2, 64, 32, 1), nn.Conv2d(32, 1, 1))

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        a, b = self.encoder(torch.cat([before, after])).chunk(2)
        return self.head((a - b).abs())


def generator(widths: tuple[int, ...] = (100, 256, 128, 64)) -> nn.Module:
    """DCGAN's."""
    network = nn.Sequential()
    for ins, outs in pairwise(widths):
        network.extend([nn.ConvTranspose2d(ins, outs, 4, 2, 1), nn.BatchNorm2d(outs), nn.ReLU()])
    return network.extend([nn.ConvTranspose2d(widths[-1], 3, 4, 2, 1), nn.Tanh()])


class Crnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(_unit(2, 1, 32), nn.MaxPool2d(2), _unit(2, 32, 64))
        self.lstm = nn.LSTM(64, 64, batch_first=True, bidirectional=True)
        self.head = nn.Linear(128, 37)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.encoder(x).mean(2).transpose(1, 2))[0])

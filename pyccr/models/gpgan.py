"""The GP-GAN of Mescheder et al. (2018), the source network of the GAN Memory paper."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyccr.checks import integer, one_of

_SLOPE = 0.2


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        hidden = min(in_channels, out_channels)
        self.conv1 = nn.Conv2d(in_channels, hidden, 3, padding=1)
        self.conv2 = nn.Conv2d(hidden, out_channels, 3, padding=1)
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.conv2(F.leaky_relu_(self.conv1(F.leaky_relu(x, _SLOPE)), _SLOPE))
        return residual.mul_(0.1).add_(self.shortcut(x))


def _widths(size: int, width: int) -> list[int]:
    """The channels before and after each of the generator's blocks."""
    one_of(4, 8, 16, 32, 64, 128, 256)("size", size)
    factors = (16, 16, 16, 8, 4, 2, 1, 1)
    return [integer("width", width) * factor for factor in factors[-(size.bit_length() - 1) :]]


def _blocks(widths: list[int]) -> Iterator[_Block]:
    return (_Block(*pair) for pair in pairwise(widths))


class GPGANGenerator(nn.Module):
    """`[N, z_dim]` to `[N, channels, size, size]`. The defaults give the paper's 52,161,732 parameters."""

    def __init__(self, z_dim: int = 256, size: int = 256, width: int = 64, channels: int = 3) -> None:
        super().__init__()
        widths = _widths(size, width)
        self.embedding = nn.Embedding(1, 1)  # of the one class that the published network was trained with
        self.linear = nn.Linear(integer("z_dim", z_dim) + 1, widths[0] * 4 * 4)
        self.blocks = nn.ModuleList(_blocks(widths))
        self.to_image = nn.Conv2d(widths[-1], integer("channels", channels), 7, padding=3)

    def forward(self, z: Tensor) -> Tensor:
        label = self.embedding.weight.expand(len(z), 1).to(z.dtype)
        x = self.linear(torch.cat([z, label], 1)).unflatten(1, (-1, 4, 4))
        for index, block in enumerate(self.blocks):
            x = block(F.interpolate(x, scale_factor=2.0) if index else x)
        return torch.tanh(self.to_image(F.leaky_relu(x, _SLOPE)))


class GPGANDiscriminator(nn.Module):
    """`[N, channels, size, size]` to `[N]` scores: the generator's mirror, with average pooling."""

    def __init__(self, size: int = 256, width: int = 64, channels: int = 3) -> None:
        super().__init__()
        widths = _widths(size, width)[::-1]
        self.from_image = nn.Conv2d(integer("channels", channels), widths[0], 7, padding=3)
        self.blocks = nn.ModuleList(_blocks(widths))
        self.head = nn.Linear(widths[-1] * 4 * 4, 1)

    def forward(self, images: Tensor) -> Tensor:
        x = self.from_image(images)
        for index, block in enumerate(self.blocks):
            x = block(F.avg_pool2d(x, 3, stride=2, padding=1) if index else x)
        return self.head(F.leaky_relu(x, _SLOPE).flatten(1)).squeeze(1)

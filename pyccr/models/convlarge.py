"""The classifier of the Temporal Ensembling, Mean Teacher and VAT papers."""

import torch
from torch import Tensor, nn

from pyccr import checks

MIN_SIDE = 12  # two poolings, then an unpadded 3x3 convolution


def _layer(inputs: int, outputs: int, kernel: int = 3, padding: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


def _stage(inputs: int, outputs: int, dropout: float) -> list[nn.Module]:
    layers = _layer(inputs, outputs), _layer(outputs, outputs), _layer(outputs, outputs)
    return [*layers, nn.MaxPool2d(2), nn.Dropout(dropout)]


class ConvLarge(nn.Module):
    """Nine convolutions and a linear layer. `width` is the first stage's channels; `noise` is added in training."""

    def __init__(
        self, num_classes: int = 10, channels: int = 3, width: int = 128, dropout: float = 0.5, noise: float = 0.15
    ) -> None:
        super().__init__()
        width, dropout = checks.integer("width", width), checks.fraction("dropout", dropout)
        self.channels = checks.integer("channels", channels)
        self.noise = checks.number("noise", noise)
        self.features = nn.Sequential(
            *_stage(channels, width, dropout),
            *_stage(width, 2 * width, dropout),
            _layer(2 * width, 4 * width, padding=0),
            _layer(4 * width, 2 * width, kernel=1, padding=0),
            _layer(2 * width, width, kernel=1, padding=0),
        )
        self.head = nn.Linear(width, checks.integer("num_classes", num_classes))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] != self.channels or min(x.shape[2:]) < MIN_SIDE:
            raise ValueError(f"x must be [N, {self.channels}, H, W] with sides from {MIN_SIDE}, got {list(x.shape)}")
        if self.training and self.noise:
            x = x.add(torch.randn_like(x), alpha=self.noise)
        return self.head(self.features(x).mean((2, 3)))

"""Discriminators for 32x32 images, one for each way in which a network can couple the samples of a batch."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gan_steps import score_concatenated, score_interleaved
from pyccr import models


class MinibatchDeviation(nn.Module):
    """StyleGAN's extra channel: the deviation within groups of samples. `group_size=None` is ProGAN's whole batch."""

    def __init__(self, group_size):
        super().__init__()
        self.group_size = group_size

    def forward(self, x):
        group_size = min(self.group_size or len(x), len(x))
        variance = x.reshape(group_size, -1, *x.shape[1:]).var(0, correction=0)
        deviation = (variance + 1e-8).sqrt().mean((1, 2, 3))
        return torch.cat([x, deviation.view(-1, 1, 1, 1).repeat(group_size, 1, *x.shape[2:])], 1)


class CustomSpectralNormLinear(nn.Linear):
    """A spectral norm that pyccr does not recognize: each call updates the buffer `u`."""

    def __init__(self, size):
        super().__init__(size, size)
        self.register_buffer("u", torch.randn(size))

    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight, dim=0)
            u = F.normalize(self.weight @ v, dim=0)
            self.u.copy_(u)
        return F.linear(x, self.weight / (u @ self.weight @ v), self.bias)


def make_strided_discriminator(norm_class=nn.Identity, last_layers=(), extra_channel_count=0):
    layers = [nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    for channel_count in (128, 256):
        convolution = nn.Conv2d(channel_count // 2, channel_count, 4, 2, 1)
        layers += convolution, norm_class(channel_count), nn.LeakyReLU(0.2, inplace=True)
    return nn.Sequential(*layers, *last_layers, nn.Conv2d(256 + extra_channel_count, 1, 4), nn.Flatten())


def make_deviation_discriminator(group_size):
    return make_strided_discriminator(last_layers=[MinibatchDeviation(group_size)], extra_channel_count=1)


# name: (constructor, the function that scores all views in one call, or None if one call would mix their statistics).
# One call advances a spectral norm once a step, not once a view, which is also what pyccr does with torch's.
DISCRIMINATORS = {
    "SNDCGAN": (models.SNDCGANDiscriminator, score_concatenated),
    "ResNet-SN": (models.ResNetDiscriminator, score_concatenated),
    "BigGAN": (models.BigGANDiscriminator, score_concatenated),
    "BatchNorm": (lambda: make_strided_discriminator(nn.BatchNorm2d), None),
    "minibatch deviation": (lambda: make_deviation_discriminator(4), score_interleaved),
    "whole-batch deviation": (lambda: make_deviation_discriminator(None), None),
    "custom spectral norm": (
        lambda: make_strided_discriminator(last_layers=[CustomSpectralNormLinear(4)]),
        score_concatenated,
    ),
}

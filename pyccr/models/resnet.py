"""ResNet-SN (Miyato et al., 2018) for 32x32 images. With `classes` it is a small conditional BigGAN."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import spectral_norm


class _Norm(nn.Module):
    """BatchNorm and ReLU, with a gain and a bias for each class if there are classes."""

    def __init__(self, channels: int, classes: int | None) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=not classes)
        self.style = nn.Embedding(classes, 2 * channels) if classes else None
        if self.style is not None:
            nn.init.zeros_(self.style.weight)

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        x = self.norm(x)
        if self.style is not None:
            gain, bias = self.style(labels)[:, :, None, None].chunk(2, 1)
            x = x * (1 + gain) + bias
        return F.relu(x)


class _UpBlock(nn.Module):
    def __init__(self, width: int, classes: int | None) -> None:
        super().__init__()
        self.norm1, self.norm2 = _Norm(width, classes), _Norm(width, classes)
        self.conv1, self.conv2 = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
        self.shortcut = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        branch = self.conv1(F.interpolate(self.norm1(x, labels), scale_factor=2))
        return self.conv2(self.norm2(branch, labels)) + F.interpolate(self.shortcut(x), scale_factor=2)


class _DownBlock(nn.Module):
    def __init__(self, inputs: int, width: int, pools: bool, first: bool = False) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Identity() if first else nn.ReLU(),
            spectral_norm(nn.Conv2d(inputs, width, 3, padding=1)),
            nn.ReLU(inplace=True),
            spectral_norm(nn.Conv2d(width, width, 3, padding=1)),
            nn.AvgPool2d(2) if pools else nn.Identity(),
        )
        self.shortcut = nn.Sequential(*[nn.AvgPool2d(2), spectral_norm(nn.Conv2d(inputs, width, 1))] if pools else [])

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _check_labels(labels: Tensor | None, classes: int | None) -> None:
    if (labels is None) != (not classes):
        raise ValueError(f"a network with classes={classes} {'needs' if classes else 'takes no'} labels")


class ResNetGenerator(nn.Module):
    def __init__(self, latent: int = 128, width: int = 256, channels: int = 3, classes: int | None = None) -> None:
        super().__init__()
        self.classes = classes
        self.start = nn.Sequential(nn.Linear(latent, 16 * width), nn.Unflatten(1, (width, 4, 4)))
        self.blocks = nn.ModuleList(_UpBlock(width, classes) for _ in range(3))
        self.finish = nn.Sequential(
            nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.Conv2d(width, channels, 3, padding=1), nn.Tanh()
        )

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        _check_labels(labels, self.classes)
        x = self.start(z)
        for block in self.blocks:
            x = block(x, labels)
        return self.finish(x)


class ResNetDiscriminator(nn.Module):
    def __init__(self, width: int = 128, channels: int = 3, classes: int | None = None) -> None:
        super().__init__()
        self.classes = classes
        self.blocks = nn.Sequential(
            _DownBlock(channels, width, pools=True, first=True),
            *(_DownBlock(width, width, pools) for pools in (True, False, False)),
        )
        self.head = spectral_norm(nn.Linear(width, 1))
        self.projection = spectral_norm(nn.Embedding(classes, width)) if classes else None

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        _check_labels(labels, self.classes)
        features = F.relu(self.blocks(images)).mean((2, 3))
        score = self.head(features)
        return score if self.projection is None else score + (self.projection(labels) * features).sum(1, keepdim=True)


class BigGANGenerator(ResNetGenerator):
    """Class-conditional BatchNorm in every block."""

    def __init__(self, classes: int = 10, latent: int = 128, width: int = 256, channels: int = 3) -> None:
        super().__init__(latent, width, channels, classes)


class BigGANDiscriminator(ResNetDiscriminator):
    """A projection head for the class."""

    def __init__(self, classes: int = 10, width: int = 128, channels: int = 3) -> None:
        super().__init__(width, channels, classes)

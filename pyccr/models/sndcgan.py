"""SNDCGAN (Miyato et al., 2018), for images whose side is a multiple of 8."""

from torch import nn
from torch.nn.utils import spectral_norm


class SNDCGANGenerator(nn.Sequential):
    def __init__(self, latent: int = 128, width: int = 64, side: int = 32, channels: int = 3) -> None:
        start = _coarsest_side(side)
        layers: list[nn.Module] = [nn.Linear(latent, 8 * width * start**2), nn.Unflatten(1, (8 * width, start, start))]
        for wide in (8 * width, 4 * width, 2 * width):
            layers += nn.BatchNorm2d(wide), nn.ReLU(inplace=True), nn.ConvTranspose2d(wide, wide // 2, 4, 2, 1)
        layers += nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.Conv2d(width, channels, 3, padding=1), nn.Tanh()
        super().__init__(*layers)


class SNDCGANDiscriminator(nn.Sequential):
    def __init__(self, width: int = 64, side: int = 32, channels: int = 3) -> None:
        convolutions = [nn.Conv2d(channels, width, 3, padding=1)]
        for wide in (2 * width, 4 * width, 8 * width):
            convolutions += nn.Conv2d(wide // 2, wide, 4, 2, 1), nn.Conv2d(wide, wide, 3, padding=1)
        layers = [layer for conv in convolutions for layer in (spectral_norm(conv), nn.LeakyReLU(0.1, inplace=True))]
        super().__init__(*layers, nn.Flatten(), spectral_norm(nn.Linear(8 * width * _coarsest_side(side) ** 2, 1)))


def _coarsest_side(side: int) -> int:
    if side < 8 or side % 8:
        raise ValueError(f"side must be a positive multiple of 8, got {side}")
    return side // 8

"""The papers' networks, for examples and benchmarks."""

from pyccr.models.convlarge import ConvLarge
from pyccr.models.gpgan import GPGANDiscriminator, GPGANGenerator
from pyccr.models.resnet import BigGANDiscriminator, BigGANGenerator, ResNetDiscriminator, ResNetGenerator
from pyccr.models.sndcgan import SNDCGANDiscriminator, SNDCGANGenerator

__all__ = [
    "BigGANDiscriminator",
    "BigGANGenerator",
    "ConvLarge",
    "GPGANDiscriminator",
    "GPGANGenerator",
    "ResNetDiscriminator",
    "ResNetGenerator",
    "SNDCGANDiscriminator",
    "SNDCGANGenerator",
]

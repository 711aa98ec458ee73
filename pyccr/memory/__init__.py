"""GAN Memory: a frozen source network, and a small trained style for each task."""

from pyccr.memory.gan_memory import GANMemory
from pyccr.memory.layers import AdaFM, FiLM, MAdaFM, MFiLM
from pyccr.memory.rehearsal import Rehearsal

__all__ = ["AdaFM", "FiLM", "GANMemory", "MAdaFM", "MFiLM", "Rehearsal"]

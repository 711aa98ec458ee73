"""Consistency regularization for GANs."""

from pyccr.gan.regularizer import BCR, CR, ICR, ZCR, DiscriminatorResult, GeneratorResult

__all__ = ["BCR", "CR", "ICR", "ZCR", "DiscriminatorResult", "GeneratorResult"]

"""Random transforms of a batch, drawn for each sample."""

from pyccr.augment.basic import Augment, is_fused, transform_batch
from pyccr.augment.rand_augment import RandAugment

__all__ = ["Augment", "RandAugment", "is_fused", "transform_batch"]

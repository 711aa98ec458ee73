"""The paired pass: the results of separate calls to a network, from as few calls as is exact and fast."""

from pyccr.pairing.pairing import Pairing
from pyccr.pairing.views import Augmentation, View, augment_views

__all__ = ["Augmentation", "Pairing", "View", "augment_views"]

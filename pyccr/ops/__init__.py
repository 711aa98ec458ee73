"""The fused ops: checks, allocation and autograd around the kernels."""

from pyccr.ops.l2_consistency import l2_consistency, l2_terms
from pyccr.ops.modulate import modulate, modulate_many
from pyccr.ops.normalize_add import normalize_add
from pyccr.ops.paired_batch import paired_batch
from pyccr.ops.pseudo_label_loss import pseudo_label_loss
from pyccr.ops.softmax_losses import entropy, softmax_kl, softmax_mse
from pyccr.ops.spectral_norm import spectral_norm
from pyccr.ops.temporal_ensemble import temporal_ensemble

__all__ = [
    "entropy",
    "l2_consistency",
    "l2_terms",
    "modulate",
    "modulate_many",
    "normalize_add",
    "paired_batch",
    "pseudo_label_loss",
    "softmax_kl",
    "softmax_mse",
    "spectral_norm",
    "temporal_ensemble",
]

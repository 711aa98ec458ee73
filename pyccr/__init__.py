"""Fused kernels for consistency regularization."""

from pyccr import _pickle_migration, ops
from pyccr.augment import Augment, RandAugment
from pyccr.cuda_graph import capture_training_step
from pyccr.gan import BCR, CR, ICR, ZCR
from pyccr.memory import AdaFM, FiLM, GANMemory, MAdaFM, MFiLM, Rehearsal
from pyccr.semi import (
    EMA,
    VAT,
    AdversarialTraining,
    FixMatch,
    MeanTeacher,
    PiModel,
    TemporalEnsemble,
    ramp_down,
    ramp_up,
    stepped_decay,
    warmed_decay,
)
from pyccr.spectral_norm import fuse_spectral_norm, unfuse_spectral_norm

__all__ = [
    "BCR",
    "CR",
    "EMA",
    "ICR",
    "VAT",
    "ZCR",
    "AdaFM",
    "AdversarialTraining",
    "Augment",
    "FiLM",
    "FixMatch",
    "GANMemory",
    "MAdaFM",
    "MFiLM",
    "MeanTeacher",
    "PiModel",
    "RandAugment",
    "Rehearsal",
    "TemporalEnsemble",
    "capture_training_step",
    "fuse_spectral_norm",
    "ops",
    "ramp_down",
    "ramp_up",
    "stepped_decay",
    "unfuse_spectral_norm",
    "warmed_decay",
]

_pickle_migration.register_old_names()

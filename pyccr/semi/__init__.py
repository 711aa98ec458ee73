"""Consistency regularization for classifiers."""

from pyccr.semi.adversarial import VAT, AdversarialResult, AdversarialTraining
from pyccr.semi.classifier import ConsistencyResult
from pyccr.semi.ema import EMA
from pyccr.semi.ensemble import EnsembleResult, TemporalEnsemble
from pyccr.semi.fixmatch import FixMatch, FixMatchResult
from pyccr.semi.mean_teacher import MeanTeacher
from pyccr.semi.pi_model import PiModel
from pyccr.semi.schedules import ramp_down, ramp_up, stepped_decay, warmed_decay

__all__ = [
    "EMA",
    "VAT",
    "AdversarialResult",
    "AdversarialTraining",
    "ConsistencyResult",
    "EnsembleResult",
    "FixMatch",
    "FixMatchResult",
    "MeanTeacher",
    "PiModel",
    "TemporalEnsemble",
    "ramp_down",
    "ramp_up",
    "stepped_decay",
    "warmed_decay",
]

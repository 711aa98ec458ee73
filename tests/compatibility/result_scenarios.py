"""Scenarios for the named tuples that the regularizers and ops return. A pickle stores their fields by position."""

import torch
from torch import nn

import pyccr
from pyccr import ops
from tests.compatibility.gan_scenarios import IMAGES
from tests.compatibility.scenario import PICKLE, Scenario, get_attributes, make_input, skip_training
from tests.compatibility.semi_scenarios import create_classifier

MATRIX = make_input(4, 3)


def create_ensemble_result():
    ensemble = pyccr.TemporalEnsemble(4, 3)
    ensemble(MATRIX, torch.arange(4))
    return ensemble(-MATRIX, torch.arange(4))


def make_result_scenario(create, *field_names):
    return Scenario(create, skip_training, lambda result: get_attributes(result, *field_names), (PICKLE,))


SCENARIOS = {
    "discriminator_result": make_result_scenario(
        lambda: pyccr.BCR()(create_classifier(), IMAGES, -IMAGES), "real", "fake", "penalty", "terms"
    ),
    "generator_result": make_result_scenario(
        lambda: pyccr.ZCR().generate(nn.Linear(3, 5), MATRIX), "fake", "neighbor", "penalty", "terms", "output"
    ),
    "consistency_result": make_result_scenario(
        lambda: pyccr.PiModel(pyccr.Augment())(create_classifier(), IMAGES),
        *("logits", "penalty", "target_logits", "output"),
    ),
    "adversarial_result": make_result_scenario(
        lambda: pyccr.VAT(0.5)(nn.Linear(3, 2), MATRIX), "penalty", "perturbation", "terms"
    ),
    "ensemble_result": make_result_scenario(create_ensemble_result, "penalty"),
    "l2_terms_result": make_result_scenario(lambda: ops.l2_terms([(MATRIX, -MATRIX)], [3.0]), "total", "means"),
    "normalize_add_result": make_result_scenario(lambda: ops.normalize_add(MATRIX, -MATRIX, 2), "x", "perturbation"),
    "spectral_norm_result": make_result_scenario(
        lambda: ops.spectral_norm([(MATRIX, torch.ones(4), torch.ones(3))]), "weights", "vectors"
    ),
}

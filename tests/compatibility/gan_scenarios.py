"""Scenarios for `Augment`, the GAN regularizers and the fused spectral norm."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm

import pyccr
from tests.compatibility.scenario import (
    PICKLE,
    STATE_DICT,
    Scenario,
    evaluate_network,
    fill_parameters,
    fit_network,
    get_attributes,
    make_input,
    run_sgd_step,
    skip_training,
)

IMAGES = make_input(4, 3, 8, 8)


def create_flip():
    """Return an `Augment` whose output does not depend on its draw."""
    return pyccr.Augment(flip=1, shift=0)


def evaluate_augment(augment):
    settings = get_attributes(augment, "flip", "shift", "border", "cutout", "brightness", "saturation", "contrast")
    settings |= get_attributes(augment, "noise", "round_shift")
    augment.noise = 0  # The noise values are a random sequence.
    # One value for all columns of a sample, so that the output does not depend on their number or order.
    draw = augment.draw(IMAGES).copy_(torch.tensor([[0.1], [0.35], [0.6], [0.9]]))
    return settings | {"images": augment(IMAGES, draw)}


def run_regularizer_step(regularizer):
    generator = fill_parameters(nn.Sequential(nn.Linear(4, 192), nn.Tanh(), nn.Unflatten(1, (3, 8, 8))))
    network = fill_parameters(nn.Sequential(nn.Conv2d(3, 4, 4, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(64, 1)))

    def discriminate(images):
        scores = network(images)
        return scores if regularizer.select is None else {"scores": scores, "unused": 2 * scores}

    generated = regularizer.generate(generator, make_input(4, 4))
    fake, neighbor = generated.fake.detach(), make_input(4, 3, 8, 8, seed=1)
    result = regularizer(discriminate, IMAGES, fake, neighbor)
    run_sgd_step(network, result.penalty, learning_rate=0.001)
    outputs = {"images": fake, "updated_scores": network(IMAGES)}
    if generated.neighbor is not None:  # The neighbor is random, but this ratio is -lambda_gen.
        outputs["generator_weight"] = generated.penalty / F.mse_loss(generated.fake, generated.neighbor)
    outputs |= get_attributes(regularizer, "sigma", "shared_noise", "slice_size", "pair")
    return outputs | get_attributes(result, "real", "fake", "penalty", "terms")


def create_fused_network(apply_norm):
    return pyccr.fuse_spectral_norm(
        nn.Sequential(
            apply_norm(nn.Conv2d(3, 4, 4, 2, 1)),
            nn.Tanh(),
            apply_norm(nn.ConvTranspose2d(4, 2, 3), n_power_iterations=2),  # Its rows are dimension 1.
            nn.Tanh(),
            nn.Flatten(),
            apply_norm(nn.Linear(72, 3), eps=1e-6),
        )
    )


def make_fused_scenario(apply_norm, formats):
    return Scenario(
        functools.partial(create_fused_network, apply_norm),
        lambda network: fit_network(network, IMAGES),
        lambda network: evaluate_network(network, IMAGES) | {"first_layer": network[0].eval()(IMAGES)},
        formats,
    )


AUGMENTS = {
    "augment_default": pyccr.Augment,
    "augment_every_setting": lambda: pyccr.Augment(0.4, 0.2, "symmetric", 3, 0.5, 0.7, 0.9, 0.1, round_shift=True),
    "augment_policy": lambda: pyccr.Augment.from_policy("color,translation,cutout"),
}
REGULARIZERS = {
    "cr": lambda: pyccr.CR(3, augment=create_flip(), pair=False),
    "bcr": lambda: pyccr.BCR(3, 7, augment=create_flip(), select="scores", slice_size=8),
    "bcr_callable_augment": lambda: pyccr.BCR(2, 4, augment=torch.neg),
    "zcr": lambda: pyccr.ZCR(0.2, 4, 0.3, shared_noise=False),
    "icr": lambda: pyccr.ICR(2, 3, 0.1, 4, 0.25, augment=create_flip()),
    "icr_preset": lambda: pyccr.ICR.preset("resnet", augment=create_flip()),
}
SCENARIOS = {
    **{name: Scenario(create, skip_training, evaluate_augment) for name, create in AUGMENTS.items()},
    **{name: Scenario(create, run_regularizer_step, run_regularizer_step) for name, create in REGULARIZERS.items()},
    "fused_spectral_norm_hook": make_fused_scenario(spectral_norm, (PICKLE, STATE_DICT)),
    # torch cannot pickle a module that has a parametrization.
    "fused_spectral_norm_parametrization": make_fused_scenario(parametrizations.spectral_norm, (STATE_DICT,)),
}

"""Scenarios for the networks in `pyccr.models`."""

import torch

import pyccr
from pyccr import models
from tests.compatibility.scenario import Scenario, fit_network, make_input

LATENTS, IMAGES, LABELS = make_input(2, 4), make_input(2, 1, 16, 16), torch.tensor([2, 0])


def make_model_scenario(create, *inputs):
    """The evaluation has no backward pass, because the gradient of ReLU is discontinuous under rounding errors."""
    return Scenario(
        create,
        lambda network: fit_network(network, *inputs),
        lambda network: {"eval": network.eval()(*inputs), "train": network.train()(*inputs)},
    )


SCENARIOS = {
    "sndcgan_generator": make_model_scenario(lambda: models.SNDCGANGenerator(4, 1, 16, 1), LATENTS),
    "sndcgan_discriminator": make_model_scenario(lambda: models.SNDCGANDiscriminator(1, 16, 1), IMAGES),
    "resnet_generator": make_model_scenario(lambda: models.ResNetGenerator(4, 2, 1), LATENTS),
    "resnet_discriminator": make_model_scenario(lambda: models.ResNetDiscriminator(4, 1), IMAGES),
    "biggan_generator": make_model_scenario(lambda: models.BigGANGenerator(3, 4, 2, 1), LATENTS, LABELS),
    "biggan_discriminator": make_model_scenario(lambda: models.BigGANDiscriminator(3, 4, 1), IMAGES, LABELS),
    "biggan_discriminator_fused": make_model_scenario(
        lambda: pyccr.fuse_spectral_norm(models.BigGANDiscriminator(3, 4, 1)), IMAGES, LABELS
    ),
    "gpgan_generator": make_model_scenario(lambda: models.GPGANGenerator(4, 16, 1, 1), LATENTS),
    "gpgan_discriminator": make_model_scenario(lambda: models.GPGANDiscriminator(16, 1, 1), IMAGES),
    # Its training mode is random.
    "convlarge": Scenario(
        lambda: models.ConvLarge(3, 1, 2, noise=0.2),
        lambda network: fit_network(network, IMAGES, step_count=30),
        lambda network: {"eval": network.eval()(IMAGES), "noise": network.noise},
    ),
}

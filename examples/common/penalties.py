"""Gradient penalties in plain PyTorch: the baselines for consistency regularization.

Each takes D as a function of images, the real and the fake batch, and D's scores for both.
"""

import torch


def _squared_slope(scores, images):
    (gradient,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
    return gradient.square().sum((1, 2, 3))


def _unit_slope_between(D, start, end):
    share = torch.rand(len(start), 1, 1, 1, device=start.device)
    images = torch.lerp(start, end, share).detach().requires_grad_()
    return (_squared_slope(D(images), images).clamp_min(1e-12).sqrt() - 1).square().mean()


def gradient_penalty(D, real, fake, on_real, on_fake):
    """WGAN-GP (Gulrajani et al., 2017): a slope of 1 between real and fake images."""
    return _unit_slope_between(D, real, fake)


def dragan(D, real, fake, on_real, on_fake):
    """DRAGAN (Kodali et al., 2017): a slope of 1 near the real images."""
    return _unit_slope_between(D, real, real + 0.5 * real.std() * torch.rand_like(real))


def jensen_shannon(D, real, fake, on_real, on_fake):
    """Roth et al. (2017): half the squared slope, weighted by the squared chance that D is wrong."""
    at_real = (-on_real).sigmoid().flatten().square() * _squared_slope(on_real, real)
    at_fake = on_fake.sigmoid().flatten().square() * _squared_slope(on_fake, fake)
    return (at_real.mean() + at_fake.mean()) / 2


def r1(D, real, fake, on_real, on_fake):
    """R1 (Mescheder et al., 2018) as the GAN Memory paper weighs it, with no factor of a half."""
    return _squared_slope(on_real, real).mean()


# For each penalty, whether it differentiates the scores by the real and by the fake images.
NEEDS_GRAD = {gradient_penalty: (False, False), dragan: (False, False), jensen_shannon: (True, True), r1: (True, False)}

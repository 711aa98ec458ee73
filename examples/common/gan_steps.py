"""The two steps of GAN training."""

import torch
import torch.nn.functional as F

from examples.common.penalties import NEEDS_GRAD

# name: (D's loss for scores that should be high, G's loss)
LOSSES = {
    "hinge": (lambda scores: F.relu(1 - scores), torch.neg),
    "non-saturating": (lambda scores: F.softplus(-scores), lambda scores: F.softplus(-scores)),
    "wasserstein": (torch.neg, torch.neg),
}


def adam(parameters, rate, betas=(0.5, 0.999), **options):
    return torch.optim.Adam(parameters, rate, betas=tuple(betas), fused=True, **options)


def discriminator_step(G, D, regularizer, optimizer, real, z, labels=(), loss="hinge", penalty=None, weight=0):
    """`labels` holds the batch's classes if G and D are conditional; `penalty` is one of `penalties`."""
    with torch.no_grad():
        gen = regularizer.generate(G, z, *labels)
    fake = gen.fake
    if penalty:
        real, fake = (images.detach().requires_grad_(on) for images, on in zip((real, fake), NEEDS_GRAD[penalty]))
    out = regularizer(D, real, fake, gen.neighbor, real_args=labels, fake_args=labels)
    log = {"D": LOSSES[loss][0](out.real).mean() + LOSSES[loss][0](-out.fake).mean()}
    total = log["D"] + out.penalty
    if penalty:
        log[penalty.__name__] = penalty(lambda images: D(images, *labels), real, fake, out.real, out.fake)
        total = total + weight * log[penalty.__name__]
    _descend(optimizer, total)
    return {name: value.detach() for name, value in log.items()} | out.terms


def generator_step(G, D, regularizer, optimizer, z, labels=(), loss="hinge", penalty=None):
    """`penalty()` is a further term, which is computed after G's pass."""
    gen = regularizer.generate(G, z, *labels)
    value = LOSSES[loss][1](D(gen.fake, *labels)).mean()
    _descend(optimizer, value + gen.penalty + penalty() if penalty else value + gen.penalty)
    return {"G": value.detach(), **gen.terms}


def _descend(optimizer, loss):
    optimizer.zero_grad()
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    loss.backward(inputs=trained)  # neither the other network nor the images need a gradient
    optimizer.step()

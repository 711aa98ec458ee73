"""GAN training steps, each in three implementations: pyccr, one call on concatenated views, and separate calls."""

import torch
import torch.nn.functional as F

import pyccr
from benchmarks import peers

LATENT_SIZE = 128
# The defaults of pyccr.ICR.
LAMBDA_BCR, SIGMA, LAMBDA_DIS, LAMBDA_GEN = 10, 0.03, 5, 0.5


def score_separately(D, views, labels):
    return [D(view, *labels) for view in views]


def score_concatenated(D, views, labels):
    """One call. It is valid if `D` processes each sample independently."""
    return D(torch.cat(views), *(label.repeat(len(views)) for label in labels)).chunk(len(views))


def score_interleaved(D, views, labels):
    """One call in the sample order that keeps each group of StyleGAN's minibatch deviation within one view."""
    batch = torch.stack(views, 1).flatten(0, 1)
    scores = D(batch, *(label.repeat_interleave(len(views)) for label in labels))
    return scores.unflatten(0, (-1, len(views))).unbind(1)


def compute_hinge_loss(real_scores, fake_scores):
    return F.relu(1 - real_scores).mean() + F.relu(1 + fake_scores).mean()


def make_baseline_regularizer(D, score_views, augment=peers.best_flip_and_shift):
    """Return a function that computes D(real), D(fake) and bCR's penalty, or ICR's if it is given `neighbor`."""

    def regularize(real, fake, neighbor=None, labels=()):
        views = [real, fake, *augment(torch.cat([real, fake])).chunk(2), *([] if neighbor is None else [neighbor])]
        scores = score_views(D, views, labels)
        penalty = LAMBDA_BCR * (F.mse_loss(scores[0], scores[2]) + F.mse_loss(scores[1], scores[3]))
        if neighbor is not None:
            penalty = penalty + LAMBDA_DIS * F.mse_loss(scores[1], scores[4])
        return scores[0], scores[1], penalty

    return regularize


def make_pyccr_regularizer(D, regularizer):
    """Return `regularizer` with the signature of `make_baseline_regularizer`'s function."""

    def regularize(real, fake, neighbor=None, labels=()):
        result = regularizer(D, real, fake, neighbor, real_args=labels, fake_args=labels)
        return result.real, result.fake, result.penalty

    return regularize


def make_bcr_step(D, regularize, real, fake, labels=(), *, use_r1=False, is_compiled=False):
    """Return a function that runs the forward and backward pass of D's loss. With `use_r1`, `real` needs a gradient."""

    def compute_loss():
        real_scores, fake_scores, penalty = regularize(real, fake, labels=labels)
        if use_r1:
            penalty = penalty + torch.autograd.grad(real_scores.sum(), real, create_graph=True)[0].square().mean()
        return compute_hinge_loss(real_scores, fake_scores) + penalty

    loss_function = torch.compile(compute_loss, dynamic=False, fullgraph=True) if is_compiled else compute_loss

    def run_step():
        loss_function().backward()
        D.zero_grad()

    return run_step


def make_baseline_icr_step(G, D, real, score_views, labels=(), *, is_compiled=False, autocast_dtype=None):
    """Return one D update and one G update without pyccr. `is_compiled` compiles each loss as one graph."""

    def generate(z):
        fake, neighbor = G(z, *labels), G(z + SIGMA * torch.randn_like(z), *labels)  # Two calls: G has BatchNorm.
        return fake, neighbor, -LAMBDA_GEN * F.mse_loss(fake, neighbor)

    regularize = make_baseline_regularizer(D, score_views)
    return _make_icr_step(G, D, real, labels, generate, regularize, is_compiled, autocast_dtype)


def make_pyccr_icr_step(G, D, real, labels=(), *, backend=None, autocast_dtype=None):
    """Return the same step with `pyccr.ICR`. It fuses `D`'s spectral norms in place. `backend` compiles G and D."""
    icr = pyccr.ICR()
    pyccr.fuse_spectral_norm(D)
    if backend:
        G, D = (torch.compile(network, backend=backend, dynamic=False) for network in (G, D))

    def generate(z):
        result = icr.generate(G, z, *labels)
        return result.fake, result.neighbor, result.penalty

    return _make_icr_step(G, D, real, labels, generate, make_pyccr_regularizer(D, icr), False, autocast_dtype)


def _make_icr_step(G, D, real, labels, generate, regularize, compile_losses, autocast_dtype):
    device = real.device

    def compute_discriminator_loss(z):
        with torch.no_grad():
            fake, neighbor, _ = generate(z)
        real_scores, fake_scores, penalty = regularize(real, fake, neighbor, labels)
        return compute_hinge_loss(real_scores, fake_scores) + penalty

    def compute_generator_loss(z):
        fake, _, penalty = generate(z)
        return penalty - D(fake, *labels).mean()

    def make_update(network, compute_loss):
        options = {"betas": (0.5, 0.999), "fused": True, "capturable": device.type == "cuda"}
        optimizer = torch.optim.Adam(network.parameters(), 2e-4, **options)
        if compile_losses:
            compute_loss = torch.compile(compute_loss, dynamic=False, fullgraph=True)

        def run_update():
            D.requires_grad_(network is D)  # A compiled backward would compute D's gradients in G's update too.
            optimizer.zero_grad()
            # CUDA graph capture does not support autocast's weight cache.
            with torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None, cache_enabled=False):
                loss = compute_loss(torch.randn(len(real), LATENT_SIZE, device=device))
            loss.backward()
            optimizer.step()

        return run_update

    updates = make_update(D, compute_discriminator_loss), make_update(G, compute_generator_loss)

    def run_step():
        for run_update in updates:
            run_update()

    return run_step

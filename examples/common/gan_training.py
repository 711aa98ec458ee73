"""A GAN's networks and its training loop, both set by options."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pyccr
from examples.common import cli, gan_steps
from pyccr import models


def add_options(parser, networks):
    group = parser.add_argument_group("training")
    group.add_argument("--network", choices=networks, default="sndcgan", help="the architecture")
    group.add_argument("--width", type=cli.positive, default=16, help="the channels of G's narrowest layer")
    group.add_argument("--d-width", type=cli.positive, help="the same for D; by default G's")
    group.add_argument("--latent", type=cli.positive, default=32, help="the length of z")
    group.add_argument("--steps", type=cli.positive, default=1000, help="G's steps")
    group.add_argument("--d-steps", type=cli.positive, default=1, help="D's steps for each of G's")
    group.add_argument("--batch", type=cli.plural, default=32, help="images a step in each process")
    group.add_argument("--loss", choices=gan_steps.LOSSES, default="hinge", help="the adversarial loss")
    group.add_argument("--g-rate", type=cli.weight, default=3e-4, help="Adam's learning rate for G")
    group.add_argument("--d-rate", type=cli.weight, default=2e-3, help="the same for D")
    group.add_argument("--betas", type=cli.fraction, nargs=2, default=[0.0, 0.9], help="Adam's betas")
    group.add_argument("--ema", type=cli.fraction, default=0.99, help="the decay of G's average, which is the result")


def networks(options, images, classes=None, fused=True):
    """G and D for images like these. Only "biggan" takes labels, of that many classes."""
    _, channels, side, _ = images.shape
    latent, g_width, d_width = options.latent, options.width, options.d_width or options.width
    if options.network == "sndcgan":
        G = models.SNDCGANGenerator(latent, g_width, side, channels)
        D = models.SNDCGANDiscriminator(d_width, side, channels)
        _initialize(G, nn.init.normal_, std=0.02)
        _initialize(D, nn.init.orthogonal_)  # from torch's start, little of an image gets through a narrow D's norms
    elif options.network == "gpgan":
        if side not in (8, 16, 32, 64, 128, 256):
            raise SystemExit(f"--network gpgan needs a side that is a power of 2 up to 256, got {side}")
        G, D = (
            models.GPGANGenerator(latent, side, g_width, channels),
            models.GPGANDiscriminator(side, d_width, channels),
        )
    else:
        if side != 32:
            raise SystemExit(f"--network {options.network} needs --data with --side 32; these images have {side}")
        classes = classes if options.network == "biggan" else None
        G = models.ResNetGenerator(latent, g_width, channels, classes)
        D = models.ResNetDiscriminator(d_width, channels, classes)
    G, D = (net.to(images.device, memory_format=torch.channels_last) for net in (G, D))
    return G, pyccr.fuse_spectral_norm(D) if fused and options.network != "gpgan" else D


@torch.no_grad()
def _initialize(net, fill, **options):
    for layer in net.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)):
            fill(getattr(layer, "weight_orig", layer.weight), **options)
            layer.bias.zero_()


class Training:
    """Trains G and D on what `draw(n)` returns: n real images, then their labels if the networks take any.

    `d_penalty` is a penalty and its weight, `g_penalty(t)` a term for G's loss at step t, and `call(G, z, *labels)`
    runs a G that needs more than a plain call.
    """

    def __init__(self, options, G, D, regularizer, draw, d_penalty=(None, 0), g_penalty=None, call=None):
        self.options, self.regularizer, self.draw = options, regularizer, draw
        self.d_penalty, self.g_penalty = d_penalty, g_penalty
        self.G, self.D, self.ema = G.train(), D.train(), pyccr.EMA(G, options.ema, buffers="average").eval()
        self.capture = getattr(options, "cuda_graph", False)
        self.g_optimizer, self.d_optimizer = (
            gan_steps.adam(net.parameters(), rate, options.betas, capturable=self.capture)
            for net, rate in ((G, options.g_rate), (D, options.d_rate))
        )
        self.shared_G, self.shared_D = (
            DistributedDataParallel(net) if dist.is_initialized() else net for net in (G, D)
        )
        if call:
            self.shared_G = functools.partial(call, self.shared_G)

    def _latents(self, like):
        return torch.randn(len(like), self.options.latent, device=like.device)

    def step(self, t=0):
        G, regularizer, loss = self.shared_G, self.regularizer, self.options.loss
        for _ in range(self.options.d_steps):
            real, *labels = self.draw(self.options.batch)
            log = gan_steps.discriminator_step(
                G,
                self.shared_D,
                regularizer,
                self.d_optimizer,
                real,
                self._latents(real),
                labels,
                loss,
                *self.d_penalty,
            )
        penalty = functools.partial(self.g_penalty, t) if self.g_penalty else None
        # D without its wrapper: this step gives it no gradients to share.
        log |= gan_steps.generator_step(
            G, self.D, regularizer, self.g_optimizer, self._latents(real), labels, loss, penalty
        )
        self.ema.update()
        return log

    def run(self, run, steps, score=None, evaluations=1):
        """Leaves G at its average, in eval mode. `score` is called with the average."""
        captured_step = pyccr.capture_training_step(self.step, ()) if self.capture else None
        state = [self.G, self.D, self.ema, self.g_optimizer, self.d_optimizer]
        step = (lambda t: captured_step()) if captured_step else self.step
        run.train(step, steps, state, score and functools.partial(score, self.ema.average), evaluations)
        self.G.eval().load_state_dict(self.ema.average.state_dict())

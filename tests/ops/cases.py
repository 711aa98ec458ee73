"""One call of each op, for the tests that all ops share."""

import torch

from pyccr import Augment, ops
from tests.ops.compare import LAYOUTS

EVERYTHING = Augment(cutout=0.3, brightness=1, saturation=1, contrast=1, noise=0.1)


def fixed_draw(x):
    return (torch.arange(20 * x.shape[0], device=x.device).view(-1, 10) * 0.618).frac()


# Each takes two tensors [N, C, H, W].
OPS = {
    "paired_batch": lambda a, b: ops.paired_batch(a, b, EVERYTHING, draw=fixed_draw(a)),
    "l2_consistency": lambda a, b: ops.l2_terms([(a, b), (a[:, 0, 0, :1], b[:, 1, 1, :1])], [2, 3]).total,
    "modulate": lambda a, b: ops.modulate_many([(a, b[..., 0, 0], b[..., 1, 1])] * 2)[1],
    "spectral_norm": lambda a, b: ops.spectral_norm([(a * b, a[:, 0, 0, 0], b[0].flatten())] * 2).weights[1],
    "softmax_mse": ops.softmax_mse,
    "softmax_kl": lambda a, b: ops.softmax_kl(a.flatten(1), b.flatten(1)),
    "pseudo_label_loss": lambda a, b: ops.pseudo_label_loss(a * b, b, 0.6).loss,
    "entropy": lambda a, b: ops.entropy(a[:, :, 0, 0] * b[:, :, 0, 0]),
}


def inputs(device="cpu", shape=(4, 3, 9, 10), layout="contiguous"):
    return [LAYOUTS[layout](torch.randn(shape, device=device)).requires_grad_() for _ in range(2)]


def value_and_gradients(op, tensors):
    output = op(*tensors)
    return output, *torch.autograd.grad(output, tensors, output.detach().cos())

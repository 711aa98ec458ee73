"""Small networks with the habits of real code bases. Each discriminator takes [N, 3, 8, 8] unless it says otherwise."""

import itertools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.jit._script import script  # torch 2.16 has no public alias for it
from torch.nn.utils import parametrizations, spectral_norm
from torch.utils.checkpoint import checkpoint


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def critic(*middle, wrap=lambda layer: layer, features=6):
    """A convolution to [N, 6, 4, 4], the middle layers, and a linear head."""
    middle = [layer if isinstance(layer, nn.Module) else Lambda(layer) for layer in middle]
    return nn.Sequential(
        wrap(nn.Conv2d(3, 6, 4, 2, 1)), *middle, nn.Softplus(), nn.Flatten(), wrap(nn.Linear(features * 16, 1))
    )


def minibatch_deviation(x, group=4):
    """StyleGAN's: over samples with equal index modulo N / group, appended as a channel."""
    group = torch.min(torch.as_tensor(group), torch.as_tensor(len(x)))
    deviation = (x.reshape(group, -1, *x.shape[1:]).var(0, correction=0) + 1e-8).sqrt().mean((1, 2, 3))
    return torch.cat([x, deviation.view(-1, 1, 1, 1).repeat(group, 1, *x.shape[2:]).to(x.dtype)], 1)


def batch_deviation(x):
    """ProGAN's: over the whole batch."""
    return torch.cat([x, x.std(0).mean().expand(len(x), 1, *x.shape[2:])], 1)


class DCGAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(3, 6, 4, 2, 1),
            nn.BatchNorm2d(6),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(6, 1, 4),
            nn.Sigmoid(),
        )

    def forward(self, x):
        return self.main(x).view(-1, 1).squeeze(1)


class Studio(nn.Module):
    """Labels, a flag, a dict, squeezed logits and torch's old spectral norm."""

    def __init__(self):
        super().__init__()
        self.body = critic(wrap=spectral_norm)
        self.embedding = spectral_norm(nn.Embedding(5, 96))
        self.classifier = nn.Linear(96, 5)

    def forward(self, x, label, is_fake=False):
        features = self.body[:-1](x)
        score = self.body[-1](features).squeeze() + (self.embedding(label) * features).sum(1)
        classes = self.classifier(features) * (2 if is_fake else 1) + F.one_hot(label, 5)
        return {"adv": score, "classes": classes, "label": label, "unused": None}


class Conditioned(nn.Module):
    """StyleGAN2-ADA's: a float condition that may have width 0, and channels_last inside."""

    def __init__(self):
        super().__init__()
        self.body = critic(minibatch_deviation, features=7)

    def forward(self, x, c):
        return self.body(x.contiguous(memory_format=torch.channels_last)) + c.sum(1, keepdim=True)


class WithLoss(nn.Module):
    """Logits, and a loss with no batch axis."""

    def __init__(self, constant):
        super().__init__()
        self.body, self.constant = critic(), constant

    def forward(self, x):
        score = self.body(x)
        return score.squeeze(), score.new_zeros(1) if self.constant else score.square().mean()


class OwnSpectralNorm(nn.Linear):
    """BigGAN's way: a subclass that advances a vector of its own, in place or by swapping its data."""

    def __init__(self, size, swaps):
        super().__init__(size, size)
        self.swaps = swaps
        self.register_buffer("u", torch.randn(size))

    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight, dim=0)
            u = F.normalize(self.weight @ v, dim=0)
            if self.swaps:
                self.u.data = u.clone()
            else:
                self.u[:] = u
        return F.linear(x, self.weight / (u @ self.weight @ v), self.bias)


class Gated(nn.Module):
    """A branch behind a gate that starts shut."""

    def __init__(self, branch):
        super().__init__()
        self.gate, self.branch = nn.Parameter(torch.zeros(())), branch

    def forward(self, x):
        return x + self.gate * self.branch(x)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Slotted:
    __slots__ = ("calls",)


class CountingElsewhere(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.array, self.slotted, self.log = np.zeros(1), Slotted(), []
        self.iterator = itertools.count(1) if where == "iterator" else None
        self.where, self.slotted.calls = where, 0

    def forward(self, x):
        self.array += self.where == "array"
        self.slotted.calls += self.where == "slots"
        self.log += [1] * (self.where == "list")
        return x * (next(self.iterator) if self.iterator else self.array[0] + self.slotted.calls + len(self.log))


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant=False):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Attention(nn.Module):
    def forward(self, x):
        tokens = x.flatten(2).mT[:, None].contiguous()
        return F.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0].mT.reshape(x.shape)


class ClipGradient(torch.autograd.Function):
    """Couples samples in the backward pass only, and only once the gradient is large."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1e3 / grad.norm()).clamp(max=1)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class ShiftGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.roll(1, 0))


class ContiguousBatchNorm(nn.BatchNorm2d):
    """Copies the strided views of an interleaved batch, as cuDNN does."""

    def forward(self, x):
        return super().forward(x.contiguous())


def normalize_groups(x, size):
    groups = x.unflatten(0, (-1, size))
    return ((groups - groups.mean(1, keepdim=True)) / (groups.var(1, keepdim=True) + 1e-2).sqrt()).flatten(0, 1)


def zero_negatives(x):
    x = x.clone()
    x[x < 0] = 0
    return x


def clip_gradient_in_hook(x):
    x.register_hook(lambda grad: grad * (1e3 / grad.norm()).clamp(max=1))
    return x


def add_seeded_noise(x):
    return x + torch.rand(x.shape, generator=torch.Generator().manual_seed(0))


def twice_normalized():
    norm = nn.BatchNorm2d(6)
    return critic(norm, nn.Tanh(), norm)


# name: (a discriminator, the calls that ICR's five views should take at batch 4)
DISCRIMINATORS = {
    "plain": (critic, 1),
    "spectral norm hook": (lambda: critic(wrap=spectral_norm), 1),
    "spectral norm parametrization": (lambda: critic(wrap=parametrizations.spectral_norm), 1),
    "weight norm": (lambda: critic(wrap=parametrizations.weight_norm), 1),
    "group norm and pooling": (lambda: critic(nn.GroupNorm(2, 6), nn.MaxPool2d(3, 1, 1), nn.InstanceNorm2d(6)), 1),
    "where": (lambda: critic(lambda x: torch.where(x > 0, x, 0.1 * x)), 1),
    "attention": (lambda: critic(Gated(Attention())), 1),
    "batch norm": (lambda: critic(nn.BatchNorm2d(6), wrap=spectral_norm), 1),
    "batch norm in eval mode": (lambda: critic(nn.BatchNorm2d(6)).eval(), 1),
    "batch norm without statistics": (lambda: critic(nn.BatchNorm2d(6, track_running_stats=False)).eval(), 1),
    "minibatch deviation": (lambda: critic(minibatch_deviation, features=7), 1),
    "minibatch deviation and batch norm": (lambda: critic(nn.BatchNorm2d(6), minibatch_deviation, features=7), 1),
    "minibatch deviation and contiguous batch norm": (
        lambda: critic(ContiguousBatchNorm(6), minibatch_deviation, features=7),
        1,
    ),
    "groups of consecutive samples": (lambda: critic(lambda x: normalize_groups(x, 4)), 1),
    "custom function": (lambda: critic(Doubling.apply, nn.MaxPool2d(3, 1, 1), nn.BatchNorm2d(6), Doubling.apply), 1),
    "masked assignment": (lambda: critic(zero_negatives), 1),
    "comparison as a number": (lambda: critic(lambda x: x * (x > 0).float()), 1),
    "recurrent": (lambda: critic(nn.Flatten(2), nn.GRU(16, 16, batch_first=True), lambda outputs: outputs[0]), 1),
    "checkpointed": (lambda: critic(Checkpointed(nn.Conv2d(6, 6, 1))), 1),
    "checkpointed batch norm": (lambda: critic(Checkpointed(nn.BatchNorm2d(6))), 5),
    "reentrant checkpoint": (lambda: critic(Checkpointed(nn.Conv2d(6, 6, 1), reentrant=True)), 5),
    "cumulative batch norm": (lambda: critic(nn.BatchNorm2d(6, momentum=None)), 1),
    "batch norm used twice": (twice_normalized, 5),
    "functional batch norm": (lambda: critic(lambda x: F.batch_norm(x, None, None, training=True)), 5),
    "instance norm with statistics": (lambda: critic(nn.InstanceNorm2d(6, track_running_stats=True)), 5),
    "batch deviation": (lambda: critic(batch_deviation, features=7, wrap=spectral_norm), 5),
    "gated batch mean": (lambda: critic(Gated(lambda x: x.mean(0))), 5),
    "gated batch size": (lambda: critic(Gated(lambda x: x / len(x))), 5),
    "gated position": (lambda: critic(Gated(lambda x: x * torch.arange(len(x)).view(-1, 1, 1, 1))), 5),
    "batch size as a tensor": (lambda: critic(lambda x: x * (1 + 0.05 / x.new_ones(len(x)).sum())), 5),
    "weak position": (
        lambda: critic(lambda x: x + torch.linspace(0, 1e-6, len(x), device=x.device).view(-1, 1, 1, 1)),
        5,
    ),
    "gradient of another sample": (lambda: critic(ShiftGradient.apply), 5),
    "dormant gradient hook": (lambda: critic(clip_gradient_in_hook), 5),
    "dormant median": (lambda: critic(lambda x: x + (x.nanmedian(0).values - 1e3).relu()), 5),
    "seeded noise": (lambda: critic(add_seeded_noise), 5),
    "dormant rescaling": (lambda: critic(lambda x: torch.where(x.max() > 1e3, x / 2, x)), 5),
    "dormant mask": (lambda: critic(lambda x: x * (1 + (x > 1e3).any().float())), 5),
    "dormant branch": (lambda: critic(lambda x: x - x.mean() if x.max() > 1e3 else x), 5),
    "dormant gradient clipping": (lambda: critic(ClipGradient.apply), 5),
    "hidden by nan_to_num": (lambda: critic(lambda x: x + (x.mean(0) - 1e3).relu().nan_to_num()), 5),
    "own spectral norm": (lambda: critic(OwnSpectralNorm(4, swaps=False)), 5),
    "own spectral norm, swapped": (lambda: critic(OwnSpectralNorm(4, swaps=True)), 5),
    "counter": (lambda: critic(Counting()), 5),
    **{
        f"counter in {where}": (lambda where=where: critic(CountingElsewhere(where)), 5)
        for where in ("array", "slots", "list", "iterator")
    },
    "TorchScript": (lambda: script(critic(nn.BatchNorm2d(6))), 5),
    "sequence-first transformer": (lambda: critic(nn.Flatten(2), nn.TransformerEncoderLayer(16, 2, 8, 0.0)), 5),
    "one torch draw a call": (lambda: critic(lambda x: x * torch.rand(())), 5),
    "one Python draw a call": (lambda: critic(lambda x: x * random.random()), 5),
    "mixup": (lambda: critic(lambda x: x + x[torch.rand(len(x)).argsort()]), 5),
    "lazy": (lambda: critic(nn.LazyConv2d(6, 1)), 5),
}


class StyleGenerator(nn.Module):
    """A list of latents, style mixing from Python's generator, layer noise, and (image, None) out."""

    def __init__(self, side=8):
        super().__init__()
        self.linear, self.side = nn.Linear(4, 3 * side**2), side

    def forward(self, styles):
        cut = random.randint(0, 4)
        image = self.linear(torch.cat([styles[0][:, :cut], styles[1][:, cut:]], 1)).view(-1, 3, self.side, self.side)
        return F.dropout(image, 0.2) + torch.randn_like(image[:, :1]), None


def dcgan_generator():
    """Takes [N, 4, 1, 1]."""
    return nn.Sequential(nn.ConvTranspose2d(4, 6, 4), nn.BatchNorm2d(6), nn.ELU(), nn.ConvTranspose2d(6, 3, 4, 2, 1))

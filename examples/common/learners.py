"""The ways in which one generator can learn a sequence of tasks."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from examples.common import data

NUCLEAR_EVERY = 10  # steps


def _linears(net):
    return [layer for layer in net.modules() if isinstance(layer, nn.Linear)]


class Projected(nn.Module):
    """Makes a discriminator conditional: adds the product of its features and a class's embedding to the score."""

    def __init__(self, net, classes):
        super().__init__()
        self.net, head = net, _linears(net)[-1]
        self.embedding = nn.utils.spectral_norm(nn.Embedding(classes, head.in_features, device=head.bias.device))

    def forward(self, images, labels):
        def project(head, inputs, score):
            return score + (self.embedding(labels) * inputs[0]).sum(1, keepdim=True)

        with _linears(self.net)[-1].register_forward_hook(project):
            return self.net(images)


class Biased(nn.Module):
    """Makes a generator conditional as GAN Memory does: with a bias for each class on its first linear layer."""

    def __init__(self, net, classes):
        super().__init__()
        self.net, first = net, _linears(net)[0]
        self.biases = nn.Parameter(first.bias.new_zeros(classes, first.out_features))

    def forward(self, z, labels):
        def shift(layer, inputs, output):
            return output + F.embedding(labels, self.biases)

        with _linears(self.net)[0].register_forward_hook(shift):
            return self.net(z)


class Learner:
    """Learns the tasks in a row from a copy of the source. Each task starts from the source's discriminator."""

    used = ()  # the options that only this method reads

    def __init__(self, sequence, name, seed):
        self.sequence, self.options, self.name, self.seed = sequence, sequence.options, name, seed
        self.G = copy.deepcopy(sequence.source[0])

    def learn(self, task):
        sequence = self.sequence
        run = sequence.new_run(f"{self.name}-seed{self.seed}-task{task + 1}", (self.seed, task), self.used)
        pixels, labels = sequence.images(sequence.dataset.train, task)
        D = Projected(copy.deepcopy(sequence.source[1]), sequence.size)
        self._train(run, task, D, data.Images(pixels, labels % sequence.size).draw)
        self.last_run = run

    @torch.no_grad()
    def sample(self, task, count):
        """Images of a task, and their labels within it, in equal shares."""
        labels = torch.arange(count, device=self.sequence.device) * self.sequence.size // count
        return self.generate(self.G, self.sequence.latents(count), labels, task=task), labels


class FineTuning(Learner):
    """All of G trains on each task."""

    def __init__(self, sequence, name, seed):
        super().__init__(sequence, name, seed)
        self.G = Biased(self.G, len(sequence.tasks) * sequence.size)

    def generate(self, G, z, labels, task):
        return G(z, labels + task * self.sequence.size)

    def _train(self, run, task, D, draw):
        self.sequence.training(self.G, D, draw, call=functools.partial(self.generate, task=task)).run(
            run, self.options.steps
        )

    def size(self, task):
        return sum(parameter.numel() for parameter in self.G.parameters())


class MeRGAN(FineTuning):
    """Replay alignment (Wu et al., 2018): on the earlier classes, G must match its copy from before the task."""

    used = ("replay_weight",)

    def _train(self, run, task, D, draw):
        if task == 0:
            return super()._train(run, task, D, draw)
        sequence, before, gaps = self.sequence, copy.deepcopy(self.G).eval(), []

        def call(G, z, labels):
            """One batch holds new and earlier classes, so that BatchNorm's statistics fit them all."""
            replayed = sequence.latents(len(z)), torch.randint_like(labels, task * sequence.size)
            new, old = G(torch.cat([z, replayed[0]]), torch.cat([labels + task * sequence.size, replayed[1]])).chunk(2)
            if torch.is_grad_enabled():
                with torch.no_grad():
                    target = before(*replayed)
                gaps.append(F.mse_loss(old, target))
            return new

        training = sequence.training(
            self.G, D, draw, call=call, g_penalty=lambda t: self.options.replay_weight * gaps.pop()
        )
        training.run(run, self.options.steps)


class Memory(Learner):
    """GAN Memory with dense styles."""

    used = ("frozen", "modulate_d")
    normalize, shared = True, False

    def __init__(self, sequence, name, seed):
        super().__init__(sequence, name, seed)
        # SNDCGAN's last convolution sets the colours, and has few weights.
        full = str(len(self.G) - 2) if self.options.network == "sndcgan" else None
        self.memory = pyccr.GANMemory(self.G, exclude=self.options.frozen, full=full, normalize=self.normalize)

    def generate(self, G, z, labels, task):
        with pyccr.GANMemory.of(G).use(self.sequence.names[task], labels=labels):
            return G(z)

    def _train(self, run, task, D, draw, penalty=None):
        self.memory.add_task(self.sequence.names[task], self.sequence.size, self.shared)
        if self.options.modulate_d:
            head = next(name for name, layer in D.named_modules() if layer is _linears(D)[-1])
            pyccr.GANMemory(D, full=[head, "embedding"], normalize=False).add_task("task")
        call = functools.partial(self.generate, task=task)
        self.sequence.training(self.G, D, draw, call=call, g_penalty=penalty).run(run, self.options.steps)
        self.memory.finish()

    def size(self, task):
        return self.memory.size(self.sequence.names[task])


class UnnormalizedMemory(Memory):
    """Plain AdaFM."""

    normalize = False


class CompressedMemory(Memory):
    """The tasks train under a low-rank penalty, and share a knowledge base."""

    used = (*Memory.used, "energy", "nuclear_weight")
    shared = True

    def _train(self, run, task, D, draw):
        def penalty(t):
            return 0 if t % NUCLEAR_EVERY else self.options.nuclear_weight * self.memory.penalty(weighted=True)

        super()._train(run, task, D, draw, penalty)
        self.memory.compress(self.options.energy, self.sequence.names[task])


LEARNERS = {
    "dense": Memory,
    "compressed": CompressedMemory,
    "unnormalized": UnnormalizedMemory,
    "fine-tuning": FineTuning,
    "mergan": MeRGAN,
}

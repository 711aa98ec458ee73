"""Small networks with the features of users' networks. Each maps [N, 8] to a batch."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, spectral_norm

from pyccr import GANMemory


def create_dcgan():
    return nn.Sequential(
        nn.Linear(8, 48),
        nn.Unflatten(1, (12, 2, 2)),
        nn.BatchNorm2d(12),
        nn.ConvTranspose2d(12, 16, 4, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.LeakyReLU(0.2),
        nn.Conv2d(16, 16, 3, padding=1, groups=2),
        nn.Conv2d(16, 3, 1),
    )


def create_1d_and_3d_network():
    shared = nn.Conv1d(2, 2, 3, padding=1)
    layers = nn.Unflatten(1, (2, 4)), shared, nn.BatchNorm1d(2), shared, nn.Unflatten(2, (1, 2, 2))
    return nn.Sequential(*layers, nn.ConvTranspose3d(2, 3, 2), nn.Conv3d(3, 1, 2))


def _create_normalized_network(norm):
    layers = norm(nn.Linear(8, 36)), nn.Unflatten(1, (4, 3, 3)), norm(nn.Conv2d(4, 6, 3)), nn.Flatten()
    return nn.Sequential(*layers, norm(nn.Linear(6, 1)))


def create_hooked_network():
    return _create_normalized_network(spectral_norm)


def create_parametrized_network():
    return _create_normalized_network(parametrizations.spectral_norm)


class RawConv(nn.Module):
    """A raw weight with a leading axis, and a run-time gain."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, 5, 4, 3, 3))
        self.scale = 1 / 6


class StyleNet(nn.Module):
    """Reads a child's weight without calling it, and rebinds a running mean."""

    def __init__(self):
        super().__init__()
        self.mapping, self.conv, self.embedding = nn.Linear(8, 4), RawConv(), nn.Embedding(3, 4)
        self.constant = nn.Parameter(torch.randn(1, 4, 4, 4))
        self.register_buffer("w_avg", torch.zeros(4))
        self.register_buffer("noise", torch.randn(2, 2))

    def forward(self, z):
        w = self.mapping(z) + self.embedding.weight[0]
        if self.training:
            self.w_avg = w.detach().mean(0).lerp(self.w_avg, 0.9)
        x = self.constant * (w - self.w_avg)[..., None, None]
        return F.conv2d(x, self.conv.weight[0] * self.conv.scale) + self.noise


class CustomSpectralNorm(nn.Linear):
    """A subclass whose spectral norm keeps its vector as a parameter and advances it in either mode."""

    def __init__(self):
        super().__init__(8, 5)
        self.u = nn.Parameter(torch.randn(5), requires_grad=False)

    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight, dim=0)
            u = F.normalize(self.weight @ v, dim=0)
            if self.training:
                self.u.data = u
        return F.linear(x, self.weight / (u @ self.weight @ v), self.bias)


class AttributeStatistics(nn.Linear):
    """Stores a running mean in a plain attribute, and a large constant in a buffer."""

    def __init__(self):
        super().__init__(8, 5)
        self.running_mean = torch.zeros(5)
        self.register_buffer("table", torch.randn(1000, 5))

    def forward(self, z):
        output = super().forward(z) + self.table[0]
        if self.training:
            self.running_mean = self.running_mean.lerp(output.detach().mean(0), 0.5)
        return output - self.running_mean


NETWORK_FACTORIES = [
    create_dcgan,
    create_1d_and_3d_network,
    create_hooked_network,
    create_parametrized_network,
    StyleNet,
    CustomSpectralNorm,
]
Z = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))


def create_source(create_network):
    """Return the same source network at every call."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        net = create_network()
    net(Z)
    return net


def generate_samples(net, training=False):
    with torch.no_grad():
        return net.train(training)(Z.to(next(net.buffers(), Z)))


def train_network(net, steps=3, optimizer=None):
    """Train every parameter, as a loop that is unaware of GAN Memory does."""
    net.train().requires_grad_(True)
    optimizer = optimizer or torch.optim.AdamW(net.parameters(), lr=0.02, weight_decay=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        output = net(torch.randn(6, 8).to(next(net.buffers())))
        (output - torch.randn_like(output)).square().mean().backward()
        optimizer.step()
    return optimizer


def create_memory(create_network=create_dcgan, names="ab", shared=False, **settings):
    memory = GANMemory(create_source(create_network), **settings)
    for name in names:
        memory.add_task(name, shared=shared)
        train_network(memory.net)
    return memory


def compute_outputs(memory, names=None):
    """Return the output of the source and of each task, in eval mode."""
    results = {}
    for name in [None, *memory.tasks] if names is None else names:
        with memory.use(name, labels=1 if name is not None and memory.num_classes(name) else None):
            results[name] = generate_samples(memory.net)
    return results


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def get_named_tensors(net):
    return dict(net.named_parameters()) | dict(net.named_buffers())


def get_frozen_tensors(net):
    """Return copies of the source's and the finished tasks' tensors."""
    return {name: tensor.clone() for name, tensor in net.named_buffers() if hasattr(tensor, "is_write_protected")}


def add_trained_task(memory, name, **options):
    memory.add_task(name, **options)
    with memory.use(name, labels=1 if options.get("num_classes") else None):
        train_network(memory.net, 2)


def create_memory_with_every_task_kind(create_network=create_dcgan):
    memory = GANMemory(create_source(create_network))
    for name, options, energy in [
        ("dense", {}, None),
        ("compressed", {}, 0.4),
        ("conditional", {"num_classes": 3}, None),
        ("shared", {"shared": True}, 0.4),
        ("newest", {"shared": True}, None),
    ]:
        add_trained_task(memory, name, **options)
        if energy:
            memory.compress(energy)
    return memory

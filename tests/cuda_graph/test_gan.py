"""Captured steps with the GAN regularizers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from tests.cuda_graph.compare import assert_matches_eager, create_adam


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.3 * torch.randn_like(x)


class GanTrainer:
    has_noise = False

    def __init__(self, device):
        self.device, self.regularizer = device, pyccr.ICR(sigma=0.3)
        self.G = nn.Sequential(
            nn.Linear(4, 192, bias=False),
            nn.Unflatten(1, (3, 8, 8)),
            nn.BatchNorm2d(3),
            Noise() if self.has_noise else nn.Identity(),
            nn.Tanh(),
        ).to(device)
        convolution = nn.utils.spectral_norm(nn.Conv2d(3, 4, 3))
        self.D = pyccr.fuse_spectral_norm(nn.Sequential(convolution, nn.SiLU(), nn.Flatten(), nn.Linear(144, 1)))
        self.g_optimizer, self.d_optimizer = create_adam(self.G, device), create_adam(self.D.to(device), device)
        self.parts = [self.G, self.D, self.g_optimizer, self.d_optimizer]

    def create_args(self, index):
        return (torch.rand(4, 3, 8, 8, device=self.device),)

    def compute_discriminator_result(self, real, fake, neighbor):
        return self.regularizer(self.D, real, fake, neighbor)

    def step(self, real):
        with torch.no_grad():
            generated = self.regularizer.generate(self.G, torch.randn(4, 4, device=self.device))
        result = self.compute_discriminator_result(real, generated.fake, generated.neighbor)
        self.d_optimizer.zero_grad()
        (F.softplus(-result.real).mean() + F.softplus(result.fake).mean() + result.penalty).backward()
        self.d_optimizer.step()
        generated = self.regularizer.generate(self.G, torch.randn(4, 4, device=self.device))
        self.g_optimizer.zero_grad()
        (generated.penalty - self.D(generated.fake).mean()).backward()
        self.g_optimizer.step()
        return result.penalty.detach(), generated.penalty.detach(), result.terms


class NoisyGanTrainer(GanTrainer):
    has_noise = True


class CompiledGanTrainer(GanTrainer):
    def __init__(self, device):
        super().__init__(device)
        torch.compiler.reset()
        self.compute_discriminator_result = torch.compile(self.compute_discriminator_result, backend="aot_eager")


def schedule_weights(trainer, index):
    for name in trainer.regularizer.device_settings:
        setattr(trainer.regularizer, name, getattr(trainer.regularizer, name) * 0.8)


@pytest.mark.parametrize("create_trainer", [GanTrainer, NoisyGanTrainer, CompiledGanTrainer])
def test_replays_follow_the_weights_and_draw_as_eager_steps_do(generator, create_trainer):
    assert assert_matches_eager(create_trainer, generator, schedule_weights) == []


CHANGES = {
    "a term is switched off": lambda regularizer: setattr(regularizer, "lambda_fake", 0),
    "shift": lambda regularizer: setattr(regularizer.augment, "shift", 3),
    "augment": lambda regularizer: setattr(regularizer, "augment", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_settings_cause_a_new_capture(generator, change):
    def before_step(trainer, index):
        if index == 5:
            CHANGES[change](trainer.regularizer)

    assert assert_matches_eager(GanTrainer, generator, before_step, step_count=10) == [5, 6, 7, 8]


def test_a_weight_that_the_step_itself_changes_is_named(generator):
    trainer = GanTrainer(generator.device)
    step = pyccr.capture_training_step(
        lambda x: (schedule_weights(trainer, 0), trainer.step(x)), trainer.create_args(0)
    )
    with pytest.raises(RuntimeError, match=r"changes ICR.lambda_real"):
        [step(*trainer.create_args(0)) for _ in range(3)]


def test_copies_of_a_regularizer_have_their_own_weights(generator):
    trainer = GanTrainer(generator.device)
    trainer.step(*trainer.create_args(0))
    for duplicate in copy.copy(trainer.regularizer), pickle.loads(pickle.dumps(trainer.regularizer)):
        assert not any(isinstance(value, torch.Tensor) for value in vars(duplicate).values())


@pytest.mark.gpu
def test_a_graph_of_the_users_own_follows_the_weights():
    D, images = nn.Sequential(nn.Flatten(), nn.Linear(192, 1)).cuda(), torch.randn(2, 8, 3, 8, 8, device="cuda")
    regularizer, graph = pyccr.CR(lambda_real=10), torch.cuda.CUDAGraph()
    with torch.no_grad():
        regularizer(D, *images)
        with torch.cuda.graph(graph):
            result = regularizer(D, *images)
    regularizer.lambda_real = 3
    graph.replay()
    torch.testing.assert_close(result.penalty, 3 * result.terms["real"])

"""capture_training_step with GAN Memory."""

import torch
from torch import nn

import pyccr
from tests.cuda_graph.compare import assert_matches_eager, create_adam


class Trainer:
    def __init__(self, device):
        self.device = device
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).to(device)
        self.memory = pyccr.GANMemory(self.net)
        self.add_task("a")
        self.add_task("b")

    def add_task(self, name):
        self.memory.add_task(name, num_classes=3)
        self.optimizer = create_adam(self.net, self.device)
        self.parts = self.net, self.optimizer

    def create_args(self, index):
        return torch.randn(5, 4, device=self.device), torch.randint(3, (5,), device=self.device)

    def step(self, z, labels):
        self.optimizer.zero_grad()
        with self.memory.use("a", labels=labels), torch.no_grad():
            target = self.net(z) + 1
        with self.memory.use(self.memory.active, labels=labels):
            loss = (self.net(z) - target).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss


def test_a_use_block_between_steps_keeps_the_graph(generator):
    def sample_source(trainer, index):
        with trainer.memory.use(None):
            trainer.net(torch.ones(2, 4, device=trainer.device))

    assert assert_matches_eager(Trainer, generator, sample_source) == []


def test_a_new_selection_or_task_is_captured_again(generator):
    def change_selection(trainer, index):
        if index == 5:
            trainer.memory.use({"a": 0.5, "b": 0.5})
        if index == 12:
            trainer.add_task("c")

    python_run_indices = assert_matches_eager(Trainer, generator, change_selection, step_count=19)
    assert {5, 12} <= set(python_run_indices) and not {11, 18} & set(python_run_indices)

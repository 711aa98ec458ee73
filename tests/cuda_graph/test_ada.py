"""ADA and its controller within capture_training_step."""

import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from tests.cuda_graph.compare import assert_matches_eager, create_adam


class Trainer:
    def __init__(self, device):
        self.device = device
        self.D = nn.Sequential(nn.Flatten(), nn.Linear(192, 1)).to(device)
        self.D[1].bias.data.fill_(10)  # every logit is positive, so p rises
        self.ada = pyccr.ADA("bgcnc", p=0.1, ramp_image_count=100, update_interval=3)
        self.optimizer = create_adam(self.D, device)
        self.parts = self.D, self.optimizer, self.ada

    def create_args(self, index):
        return (torch.randn(4, 3, 8, 8, device=self.device),)

    def step(self, real):
        self.optimizer.zero_grad()
        images = self.ada(real)
        logits = self.D(images)
        F.softplus(logits).mean().backward()
        self.optimizer.step()
        self.ada.update(logits)
        return images, self.ada.p.clone()


def test_replays_follow_the_controller_and_assignments(generator):
    def assign_p(trainer, index):
        if index == 7:
            assert trainer.ada.p > 0.3
            trainer.ada.p = 0.7

    assert assert_matches_eager(Trainer, generator, assign_p, step_count=11) == []


def test_a_new_policy_takes_effect(generator):
    def assign_policy(trainer, index):
        if index == 5:
            trainer.ada.policy, trainer.ada.p = "blit", 1

    assert assert_matches_eager(Trainer, generator, assign_policy)

"""Small classifiers for 1x8x8 images."""

import copy

import torch
from torch import nn


def create_classifier(norm=True, dropout=0.3, dense=False):
    layers = [nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6) if norm else nn.Identity(), nn.Tanh()]
    head = [nn.Conv2d(6, 4, 1)] if dense else [nn.Flatten(), nn.Linear(6 * 64, 4)]
    return nn.Sequential(*layers, nn.Dropout(dropout), *head)


class Conditional(nn.Module):
    """Takes more arguments, and returns more than logits."""

    def __init__(self):
        super().__init__()
        self.body = create_classifier(dropout=0)

    def forward(self, x, offsets, *, gain):
        return {"features": x.flatten(1), "logits": gain * self.body(x) + offsets}


def create_images(count=6, device="cpu"):
    return torch.randn(count, 1, 8, 8, device=device)


def compute_gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


def copy_state_dict(module):
    return copy.deepcopy(module.state_dict())


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)

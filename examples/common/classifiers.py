"""A small classifier, and plain supervised training."""

import torch
import torch.nn.functional as F
from torch import nn

import pyccr

EVALUATION_BATCH = 250


def small_network(images, classes, width, dropout=0.3):
    """Three strided convolutions. All but the last layer give 16 * width features."""
    layers = []
    for inputs, outputs in (images.shape[1], width), (width, 2 * width), (2 * width, 4 * width):
        layers += nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, True)
    layers += nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(dropout), nn.Linear(16 * width, classes)
    return nn.Sequential(*layers).to(images.device, memory_format=torch.channels_last)


class Descent:
    """Adam, with a rate that ramps down over the last share of the steps."""

    def __init__(self, model, rate, steps, ramp_down=0.25):
        self.optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        self.rate_at = lambda t: rate * pyccr.ramp_down(t, steps, ramp_down * steps)

    def step(self, t, loss):
        self.optimizer.param_groups[0]["lr"] = self.rate_at(t)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def fit(run, model, batch, augment, steps, rate, penalty=None):
    """Trains on the images and labels that batch() returns."""
    descent = Descent(model.train(), rate, steps)

    def step(t):
        x, y = batch()
        terms = {"loss": F.cross_entropy(model(augment(x)), y)} | ({"penalty": penalty()} if penalty else {})
        descent.step(t, sum(terms.values()))
        return terms

    run.train(step, steps, [model, descent.optimizer])


@torch.no_grad()
def error(model, images):
    """In percent, over the images that have a class. The model's mode is kept."""
    images, training = images.at(images.labels >= 0), model.training
    guesses = torch.cat([model.eval()(part).argmax(1) for part in images.pixels.split(EVALUATION_BATCH)])
    model.train(training)
    return 100 * (guesses != images.labels).float().mean().item()

"""The definition of a compatibility scenario, and the deterministic inputs and training that scenarios share.

No expected output may depend on a random generator: its sequence, and the order in which pyccr draws from it, may
change between releases. The networks use torch's own classes and smooth activations, so rounding errors stay small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

PICKLE, STATE_DICT, TASK_FILE = "pickle", "state_dict", "task_file"


@dataclass(frozen=True)
class Scenario:
    """An object that a user trains, saves and uses again.

    Attributes:
        create: Returns the untrained object.
        train: Trains the object in place, before it is saved.
        evaluate: Returns the outputs to compare, by name. It may continue to train the object.
        formats: The formats in which the object is saved.
        create_source: For `TASK_FILE`, returns the network before its conversion.
    """

    create: Callable[[], Any]
    train: Callable[[Any], object]
    evaluate: Callable[[Any], dict[str, Any]]
    formats: tuple[str, ...] = (PICKLE, STATE_DICT)
    create_source: Callable[[], nn.Module] | None = None


def make_input(*shape, seed=0):
    """Return pseudo-random values in [-1, 1) from integer arithmetic, which is exact on every processor."""
    index = torch.arange(math.prod(shape)) + 1009 * seed + 17
    return ((index * index * 7919 + index * 104729) % 2003 / 1001.5 - 1).view(shape)


def fill_parameters(network):
    """Give every parameter of `network` a fixed value, and return `network`."""
    with torch.no_grad():
        for seed, parameter in enumerate(network.parameters()):
            parameter.copy_(0.5 * make_input(*parameter.shape, seed=seed))
    return network


def run_sgd_step(network, loss, learning_rate=0.2):
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients):
            parameter.sub_(gradient, alpha=learning_rate)


def fit_network(network, *inputs, step_count=2, seed=0):
    """Run SGD steps in training mode toward a fixed target that `seed` selects."""
    for _ in range(step_count):
        output = network.train()(*inputs)
        run_sgd_step(network, (output - make_input(*output.shape, seed=100 + seed)).square().mean())


def evaluate_network(network, *inputs):
    """Return the outputs in both modes, and after one more training step."""
    outputs = {"eval": network.eval()(*inputs), "train": network.train()(*inputs)}
    fit_network(network, *inputs, step_count=1)
    return outputs | {"resumed": network.eval()(*inputs)}


def get_attributes(instance, *names):
    return {name: getattr(instance, name) for name in names}


def skip_training(instance):
    """The `train` function of an object that has no state."""

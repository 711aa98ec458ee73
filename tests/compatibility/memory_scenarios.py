"""Scenarios for `GANMemory` with every kind of task, `Rehearsal` and the single modulated layers."""

import functools

import torch
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm

import pyccr
from tests.compatibility.scenario import (
    PICKLE,
    STATE_DICT,
    TASK_FILE,
    Scenario,
    evaluate_network,
    fit_network,
    get_attributes,
    make_input,
)

INPUTS = make_input(4, 6, 2, 2)
LABELS = torch.tensor([2, 0, 1, 2])

# name: (arguments of add_task, energy for compress or None)
TASK_KINDS = {
    "dense": ({}, None),
    "compressed": ({}, 0.5),
    "conditional": ({"num_classes": 3}, None),
    "conditional_convolution": ({"num_classes": 3, "class_layer": "5"}, 0.5),
    "shared_first": ({"shared": True}, 0.5),
    "shared_second": ({"shared": True}, 0.8),
    "shared_uncompressed": ({"shared": True}, None),
}


def create_generator():
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(24, 24),
        nn.Unflatten(1, (6, 2, 2)),
        nn.BatchNorm2d(6),
        nn.Tanh(),
        nn.ConvTranspose2d(6, 6, 4, 2, 1),
        nn.Tanh(),
        nn.Conv2d(6, 6, 3, padding=1, bias=False),
        nn.Conv2d(6, 4, 1),
        nn.Conv2d(4, 2, 2),
    )


def create_discriminator(apply_norm, is_fused):
    layers = apply_norm(nn.Conv2d(6, 6, 3, padding=1)), nn.Tanh(), nn.Flatten(), apply_norm(nn.Linear(24, 2))
    return pyccr.fuse_spectral_norm(nn.Sequential(*layers)) if is_fused else nn.Sequential(*layers)


def get_labels(memory, name):
    return LABELS if name is not None and memory.num_classes(name) else None


def fit_task(memory, name, seed):
    with memory.use(name, labels=get_labels(memory, name)):
        fit_network(memory.net, INPUTS, step_count=3, seed=seed)


def train_tasks(network, names):
    memory = pyccr.GANMemory.of(network)
    for seed, name in enumerate(names):
        arguments, energy = TASK_KINDS[name]
        memory.add_task(name, **arguments)
        fit_task(memory, name, seed)
        if energy is not None:
            memory.compress(energy)


def evaluate_tasks(network):
    memory, outputs = pyccr.GANMemory.of(network.eval()), {}
    for name in [None, *memory.tasks]:
        with memory.use(name, labels=get_labels(memory, name)):
            outputs[str(name)] = network(INPUTS)
    return outputs


def evaluate_memory(network):
    """Return every task's output, also after training has resumed and after a task has been added."""
    memory = pyccr.GANMemory.of(network)
    outputs = get_attributes(memory, "tasks", "active") | {"loaded": evaluate_tasks(network)}
    outputs["sizes"] = [memory.size(name) for name in memory.tasks]
    outputs["exported"] = {
        name: memory.export(name, labels=1 if memory.num_classes(name) else None)(INPUTS) for name in memory.tasks
    }
    if list(network.parameters()):
        fit_task(memory, memory.active, seed=20)
        outputs["resumed"] = evaluate_tasks(network)
    memory.add_task("added", shared=True)
    fit_task(memory, "added", seed=21)
    return outputs | {"penalty": memory.penalty(), "extended": evaluate_tasks(network)}


def make_memory_scenario(create_source, names, formats=(PICKLE, STATE_DICT, TASK_FILE), **options):
    return Scenario(
        lambda: pyccr.GANMemory(create_source(), **options).net,
        functools.partial(train_tasks, names=names),
        evaluate_memory,
        formats,
        create_source,
    )


def make_generator_scenario(*names):
    return make_memory_scenario(create_generator, names, exclude="9", full="3")


def make_discriminator_scenario(apply_norm, is_fused, formats=(PICKLE, STATE_DICT, TASK_FILE)):
    create_source = functools.partial(create_discriminator, apply_norm, is_fused)
    return make_memory_scenario(create_source, ["compressed", "dense"], formats, full="3", normalize=False)


def select_blend(memory):
    train_tasks(memory.net, ["dense", "shared_first", "conditional"])
    memory.use({"dense": 0.3, "conditional": 0.5}, blocks={"7": "shared_first"}, off="shift", labels=LABELS)


def evaluate_blend(memory):
    return {"active": memory.active, "blend": memory.net.eval()(INPUTS), "tasks": evaluate_tasks(memory.net)}


def generate_images(network, count):
    """The saved `Rehearsal` refers to this function by its module and name."""
    return network(INPUTS[:count])


def create_rehearsal():
    memory = pyccr.GANMemory(create_generator())
    train_tasks(memory.net, ["conditional", "compressed", "dense"])
    return pyccr.Rehearsal(memory, functools.partial(generate_images, memory.net))


def evaluate_rehearsal(rehearsal):
    images, labels = rehearsal.sample(2)
    # The first two samples are of the conditional task, whose labels are random.
    return get_attributes(rehearsal, "offsets", "num_classes") | {"images": images[2:], "labels": labels[2:]}


def evaluate_layer(layer, inputs):
    outputs = {"scale": layer.scale.clone(), "shift": layer.shift.clone()}
    return outputs | evaluate_network(layer, inputs)


def make_layer_scenario(create, inputs):
    return Scenario(create, lambda layer: fit_network(layer, inputs), lambda layer: evaluate_layer(layer, inputs))


SCENARIOS = {
    "memory_every_task_kind": make_generator_scenario(*TASK_KINDS),
    "memory_without_tasks": make_generator_scenario(),
    "memory_dense_in_training": make_generator_scenario("dense"),
    "memory_conditional_in_training": make_generator_scenario("dense", "conditional"),
    "memory_finished": make_generator_scenario("shared_first", "compressed"),
    "memory_spectral_norm_hook": make_discriminator_scenario(spectral_norm, False),
    "memory_fused_spectral_norm_hook": make_discriminator_scenario(spectral_norm, True),
    "memory_spectral_norm_parametrization": make_discriminator_scenario(
        parametrizations.spectral_norm, False, (STATE_DICT, TASK_FILE)
    ),
    # The root of this pickle is the GANMemory, not its network, so the reference cycle is restored in another order.
    "memory_blend": Scenario(lambda: pyccr.GANMemory(create_generator()), select_blend, evaluate_blend, (PICKLE,)),
    "rehearsal": Scenario(create_rehearsal, lambda rehearsal: rehearsal.sample(2), evaluate_rehearsal, (PICKLE,)),
    "madafm": make_layer_scenario(lambda: pyccr.MAdaFM(nn.Conv2d(6, 4, 3, padding=1)), INPUTS),
    "madafm_spectral_norm": make_layer_scenario(lambda: pyccr.MAdaFM(spectral_norm(nn.Conv2d(6, 4, 2))), INPUTS),
    "adafm": make_layer_scenario(lambda: pyccr.AdaFM(nn.ConvTranspose2d(6, 2, 3, bias=False)), INPUTS),
    "mfilm": make_layer_scenario(lambda: pyccr.MFiLM(nn.Linear(24, 5)), INPUTS.flatten(1)),
    "film": make_layer_scenario(lambda: pyccr.FiLM(6), INPUTS),
}

"""Scenarios for the semi-supervised regularizers, `EMA` and the schedules."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from tests.compatibility.gan_scenarios import IMAGES, create_flip
from tests.compatibility.scenario import (
    PICKLE,
    Scenario,
    fill_parameters,
    fit_network,
    get_attributes,
    make_input,
    run_sgd_step,
    skip_training,
)

LABELS = torch.tensor([2, 0, 1, 2])


def create_classifier():
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))


def run_pi_model_step(pi_model):
    classifier = fill_parameters(create_classifier())
    result = pi_model(classifier, IMAGES)
    return get_attributes(result, "logits", "target_logits", "penalty") | {"loss": pi_model.loss}


def run_mean_teacher_steps(mean_teacher):
    for _ in range(3):
        result = mean_teacher.train()(IMAGES)
        run_sgd_step(mean_teacher.student, F.cross_entropy(result.logits, LABELS) + result.penalty)
        mean_teacher.update()
    return get_attributes(result, "logits", "target_logits", "penalty") | {
        "teacher": mean_teacher.teacher.eval()(IMAGES)
    }


def create_ema_with_model(decay, buffers):
    """An EMA's `state_dict` excludes its model, so the two are saved together."""
    model = create_classifier()
    return nn.ModuleDict({"model": model, "ema": pyccr.EMA(model, decay, buffers=buffers)})


def run_ema_steps(modules):
    outputs = {"loaded": modules["ema"].eval()(IMAGES)}
    for _ in range(2):
        fit_network(modules["model"], IMAGES)
        modules["ema"].update()
    return outputs | {"resumed": modules["ema"](IMAGES)}


def run_ensemble_steps(ensemble):
    outputs = {"loaded": ensemble.targets()}
    for seed, indices in enumerate(torch.tensor([[0, 1, 2, 5], [5, 2, 2, 3]])):
        outputs[f"penalty_{seed}"] = ensemble(3 * make_input(4, 3, seed=seed), indices).penalty
    return outputs | {"resumed": ensemble.targets()}


def run_vat_step(vat):
    # float64, because the finite difference amplifies rounding errors.
    classifier, direction = fill_parameters(create_classifier()).double(), make_input(*IMAGES.shape, seed=1).double()
    result = vat(classifier, IMAGES.double(), direction=direction)
    return get_attributes(result, "penalty", "perturbation", "terms") | {"xi": vat.xi}


def run_adversarial_step(regularizer):
    result = regularizer(fill_parameters(create_classifier()).double(), IMAGES.double(), LABELS)
    return get_attributes(result, "penalty", "perturbation", "terms")


def create_schedules():
    return {
        "ramp_up": functools.partial(pyccr.ramp_up, length=10),
        "ramp_down": functools.partial(pyccr.ramp_down, total=10, length=8),
        "warmed_decay": pyccr.warmed_decay,
        "stepped_decay": functools.partial(pyccr.stepped_decay, switch=3),
    }


def evaluate_schedules(schedules):
    return {name: [schedule(step) for step in (0, 2, 6)] for name, schedule in schedules.items()}


def make_step_scenario(create, run_step):
    return Scenario(create, run_step, run_step)


SCENARIOS = {
    "pi_model": make_step_scenario(lambda: pyccr.PiModel(create_flip(), loss="kl"), run_pi_model_step),
    "mean_teacher": make_step_scenario(
        lambda: pyccr.MeanTeacher(create_classifier(), 0.7, create_flip()), run_mean_teacher_steps
    ),
    "mean_teacher_scheduled": make_step_scenario(
        lambda: pyccr.MeanTeacher(create_classifier(), pyccr.warmed_decay, buffers="copy", loss="kl"),
        run_mean_teacher_steps,
    ),
    "ema": make_step_scenario(lambda: create_ema_with_model(0.6, "average"), run_ema_steps),
    "ema_scheduled": make_step_scenario(lambda: create_ema_with_model(pyccr.warmed_decay, "copy"), run_ema_steps),
    "temporal_ensemble": make_step_scenario(lambda: pyccr.TemporalEnsemble(6, 3, 0.7), run_ensemble_steps),
    "vat": make_step_scenario(lambda: pyccr.VAT(0.5, entropy=0.3, iterations=2, xi=1e-6), run_vat_step),
    "adversarial_l2": make_step_scenario(lambda: pyccr.AdversarialTraining(0.5), run_adversarial_step),
    "adversarial_sign": make_step_scenario(lambda: pyccr.AdversarialTraining(0.05, "sign"), run_adversarial_step),
    "schedules": Scenario(create_schedules, skip_training, evaluate_schedules, (PICKLE,)),
}

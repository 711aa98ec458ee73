"""Captured steps with the semi-supervised methods."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from tests.cuda_graph.compare import assert_matches_eager, create_adam

# Each has the module for a model, and its penalty for (module, model, x, y).
METHODS = {
    "FixMatch": (
        lambda model: pyccr.FixMatch(pyccr.Augment(), pyccr.RandAugment(), threshold=0.4),
        lambda module, model, x, y: module(model, x).penalty,
    ),
    "PiModel": (lambda model: pyccr.PiModel(pyccr.Augment()), lambda module, model, x, y: module(model, x).penalty),
    "MeanTeacher": (
        lambda model: pyccr.MeanTeacher(model, pyccr.warmed_decay, pyccr.Augment(), buffers="average"),
        lambda module, model, x, y: module(x).penalty,
    ),
    "TemporalEnsemble": (
        lambda model: pyccr.TemporalEnsemble(3, 3),
        lambda module, model, x, y: module(model(x), y).penalty,
    ),
    "VAT": (
        lambda model: pyccr.VAT(1, entropy=1, xi=0.5),
        lambda module, model, x, y: module(model, x, logits=model(x)).penalty,
    ),
    "AdversarialTraining": (
        lambda model: pyccr.AdversarialTraining(1),
        lambda module, model, x, y: module(model, x, y).penalty,
    ),
}


class Trainer:
    def __init__(self, method, device):
        self.device, (create_module, self.compute_penalty) = device, METHODS[method]
        layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten(), nn.Dropout(0.2)
        self.model = nn.Sequential(*layers, nn.Linear(144, 3)).to(device)
        self.module, self.optimizer = create_module(self.model).to(device), create_adam(self.model, device)
        self.parts = self.model, self.module, self.optimizer

    def create_args(self, index):
        return torch.rand(6, 3, 8, 8, device=self.device), torch.randint(3, (6,), device=self.device)

    def step(self, x, y):
        penalty = self.compute_penalty(self.module, self.model, x, y)
        self.optimizer.zero_grad()
        (F.cross_entropy(self.model(x), y) + penalty).backward()
        self.optimizer.step()
        if isinstance(self.module, pyccr.MeanTeacher):
            self.module.update()
        return penalty.detach()


def change_numbers(trainer, index):
    for name in getattr(trainer.module, "device_settings", ()):
        setattr(trainer.module, name, getattr(trainer.module, name) * 0.8)
    if isinstance(trainer.module, pyccr.MeanTeacher) and index == 6:
        trainer.module.decay = 0.3


@pytest.mark.parametrize("method", METHODS)
def test_replays_equal_eager_steps(generator, method):
    if method == "TemporalEnsemble" and generator.device.type == "cpu":
        pytest.skip("indices on the CPU are checked on the host")
    assert assert_matches_eager(lambda device: Trainer(method, device), generator, change_numbers) == []


def test_an_average_may_be_updated_outside_the_step_but_not_in_compiled_code(generator, compiler):
    def create_trainer(device):
        trainer = Trainer("PiModel", device)
        trainer.ema = pyccr.EMA(trainer.model, pyccr.warmed_decay)
        trainer.parts += (trainer.ema,)
        return trainer

    assert assert_matches_eager(create_trainer, generator, lambda trainer, index: trainer.ema.update()) == []
    ema, x = pyccr.EMA(nn.Linear(2, 2).to(generator.device)), torch.ones(1, device=generator.device)
    step = pyccr.capture_training_step(compiler(lambda x: ema.update(), backend="eager"), (x,))
    with pytest.raises(RuntimeError, match=r"changes EMA\.updates"):
        [step(x) for _ in range(3)]


def test_a_graph_of_the_users_own_refuses_what_it_cannot_follow(monkeypatch):
    model = nn.Linear(2, 2)
    ema = pyccr.EMA(model, pyccr.warmed_decay)
    monkeypatch.setattr("pyccr._utils.step_recording._GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="scheduled decay"):
        ema.update()
    with pytest.raises(RuntimeError, match="capture them with"):
        pyccr.VAT(1)(model, torch.ones(2, 2))

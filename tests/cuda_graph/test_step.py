"""capture_training_step with plain PyTorch steps."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import pyccr
from tests.cuda_graph.compare import assert_matches_eager, create_adam


class Trainer:
    def __init__(self, device):
        self.device = device
        self.model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1)).to(device)
        self.optimizer = create_adam(self.model, device)
        self.parts = self.model, self.optimizer

    def create_args(self, index):
        return (torch.randn(5, 4, device=self.device),)

    def compute_gradients(self, x):
        loss = self.model(x).square().mean()
        loss.backward()
        return loss.detach()

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.compute_gradients(x)
        self.optimizer.step()
        return {"loss": loss}


def test_each_call_is_one_step(generator):
    assert assert_matches_eager(Trainer, generator) == []


def test_creation_runs_nothing(generator):
    pyccr.capture_training_step(lambda x: pytest.fail("the step ran"), (torch.ones(1, device=generator.device),))


def test_without_a_gpu_each_call_runs_the_step():
    trainer = Trainer(torch.device("cpu"))
    reference = copy.deepcopy(trainer)
    step = pyccr.capture_training_step(trainer.step, trainer.create_args(0))
    for seed in range(5):
        x = trainer.create_args(seed)
        outputs = [(torch.manual_seed(seed), run_step(*x))[1] for run_step in (step, reference.step)]
        torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_first_step_of_an_optimizer_keeps_its_special_case(generator):
    class DampenedTrainer(Trainer):
        def __init__(self, device):
            super().__init__(device)
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9, dampening=0.5)
            self.parts = self.model, self.optimizer

    assert assert_matches_eager(DampenedTrainer, generator) == []


def replace_weight(trainer):
    trainer.model[3].weight.data = trainer.model[3].weight.data * 2


CHANGES = {
    "mode": lambda trainer: trainer.model.eval(),
    "attribute": lambda trainer: setattr(trainer.model[2], "p", 0.6),
    "learning rate": lambda trainer: trainer.optimizer.param_groups[0].update(lr=0.1),
    "betas": lambda trainer: trainer.optimizer.param_groups[0].update(betas=(0.1, 0.5)),
    "frozen layer": lambda trainer: trainer.model[0].requires_grad_(False),
    "new storage": replace_weight,
    "new layer": lambda trainer: trainer.model.append(nn.Tanh()),
    "hook": lambda trainer: trainer.model[0].register_forward_hook(lambda module, args, output: output.sin()),
    "optimizer state": lambda trainer: trainer.optimizer.load_state_dict(copy.deepcopy(trainer.optimizer.state_dict())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_causes_a_new_capture(generator, change):
    def before_step(trainer, index):
        if index == 6:
            CHANGES[change](trainer)

    assert assert_matches_eager(Trainer, generator, before_step, step_count=12) == [6, 7, 8, 9]


def test_changes_in_place_and_undone_changes_keep_the_graph(generator):
    class TensorRateTrainer(Trainer):
        def __init__(self, device):
            super().__init__(device)
            self.optimizer = create_adam(self.model, device, torch.tensor(0.1, device=device))
            self.parts = self.model, self.optimizer

    def before_step(trainer, index):
        trainer.optimizer.param_groups[0]["lr"].fill_(0.1 / (1 + index))
        trainer.model.load_state_dict({name: value // 2 for name, value in trainer.model.state_dict().items()})
        trainer.model.eval()(*trainer.create_args(index))
        trainer.model.train()

    if generator.device.type == "cpu":  # the CPU's fused Adam reads its rate on the host
        TensorRateTrainer.step = lambda self, x: (self.optimizer.zero_grad(), self.compute_gradients(x))[1]
    assert assert_matches_eager(TensorRateTrainer, generator, before_step) == []


def test_a_number_that_keeps_changing_is_named(generator):
    def before_step(trainer, index):
        trainer.optimizer.param_groups[0]["lr"] = 0.1 / (1 + index)

    with pytest.warns(UserWarning, match=r"Adam.param_groups\[0\].lr keeps changing"):
        assert_matches_eager(Trainer, generator, before_step, step_count=11)


def test_other_shapes_and_flags_run_without_the_graph(generator):
    class LazyTrainer(Trainer):
        def create_args(self, index):
            return {"x": torch.randn(3 if index == 5 else 5, 4, device=self.device)}, index == 7

        def step(self, batch, is_scaled):
            return super().step(batch["x"] * 3 if is_scaled else batch["x"])

    assert assert_matches_eager(LazyTrainer, generator, step_count=10) == [5, 7]


@pytest.mark.parametrize(("interval", "set_to_none"), [(1, True), (1, False), (5, True), (2, False)])
def test_the_optimizer_may_stay_outside_the_step(generator, interval, set_to_none):
    class GradientTrainer(Trainer):
        step = Trainer.compute_gradients

    def before_step(trainer, index):
        if index % interval == 0:
            trainer.optimizer.step()
            trainer.optimizer.zero_grad(set_to_none)

    later_runs = assert_matches_eager(GradientTrainer, generator, before_step, step_count=11)
    assert bool(later_runs) == (interval == 5)


def test_two_captured_steps_may_alternate(generator):
    def train(capture):
        torch.manual_seed(0)
        generator.manual_seed(0)
        trainer = Trainer(generator.device)

        def train_layer(index, x):
            trainer.model.requires_grad_(False)[index].requires_grad_(True)
            return trainer.step(x)

        steps = [capture(lambda x, index=index: train_layer(index, x), trainer.create_args(0)) for index in (0, 3)]
        return [step(*trainer.create_args(0)) for _ in range(10) for step in steps]

    torch.testing.assert_close(train(pyccr.capture_training_step), train(lambda step, args: step))


class Counter(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.count, self.average = 0, torch.zeros(1, device=device)
        self.register_buffer("total", torch.zeros(1, device=device))


HOST_EFFECTS = {
    "Counter.count from 2 to 3": lambda counter, scheduler: setattr(counter, "count", counter.count + 1),
    "tensor Counter.average": lambda counter, scheduler: setattr(counter, "average", counter.average + 1),
    "tensor Counter.total": lambda counter, scheduler: setattr(counter, "total", counter.total + 1),
    "StepLR.last_epoch": lambda counter, scheduler: scheduler.step(),
    "draws from Random ": lambda counter, scheduler: random.random(),
    "draws from RandomState": lambda counter, scheduler: np.random.rand(),
}


@pytest.mark.parametrize("message", HOST_EFFECTS)
def test_an_effect_on_the_host_is_named(generator, message):
    trainer, counter = Trainer(generator.device), Counter(generator.device)
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 100)
    step = pyccr.capture_training_step(
        lambda x: (trainer.step(x), HOST_EFFECTS[message](counter, scheduler)), trainer.create_args(0)
    )
    for _ in range(2):
        step(*trainer.create_args(0))
    with pytest.raises(RuntimeError, match=message):
        step(*trainer.create_args(0))


@pytest.mark.gpu
@pytest.mark.parametrize("message", ["torch's CPU generator", "Counter.total, which is on the CPU"])
def test_work_on_the_cpu_is_named(message):
    counter, x = Counter("cpu"), torch.ones(1, device="cuda")
    step = pyccr.capture_training_step(
        lambda x: torch.rand(1) if "generator" in message else counter.total.add_(1), (x,)
    )
    with pytest.raises(RuntimeError, match=message):
        [step(x) for _ in range(3)]


def test_a_failed_capture_leaves_the_weights(generator):
    trainer = Trainer(generator.device)
    step = pyccr.capture_training_step(lambda x: trainer.step(x)["loss"].item(), trainer.create_args(0))
    for _ in range(3):
        step(*trainer.create_args(0))
    args, expected = trainer.create_args(0), copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(RuntimeError, match="this step was not taken"):
        step(*args)
    torch.testing.assert_close(trainer.model.state_dict(), expected, rtol=0, atol=0)
    assert trainer.step(*args)["loss"].isfinite()


def test_an_unrelated_module_is_not_kept_alive(generator):
    trainer, unrelated = Trainer(generator.device), nn.Linear(2, 2)
    step = pyccr.capture_training_step(trainer.step, trainer.create_args(0))
    for _ in range(5):
        step(*trainer.create_args(0))
    reference = weakref.ref(unrelated.weight)
    del unrelated
    gc.collect()
    assert reference() is None
    assert step(*trainer.create_args(0))["loss"].isfinite()


def test_bad_arguments_are_named(generator):
    x = torch.ones(2, device=generator.device)
    with pytest.raises(TypeError, match="step_function must be callable"):
        pyccr.capture_training_step(None, (x,))
    with pytest.raises(TypeError, match="sample_args must be a tuple"):
        pyccr.capture_training_step(print, x)
    with pytest.raises(TypeError, match=r"sample_args\[1\] must be a tensor.*got object"):
        pyccr.capture_training_step(print, (x, object()))
    with pytest.raises(ValueError, match="num_warmup_iters must be at least 2"):
        pyccr.capture_training_step(print, (x,), 1)
    step = pyccr.capture_training_step(torch.mul, (x, 0.5))
    with pytest.raises(ValueError, match=r"args\[1\] is 0.25 but was 0.5"):
        step(x, 0.25)
    with pytest.raises(ValueError, match=r"args\[0\] requires a gradient"):
        step(x.clone().requires_grad_(), 0.5)
    with pytest.raises(RuntimeError, match="cannot call another one"):
        pyccr.capture_training_step(step, (x, 0.5))(x, 0.5)

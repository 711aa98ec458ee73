"""Trains twice from one seed, with and without capture_training_step, and compares every step."""

from types import SimpleNamespace

import torch

import pyccr

WARMUP_COUNT = 3


def create_adam(module, device, lr=1e-2):
    # A large eps keeps rounding errors in gradients near 0 from becoming whole steps.
    return torch.optim.Adam(module.parameters(), lr, eps=1e-2, fused=True, capturable=device.type == "cuda")


def train(create_trainer, generator, is_captured, step_count, before_step):
    torch.manual_seed(0)
    generator.manual_seed(0)
    trainer, python_run_indices, outputs = create_trainer(generator.device), [], []

    def run_step(*args):
        python_run_indices.append(len(outputs))
        return trainer.step(*args)

    sample_args = trainer.create_args(0)
    step = pyccr.capture_training_step(run_step, sample_args) if is_captured else run_step
    for index in range(step_count):
        before_step(trainer, index)
        outputs.append(step(*trainer.create_args(index)))
    state = [part.state_dict() for part in trainer.parts]
    state = [each.get("state", each) for each in state]
    return SimpleNamespace(results=(outputs, state, generator.get_offset()), python_run_indices=python_run_indices)


def assert_matches_eager(create_trainer, generator, before_step=lambda trainer, index: None, step_count=8):
    """Return the indices of the steps that ran the Python code, after the first capture.

    A trainer has `step`, `create_args(index)` and `parts`, each of which has a `state_dict`.
    """
    expected = train(create_trainer, generator, False, step_count, before_step)
    actual = train(create_trainer, generator, True, step_count, before_step)
    torch.testing.assert_close(actual.results, expected.results, rtol=1e-4, atol=1e-5)
    return actual.python_run_indices[WARMUP_COUNT + 1 :]

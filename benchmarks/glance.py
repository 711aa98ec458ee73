"""A few seconds' comparison of each op with eager PyTorch, for the demo."""

import torch
from torch.utils.benchmark import Timer

import pyccr
from benchmarks import peers
from pyccr import backends


def _seconds(call):
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.3).median


def speeds(device):
    real, fake = torch.randn(2, 64, 3, 32, 32, device=device)
    a, b = (images.clone().requires_grad_() for images in (real, fake))
    weight = torch.randn(256, 256, 3, 3, device=device)
    scale, shift = (torch.randn(256, 256, device=device, requires_grad=True) for _ in range(2))
    normalized = pyccr.ops.modulate(weight, torch.ones_like(scale), torch.zeros_like(shift))
    augment, eager_paired = pyccr.Augment(), peers.paired_with(peers.best_flip_and_shift)
    contests = {
        "paired_batch": (lambda: pyccr.ops.paired_batch(real, fake, augment), lambda: eager_paired(real, fake)),
        "l2_consistency": (
            peers.with_backward(pyccr.ops.l2_consistency, a, b),
            peers.with_backward(peers.best_l2, a, b),
        ),
        "modulate": (
            peers.with_backward(pyccr.ops.modulate, weight, scale, shift),
            peers.with_backward(peers.best_modulate, normalized, scale, shift),
        ),
    }
    lines = [f"On {device}, against the best eager PyTorch that we could write:"]
    for op, (ours, eager) in contests.items():
        lines.append(
            f"  {op:<16}{backends.select_backend(op, device).name:<12}{_seconds(eager) / _seconds(ours):5.1f}x"
        )
    return "\n".join(lines)

"""Which back end serves each op on each device, and whether it agrees with the reference."""

import importlib.metadata
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from pyccr import backends, ops
from pyccr.augment import Augment, RandAugment
from pyccr.ops.paired_batch import create_draw

_TOLERANCE = 1e-4  # of the largest value


def _paired_batch(a: Tensor, b: Tensor) -> Tensor:
    augment = Augment(cutout=0.5, brightness=1, saturation=1, contrast=1, noise=0.1)
    return ops.paired_batch(a, b, augment, draw=create_draw(2 * len(a), a.device))


def _rand_augment(a: Tensor, b: Tensor) -> Tensor:
    """Each op once, on multiples of 1 / 256, which every precision quantizes alike. `a` supplies a gradient."""
    augment, images = RandAugment(num_ops=1), (b * 32).floor().clamp(-128, 127) / 256 + 0.5
    draw = augment.draw(images)
    draw[:, 0] = torch.linspace(0, 1, len(draw), device=draw.device)
    return a * augment(images, draw)


def _temporal_ensemble(a: Tensor, b: Tensor) -> Tensor:
    table, indices = a.new_zeros(len(a), a[0].numel()), torch.arange(len(a), device=a.device) // 2
    ops.temporal_ensemble(table, b.flatten(1), indices, 0.6)
    return ops.temporal_ensemble(table, a.flatten(1), indices + 1, 0.6)


# For each op of backends.GPU_LANGUAGE, a call on two tensors [N, C, H, W].
CHECKS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "paired_batch": _paired_batch,
    "rand_augment": _rand_augment,
    "l2_consistency": ops.l2_consistency,
    "modulate": lambda a, b: ops.modulate(a, b[..., 0, 0], b[..., 1, 1]),
    "spectral_norm": lambda a, b: ops.spectral_norm([(a, b[:, 0, 0, 0], b[0].flatten())]).weights[0],
    "softmax_losses": lambda a, b: torch.stack([ops.softmax_mse(a, b), ops.softmax_kl(a, b), ops.entropy(a)]),
    "pseudo_label_loss": lambda a, b: ops.pseudo_label_loss(a, b.round(), 0.6).loss,
    "temporal_ensemble": _temporal_ensemble,
    "normalize_add": lambda a, b: ops.normalize_add(a, b, 50).x,
}


def relative_error(op: str, device: torch.device) -> float:
    """The op's worst error in fp32, forward and backward, against float64, which always runs the reference."""
    results = []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(0)
        inputs = [torch.randn(16, 3, 33, 35, device=device).to(dtype).requires_grad_() for _ in range(2)]
        output = CHECKS[op](*inputs)
        upstream = torch.randn(output.shape, device=device).to(output.dtype)
        results.append([output.detach(), *torch.autograd.grad(output, inputs, upstream, materialize_grads=True)])
    errors = [(actual - exact).abs().max() / exact.abs().max().clamp(min=1e-30) for actual, exact in zip(*results)]
    return torch.stack(errors).max().item()


def versions() -> str:
    installed = {
        name: next((found.version for found in importlib.metadata.distributions(name=name)), "not installed")
        for name in ("pyccr-kernels", "torch", "triton")
    }
    return ", ".join(
        f"{name} {version}" for name, version in [*installed.items(), ("Python", platform.python_version())]
    )


def main() -> int:
    print(versions())
    devices = [torch.device("cpu"), *(torch.device("cuda", k) for k in range(torch.cuda.device_count()))]
    failed = False
    for device in devices:
        print(f"\n{device} ({torch.cuda.get_device_name(device) if device.type == 'cuda' else platform.machine()})")
        for op in backends.GPU_LANGUAGE:
            backend = backends.select_backend(op, device)
            try:
                error = relative_error(op, device)
                verdict = f"{'ok' if error <= _TOLERANCE else 'WRONG'}, error {error:.0e}"
            except Exception as failure:
                verdict = f"FAILED ({failure})"
            failed |= not verdict.startswith("ok")
            print(f"  {op:<20}{backend.name:<14}{verdict:<18}{backend.reason}")
    if len(devices) == 1:
        print("\ntorch sees no CUDA device, so the GPU kernels were not checked.")
    return int(failed)

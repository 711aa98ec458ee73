import gc
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import pyccr

pytestmark = pytest.mark.slow


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_memory_is_flat_over_100000_steps():
    """Every kernel runs in each step. A leak of 32 bytes a step would fail."""
    G = nn.Sequential(nn.Linear(2, 64), nn.Unflatten(1, (1, 8, 8)))
    pyccr.GANMemory(G).add_task("task")
    D = pyccr.fuse_spectral_norm(nn.Sequential(nn.Flatten(), nn.utils.spectral_norm(nn.Linear(64, 3))))
    icr, ensemble = pyccr.ICR(), pyccr.TemporalEnsemble(4, 3)
    real, indices, sizes = torch.randn(4, 1, 8, 8), torch.arange(4), []
    for step in range(100_000):
        gen = icr.generate(G, torch.randn(4, 2))
        out = icr(D, real, gen.fake.detach(), pyccr.ops.normalize_add(real, real, 0.1).x)
        (out.penalty + gen.penalty + ensemble(out.real, indices).penalty).backward()
        if step % 10_000 == 9_999:
            sizes.append(resident_bytes())
    assert max(sizes) - sizes[0] < 32 * 90_000, sizes

"""Whole training steps on SNDCGAN. pyccr's step has the fused spectral norm, and the baselines have torch's."""

import copy

import pytest
import torch

import pyccr
from benchmarks import gan_steps
from pyccr import models

# name: (the function that scores the views, whether the step is compiled)
BASELINES = {
    "separate calls": (gan_steps.score_separately, False),
    "cat": (gan_steps.score_concatenated, False),
    "compiled cat": (gan_steps.score_concatenated, True),
}


@pytest.mark.parametrize(
    ("width", "batch_size"), [(64, 4), (64, 64), (16, 1)], ids=["batch 4", "batch 64", "width 16, batch 1"]
)
def test_bcr_step(compare, device, width, batch_size):
    D = models.SNDCGANDiscriminator(width).to(device)
    fused = pyccr.fuse_spectral_norm(copy.deepcopy(D))
    real, fake = (torch.randn(batch_size, 3, 32, 32, device=device) for _ in range(2))
    baselines = {
        name: gan_steps.make_bcr_step(
            D, gan_steps.make_baseline_regularizer(D, score_views), real, fake, is_compiled=is_compiled
        )
        for name, (score_views, is_compiled) in BASELINES.items()
    }
    pyccr_step = gan_steps.make_bcr_step(fused, gan_steps.make_pyccr_regularizer(fused, pyccr.BCR()), real, fake)
    compare("fused bCR step", pyccr_step, baselines, samples=batch_size, memory=True)


@pytest.mark.parametrize("batch_size", [8], ids="batch {}".format)
def test_icr_step(compare, device, batch_size):
    """`benchmarks.gpu_check` times this step on a GPU, also as one CUDA graph."""
    G, D = models.SNDCGANGenerator().to(device), models.SNDCGANDiscriminator().to(device)
    real = torch.randn(batch_size, 3, 32, 32, device=device)
    baselines = {
        name: gan_steps.make_baseline_icr_step(*copy.deepcopy((G, D)), real, score_views, is_compiled=is_compiled)
        for name, (score_views, is_compiled) in BASELINES.items()
    }
    compare("fused ICR step", gan_steps.make_pyccr_icr_step(G, D, real), baselines, samples=batch_size)

"""The manual's code and ConvLarge."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from pyccr.models import ConvLarge
from tests.commands import ROOT
from tests.semi.networks import create_classifier, create_images


def test_convlarge_has_the_papers_layers():
    model = ConvLarge()
    assert sum(p.numel() for p in model.parameters()) == 3_121_802
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 10)
    with pytest.raises(ValueError, match=r"sides from 12, got \[2, 3, 8, 8\]"):
        model(torch.randn(2, 3, 8, 8))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(8, 3, 1)
        self.inner = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.Upsample(scale_factor=2))

    def forward(self, x):
        features = self.encoder(x).relu()
        return self.head(torch.cat([features, self.inner(features)], 1))


def run_page(page, names):
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        exec(block, names)


def test_the_spectral_norm_page_runs():
    names = {"pyccr": pyccr, "torch": torch, "nn": nn}
    run_page("spectral-norm.md", names)
    assert names["scores"].shape == (4, 1) and type(names["D"]) is nn.Sequential


def test_the_manuals_code_runs():
    model, batches = (
        nn.Sequential(create_classifier(), nn.Linear(4, 10)),
        [(create_images(), torch.tensor([1, 2, 3, *[-100] * 3]))] * 2,
    )
    names = {"pyccr": pyccr, "F": F, "model": model, "batches": batches, "indices": torch.arange(6)}
    names["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    names |= {"torch": torch, "unet": UNet(), "unlabeled_images": torch.rand_like(create_images())}
    names["segmentation_batches"] = [(torch.randn(5, 1, 16, 16), torch.randint(3, (2, 16, 16)))] * 2
    run_page("semi-supervised.md", names)
    assert names["segmentation"].shape == (5, 16, 16) and names["out"].penalty > 0
    assert names["ema"].updates == 1 and all(penalty.requires_grad for penalty in names["penalties"])

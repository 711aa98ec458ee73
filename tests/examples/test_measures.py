"""The baselines and the measures, against values worked by hand."""

import math

import pytest
import torch
from torch import nn

import pyccr
from examples import cutout_marks, incremental, semi_supervised
from examples.common import data, penalties, quality


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (penalties.gradient_penalty, 16),
        (penalties.dragan, 16),
        (penalties.r1, 25),
        (penalties.jensen_shannon, 25 * 13 / 32),
    ],
)
def test_penalties_of_a_linear_discriminator(penalty, expected):
    weight = torch.tensor([3.0, 4.0], requires_grad=True)  # a slope of 5

    def D(images):
        return images.flatten(1) @ weight

    # D gives the real images a chance of 1/2, and the fake ones 3/4.
    real, fake = (torch.tensor([[[[score / 3, 0]]]] * 4, requires_grad=True) for score in (0.0, math.log(3)))
    value = penalty(D, real, fake, D(real), D(fake))
    assert value.item() == pytest.approx(expected, rel=1e-5) and torch.autograd.grad(value, weight)[0].abs().sum() > 0


def test_fid_and_inception_score():
    real = 100 * torch.eye(4).repeat(500, 1)  # four classes, each certain
    judge = quality.Judge(quality.Extractor("identity", nn.Identity(), nn.Identity()), real, 2000)
    assert judge(lambda count: real[:count] + 3) == pytest.approx({"FID": 4 * 3**2, "IS": 4}, rel=0.02)
    assert judge(lambda count: real[:1].expand(count, 4))["IS"] == pytest.approx(1)


def test_the_detector_finds_squares_also_at_the_borders():
    real, others = torch.rand(2, 1000, 3, 16, 16) * 2 - 1
    detector = cutout_marks.Detector(real, 8)
    assert detector.percent([real]) == pytest.approx(1) and detector.percent([others]) < 3
    assert detector.percent([pyccr.Augment(0, 0, cutout=8)(others)]) == 100


def test_whitening_gives_unit_covariance():
    images = data.Images((torch.randn(2000, 12) @ (torch.eye(12) + 0.5) + 3).view(-1, 3, 2, 2), torch.zeros(2000))
    rows = semi_supervised.whitened(data.Dataset(images, images, [], "")).test.pixels.flatten(1)
    torch.testing.assert_close(rows.T.cov(), torch.eye(12), atol=1e-3, rtol=0)


def test_ewc_weighs_a_change_by_its_fisher_information():
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    ewc = incremental.EWC(model, weight=10, samples=5)
    ewc.consolidate(data.Images(torch.full((3, 1), 4.0), torch.zeros(3)))  # each gradient is 4 * 1/2
    assert ewc() == 0
    model.weight.data[0] += 3
    assert ewc().item() == pytest.approx(10 / 2 * 2**2 * 3**2)

"""Whole training steps of ConvLarge, against the implementations in common use."""

import copy

import pytest
import torch
import torch.nn.functional as F

import pyccr
from pyccr.models import ConvLarge


def stepper(model, penalty):
    def step():
        penalty().backward()
        model.zero_grad()

    return step


def usual_vat(model, x, eps=8.0, xi=1e-6):
    def unit(d):
        return F.normalize(d.flatten(1)).view_as(d)

    with torch.no_grad():
        target = model(x).softmax(1)
    d = unit(torch.randn_like(x)).requires_grad_()
    F.kl_div(model(x + xi * d).log_softmax(1), target, reduction="batchmean").backward()
    model.zero_grad()
    return F.kl_div(model(x + eps * unit(d.grad)).log_softmax(1), target, reduction="batchmean")


@pytest.mark.parametrize(("width", "batch"), [(32, 100), (128, 16)], ids=["quarter width, batch 100", "batch 16"])
def test_vat_step(compare, device, width, batch):
    model, x, vat = ConvLarge(width=width).to(device), torch.randn(batch, 3, 32, 32, device=device), pyccr.VAT(8.0)
    usual = stepper(model, lambda: usual_vat(model, x))
    compare(
        "vat", stepper(model, lambda: vat(model, x).penalty), {"usual": usual}, target=1.1, samples=batch, memory=True
    )


def test_teacher_update(compare, device):
    student = ConvLarge().to(device)
    teacher = copy.deepcopy(student)

    def usual():
        for ours, theirs in zip(teacher.parameters(), student.parameters()):
            ours.data.mul_(0.999).add_(theirs.data, alpha=0.001)

    compare("teacher update", pyccr.MeanTeacher(student).update, {"usual": usual})

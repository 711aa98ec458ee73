"""The softmax losses and Temporal Ensembling, forward and backward, and VAT's normalize-and-add."""

import itertools

import pytest
import torch

from benchmarks.cases import make_confident
from benchmarks.peers import (
    USUAL_SOFTMAX_LOSSES,
    compute_naive_pseudo_label_loss,
    usual_normalize_add,
    usual_temporal_ensemble,
)
from pyccr import ops

SHAPES = [(128, 10), (1024, 10), (256, 100), (4096, 100), (256, 1000), (4096, 1000)]


def with_backward(loss, logits, *others):
    return lambda: torch.autograd.grad(loss(logits, *others), logits)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize("name", USUAL_SOFTMAX_LOSSES)
def test_softmax_losses(compare, device, name, shape):
    inputs = [torch.randn(shape, device=device) for _ in range(1 if name == "entropy" else 2)]
    inputs[0].requires_grad_()  # The target gets no gradient, like a teacher's.
    peers = {"eager": USUAL_SOFTMAX_LOSSES[name], "compiled": torch.compile(USUAL_SOFTMAX_LOSSES[name])}
    compare(
        name,
        with_backward(getattr(ops, name), *inputs),
        {label: with_backward(loss, *inputs) for label, loss in peers.items()},
        target=2,
        moved_bytes=(2 * len(inputs) + 1) * inputs[0].nbytes,
    )


@pytest.mark.parametrize(
    "shape",
    [(448, 10), (448, 100), (448, 1000), (128, 50_000), (4, 21, 128, 128)],
    ids=lambda shape: "x".join(map(str, shape)),
)
def test_pseudo_label_loss(compare, device, shape):
    logits = torch.randn(shape, device=device, requires_grad=True)
    target = make_confident(torch.randn(shape, device=device))
    peers = {"eager": compute_naive_pseudo_label_loss, "compiled": torch.compile(compute_naive_pseudo_label_loss)}

    def add_backward(compute_loss):
        return with_backward(lambda *inputs: compute_loss(*inputs)[0], logits, target)

    compare(
        "pseudo_label_loss",
        add_backward(ops.pseudo_label_loss),
        {label: add_backward(compute_loss) for label, compute_loss in peers.items()},
        target=2,
        moved_bytes=4 * logits.nbytes,
    )


@pytest.mark.parametrize("samples", [50_000, 5_000_000])
def test_temporal_ensemble(compare, device, samples):
    logits = torch.randn(100, 10, device=device, requires_grad=True)
    ours, theirs = torch.rand(2, samples, 10, device=device)
    visits = torch.ones(samples, 1, device=device)
    batches = itertools.cycle(torch.randperm(samples, device=device).split(100))  # a whole epoch, so rows are cold
    compare(
        "temporal_ensemble",
        with_backward(lambda logits: ops.temporal_ensemble(ours, logits, next(batches), 0.6), logits),
        {"eager": with_backward(lambda logits: usual_temporal_ensemble(logits, theirs, visits, next(batches)), logits)},
    )


@pytest.mark.parametrize("shape", [(100, 3, 32, 32), (32, 3, 224, 224)], ids=lambda shape: "x".join(map(str, shape)))
def test_normalize_add(compare, device, shape):
    x, direction = torch.randn(2, *shape, device=device)
    compiled = torch.compile(usual_normalize_add)
    compare(
        "normalize_add",
        lambda: ops.normalize_add(x, direction, 8.0),
        {"eager": lambda: usual_normalize_add(x, direction, 8.0), "compiled": lambda: compiled(x, direction, 8.0)},
        moved_bytes=4 * x.nbytes,
    )

import math

import pytest
import torch
import torch.nn.functional as F

from pyccr import ops
from tests.ops.compare import LAYOUTS, KernelCalls, assert_equals_reference

OP = "pseudo_label_loss"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on inf - inf


@pytest.fixture(params=[None, 0.4], ids=["one-hot", "soft"])
def temperature(request):
    return request.param


def create_inputs(shape, device="cpu", dtype=torch.float32):
    """About half of the target's rows are confident, and none is near a threshold of 0.8."""
    logits, target = 3 * torch.randn(shape, device=device), torch.rand(shape, device=device)
    margins = (torch.rand_like(target[:, :1]) < 0.5) * (math.log(shape[1]) + 3)
    target = target.scatter_add(1, target.argmax(1, keepdim=True), margins)
    return logits.to(dtype).requires_grad_(), target.to(dtype)


def assert_result_equals_reference(logits, target, threshold=0.8, temperature=None, weights=None):
    assert_equals_reference(
        lambda a, b: ops.pseudo_label_loss(a, b, threshold, temperature, weights).loss, [logits, target]
    )
    _, mask, mask_rate = ops.pseudo_label_loss(logits, target, threshold, temperature, weights)
    expected_mask = target.double().softmax(1).amax(1) >= threshold
    assert torch.equal(mask, expected_mask)
    torch.testing.assert_close(mask_rate, expected_mask.float().mean())


def test_reference_equals_the_formula(temperature):
    logits, target = create_inputs((9, 4, 2), dtype=torch.float64)
    labels = target.argmax(1) if temperature is None else (target / temperature).softmax(1)
    weights = torch.rand(9, 2, dtype=torch.float64)
    losses = F.cross_entropy(logits, labels, reduction="none") * (target.softmax(1).amax(1) >= 0.8)
    torch.testing.assert_close(ops.pseudo_label_loss(logits, target, 0.8, temperature).loss, losses.mean())
    result = ops.pseudo_label_loss(logits, target, 0.8, temperature, weights)
    torch.testing.assert_close(result.loss, (losses * weights).mean())


def test_known_values(backend):
    logits, target = torch.tensor([[[0.25, 0.75], [0.5, 0.5]], [[0.99, 0.01], [0.6, 0.4]]], device=backend).log()
    loss, mask, mask_rate = ops.pseudo_label_loss(logits, target)
    assert (loss.item(), mask.tolist(), mask_rate.item()) == (pytest.approx(math.log(4) / 2), [True, False], 0.5)


SHAPES = [(1, 2), (35, 10), (20, 100), (5, 131), (3, 1000), (3, 1031), (2, 20011), (2, 21, 5, 8), (2, 3, 3, 4, 5)]


@pytest.mark.parametrize("shape", [*SHAPES, (1, 1030, 33)], ids=str)
def test_shapes(backend, temperature, shape):
    logits, target = create_inputs(shape, backend)
    assert_result_equals_reference(logits, target, 0.8, temperature, torch.rand_like(target[:, 0]))


@pytest.mark.parametrize("shape", [(19, 21), (2, 1031)], ids=str)
def test_dtypes(backend, dtype, shape):
    assert_result_equals_reference(*create_inputs(shape, backend, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    logits, target = create_inputs((2, 5, 3, 4), backend)
    assert_result_equals_reference(LAYOUTS[layout](logits.detach()).requires_grad_(), target)
    assert_result_equals_reference(logits, LAYOUTS[layout](target), temperature=0.4)


@pytest.mark.parametrize("class_count", [7, 131, 1031, 20011])
def test_a_tie_takes_the_first_class(backend, class_count):
    logits, target = create_inputs((5, class_count), backend)
    target = torch.zeros_like(target)
    for row, classes in enumerate([[-1], [-2, -1], [1, -1], [class_count // 2, class_count // 2 + 1, -3]]):
        target[row, classes] = 1
    assert_result_equals_reference(logits, target, 0)


def test_the_threshold_is_inclusive(backend):
    target = torch.tensor([[0, 0], [0, -200.0]], device=backend)
    assert ops.pseudo_label_loss(target, target, 0.5).confidence_mask.tolist() == [True, True]
    assert ops.pseudo_label_loss(target, target, 1).confidence_mask.tolist() == [False, True]


@pytest.mark.parametrize("class_count", [6, 1031])
def test_masked_classes_and_invalid_rows(backend, temperature, class_count):
    logits, target = (x.detach() for x in create_inputs((5, class_count), backend))
    target[:, 0] = 30
    logits[:, 2] = target[:, 2] = -math.inf
    target[1], target[2, 3], logits[1:3, 1] = -math.inf, math.nan, math.nan  # these two rows are not confident
    assert_result_equals_reference(logits.requires_grad_(), target, 0.8, temperature)
    assert ops.pseudo_label_loss(logits, target, 0.8, temperature).loss.isfinite()
    assert ops.pseudo_label_loss(logits.flip(0).roll(3, 0), target, 0.8, temperature).loss.isnan()


def test_an_empty_batch_gives_zeros(backend):
    logits = torch.zeros(0, 4, device=backend, requires_grad=True)
    loss, mask, mask_rate = ops.pseudo_label_loss(logits, logits)
    loss.backward()
    assert (loss.item(), mask.shape, mask_rate.item(), logits.grad.shape) == (0, (0,), 0, (0, 4))


def test_second_derivatives(backend, temperature):
    logits, target = create_inputs((6, 4, 2), backend)
    weights = torch.rand(6, 2, device=backend)

    def compute_gradient(a):
        loss = ops.pseudo_label_loss(a, target, 0.8, temperature, weights).loss
        return torch.autograd.grad(loss, a, create_graph=True)[0]

    assert_equals_reference(compute_gradient, [logits])


def test_the_target_gets_no_gradient_and_weights_do():
    logits, target = create_inputs((8, 4))
    weights = torch.ones(8, requires_grad=True)
    with KernelCalls() as calls:
        ops.pseudo_label_loss(logits, target.requires_grad_(), 0.8, 0.4).loss.backward()
    assert target.grad is None
    assert calls.names == ["pseudo_label_loss", "pseudo_label_loss_backward"]
    loss = ops.pseudo_label_loss(logits, target, 0.8, weights=weights).loss
    torch.testing.assert_close(torch.autograd.grad(loss, weights)[0].sum(), loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 95}, "threshold must be between 0 and 1"),
        ({"temperature": 0}, "temperature must be finite and at least"),
        ({"weights": torch.ones(3, 1)}, r"weights must be \[3\]"),
        ({"target_logits": torch.ones(3)}, "must have the same shape"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ops.pseudo_label_loss(**{"logits": torch.ones(3, 4), "target_logits": torch.ones(3, 4)} | options)

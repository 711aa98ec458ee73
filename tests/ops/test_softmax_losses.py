import math

import pytest
import torch
import torch.nn.functional as F

from pyccr import backends, ops
from tests.ops.compare import (
    LAYOUTS,
    KernelCalls,
    assert_equals_reference,
    assert_higher_derivatives_match,
    assert_rounds_to,
)

OP = "softmax_losses"
INF = math.inf
LOSSES = {"mse": ops.softmax_mse, "kl": ops.softmax_kl, "entropy": ops.entropy}
FORMULAS = {
    "mse": lambda a, b: F.mse_loss(a.softmax(1), b.softmax(1)),
    "kl": lambda a, b: (b.softmax(1) * (b.log_softmax(1) - a.log_softmax(1))).sum(1).mean(),
    "entropy": lambda a: -(a.softmax(1) * a.log_softmax(1)).sum(1).mean(),
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on inf - inf


@pytest.fixture(params=LOSSES)
def name(request):
    return request.param


def operands(name, *tensors):
    return [tensor.requires_grad_() for tensor in tensors[: 1 if name == "entropy" else 2]]


def logits(shape, device="cpu", dtype=torch.float32):
    return [(3 * torch.randn(shape, device=device)).to(dtype) for _ in range(2)]


def test_reference_equals_the_formula_and_passes_gradcheck(name):
    inputs = operands(name, *logits((3, 4, 2), dtype=torch.float64))
    torch.testing.assert_close(LOSSES[name](*inputs), FORMULAS[name](*inputs))
    assert torch.autograd.gradcheck(LOSSES[name], inputs)
    assert torch.autograd.gradgradcheck(LOSSES[name], inputs)


def test_hand_worked_values(backend):
    q, p = torch.tensor([[[0.5, 0.5, 0.0]], [[0.75, 0.25, 0.0]]], device=backend).log()
    assert ops.softmax_mse(q, p).item() == pytest.approx(0.125 / 3)
    assert ops.softmax_kl(q, p).item() == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert ops.entropy(q).item() == pytest.approx(math.log(2))


def test_shapes(backend, name):
    for shape in (
        (1, 20),
        (35, 2),
        (35, 3),
        (600, 10),
        (33, 100),
        (11, 1000),
        (2, 256),
        (2, 2500),
        (3, 5, 7, 9),
        (2, 150, 19),
        (2, 19, 304),
        (2, 3, 2, 2, 2),
    ):
        assert_equals_reference(LOSSES[name], operands(name, *logits(shape, backend)))


def test_many_classes_in_planes(backend, name):
    if backends.select_backend(OP, backend).kernels is None:
        pytest.skip("torch's fp32 softmax adds distant classes one by one, which rounds more than the kernels may")
    assert_equals_reference(LOSSES[name], operands(name, *logits((1, 700, 112), backend)))


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((3, 5001), "contiguous", torch.float32),  # each row has another misalignment
        ((3, 2051), "contiguous", torch.bfloat16),
        ((1, 40_003), "contiguous", torch.float32),  # split between programs
        ((2, 1030), "sliced", torch.float32),
    ],
    ids=str,
)
def test_long_rows(backend, name, shape, layout, dtype):
    assert_equals_reference(LOSSES[name], operands(name, *map(LAYOUTS[layout], logits(shape, backend, dtype))))


def test_long_rows_in_planes(backend):
    if backends.select_backend(OP, backend).kernels is None:
        pytest.skip("torch's fp32 softmax adds distant classes one by one, which rounds more than the kernels may")
    assert_equals_reference(ops.softmax_kl, operands("kl", *logits((1, 1030, 33), backend)))


def test_long_rows_whose_first_classes_are_masked(backend, name):
    inputs = operands(name, *logits((2, 100), backend))
    assert_equals_reference(lambda *x: LOSSES[name](*(F.pad(y, (9001, 0), value=-INF) for y in x)), inputs)


def test_the_mse_of_close_long_rows_does_not_cancel(backend):
    a, noise = logits((2, 9001), backend)
    b = a + 1e-3 * noise
    assert ops.softmax_mse(a, b).item() == pytest.approx(
        ops.softmax_mse(a.double(), b.double()).item(), rel=1e-3, abs=0
    )


def test_operator_of_long_rows(backend, compiler):
    if backends.select_backend(OP, backend).kernels is None:
        pytest.skip("the reference has no operator")
    inputs = operands("kl", *logits((2, 1100), backend))
    with KernelCalls() as kernels:
        loss = ops.softmax_kl(*inputs)
        expected = loss, *torch.autograd.grad(loss, inputs)
    assert kernels.names == [OP, f"{OP}_backward"]
    loss = compiler(ops.softmax_kl, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs)
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, inputs)), expected, rtol=0, atol=0)


def test_channels_last_and_odd_planes(backend, name):
    for layout in "contiguous", "channels_last":
        assert_equals_reference(LOSSES[name], operands(name, *map(LAYOUTS[layout], logits((2, 21, 9, 9), backend))))


def test_dtypes(backend, name, dtype):
    for shape in (37, 10), (33, 21), (3, 301), (2, 5, 40), (1, 5, 48):
        loss = assert_equals_reference(LOSSES[name], operands(name, *logits(shape, backend, dtype)))
        assert loss.dtype == torch.float32


def test_layouts(backend, name):
    for shape in (19, 7), (3, 133), (2, 6, 4, 8):
        for first, second in zip(LAYOUTS.values(), [*list(LAYOUTS.values())[1:], LAYOUTS["sliced"]]):
            a, b = logits(shape, backend)
            a = a[:1].expand(shape) if first is LAYOUTS["expanded"] else first(a)  # equal classes have no gradient
            assert_equals_reference(LOSSES[name], operands(name, a, second(b)))


@pytest.mark.parametrize("name", ["mse", "kl"])
@pytest.mark.parametrize("shape", [(20, 6), (5, 141), (1, 6, 32)], ids=str)
def test_mixed_dtypes_and_one_sided_gradients(backend, name, shape):
    a, b = logits(shape, backend)
    assert_equals_reference(LOSSES[name], [a.bfloat16().requires_grad_(), b])
    assert_equals_reference(LOSSES[name], [a.half(), b.clone().requires_grad_()])
    assert_equals_reference(LOSSES[name], [a.clone().requires_grad_(), b.half().requires_grad_()])
    assert LOSSES[name](a, b.double()).dtype == torch.float64


@pytest.mark.parametrize("name", ["mse", "kl"])
def test_equal_logits_give_exactly_zero(backend, name):
    for shape in (40, 10), (3, 500), (2, 4099):
        a, _ = logits(shape, backend)
        assert LOSSES[name](a, a.clone()).item() == 0


@pytest.mark.parametrize("classes", [5, 200, 1100])
def test_masked_classes_count_as_absent(backend, name, classes):
    inputs = operands(name, *logits((18 if classes < 1000 else 2, classes), backend))
    exact = [x.detach().double().requires_grad_() for x in inputs]
    loss = LOSSES[name](*(F.pad(x, (2, 1), value=-INF) for x in inputs))
    expected = FORMULAS[name](*exact) * (classes / (classes + 3) if name == "mse" else 1)
    for actual, wanted in zip(
        [loss, *torch.autograd.grad(loss, inputs)], [expected, *torch.autograd.grad(expected, exact)]
    ):
        assert_rounds_to(actual, wanted)


@pytest.mark.parametrize("padding", [0, 2000])
def test_huge_logits_stay_finite(backend, name, padding):
    a = torch.tensor(
        [[3e38, -3e38, 0.0], [1e30, 1e30, -1e30], [1e4, 1e4 + 1, 1e4 - 2], [0.0, 1.0, 2.0]], device=backend
    )
    b = torch.tensor([[0.0, 1.0, -INF], [-3e38, 3e38, 3e38], [-1e4, -1e4, -1e4], [-INF, 1e9, -1e9]], device=backend)
    if padding:  # long rows, in which the three classes are far apart
        a, b = (F.pad(x[..., None], (0, padding), value=-INF).flatten(1) for x in (a, b))
    inputs = operands(name, a, b)
    loss = LOSSES[name](*inputs)
    assert_rounds_to(loss, LOSSES[name](*(x.double() for x in inputs)))
    assert loss.isfinite() and all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, inputs))


def test_kl_is_infinite_where_the_prediction_alone_rules_a_class_out(backend):
    a = torch.tensor([[0.0, -INF]], device=backend)
    for unlikely in 0.0, -1e4:
        assert ops.softmax_kl(a, torch.tensor([[0.0, unlikely]], device=backend)).item() == INF
        long_a, long_b = torch.zeros(2, 1, 5000, device=backend)
        long_a[0, 7], long_b[0, 7] = -INF, unlikely
        assert ops.softmax_kl(long_a, long_b).item() == INF


@pytest.mark.parametrize("classes", [4, 140, 1100])
def test_inf_nan_and_rows_without_a_class_give_nan_in_their_own_row(backend, name, classes):
    for side in range(1 if name == "entropy" else 2):
        for columns, value in (1, INF), (3, math.nan), (slice(None), -INF):
            pair = logits((17 if classes < 1000 else 3, classes), backend)
            pair[side][2, columns] = value
            inputs = operands(name, *pair)
            loss = LOSSES[name](*inputs)
            assert loss.isnan()
            spoiled = [gradient.isnan().any(1).nonzero().tolist() for gradient in torch.autograd.grad(loss, inputs)]
            assert spoiled[0] == [[2]] and spoiled[-1] in ([[2]], [])  # a masked target class has no gradient


def test_empty_batches_and_single_classes_give_zero(backend, name):
    for shape in (0, 3), (2, 3, 0), (5, 1):
        inputs = operands(name, *logits(shape, backend))
        loss = LOSSES[name](*inputs)
        assert loss.item() == 0 and all(gradient.eq(0).all() for gradient in torch.autograd.grad(loss, inputs))


def test_higher_derivatives(backend, name):
    inputs = operands(name, *torch.randn(2, 4, 3, device=backend))
    # Without the square, each row's gradients would sum to zero and leave only rounding to compare.
    assert_higher_derivatives_match(lambda *x: LOSSES[name](*map(torch.square, x)), inputs)


def test_the_backward_keeps_only_the_logits(name):
    inputs, saved = operands(name, *logits((8, 10))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        LOSSES[name](*inputs)
    assert saved == [x.data_ptr() for x in inputs]


def test_offsets_beyond_32_bits(backend):
    memory = torch.empty(2**31 + 1200, dtype=torch.bfloat16, device=backend)  # untouched pages cost nothing
    for shape, strides in ((3, 150), (2**30, 1)), ((3, 1101), (2**30, 1)), ((20, 3), (1, 2**30)):
        a = memory.as_strided(shape, strides).copy_(torch.randn(shape))
        assert_rounds_to(ops.entropy(a), ops.entropy(a.double()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.entropy(torch.zeros(4)), ValueError, r"\[N, K\].*got \[4\]"),
        (lambda: ops.entropy(torch.zeros(4, 0)), ValueError, "at least one class"),
        (lambda: ops.entropy(torch.zeros(4, 2).long()), TypeError, "logits must have one of"),
        (lambda: ops.softmax_kl(torch.zeros(4, 2), torch.zeros(1, 2)), ValueError, r"\[4, 2\] and \[1, 2\]"),
        (lambda: ops.softmax_mse(torch.zeros(4, 2), None), TypeError, "target_logits must be a tensor"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

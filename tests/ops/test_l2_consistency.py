import pytest
import torch

from pyccr import ops
from tests.ops.cases import inputs, value_and_gradients
from tests.ops.compare import (
    LAYOUTS,
    KernelCalls,
    assert_equals_reference,
    assert_higher_derivatives_match,
    assert_rounds_to,
)

OP = "l2_consistency"


def test_weights_may_be_scalar_tensors(backend):
    a, b = (torch.randn(5, 7, device=backend, requires_grad=True) for _ in range(2))
    pairs, weight = [(a, b), (a[:2], b[3:])], torch.tensor(0.3, dtype=torch.float64, device=backend)
    results = [ops.l2_terms(pairs, weights) for weights in ([0.3, 2], [weight, 2])]
    torch.testing.assert_close(*[(*result, torch.autograd.grad(result.total, a)) for result in results])
    with pytest.raises(ValueError, match=r"weights\[1\] must be a number or a scalar tensor"):
        ops.l2_terms(pairs, [1, weight[None]])


def test_hand_worked_value_and_gradients(backend):
    a = torch.tensor([1.0, 2.0, 3.0, 4.0], device=backend, requires_grad=True)
    b = torch.tensor([1.0, 0.0, 4.0, 1.0], device=backend, requires_grad=True)
    loss = ops.l2_consistency(a, b)
    loss.backward()
    assert loss.item() == 3.5
    assert a.grad.tolist() == (-b.grad).tolist() == [0.0, 1.0, -0.5, 1.5]


@pytest.mark.parametrize("shape", [(), (1,), (7, 1), (3, 37), (5, 3, 47, 51), (2, 2048), (2, 2, 3, 2, 2, 3)], ids=str)
def test_shapes(backend, dtype, shape):
    a, b = (torch.randn(shape, device=backend).to(dtype).requires_grad_() for _ in range(2))
    assert assert_equals_reference(ops.l2_consistency, [a, b]).dtype == torch.float32


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", ["contiguous", "channels_last", "every_other_sample", "sliced"])
def test_layouts(backend, first, second):
    a, b = (LAYOUTS[name](torch.randn(5, 3, 4, 7, device=backend)).requires_grad_() for name in (first, second))
    assert_equals_reference(ops.l2_consistency, [a, b])


def test_a_sample_with_gaps_spans_tasks(backend):
    a, b = torch.randn(3, 2, 12001, device=backend).unbind(1)
    assert_equals_reference(ops.l2_consistency, [a.requires_grad_(), b[:1].expand(3, -1)])


def test_weighted_terms_of_mixed_sizes_and_dtypes(backend):
    shapes_and_dtypes = [((6, 1), torch.float32), ((3, 9000), torch.bfloat16), ((4,), torch.float16)]
    tensors = [torch.randn(shape, device=backend).to(dtype) for shape, dtype in shapes_and_dtypes for _ in range(2)]
    for tensor in tensors[1:5]:
        tensor.requires_grad_()

    def terms(*x):
        return ops.l2_terms(list(zip(x[::2], x[1::2])), [10, 5.5, -0.5])

    assert_equals_reference(lambda *x: terms(*x).total, tensors)
    exact = torch.stack([(a.double() - b.double()).square().mean() for a, b in zip(tensors[::2], tensors[1::2])])
    assert_rounds_to(terms(*tensors).means, exact)
    assert not terms(*tensors).means.requires_grad


def test_halves_are_subtracted_and_summed_in_fp32(backend):
    a = torch.full((4096,), 40000.0, dtype=torch.float16, device=backend)
    assert ops.l2_consistency(a, -a).item() == pytest.approx(6.4e9, rel=1e-6)


def test_mixed_dtypes(backend):
    a, b = torch.randn(9, device=backend), torch.randn(9, device=backend).bfloat16()
    assert_equals_reference(ops.l2_consistency, [a.requires_grad_(), b.requires_grad_()])


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_inf_and_nan_propagate(backend, dtype, value):
    a = torch.randn(40, device=backend).to(dtype)
    a[17] = value
    assert_equals_reference(ops.l2_consistency, [a.requires_grad_(), torch.zeros_like(a)])


def test_empty_gives_zero(backend):
    a = torch.empty(0, 3, device=backend, requires_grad=True)
    loss = ops.l2_consistency(a, a.detach())
    loss.backward()
    assert loss.item() == 0 and a.grad.shape == (0, 3)


def test_higher_derivatives_with_one_side_made_from_the_other(backend):
    x = torch.randn(4, 3, device=backend, requires_grad=True)
    assert_higher_derivatives_match(lambda x: ops.l2_consistency(x, x.tanh() * 3), [x])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_pairs_that_torch_serves(layout):
    a, b = (LAYOUTS[layout](torch.randn(5, 3, 4)).requires_grad_() for _ in range(2))
    with KernelCalls() as kernels, torch.autocast("cpu"):
        assert assert_equals_reference(ops.l2_consistency, [a, b]).dtype == torch.float32
        assert_equals_reference(ops.l2_consistency, [a.detach().bfloat16().requires_grad_(), b])
    assert kernels.names == []
    assert ops.l2_consistency(a[:0], b[:0]).item() == 0


@pytest.mark.parametrize("shape", [(5, 3), (90, 100)], ids=str)
def test_one_pair_compiles_as_one_graph(device, compiler, shape):
    compiled = compiler(ops.l2_consistency, fullgraph=True, dynamic=True, backend="aot_eager")
    tensors = inputs(device, shape)
    torch.testing.assert_close(value_and_gradients(compiled, tensors), value_and_gradients(ops.l2_consistency, tensors))


def test_reference_passes_gradcheck():
    pair = [torch.randn(3, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert ops.l2_consistency(*pair).dtype == torch.float64
    assert torch.autograd.gradcheck(ops.l2_consistency, pair)
    assert torch.autograd.gradgradcheck(ops.l2_consistency, pair)


@pytest.mark.parametrize(
    ("b", "error", "message"),
    [
        (torch.zeros(4, 1), ValueError, r"same shape, got \[4\] and \[4, 1\]"),
        (torch.zeros(4, dtype=torch.int64), TypeError, "b must have one of .* got torch.int64"),
        (torch.zeros(4, device="meta"), ValueError, "a is on cpu but b is on meta"),
        (torch.zeros(4).to_sparse(), TypeError, "b must be a dense tensor"),
        ([0.0] * 4, TypeError, "b must be a tensor, got list"),
    ],
)
def test_bad_input(b, error, message):
    with pytest.raises(error, match=message):
        ops.l2_consistency(torch.zeros(4), b)

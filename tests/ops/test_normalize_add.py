import math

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

OP = "normalize_add"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on inf - inf


def both_outputs(x, direction, radius=2.5):
    return torch.stack(ops.normalize_add(x, direction, radius))


def test_hand_worked_values(backend):
    direction = torch.tensor([[3.0, -4.0], [0.0, 0.0]], device=backend)
    perturbed, r = ops.normalize_add(torch.ones_like(direction), direction, 10)
    assert_rounds_to(r, torch.tensor([[6.0, -8.0], [0.0, 0.0]]).double())
    assert_rounds_to(perturbed, torch.tensor([[7.0, -7.0], [1.0, 1.0]]).double())


def test_shapes_and_dtypes(backend, dtype):
    for shape in (3,), (2, 37), (3, 3, 40, 41), (2, 2, 3, 2, 2, 3), (0, 3), (2, 0):
        x, direction = torch.randn(2, *shape, device=backend).to(dtype)
        for d in direction, direction.float():
            result = both_outputs(x, d)
            assert result.dtype == dtype
            assert_rounds_to(result, both_outputs(x.double(), d.double()))


def test_layouts_and_gradients(backend):
    for first in LAYOUTS.values():
        for second in "contiguous", "channels_last", "sliced":
            x, direction = torch.randn(2, 3, 2, 4, 5, device=backend)
            assert_equals_reference(both_outputs, [first(x).requires_grad_(), LAYOUTS[second](direction)])


def test_the_direction_and_a_tensor_radius_get_gradients(backend):
    tensors = [torch.randn(shape, device=backend, requires_grad=True) for shape in ((3, 5), (3, 5), ())]
    assert_equals_reference(both_outputs, tensors)
    assert_higher_derivatives_match(both_outputs, tensors)
    assert torch.autograd.gradcheck(both_outputs, [x.detach().double().requires_grad_() for x in tensors])


def test_tiny_and_huge_directions_keep_their_length(backend):
    sizes = torch.tensor([[1e-44], [1e-38], [1e-25], [1e25], [3e38]], device=backend)
    direction = sizes * torch.rand(5, 50, device=backend)
    exact = direction.double() / direction.double().norm(dim=1, keepdim=True)
    assert_rounds_to(ops.normalize_add(torch.zeros_like(direction), direction, 8).perturbation, 8 * exact)


def test_a_long_sample_joins_parts_of_any_size(backend):
    sizes = torch.tensor([[1, 2, 0.5], [0, 1e-30, 0], [1e-30, 1e30, 3e29], [0, 0, 1e-44], [1, math.inf, 1]])
    direction = (sizes[..., None] * torch.rand(5, 3, 40_001)).flatten(1).to(backend)
    exact = direction.double() / direction.double().norm(dim=1, keepdim=True)
    perturbation = ops.normalize_add(torch.zeros_like(direction), direction, 800).perturbation
    assert_rounds_to(perturbation[:4], 800 * exact[:4])
    assert perturbation[4].isnan().all()


def test_a_sample_of_more_blocks_than_parts(backend):
    x, direction = torch.randn(2, 1, 1_100_000, device=backend)
    assert_rounds_to(both_outputs(x, direction), both_outputs(x.double(), direction.double()))


@pytest.mark.parametrize("start", [0, 1])
def test_long_samples_of_any_alignment(backend, dtype, start):
    x, direction = (torch.randn(start + 3 * 8197, device=backend).to(dtype)[start:].view(3, -1) for _ in range(2))
    radius = torch.tensor(2.5, device=backend)
    assert_rounds_to(both_outputs(x, direction, radius), both_outputs(x.double(), direction.double()))


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_inf_and_nan_spoil_their_own_sample(backend, value):
    x, direction = torch.randn(2, 3, 40, device=backend)
    direction[1, 5] = value
    assert ops.normalize_add(x, direction, 1).x.isnan().sum(1).tolist() == [0, 40, 0]


def test_opcheck(device):
    x, direction = inputs(device, layout="channels_last")
    with KernelCalls() as kernels:
        ops.normalize_add(x, direction.detach(), 2)
    assert kernels.names == [OP]
    assert set(torch.library.opcheck(*kernels.calls[0]).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(device, compiler, dynamic):
    compiled = compiler(both_outputs, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    tensors = inputs(device, layout="channels_last")
    torch.testing.assert_close(value_and_gradients(compiled, tensors), value_and_gradients(both_outputs, tensors))


def test_any_thread_count_gives_the_same_bits():
    tensors, threads, results = inputs(shape=(9, 3, 90, 90)), torch.get_num_threads(), []
    try:
        for count in 1, 4:
            torch.set_num_threads(count)
            results.append(both_outputs(*tensors))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("direction", "radius", "error", "message"),
    [
        (torch.zeros(2, 4), 1, ValueError, r"same shape, got \[2, 3\] and \[2, 4\]"),
        (torch.zeros(2, 3), -1, ValueError, "radius must be finite and at least 0"),
        (torch.zeros(2, 3), torch.ones(2), ValueError, "scalar tensor"),
        (torch.zeros(2, 3).long(), 1, TypeError, "direction must have one of"),
    ],
)
def test_bad_input(direction, radius, error, message):
    with pytest.raises(error, match=message):
        ops.normalize_add(torch.zeros(2, 3), direction, radius)


@pytest.mark.gpu
def test_more_parts_than_resident_programs_give_the_same_bits_each_time():
    x, direction = torch.randn(2, 96, 150_528, device="cuda")
    first = both_outputs(x, direction)
    assert_rounds_to(first, both_outputs(x.double(), direction.double()))
    assert all(torch.equal(both_outputs(x, direction), first) for _ in range(20))

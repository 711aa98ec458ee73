import pytest
import torch

from pyccr import ops
from tests.ops.compare import LAYOUTS, assert_equals_reference, assert_higher_derivatives_match, assert_rounds_to

OP = "spectral_norm"


def layer(shape, device, dtype=torch.float32, layout="contiguous"):
    """Positive on average, so that sigma is no small difference of large terms."""
    weight = LAYOUTS[layout]((torch.randn(shape, device=device) + 0.5).to(dtype)).requires_grad_()
    return weight, *(torch.rand(n, device=device).add(0.1).div(n**0.5).to(dtype) for n in weight.flatten(1).shape)


def normalized(*settings):
    def op(*tensors):
        weights = ops.spectral_norm(list(zip(tensors[::3], tensors[1::3], tensors[2::3])), *settings).weights
        return torch.cat([weight.flatten() for weight in weights]) if len(weights) > 1 else weights[0]

    return op


def test_hand_worked_in_both_orders(backend):
    weight = torch.tensor([[3.0, 4.0], [0.0, 5.0]], device=backend)
    u, v = torch.tensor([[1.0, 0.0], [1.0, 0.0]], device=backend)
    for u_first, sigma, new_u in (False, 41**0.5, [5 / 41**0.5, 4 / 41**0.5]), (True, 5, [1.0, 0.0]):
        (divided,), vectors = ops.spectral_norm([(weight, u, v)], u_first=u_first)
        torch.testing.assert_close([divided, *vectors], [weight / sigma, u.new_tensor(new_u), u.new_tensor([0.6, 0.8])])


def test_converges_to_the_largest_singular_value(backend):
    (weight,), _ = ops.spectral_norm([layer((9, 4, 2), backend)], iterations=30)
    assert torch.linalg.matrix_norm(weight.flatten(1), 2).item() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("settings", [(0, False), (1, False), (1, True), (3, True), (1, False, 4.0)], ids=str)
def test_layers_of_many_shapes(backend, dtype, settings):
    layers = [layer(shape, backend, dtype) for shape in [(2, 2), (1, 1100), (37, 1), (13, 5, 3, 3), (6, 3, 2)]]
    assert_equals_reference(normalized(*settings), [tensor for own in layers for tensor in own])
    exact = ops.spectral_norm([tuple(tensor.double() for tensor in own) for own in layers], *settings)
    for vector, expected in zip(ops.spectral_norm(layers, *settings).vectors, exact.vectors, strict=True):
        assert_rounds_to(vector, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(5, 3, 2, 4), (5, 3, 1, 1), (4, 1, 3, 3), (3, 2, 2, 3, 2), (4, 3, 5)], ids=str)
def test_layouts(backend, layout, shape):
    for weights, upstream in (layout, "contiguous"), ("channels_last", layout):
        assert_equals_reference(normalized(), layer(shape, backend, layout=weights), upstream)


def test_more_layers_than_one_table_with_some_frozen(backend):
    tensors = [tensor for k in range(60) for tensor in layer((2, 1 + k % 3), backend)]
    for weight in tensors[::9]:
        weight.requires_grad_(False)
    assert_equals_reference(normalized(), tensors)


@pytest.mark.parametrize("iterations", [0, 1])
def test_vectors_wider_than_the_weight_are_not_rounded(backend, iterations):
    weight, u, v = layer((9, 14), backend)
    own = weight.bfloat16(), u, v.half()
    exact = ops.spectral_norm([tuple(tensor.double() for tensor in own)], iterations)
    for vector, expected in zip(ops.spectral_norm([own], iterations).vectors, exact.vectors, strict=True):
        assert_rounds_to(vector, expected)


@pytest.mark.parametrize("shape", [(21, 2100), (2100, 12), (3, 9000), (70, 36, 2, 2), (130, 131)], ids=str)
@pytest.mark.parametrize("u_first", [False, True])
def test_a_layer_that_spans_tasks(backend, shape, u_first):
    assert_equals_reference(normalized(1, u_first), layer(shape, backend, layout="channels_last"))


def test_higher_derivatives(backend):
    weight, u, v = layer((3, 4), backend)
    assert_higher_derivatives_match(lambda w: normalized()(w, u.to(w.dtype), v.to(w.dtype)), [weight])


def test_reference_passes_gradcheck():
    weight, u, v = layer((3, 2, 2), "cpu", torch.float64)
    assert torch.autograd.gradcheck(lambda w: normalized(0)(w, u, v), [weight])
    assert torch.autograd.gradgradcheck(lambda w: normalized(0)(w, u, v), [weight])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3,), (3,), (1,)], r"at least 2 axes.* got float32 \[3\]"),
        ([(3, 2), (3,), (3,)], r"v must be \[2\] .* got \[3\]"),
    ],
)
def test_bad_input(shapes, message):
    with pytest.raises(ValueError, match=message):
        ops.spectral_norm([tuple(map(torch.ones, shapes))])

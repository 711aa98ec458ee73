import pytest
import torch

from pyccr import ops
from pyccr.reference.modulate import compute_filter_statistics
from tests.ops.compare import LAYOUTS, assert_equals_reference, assert_higher_derivatives_match, assert_rounds_to

OP = "modulate"

# (weight shape, axes of the style)
SHAPES = [
    *[((5, 19, *window), 2) for window in [(3,), (2, 2), (3, 3), (4, 4), (5, 5), (7, 7), (4, 8), (9, 9), (2, 3, 2)]],
    ((37, 53, 3, 3), 2),
    ((3, 600, 3, 3), 2),
    ((2, 531, 4, 4), 2),
    ((2, 200, 5, 5), 2),
    ((3, 130, 8, 8), 2),
    ((21, 512), 1),
    ((3, 20000), 1),
    ((19, 7), 1),
    ((3, 1031), 1),
    ((9, 70, 1, 1), 1),
    ((4, 5, 3, 3), 1),
    ((1, 6, 5, 3, 3), 3),
    ((0, 4, 3, 3), 2),
]


def layer(shape, axes, device, dtype=torch.float32, style_dtype=torch.float32, layout="contiguous"):
    weight = LAYOUTS[layout](torch.randn(shape, device=device).to(dtype))
    style = [LAYOUTS[layout](torch.randn(shape[:axes], device=device).to(style_dtype)) for _ in range(2)]
    return [tensor.requires_grad_() for tensor in (weight, *style)]


def test_hand_worked_value(backend):
    weight = torch.tensor([[[1.0, 2.0, 3.0], [10.0, 6.0, 2.0]]], device=backend)
    scale, shift = torch.tensor([[[2.0, 3.0]], [[5.0, -1.0]]], device=backend)
    assert ops.modulate(weight, scale, shift).tolist() == [[[3.0, 5.0, 7.0], [2.0, -1.0, -4.0]]]


def test_reference_is_the_formula():
    weight, scale, shift = layer((3, 4, 3, 3), 2, "cpu", torch.float64, torch.float64)
    deviation, mean = torch.std_mean(weight, (2, 3), keepdim=True)
    expected = scale[..., None, None] * (weight - mean) / deviation + shift[..., None, None]
    torch.testing.assert_close(ops.modulate(weight, scale, shift), expected)
    assert torch.autograd.gradcheck(ops.modulate, (weight, scale, shift))
    assert torch.autograd.gradgradcheck(ops.modulate, (weight, scale, shift))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("shape", "axes"), SHAPES, ids=str)
def test_windows(backend, dtype, shape, axes, layout):
    output = assert_equals_reference(ops.modulate, layer(shape, axes, backend, dtype, dtype, layout), layout)
    assert output.dtype == dtype


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("upstream", ["contiguous", "channels_last", "permuted", "expanded"])
def test_layouts_with_a_frozen_weight(backend, layout, upstream):
    weight, scale, shift = layer((3, 18, 3, 3), 2, backend, layout=layout)
    assert_equals_reference(ops.modulate, [weight.detach(), scale, shift], upstream)


@pytest.mark.parametrize("style_dtype", [torch.float32, torch.bfloat16])
def test_style_in_another_dtype(backend, dtype, style_dtype):
    assert_equals_reference(ops.modulate, layer((3, 18, 3, 3), 2, backend, dtype, style_dtype))


def test_more_layers_than_one_launch_holds_with_one_unused(backend):
    layers = [layer(*SHAPES[k % 7], backend, [torch.float32, torch.float16][k % 2]) for k in range(60)]

    def all_but_first(*x):
        weights = ops.modulate_many([layers[0], *zip(x[::3], x[1::3], x[2::3])])
        return torch.cat([weight.flatten() for weight in weights[1::2]])

    assert_equals_reference(all_but_first, [x if k % 2 else x.detach() for k in range(1, 60) for x in layers[k]])
    for weight, arguments in zip(ops.modulate_many(layers), layers):
        assert torch.equal(weight, ops.modulate(*arguments))


@pytest.mark.parametrize("value", [0.0, 0.1, -1234.567])
@pytest.mark.parametrize("window", [9, 25, 100])
def test_constant_filters_stay_finite_and_trainable(backend, value, window):
    _, scale, shift = layer((20, window), 1, backend)
    output = ops.modulate(torch.full((20, window), value, device=backend), scale, shift)
    output.sum().backward()
    assert torch.equal(output, shift[:, None].expand(-1, window))
    assert scale.grad.eq(0).all() and shift.grad.eq(window).all()


@pytest.mark.parametrize("magnitude", [1e-20, 1e-6, 1.0, 1e6])
def test_its_own_statistics_give_the_weight_back(backend, magnitude):
    weight = magnitude * (torch.randn(6, 20, 3, 3, device=backend) + 100)
    assert_rounds_to(ops.modulate(weight, *compute_filter_statistics(weight, 2)), weight.double())


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("window", [(3, 3), (5, 5), (7, 7), (7, 9), (8, 8), (40, 40)], ids=str)
def test_a_first_tap_far_from_the_others(backend, window, layout):
    weight, scale, shift = layer((2, 32, *window), 2, backend, layout=layout)
    weight.data[..., 0, 0] *= 1e4
    assert_rounds_to(ops.modulate(weight, scale, shift), ops.modulate(weight.double(), scale.double(), shift.double()))


@pytest.mark.parametrize("side", [3, 5])
def test_nan_stays_in_its_filter(backend, side):
    weight, scale, shift = layer((2, 20, side, side), 2, backend)
    weight.data[1, 3, 2, 2] = float("nan")
    assert ops.modulate(weight, scale, shift).isnan().flatten(2).any(2).nonzero().tolist() == [[1, 3]]


@pytest.mark.parametrize("shape", [(40, 16, 3, 3), (2, 600, 3, 3), (5, 1, 16, 16)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_misaligned_weight(backend, dtype, shape, layout):
    weight, scale, shift = layer(shape, 2, backend, dtype, layout=layout)
    misaligned = (
        weight.new_empty(weight.numel() + 1).as_strided(weight.shape, weight.stride(), 1).copy_(weight.detach())
    )
    assert_equals_reference(ops.modulate, [misaligned.requires_grad_(), scale, shift], layout)


def test_filter_longer_than_one_sum_chunk(backend):
    assert_equals_reference(ops.modulate, layer((1, 2**20 + 24), 1, backend))


def test_higher_derivatives(backend):
    assert_higher_derivatives_match(ops.modulate, layer((2, 3, 3, 3), 2, backend))


@pytest.mark.parametrize(
    ("weight", "scale", "shift", "message"),
    [
        ((4, 3, 3, 3), (3, 4), (3, 4), r"leading axes of weight \[4, 3, 3, 3\], got \[3, 4\]"),
        ((4, 3, 3, 3), (4, 1), (4, 1), r"leading axes .* got \[4, 1\]"),
        ((4, 3, 3, 3), (), (), r"leading axes .* got \[\]"),
        ((4, 3, 3, 3), (4, 3), (4,), r"scale and shift must have the same shape, got \[4, 3\] and \[4\]"),
        ((4, 3, 1, 1), (4, 3), (4, 3), r"for 1x1 filters give scale and shift the shape \[4\]"),
    ],
)
def test_bad_shapes(weight, scale, shift, message):
    with pytest.raises(ValueError, match=message):
        ops.modulate(torch.zeros(weight), torch.zeros(scale), torch.zeros(shift))


def test_layers_on_different_devices():
    with pytest.raises(ValueError, match=r"layers\[1\] is on meta, expected cpu"):
        ops.modulate_many([layer((2, 3), 1, device) for device in ("cpu", "meta")])

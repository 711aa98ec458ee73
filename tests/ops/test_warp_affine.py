import math

import pytest
import torch
from hypothesis import strategies as st

from pyccr import ops
from pyccr.reference.warp_affine import SYM6
from tests.ops.compare import LAYOUTS, assert_higher_derivatives_match
from tests.ops.test_properties import DTYPES, SIDES, property_test, tensor

OP = "warp_affine"


def make_matrix(scale=1.0, angle=0.0, shift_x=0.0, shift_y=0.0, aspect=1.0):
    cosine, sine = scale * math.cos(angle), scale * math.sin(angle)
    return [[cosine * aspect, -sine / aspect, shift_x], [sine * aspect, cosine / aspect, shift_y]]


ORDINARY_MATRICES = [
    make_matrix(),
    make_matrix(shift_x=3, shift_y=-2),
    make_matrix(shift_x=-4, shift_y=5),
    make_matrix(shift_x=0.3, shift_y=-7.75),
    [[-1, 0, 2], [0, 1, 0]],
    [[0, -1, 0], [1, 0, -3]],
    [[1.3, 0, 4.2], [0, -0.8, -9.1]],
    [[0, 0.7, -1.6], [-1.4, 0, 11.3]],
    make_matrix(1, math.pi / 4),
    make_matrix(0.75, 2.2, 5.5, -3.3),
    make_matrix(1.6, -0.7, -6.1, 2.9, 1.3),
    make_matrix(0.4, 0.4, aspect=0.8),
    make_matrix(2.7, 0.8),
    make_matrix(1.1, 0.3, 45, -31),
]
EXTREME_MATRICES = [
    make_matrix(5, 2),
    make_matrix(40, 1, 3, 3),
    make_matrix(1e4, 0.3),
    make_matrix(1e30, 0, 0.3, 0.2),
    make_matrix(0.2, 0.4),
    make_matrix(0.02, 0.4, -7, 2),
    make_matrix(1e-30, 1, 0.3, 0.2),
    make_matrix(1, 0.5, aspect=9),
    make_matrix(1, 0, 0.2, aspect=1e4),
    make_matrix(shift_x=1e4),
    make_matrix(1, 0.3, -1e4, -1e4),
    make_matrix(1, 1, -3e38, 3e38),
    [[9, 0, 0.1], [0, 0.11, 0.2]],
    [[0, 0, 1.2], [0, 0, 0.3]],
    [[0, 0, 0], [0, 0, 0]],
    [[1, 1, 0], [1, 1, 0.3]],
    [[1, 1, 0], [1, 1.000001, 0.3]],
    [[1, 0, 0], [0, 0, 2]],
    [[0, 1.5, 0], [0, -0.5, 0]],
    [[1, 50, 0], [0, 1, 0]],
    [[3e38, 3e38, 0], [-3e38, 3e38, 0]],
]


def make_inputs(matrices, shape, device, dtype=torch.float32, layout="contiguous"):
    """Return x with one sample of `shape` for each matrix, the matrices, and random color matrices."""
    x = LAYOUTS[layout](torch.randn(len(matrices), *shape, device=device).to(dtype)).requires_grad_()
    color_matrix = torch.randn(len(matrices), shape[0], shape[0] + 1, device=device)
    return x, torch.tensor(matrices, dtype=torch.float32, device=device), color_matrix


def assert_samples_match(actual, expected):
    """Each sample is within 3e-5 of its own scale, plus one rounding to its dtype."""
    for index, (sample, expected_sample) in enumerate(zip(actual.double().cpu(), expected.cpu(), strict=True)):
        atol = 3e-5 * max(expected_sample.abs().max().item(), 1)
        rtol = torch.finfo(actual.dtype).eps
        torch.testing.assert_close(sample, expected_sample, rtol=rtol, atol=atol, msg=f"sample {index}: {{}}".format)


def assert_equals_reference(x, inverse_matrix, color_matrix, grad_layout="contiguous"):
    exact_x = x.detach().double().requires_grad_()
    output, exact = (ops.warp_affine(images, inverse_matrix, color_matrix) for images in (x, exact_x))
    assert output.dtype == x.dtype
    assert_samples_match(output.detach(), exact.detach())
    grad_output = LAYOUTS[grad_layout](torch.randn_like(output))
    (gradient,) = torch.autograd.grad(output, x, grad_output)
    assert_samples_match(gradient, torch.autograd.grad(exact, exact_x, grad_output.double())[0])
    return output


def compute_by_definition(image, matrix):
    """One channel, from dense matrices for the filters and for the bilinear weights."""
    taps = torch.tensor(SYM6, dtype=torch.float64) / sum(SYM6)

    def make_filter(fine, pixels):
        index = fine[:, None] + 5 - 2 * pixels
        return torch.where((index >= 0) & (index < 12), taps[index.clamp(0, 11)], 0)

    height, width = image.shape
    extended = torch.nn.functional.pad(image[None], (width - 1, width - 1, height - 1, height - 1), "reflect")[0]
    source_y, source_x = (torch.arange(2 - 2 * n, 4 * n - 2) for n in image.shape)
    target_y, target_x = (torch.arange(-5, 2 * n + 5) for n in image.shape)
    up_y = 2 * make_filter(source_y, torch.arange(1 - height, 2 * height - 1))
    up_x = 2 * make_filter(source_x, torch.arange(1 - width, 2 * width - 1))
    center = torch.tensor([width - 1, height - 1], dtype=torch.float64) / 2
    positions = torch.stack(torch.meshgrid(target_x / 2, target_y / 2, indexing="xy"), 2) - center
    u, v = (2 * (positions @ matrix[:, :2].T + matrix[:, 2] + center)).unbind(2)
    weights_x, weights_y = ((1 - (p[..., None] - j).abs()).clamp(min=0) for p, j in ((u, source_x), (v, source_y)))
    samples = torch.einsum("abi,ij,abj->ab", weights_y, up_y @ extended @ up_x.T, weights_x)
    return make_filter(target_y, torch.arange(height)).T @ samples @ make_filter(target_x, torch.arange(width))


@pytest.mark.parametrize("shape", [(2, 7, 10), (2, 2, 3)], ids=str)
def test_reference_equals_the_definition(shape):
    x, inverse_matrix, color_matrix = (t.double() for t in make_inputs(ORDINARY_MATRICES, shape, "cpu"))
    warped = torch.stack([torch.stack([compute_by_definition(p, m) for p in i]) for i, m in zip(x, inverse_matrix)])
    expected = torch.einsum("nck,nkhw->nchw", color_matrix[..., :2], warped) + color_matrix[..., 2, None, None]
    torch.testing.assert_close(ops.warp_affine(x, inverse_matrix, color_matrix), expected)


@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 2, 2), (3, 3, 5), (1, 9, 4), (3, 16, 16), (3, 21, 35)], ids=str)
def test_ordinary_matrices(backend, shape):
    assert_equals_reference(*make_inputs(ORDINARY_MATRICES, shape, backend))


@pytest.mark.parametrize("shape", [(3, 2, 5), (3, 19, 22), (1, 5, 40)], ids=str)
def test_singular_and_extreme_matrices(backend, shape):
    assert_equals_reference(*make_inputs(EXTREME_MATRICES, shape, backend))


@pytest.mark.parametrize("shape", [(1, 70, 133), (1, 2, 1100), (1, 1100, 3)], ids=str)
def test_images_of_several_tiles(backend, shape):
    matrices = [ORDINARY_MATRICES[index] for index in (6, 7, 10, 11)] + [EXTREME_MATRICES[index] for index in (0, 15)]
    assert_equals_reference(*make_inputs(matrices, shape, backend))


@pytest.mark.parametrize("has_color", [False, True])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4, 9])
def test_channel_counts(backend, channel_count, has_color):
    matrices = [*ORDINARY_MATRICES[2::4], EXTREME_MATRICES[1]]
    x, inverse_matrix, color_matrix = make_inputs(matrices, (channel_count, 9, 10), backend)
    assert_equals_reference(x, inverse_matrix, color_matrix if has_color else None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtypes_and_layouts(backend, dtype, layout):
    x, inverse_matrix, color_matrix = make_inputs(ORDINARY_MATRICES[2::4], (3, 9, 18), backend, dtype, layout)
    output = assert_equals_reference(x, LAYOUTS[layout](inverse_matrix), LAYOUTS[layout](color_matrix), layout)
    assert output.is_contiguous(memory_format=torch.channels_last if x.stride(1) == 1 else torch.contiguous_format)


def test_a_shift_by_whole_pixels_moves_the_image(backend):
    x, inverse_matrix, _ = make_inputs(ORDINARY_MATRICES[:2], (3, 12, 17), backend)
    output = ops.warp_affine(x, inverse_matrix)
    torch.testing.assert_close(output[0], x[0])
    torch.testing.assert_close(output[1], torch.nn.functional.pad(x[1], (0, 3, 2, 0), "reflect")[:, :-2, 3:])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_matrix_that_is_not_finite_makes_only_its_sample_nan(backend, value):
    x, inverse_matrix, color_matrix = make_inputs([make_matrix(1.2, 0.3)] * 7, (3, 6, 18), backend)
    inverse_matrix.view(7, 6).fill_diagonal_(value)
    output = ops.warp_affine(x, inverse_matrix, color_matrix)
    for result in output, *torch.autograd.grad(output, x, torch.ones_like(output)):
        assert result[:6].isnan().all() and result[6].isfinite().all()


def test_a_nan_pixel_stays_in_its_neighborhood(backend):
    x, inverse_matrix, _ = make_inputs([make_matrix(1, 0.5), [[-1, 0, 0], [0, 1, 0]]] * 2, (3, 41, 41), backend)
    x.data[:2, 1, 20, 20] = math.nan
    output = ops.warp_affine(x, inverse_matrix)
    for result in output, *torch.autograd.grad(output, x, x.detach()):
        is_nan = result.isnan()
        assert is_nan[:2, 1, 20, 20].all() and is_nan.sum() == is_nan[:2, 1, 9:32, 9:32].sum()


def test_a_constant_matrix_sums_the_whole_gradient_accurately(device):
    x, inverse_matrix, _ = make_inputs([[[0, 0, 0.3], [0, 0, 0.1]]], (1, 150, 150), device)
    (gradient,) = torch.autograd.grad(ops.warp_affine(x, inverse_matrix).sum(), x)
    assert gradient.sum().item() == pytest.approx(150 * 150, rel=1e-4)


def test_higher_derivatives(backend):
    x, inverse_matrix, color_matrix = make_inputs(ORDINARY_MATRICES[2::4], (3, 9, 10), backend)
    assert_higher_derivatives_match(lambda x: ops.warp_affine(x, inverse_matrix, color_matrix / 3), [x])


def test_an_empty_batch(backend):
    x = torch.empty(0, 3, 8, 8, device=backend, requires_grad=True)
    output = ops.warp_affine(x, x.new_empty(0, 2, 3), x.new_empty(0, 3, 4))
    assert output.shape == torch.autograd.grad(output.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize("matrix_dtype", [torch.float64, torch.bfloat16])
def test_matrices_of_other_dtypes(device, matrix_dtype):
    x, inverse_matrix, color_matrix = make_inputs(ORDINARY_MATRICES[8:10], (3, 8, 8), device)
    assert_equals_reference(x, inverse_matrix.to(matrix_dtype), color_matrix.to(matrix_dtype))


def test_autocast_changes_nothing(backend):
    inputs = make_inputs(ORDINARY_MATRICES[8:10], (3, 8, 8), backend)
    with torch.autocast(backend.type, torch.bfloat16):
        output = ops.warp_affine(*inputs)
    assert torch.equal(output, ops.warp_affine(*inputs))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.zeros(3, 8, 8)}, ValueError, r"x must be images \[N, C, H, W\].*got \[3, 8, 8\]"),
        ({"x": torch.zeros(2, 3, 0, 8)}, ValueError, r"from 1 to 2\^24, got \[2, 3, 0, 8\]"),
        ({"x": torch.zeros(2, 3, 8, 8, dtype=torch.uint8)}, TypeError, "x must have one of the dtypes"),
        ({"inverse_matrix": torch.zeros(2, 3, 3)}, ValueError, r"inverse_matrix must be \[2, 2, 3\].*\[2, 3, 3\]"),
        ({"inverse_matrix": torch.zeros(1, 2, 3)}, ValueError, r"inverse_matrix must be \[2, 2, 3\]"),
        ({"inverse_matrix": None}, TypeError, "inverse_matrix must be a tensor"),
        ({"inverse_matrix": torch.zeros(2, 2, 3, device="meta")}, ValueError, "inverse_matrix is on meta"),
        ({"inverse_matrix": torch.zeros(2, 2, 3, requires_grad=True)}, ValueError, "differentiates only x"),
        ({"color_matrix": torch.zeros(2, 3, 3)}, ValueError, r"color_matrix must be \[2, 3, 4\]"),
    ],
)
def test_invalid_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        ops.warp_affine(**{"x": torch.zeros(2, 3, 8, 8), "inverse_matrix": torch.zeros(2, 2, 3)} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 256, 256), (3, 1024, 1030), (4, 299, 301)], ids=str)
def test_large_images_on_a_gpu(shape):
    for matrix in *ORDINARY_MATRICES[2::2], *EXTREME_MATRICES[::2]:
        assert_equals_reference(*make_inputs([matrix], shape, "cuda"))


@property_test
def test_random_matrices_shapes_and_strides(backend, data):
    shape = data.draw(st.tuples(st.integers(1, 2), st.integers(1, 5), SIDES, SIDES))
    entries = st.sampled_from([0, 0, 1, -1, 0.25, 4, 1e-3, 100]) | st.floats(-2, 2, width=32)
    rows = st.lists(st.tuples(entries, entries, entries | st.floats(-40, 40, width=32)), min_size=2, max_size=2)
    _, inverse_matrix, color_matrix = make_inputs([data.draw(rows) for _ in range(shape[0])], shape[1:], backend)
    x = tensor(data, shape, data.draw(DTYPES), backend, special=False)
    assert_equals_reference(x, inverse_matrix, color_matrix if data.draw(st.booleans()) else None)


@pytest.mark.slow
def test_offsets_above_32_bits(device):
    """The second sample and the last row lie beyond 2^31 elements, in memory that is otherwise untouched."""
    memory = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=device)
    _, inverse_matrix, color_matrix = make_inputs(ORDINARY_MATRICES[7:9], (3, 9, 10), device)
    for strides in (2**31, 90, 10, 1), (30, 10, 2**28, 1):
        x = memory.as_strided((2, 3, 9, 10), strides).normal_().detach().requires_grad_()
        assert_equals_reference(x, inverse_matrix, color_matrix)

import math

import pytest
import torch

from pyccr import RandAugment, backends
from tests.ops.compare import LAYOUTS, KernelCalls

OP = "rand_augment"

OP_COUNT = len(RandAugment.OPS)
DTYPES = [torch.uint8, torch.float32, torch.bfloat16, torch.float16]
WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")


def create_images(shape, dtype=torch.uint8, device="cpu", layout="contiguous"):
    """Each channel has its own range of values, so that autocontrast and equalize change it."""
    low, span = 0.3 * torch.rand(*shape[:2], 1, 1), 0.2 + 0.5 * torch.rand(*shape[:2], 1, 1)
    values = low + span * torch.rand(shape) ** 2
    return LAYOUTS[layout]((values * 256 if dtype is torch.uint8 else values).to(device, dtype))


def create_draw(op_indices, device="cpu"):
    """Return a draw with the given ops, `[N, num_ops]`, and random magnitudes and cutouts."""
    draw = torch.rand(op_indices.shape[0], 2 * op_indices.shape[1] + 2)
    draw[:, :-2:2] = (op_indices + 0.5) / OP_COUNT
    return draw.to(device)


def assert_matches_reference(images, draw, cutout=0.5):
    augment = RandAugment(draw.shape[1] // 2 - 1, cutout)
    actual = augment(images, draw)
    with backends.reference_only():
        expected = augment(images.cpu(), draw.cpu())
    tolerance = max(torch.finfo(images.dtype).eps, 2e-5) if images.is_floating_point() else 0
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance)
    return actual


def apply_torchvision(name, image, u):
    import torchvision.transforms.v2.functional as F

    _, height, width = image.shape
    factor, slope, threshold = 0.05 + 0.9 * u, 0.3 * (2 * u - 1), int(257 * u)
    shear = math.degrees(math.atan(slope))
    max_value = 1 if image.is_floating_point() else 255
    return {
        "identity": lambda: image,
        "autocontrast": lambda: F.autocontrast(image),
        "equalize": lambda: F.equalize(image),
        "brightness": lambda: F.adjust_brightness(image, factor),
        "color": lambda: F.adjust_saturation(image, factor),
        "contrast": lambda: F.adjust_contrast(image, factor),
        "sharpness": lambda: F.adjust_sharpness(image, factor),
        "posterize": lambda: F.posterize(image, 4 + int(5 * u)),
        "solarize": lambda: image if threshold == 256 else F.solarize(image, threshold * max_value / 255),
        "rotate": lambda: F.rotate(image, 30 * (2 * u - 1)),
        "shear_x": lambda: F.affine(image, 0, [0, 0], 1, [shear, 0], center=[0, 0]),
        "shear_y": lambda: F.affine(image, 0, [0, 0], 1, [0, shear], center=[0, 0]),
        "translate_x": lambda: F.affine(image, 0, [round(slope * width), 0], 1, [0, 0]),
        "translate_y": lambda: F.affine(image, 0, [0, round(slope * height)], 1, [0, 0]),
    }[name]()


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 41, 58), (3, 2, 5)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_each_op_is_within_two_levels_of_torchvision(backend, shape, dtype):
    pytest.importorskip("torchvision")
    magnitudes = torch.tensor([0.001, 0.2137, 0.4521, 0.7309, 0.9993])
    draw = create_draw(torch.arange(OP_COUNT).repeat_interleave(len(magnitudes))[:, None])
    draw[:, 1] = magnitudes.repeat(OP_COUNT)
    images = create_images((len(draw), *shape), dtype)
    outputs = RandAugment(1, cutout=0)(images.to(backend), draw.to(backend)).cpu()
    for image, output, (op, u, _, _) in zip(images, outputs, draw.tolist()):
        name = RandAugment.OPS[int(op * OP_COUNT)]
        errors = (output.float() - apply_torchvision(name, image, u).float()).abs()
        if name in WARPS:  # torchvision's fp32 grid may round to the other side of a pixel's edge
            assert (errors.amax(0) > 0).sum() <= 1, (name, u)
        else:
            assert errors.max() <= (2 if dtype is torch.uint8 else 0.05 / 255), (name, u)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [(3, 19, 23), (1, 16, 32), (3, 101, 97)], ids=str)
def test_each_op_matches_the_reference(backend, dtype, layout, shape):
    images = create_images((OP_COUNT, *shape), dtype, backend, layout)
    output = assert_matches_reference(images, create_draw(torch.arange(OP_COUNT)[:, None], backend))
    assert output.dtype == dtype and output.is_contiguous() == images.is_contiguous()


@pytest.mark.parametrize(
    "shape",
    [(3, 1, 1), (1, 1, 9), (3, 9, 1), (3, 2, 2), (3, 3, 3), (1, 3, 150), (3, 3, 3500), (3, 2, 5500), (1, 15000, 2)],
    ids=str,
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_extreme_sizes(backend, shape, layout):
    images = create_images((OP_COUNT, *shape), device=backend, layout=layout)
    assert_matches_reference(images, create_draw(torch.arange(OP_COUNT)[:, None], backend))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_every_pair_of_ops_on_uint8(backend, layout):
    pairs = torch.cartesian_prod(torch.arange(OP_COUNT), torch.arange(OP_COUNT))
    assert_matches_reference(
        create_images((len(pairs), 3, 18, 21), torch.uint8, backend, layout), create_draw(pairs, backend)
    )


@pytest.mark.parametrize(("shape", "dtype"), [((3, 18, 21), torch.bfloat16), ((3, 47, 53), torch.float32)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("num_ops", [0, 2, 5])
def test_a_sequence_equals_its_ops_one_by_one(backend, shape, dtype, layout, num_ops):
    """Floats are not compared with the reference here: posterize and equalize amplify an earlier op's rounding."""
    images = create_images((24, *shape), dtype, backend, layout)
    draw, expected = RandAugment(num_ops).draw(images), images
    for step in range(num_ops):
        expected = RandAugment(1, cutout=0)(expected, draw[:, 2 * step : 2 * step + 4])
    expected = assert_matches_reference(expected, draw[:, -2:])
    assert torch.equal(RandAugment(num_ops)(images, draw), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_offset(backend, layout):
    images = create_images((OP_COUNT + 1, 3, 7, 9), device=backend, layout=layout)[1:]
    original = images.clone()
    assert_matches_reference(images, create_draw(torch.arange(OP_COUNT)[:, None], backend))
    assert torch.equal(images, original)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("value", [0, 1])
def test_constant_images(backend, dtype, value):
    """On a GPU, the float image's sum for contrast exceeds 32 bits."""
    names = ["autocontrast", "equalize", "contrast", "color", "sharpness"]
    images = torch.full((len(names), 1, 260, 260), value * (255 if dtype is torch.uint8 else 1), dtype=dtype)
    draw = create_draw(torch.tensor([[RandAugment.OPS.index(name)] for name in names]), backend)
    torch.testing.assert_close(RandAugment(1, cutout=0)(images.to(backend), draw).cpu(), images)


def test_values_slightly_outside_the_range(backend):
    images = torch.rand(OP_COUNT, 3, 12, 12, device=backend) * 1.4 - 0.2
    assert_matches_reference(images, create_draw(torch.arange(OP_COUNT)[:, None], backend))


def test_any_draw_stays_inside_the_image(backend):
    values = torch.tensor([-3, 0, 1, 1e30, math.inf, math.nan])
    draw = create_draw(torch.arange(OP_COUNT).repeat_interleave(len(values))[:, None].expand(-1, 2))
    draw[:, 1:] = values.repeat(OP_COUNT)[:, None]
    assert_matches_reference(create_images((len(draw), 3, 9, 8), device=backend), draw.to(backend))


def test_nan_and_inf_stay_in_their_image(backend):
    augment, images = RandAugment(1), create_images((2 * OP_COUNT, 3, 9, 8), torch.float32, backend)
    draw = create_draw(torch.arange(2 * OP_COUNT)[:, None] // 2, backend)
    expected = augment(images, draw)
    images[::2, :, 4, 3:6] = torch.tensor([math.nan, math.inf, -math.inf], device=backend)
    assert torch.equal(augment(images, draw)[1::2], expected[1::2])


def test_empty_batch(backend):
    assert RandAugment()(torch.zeros(0, 3, 200, 200, device=backend)).shape == (0, 3, 200, 200)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_one_operator_that_passes_opcheck(device, layout):
    with KernelCalls() as kernels:
        RandAugment()(create_images((4, 3, 9, 10), torch.float32, device, layout))
    assert kernels.names == ["rand_augment"]
    assert set(torch.library.opcheck(*kernels.calls[0]).values()) == {"SUCCESS"}


def test_any_thread_count_gives_the_same_bits(request):
    images, thread_count = create_images((40, 3, 32, 32), torch.float32), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    draw = RandAugment().draw(images)
    expected = RandAugment()(images, draw)
    torch.set_num_threads(3)
    assert torch.equal(RandAugment()(images, draw), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(448, 3, 32, 32), (200, 3, 224, 224), (6, 3, 1024, 1024)], ids=str)
@pytest.mark.parametrize("num_ops", [2, 5])
def test_passes_that_wait_for_each_other_are_correct_and_repeatable(shape, num_ops):
    augment, images = RandAugment(num_ops), create_images(shape)
    draw = augment.draw(images)
    expected, images, draw = augment(images, draw).cuda(), images.cuda(), draw.cuda()
    assert all(torch.equal(augment(images, draw), expected) for _ in range(20))

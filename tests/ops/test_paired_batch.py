import pytest
import torch

from pyccr import Augment, ops
from tests.ops.compare import LAYOUTS, assert_equals_reference, assert_higher_derivatives_match

OP = "paired_batch"

COLOR = {"brightness": 1, "saturation": 1, "contrast": 1}
AUGMENTS = {
    "default": Augment(),
    "reflect": Augment(shift=0.9, cutout=0.3),
    "zeros": Augment(shift=1.0, border="zeros", cutout=2),
    "symmetric": Augment(shift=1.0, border="symmetric", cutout=1.0),
    "diffaugment": Augment.from_policy("color,translation,cutout"),
    "color": Augment(shift=0.4, cutout=0.5, **COLOR),
    "contrast": Augment(contrast=2),
    "noise": Augment(noise=0.5),
    "noise on color": Augment(noise=0.5, brightness=1),
    "gated": Augment(shift=0.4, cutout=0.5, noise=0.5, p=0.6, **COLOR),
    "gated zeros": Augment.from_policy("color,translation,cutout", p=0.3),
}


def paired(augment, device, samples, **options):
    draw = torch.rand(samples, 10, device=device)
    return lambda real, fake, neighbor=None: ops.paired_batch(
        real, fake, augment, neighbor=neighbor, draw=draw, **options
    )


def images(device, shape, dtype=torch.float32, layout="contiguous"):
    return LAYOUTS[layout](torch.randn(shape, device=device).to(dtype)).requires_grad_()


@pytest.mark.parametrize("name", AUGMENTS)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_transforms(backend, dtype, name, layout):
    sources = [images(backend, (n, 3, 9, 21), dtype, layout) for n in (7, 5, 2)]
    output = assert_equals_reference(paired(AUGMENTS[name], backend, 12), sources, layout)
    assert output.dtype == dtype and output.stride()[1:] == sources[0].stride()[1:]


@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (2, 5, 1, 1), (3, 1, 5, 1), (2, 6, 2, 70), (1, 3, 131, 97)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", ["color", "zeros", "noise"])
def test_sizes(backend, shape, layout, name):
    sources = [images(backend, shape, layout=layout) for _ in range(2)]
    assert_equals_reference(paired(AUGMENTS[name], backend, 2 * shape[0]), sources, layout)


@pytest.mark.parametrize("shape", [(2, c, 5, 7) for c in (2, 4, 7, 8, 16, 17)] + [(1, 3, 150, 151)], ids=str)
@pytest.mark.parametrize("name", ["color", "diffaugment"])
def test_color_in_channels_last_without_a_plain_view(backend, dtype, shape, name):
    draw = torch.rand(shape[0], 10, device=backend)
    x = images(backend, shape, dtype, "channels_last")
    assert_equals_reference(lambda x: AUGMENTS[name](x, draw), [x], "channels_last")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("other", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", ["reflect", "color"])
def test_any_strides_interleaved(backend, layout, other, name):
    sources = [images(backend, (3, 3, 6, 10), layout=name) for name in (other, layout, layout)]
    assert_equals_reference(paired(AUGMENTS[name], backend, 6, interleave=True), sources, layout)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 72, 64),
        (3, 3, 67, 53),
        (2, 1, 200, 48),
        (1, 4, 40, 136),
        (1, 3, 3, 2100),
        (1, 3, 3, 2700),
        (1, 70, 9, 11),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", ["color", "diffaugment"])
def test_images_of_several_tiles(backend, shape, layout, name):
    dtype = torch.bfloat16 if shape[0] == 2 else torch.float32
    sources = [images(backend, shape, dtype, layout) for _ in range(3)]
    assert_equals_reference(paired(AUGMENTS[name], backend, 2 * shape[0]), sources, layout)


@pytest.mark.parametrize("shape", [(3, 3, 16, 16), (2, 3, 64, 64), (2, 2, 61, 59)], ids=str)
def test_nan_gradient_at_a_zeroed_pixel_does_not_reach_the_contrast_sum(backend, shape):
    x, draw = images(backend, shape), torch.rand(shape[0], 10, device=backend)
    output = AUGMENTS["diffaugment"](x, draw)
    is_zeroed = Augment.from_policy("translation,cutout")(torch.ones_like(x), draw) == 0
    (gradient,) = torch.autograd.grad(output, x, torch.ones_like(x).masked_fill(is_zeroed, float("nan")))
    assert is_zeroed.any() and gradient.isfinite().all()


def test_disabled_color_transform_ignores_its_draw(backend):
    x, draw = images(backend, (2, 3, 8, 8)), torch.rand(2, 10, device=backend)
    draw[:, 6:8] = float("nan")
    assert assert_equals_reference(lambda x: Augment(brightness=1)(x, draw), [x]).isfinite().all()


def test_probability_zero_changes_no_bit(backend, dtype):
    x = images(backend, (6, 3, 9, 8), dtype)
    assert torch.equal(Augment(1, 3, cutout=4, noise=1, p=0, **COLOR)(x), x)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("shape", [(3, 2, 37), (2, 3, 5000), (3, 3, 4, 7, 6), (3, 1, 2, 5, 9)], ids=str)
@pytest.mark.parametrize("interleave", [False, True])
def test_signals_and_volumes(backend, shape, layout, interleave):
    augment = Augment(shift=0.4, cutout=0.5, noise=0.5, p=0.8, spatial_dims=len(shape) - 2, **COLOR)
    sources = [images(backend, shape, layout=layout) for _ in range(3)]
    op = paired(augment, backend, 2 * shape[0], interleave=interleave)
    output = assert_equals_reference(op, sources, layout)
    assert output.shape[1:] == shape[1:] and (output.stride(1) == 1) == (sources[0].stride(1) == 1)


@pytest.mark.parametrize("size", [(8, 8), (2, 8, 8)], ids=str)
def test_order_of_the_views(backend, size):
    real, fake, neighbor = torch.randn(3, 4, 3, *size, device=backend)
    augment, draw = AUGMENTS["color"], torch.rand(8, 10, device=backend)
    views = [real, fake, augment(real, draw[:4]), augment(fake, draw[4:]), neighbor]
    assert torch.equal(ops.paired_batch(real, fake, augment, draw=draw), torch.cat(views[:4]))
    interleaved = ops.paired_batch(real, fake, augment, neighbor=neighbor, draw=draw, interleave=True)
    assert torch.equal(interleaved, torch.stack(views, 1).flatten(0, 1))


@pytest.mark.parametrize(
    ("border", "right", "left"),
    [
        ("reflect", [3, 2, 1, 2, 3], [3, 4, 5, 4, 3]),
        ("symmetric", [2, 1, 1, 2, 3], [3, 4, 5, 5, 4]),
        ("zeros", [0, 0, 1, 2, 3], [3, 4, 5, 0, 0]),
    ],
)
def test_hand_worked_borders(backend, border, right, left):
    x = torch.arange(1.0, 6.0, device=backend).expand(3, 1, 5, 5)
    draw = torch.full((3, 10), 0.5, device=backend)
    draw[:, 2] = torch.tensor([0.99, 0.0, 0.99])
    draw[2, 0] = 0  # flips, before the shift
    rows = Augment(shift=2, border=border)(x, draw)[:, 0, 0].tolist()
    assert rows == [right, left, left[::-1]]


def test_hand_worked_color(backend):
    x = torch.tensor([[[[0.0, 2.0]], [[4.0, 10.0]]]], device=backend)
    draw = torch.full((1, 10), 0.75, device=backend)
    # Brightness adds 0.25; saturation 1.5 gives [-0.75, 0.25], [5.25, 12.25]; contrast is 1.25 about 4.25.
    assert Augment(0, 0, **COLOR)(x, draw).flatten().tolist() == [-2.0, -0.75, 5.5, 14.25]


def test_uint8(backend):
    x = torch.randint(0, 256, (9, 3, 11, 70), dtype=torch.uint8, device=backend)
    for name in ("reflect", "zeros"):
        for layout in ("contiguous", "channels_last", "sliced"):
            draw = AUGMENTS[name].draw(x)
            assert torch.equal(AUGMENTS[name](LAYOUTS[layout](x), draw), AUGMENTS[name](x.double(), draw).byte())


def test_mixed_dtypes_with_a_gradient_for_fake_only(backend):
    real, fake = images(backend, (2, 3, 8, 8)).detach(), images(backend, (2, 3, 8, 8), torch.bfloat16)
    assert assert_equals_reference(paired(AUGMENTS["color"], backend, 4), [real, fake]).dtype == torch.float32


def test_empty_batches(backend):
    sources = [images(backend, (n, 3, 8, 8)) for n in (0, 2)]
    assert len(assert_equals_reference(paired(AUGMENTS["color"], backend, 2), sources)) == 4
    assert AUGMENTS["color"](sources[0]).shape == (0, 3, 8, 8)


def test_any_draw_stays_inside_the_image(backend):
    draw = torch.tensor([-3, 1, 1e30, float("inf"), float("nan")], device=backend)[:, None].expand(5, 10)
    assert_equals_reference(lambda x: AUGMENTS["reflect"](x, draw), [images(backend, (5, 2, 6, 6))])


def test_inf_and_nan_move_with_their_pixel_and_cutout_erases_them(backend, dtype):
    x = images(backend, (16, 3, 8, 8), dtype)
    x.data[:, 0, 3, 3], x.data[:, 1, 4, 4] = float("inf"), float("nan")
    draw = torch.rand(16, 10, device=backend)
    assert_equals_reference(lambda x: Augment(cutout=0.5, brightness=1)(x, draw), [x])


@pytest.mark.parametrize("interleave", [False, True])
def test_higher_derivatives(backend, interleave):
    op = paired(Augment(shift=2, cutout=2, noise=0.1, **COLOR), backend, 4, interleave=interleave)
    real, fake, neighbor = (images(backend, (2, 3, 5, 5)) for _ in range(3))
    assert_higher_derivatives_match(op, [real, fake, neighbor])
    assert_higher_derivatives_match(lambda fake: op(real.detach().to(fake.dtype), fake), [fake])


def test_reference_passes_gradcheck():
    op = paired(Augment(shift=2, cutout=2, noise=0.1, **COLOR), "cpu", 2)
    sources = [images("cpu", (1, 2, 3, 4), torch.float64) for _ in range(2)]
    assert torch.autograd.gradcheck(op, sources)
    assert torch.autograd.gradgradcheck(op, sources)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fake": torch.zeros(2, 3, 8, 9)}, ValueError, r"same sample shape, got \[2, 3, 8, 8\] and \[2, 3, 8, 9\]"),
        ({"fake": torch.zeros(3, 3, 8, 8), "interleave": True}, ValueError, "same shape to interleave"),
        ({"neighbor": torch.zeros(2, 8, 8)}, ValueError, r"neighbor must be images .* got \[2, 8, 8\]"),
        ({"fake": torch.zeros(2, 3, 8, 8).byte()}, TypeError, "cannot mix integers and floats"),
        ({"real": torch.zeros(2, 3, 8, 8).long()}, TypeError, "real must have one of .* got torch.int64"),
        ({"fake": torch.zeros(2, 3, 8, 8, device="meta")}, ValueError, "fake is on meta but real is on cpu"),
        ({"draw": torch.zeros(2, 10)}, ValueError, r"draw must be \[4, 10\], one row a sample, got float32 \[2, 10\]"),
        ({"augment": "flip"}, TypeError, "augment must be a pyccr.Augment, got 'flip'"),
    ],
)
def test_bad_input(arguments, error, message):
    good = {"real": torch.zeros(2, 3, 8, 8), "fake": torch.zeros(2, 3, 8, 8), "augment": Augment()}
    with pytest.raises(error, match=message):
        ops.paired_batch(**good | arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(150, 3, 128, 128), (3, 3, 1024, 1024)], ids=str)
def test_contrast_sums_that_run_ahead_are_correct_and_repeatable(shape):
    sources, op = [images("cuda", shape) for _ in range(2)], paired(AUGMENTS["color"], "cuda", 2 * shape[0])
    output = assert_equals_reference(op, sources)
    assert all(torch.equal(op(*sources), output) for _ in range(20))

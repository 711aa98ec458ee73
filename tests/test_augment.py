"""What Augment draws, and where it runs. tests/ops checks the kernels against the reference."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pyccr import BCR, Augment, MeanTeacher, PiModel

SAMPLES = 20000
COLOR = {"brightness": 1, "saturation": 1, "contrast": 1}


def assert_uniform(values, choices):
    found, counts = values.unique(return_counts=True)
    assert found.tolist() == list(choices)
    expected = len(values) / len(found)
    assert (counts - expected).abs().max() < 5 * expected**0.5


def test_shifts_are_uniform_inclusive_and_independent():
    x = torch.zeros(SAMPLES, 2, 17, 9)
    x[:, :, 8, 4] = 1
    position = Augment(flip=0, border="zeros")(x).flatten(2).argmax(2)
    assert torch.equal(position[:, 0], position[:, 1])
    assert_uniform(position[:, 0], [9 * y + x for y in range(6, 11) for x in range(3, 6)])


@pytest.mark.parametrize("flip", [0, 0.25, 1])
def test_flip_probability(flip):
    flipped = Augment(flip, shift=0)(torch.tensor([0.0, 1.0]).expand(SAMPLES, 1, 1, 2))[..., 0]
    assert flipped.mean().item() == pytest.approx(flip, abs=0.015 if 0 < flip < 1 else 0)


def test_cutout_has_its_size_and_a_uniform_center():
    cut = Augment(0, 0, cutout=0.5)(torch.ones(SAMPLES, 1, 5, 5))[:, 0] == 0  # 2.5 rounds up
    rows = cut.any(2)
    assert cut.sum((1, 2)).unique().tolist() == [4, 6, 9]
    assert_uniform((rows * torch.arange(5)).sum(1) * 6 // rows.sum(1), [3, 6, 12, 18, 21])


def test_color_ranges():
    x = torch.tensor([[[-1.0]], [[1.0]]]).expand(SAMPLES, 2, 1, 1)
    for name, low, high in ("brightness", 0.75, 1.25), ("saturation", 0.5, 1.5), ("contrast", 0.75, 1.25):
        values = Augment(0, 0, **{name: 0.5})(x)[:, 1]
        assert (values.min().item(), values.max().item()) == pytest.approx((low, high), abs=1e-3)


def test_noise_is_gaussian_and_uncorrelated():
    noise = Augment(0, 0, noise=2)(torch.zeros(64, 3, 64, 64)).double() / 2
    assert [noise.pow(k).mean().item() for k in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.04)
    assert all((noise * noise.roll(1, axis)).mean().abs() < 0.006 for axis in range(4))


def test_draws_follow_the_seed_and_replay(device):
    augment, x = Augment(cutout=3, noise=0.1), torch.randn(8, 3, 16, 16, device=device)
    torch.manual_seed(5)
    first, second = augment(x), augment(x)
    torch.manual_seed(5)
    assert torch.equal(augment(x, augment.draw(x)), first) and not torch.equal(first, second)


def test_policies():
    transform = Augment.from_policy("color,translation,cutout").resolve(torch.empty(1, 3, 20, 33))
    assert transform == (1, 3, 4, 10, 17, 0, 1, 1, 1, 0, 1)
    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(Augment.from_policy("")(x), x)


def test_policy_suffixes_and_settings():
    augment = Augment.from_policy("color, translation_0.25,cutout_1", p=0.5, flip=0.5)
    assert augment.resolve(torch.empty(1, 3, 20, 10)) == (1, 5, 3, 20, 10, 0.25, 1, 1, 1, 0, 0.5)


def test_each_transform_applies_independently_with_probability_p():
    x = torch.randn(1, 2, 3, 101).expand(SAMPLES // 4, -1, -1, -1)
    draw, settings = Augment().draw(x), {"flip": 1, "shift": 50, "cutout": 2, "noise": 1, **COLOR}
    augments = [
        Augment(**{"flip": 0, "shift": 0, name: value}, border="zeros", p=0.3) for name, value in settings.items()
    ]
    is_changed = torch.stack([(augment(x, draw) != x).flatten(1).any(1) for augment in augments]).float()
    expected = torch.full((7, 7), 0.3**2).fill_diagonal_(0.3)
    torch.testing.assert_close(is_changed @ is_changed.T / len(x), expected, rtol=0, atol=0.025)


def test_p_leaves_the_distribution_of_applied_transforms_unchanged():
    x = torch.zeros(SAMPLES, 1, 5, 5)
    offsets = Augment(0, 0, brightness=1, p=0.5)(x)[:, 0, 0, 0]
    assert_uniform((offsets[offsets != 0] * 10).floor(), range(-5, 5))
    x[:, :, 2, 2] = 1
    position = Augment(0, 1, p=0.5, border="zeros")(x).flatten(1).argmax(1)
    assert_uniform(position[position != 12], [6, 7, 8, 11, 13, 16, 17, 18])


def test_settings_that_old_pickles_lack_get_defaults():
    augment = Augment()
    del augment.p, augment.spatial_dims
    assert repr(copy.copy(augment)) == repr(Augment())


def test_signal_is_transformed_along_its_length_only(device):
    x = torch.randn(64, 3, 20, device=device)
    augment = Augment(0.5, 4, "zeros", cutout=0.25, spatial_dims=1, **COLOR)
    draw = augment.draw(x)
    draw[:, 1], draw[:, 3] = 0.5, 0.5  # in an image, no vertical shift, and a cutout that covers row 10
    expected = Augment(0.5, 4, "zeros", cutout=5, **COLOR)(x[:, :, None].expand(-1, -1, 20, -1), draw)[:, :, 10]
    torch.testing.assert_close(augment(x, draw), expected)
    draw[:, 1], draw[:, 3] = torch.rand(2, 64, device=device)
    torch.testing.assert_close(augment(x, draw), expected)
    torch.testing.assert_close(augment(x[0], draw[:1]), expected[0])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("p", [1, 0.5])
def test_frames_share_one_transform(device, memory_format, p):
    x = torch.randn(16, 3, 4, 9, 7, device=device).contiguous(memory_format=memory_format)
    augment, color, geometry = (
        Augment(**settings, p=p)
        for settings in (
            {"shift": 2, "cutout": 3, **COLOR},
            {"flip": 0, "shift": 0, **COLOR},
            {"shift": 2, "cutout": 3},
        )
    )
    draw = augment.draw(x)
    colored = color(x.flatten(2, 3), draw).view(x.shape)  # contrast uses the mean of all frames
    output = augment(x, draw)
    torch.testing.assert_close(output, torch.stack([geometry(frame, draw) for frame in colored.unbind(2)], 2))
    assert output.is_contiguous(memory_format=memory_format)
    augment.spatial_dims = 3
    torch.testing.assert_close(augment(x[1], draw[1:2]), output[1])


def test_noise_of_a_volume_differs_between_frames_but_not_between_layouts():
    augment, x = Augment(noise=1), torch.zeros(8, 2, 6, 32, 32)
    draw = augment.draw(x)
    noise = augment(x, draw)
    assert noise.std().item() == pytest.approx(1, abs=0.02) and (noise * noise.roll(1, 2)).mean().abs() < 0.02
    torch.testing.assert_close(augment(x.contiguous(memory_format=torch.channels_last_3d), draw), noise)


@pytest.mark.parametrize("shape", [(4, 2, 16), (4, 2, 3, 8, 8)], ids=str)
def test_signals_and_volumes_compile_as_one_graph(compiler, shape):
    augment = Augment(cutout=2, noise=0.1, p=0.7, spatial_dims=len(shape) - 2, **COLOR)
    x, draw = torch.randn(shape), torch.rand(4, 10)
    assert torch.equal(compiler(augment, fullgraph=True, backend="aot_eager")(x, draw), augment(x, draw))


def collect_inputs(method, augment, x):
    """Run one step of a regularizer, and return all that its network received."""
    network, inputs = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 2)), []
    network.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    if method is MeanTeacher:
        MeanTeacher(network, augment=augment)(x)
    else:
        method(augment=augment)(network, *[x] * (2 if method is BCR else 1))
    return torch.cat(inputs)


class CustomAugment(Augment):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("method", [BCR, PiModel, MeanTeacher])
@pytest.mark.parametrize("augment_class", [Augment, CustomAugment])
@pytest.mark.parametrize(
    ("shape", "spatial_dims"),
    [((8, 3, 6), 1), ((8, 6), 1), ((8, 3, 6), 2), ((8, 2, 3, 6), 3), ((8, 2, 2, 3, 6), None)],
    ids=str,
)
def test_regularizers_keep_samples_and_channels_apart(method, augment_class, shape, spatial_dims):
    leading_shape = shape[: -1 if spatial_dims == 1 else -2]
    planes = torch.arange(torch.Size(leading_shape).numel()).view(
        *leading_shape, *[1] * (len(shape) - len(leading_shape))
    )
    x = (planes + torch.linspace(0, 0.5, 6)).expand(shape)
    inputs = collect_inputs(method, augment_class(shift=2, spatial_dims=spatial_dims), x).view(-1, *shape)
    assert inputs.floor().eq(planes).all() and inputs.ne(x).any()


@pytest.mark.parametrize("method", [BCR, PiModel, MeanTeacher])
@pytest.mark.parametrize("augment_class", [Augment, CustomAugment])
def test_regularizers_ask_for_spatial_dims_of_a_3d_batch(method, augment_class):
    with pytest.raises(ValueError, match=r"got \[8, 3, 16\]. Set Augment's spatial_dims"):
        collect_inputs(method, augment_class(), torch.zeros(8, 3, 16))


@pytest.mark.parametrize("shape", [(4, 2, 16), (4, 2, 3, 8, 8)], ids=str)
@pytest.mark.parametrize("pair", [True, "interleave"])
def test_paired_signals_and_volumes_equal_separate_calls_and_conditions_follow(shape, pair):
    real, fake, layer = torch.randn(shape), torch.randn(shape), nn.Linear(torch.Size(shape[1:]).numel(), 1)

    def compute_penalty(discriminator, pair):
        torch.manual_seed(1)
        regularizer = BCR(augment=Augment(spatial_dims=len(shape) - 2), pair=pair)
        return regularizer(discriminator, real, fake, real_args=(real.clone(),), fake_args=(fake.clone(),)).penalty

    actual, expected = (compute_penalty(lambda x, y: layer((x + y).flatten(1)), each) for each in (pair, False))
    assert expected > 0 and actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert compute_penalty(lambda x, y: layer((x - y).flatten(1)), pair) == 0


def test_tensor_subclasses_are_kept():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    augment, labels = Augment(), torch.randint(5, (2, 1, 8, 8), dtype=torch.uint8)
    draw = augment.draw(labels)
    expected = augment(labels, draw)
    for result, values in (
        (augment(tv_tensors.Mask(labels), draw), expected),
        (augment(tv_tensors.Mask(labels[0]), draw[:1]), expected[0]),
        (augment.apply_geometry(tv_tensors.Mask(labels[:, 0].long()), draw), expected[:, 0].long()),
        (augment.apply_geometry(tv_tensors.Mask(labels[0, 0]), draw[:1]), expected[0, 0]),
    ):
        assert type(result) is tv_tensors.Mask and result.dtype == values.dtype and torch.equal(result, values)
    image = tv_tensors.Image(torch.rand(3, 8, 8), requires_grad=True)
    assert torch.autograd.grad(augment(image).sum(), image)[0].sum() == image.numel()
    assert type(augment(nn.Parameter(torch.rand(2, 3, 8, 8)))) is torch.Tensor


@pytest.mark.parametrize("border", ["reflect", "symmetric", "zeros"])
@pytest.mark.parametrize("size", [(7,), (9, 7), (3, 9, 7)], ids=str)
def test_apply_geometry_is_the_flip_and_shift_alone(device, border, size):
    settings = {"p": 0.7, "spatial_dims": len(size)}
    augment = Augment(0.5, 3, border, cutout=4, brightness=1, contrast=1, noise=1, **settings)
    condition = torch.randn(16, 2, *size, device=device, requires_grad=True)
    draw, grad_output = augment.draw(condition), torch.randn_like(condition)
    actual, expected = augment.apply_geometry(condition, draw), Augment(0.5, 3, border, **settings)(condition, draw)
    assert torch.equal(actual, expected) and torch.equal(augment.apply_geometry(condition[:, 0], draw), expected[:, 0])
    torch.testing.assert_close(*(torch.autograd.grad(each, condition, grad_output) for each in (actual, expected)))


@pytest.mark.parametrize(
    ("value", "fill"), [(2**60 + 1, -100), (True, False), (-torch.inf, 0.5)], ids=["int64", "bool", "infinite"]
)
def test_apply_geometry_copies_label_maps_exactly_and_fills_the_border(value, fill):
    augment, ones = Augment(shift=2, border="zeros"), torch.ones(16, 1, 5, 6)
    draw = augment.draw(ones)
    expected = torch.where(augment(ones, draw)[:, 0] == 1, value, fill)
    assert torch.equal(augment.apply_geometry(torch.full((16, 5, 6), value), draw, fill), expected)
    assert len(expected.unique()) == 2


class Pictures(torch.utils.data.Dataset):
    image = torch.arange(3 * 200 * 200).view(3, 200, 200).remainder(251).byte()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return Augment()(self.image)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_single_uint8_images_in_forked_workers(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    Augment()(torch.randn(64, 3, 64, 64))  # starts the parent's threads first
    images = torch.cat(list(DataLoader(Pictures(), 2, num_workers=2, multiprocessing_context="fork", timeout=60)))
    assert images.shape == (8, 3, 200, 200) and images.dtype == torch.uint8 and len(images.unique(dim=0)) == 8


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Augment(flip=2), ValueError, "flip must be between 0 and 1, got 2"),
        (lambda: Augment(shift=4.0), ValueError, r"shift \(a float is a fraction of the side\) .* got 4.0"),
        (lambda: Augment(cutout=-1), ValueError, r"cutout \(an int is pixels\) .* got -1"),
        (lambda: Augment(border="wrap"), ValueError, "border must be one of .* got 'wrap'"),
        (lambda: Augment(noise=float("nan")), ValueError, "noise must be finite"),
        (lambda: Augment(contrast="1"), TypeError, "contrast must be a number, got '1'"),
        (lambda: Augment(shift=8)(torch.zeros(1, 3, 8, 8)), ValueError, "shift=8 is too large .* 8x8"),
        (lambda: Augment()(torch.zeros(8, 8)), ValueError, r"x must be images .* got \[8, 8\]"),
        (lambda: Augment()([1.0]), TypeError, "x must be a tensor, got list"),
        (lambda: Augment(noise=1)(torch.zeros(3, 8, 8).byte()), TypeError, "need floating-point images"),
        (lambda: Augment().apply_geometry(torch.zeros(2, 8), torch.zeros(2, 10)), ValueError, r"y must be .* \[2, 8\]"),
        (lambda: Augment().apply_geometry(torch.zeros(2, 8, 8), None), TypeError, "y and draw must be tensors"),
        (lambda: Augment().apply_geometry(torch.zeros(2, 8, 8), torch.zeros(3, 10)), ValueError, "draw must be"),
        (
            lambda: Augment().apply_geometry(torch.zeros(2, 8, 8).byte(), torch.zeros(2, 10), fill=-100),
            ValueError,
            "fill must be an integer between 0 and 255",
        ),
        (lambda: Augment(p=1.5), ValueError, "p must be between 0 and 1, got 1.5"),
        (lambda: Augment(spatial_dims=4), ValueError, "spatial_dims must be one of 1, 2, 3, got 4"),
        (lambda: Augment(spatial_dims=True), TypeError, "spatial_dims must be an integer, got True"),
        (lambda: Augment(spatial_dims=1)(torch.zeros(2, 3, 8, 8)), ValueError, "x must be signals .* spatial_dims=1"),
        (lambda: Augment(shift=8, spatial_dims=1)(torch.zeros(2, 3, 8)), ValueError, "too large .* size 8$"),
        (lambda: Augment()(torch.zeros(2, 3, 0, 8, 8)), ValueError, r"1 to 2\^30 pixels .* got \[2, 3, 0, 8, 8\]"),
        (lambda: Augment.from_policy("cutout_2"), ValueError, "fraction of the side .* got 'cutout_2'"),
        (lambda: Augment.from_policy("color_0.5"), ValueError, "only translation and cutout .* got 'color_0.5'"),
        (lambda: Augment.from_policy("color,rotate"), ValueError, "policy must list .* got 'color,rotate'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

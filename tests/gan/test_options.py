"""Declared layouts, one side at a time, spatial conditions, patch scores and the StyleGAN2 preset."""

import pytest
import torch
from torch import nn

import pyccr
from benchmarks.conftest import peak_bytes
from tests.gan import hosts
from tests.gan.hosts import DISCRIMINATORS, critic
from tests.gan.separate import assert_equals_separate_calls, assert_same_step, batches, calls_made, twins


@pytest.mark.parametrize(
    ("name", "layout"),
    [("spectral norm hook", "concat"), ("batch norm", "concat"), ("minibatch deviation and batch norm", "interleave")],
)
def test_a_declared_layout_makes_one_call_and_no_verification(name, layout):
    icr, (D, twin), sizes = pyccr.ICR(pair=layout), twins(DISCRIMINATORS[name][0]), []
    D[0].register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    assert_equals_separate_calls(icr, D, twin, batches())
    assert sizes == [20] and f'pair is "{layout}"' in icr.explain()


def test_a_declared_layout_advances_a_networks_own_spectral_norm_once():
    (D, twin), images = twins(DISCRIMINATORS["own spectral norm"][0]), batches()
    torch.testing.assert_close(pyccr.ICR(pair="concat")(D, *images).real, twin(images[0]))
    torch.testing.assert_close(D.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("options", "sizes", "r1", "call_count"),
    [({"pair": "interleave"}, (8, 4), False, 2), ({"slice_size": 8}, (4, 4), False, 3), ({}, (4, 4), True, 2)],
)
def test_a_declared_layout_joins_only_what_can_share_a_call(options, sizes, r1, call_count):
    icr, images = pyccr.ICR(**{"pair": "concat"} | options), batches(*sizes)
    images[0].requires_grad_(r1)
    assert_equals_separate_calls(icr, *twins(critic), images)
    assert calls_made(icr) == call_count


def test_a_declared_layout_does_not_apply_to_the_generator():
    zcr = pyccr.ZCR(sigma=1e-5, pair="concat")
    generated = zcr.generate(nn.Dropout(), torch.ones(4, 30))
    torch.testing.assert_close(generated.fake, generated.neighbor, rtol=0, atol=1e-3)


def test_a_declared_layout_rejects_a_checkpointed_batch_norm():
    with pytest.raises(ValueError, match="BatchNorm is checkpointed"):
        pyccr.ICR(pair="concat")(DISCRIMINATORS["checkpointed batch norm"][0](), *batches())


def test_a_declared_layout_in_a_compiled_step(compiler):
    icr, (D, twin) = pyccr.ICR(pair="interleave"), twins(DISCRIMINATORS["spectral norm hook"][0])
    images = batches()
    torch.testing.assert_close(compiler(icr, fullgraph=True, backend="eager")(D, *images).real, twin(images[0]))
    assert calls_made(icr) == 1


@pytest.mark.parametrize("name", ["plain", "minibatch deviation"])
def test_the_two_sides_add_up_to_one_call(name):
    icr, (D, twin), (real, fake, neighbor) = pyccr.ICR(), twins(DISCRIMINATORS[name][0]), batches()
    torch.manual_seed(1)
    expected = icr(twin, real, fake, neighbor)
    expected.penalty.backward()
    torch.manual_seed(1)
    real_side, fake_side = icr(D, real, None), icr(D, None, fake, neighbor)
    real_side.penalty.backward()
    fake_side.penalty.backward()
    assert real_side.fake is None and fake_side.real is None and list(real_side.terms) == ["real"]
    actual = real_side.real, fake_side.fake, real_side.penalty + fake_side.penalty, real_side.terms | fake_side.terms
    torch.testing.assert_close(actual, tuple(expected))
    assert_same_step(*[[[parameter.grad for parameter in network.parameters()]] for network in (D, twin)])


def test_one_side_at_a_time_needs_about_half_of_the_memory():
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(8, 8, 1), nn.GELU())]
    D, bcr = nn.Sequential(nn.Conv2d(3, 8, 1), *layers), pyccr.BCR()
    real, fake, _ = batches(shape=(3, 32, 32))

    def measure_peak_bytes(*calls):
        return peak_bytes(lambda: [bcr(D, *sides).penalty.backward() for sides in calls], torch.device("cpu"))

    assert measure_peak_bytes((real, None), (None, fake)) <= 0.6 * measure_peak_bytes((real, fake))


def score_alignment(images, condition):
    return (images[:, 0] - condition.reshape(images[:, 0].shape)).square().mean((1, 2))


@pytest.mark.parametrize("pair", [True, False])
@pytest.mark.parametrize("make_condition", [torch.clone, lambda x: x[:, 0].long()], ids=["float NCHW", "integer NHW"])
def test_a_spatial_condition_follows_its_image(make_condition, pair, device):
    real, fake = torch.randint(9, (2, 4, 1, 16, 12), device=device).float()
    arguments = {"real_args": (make_condition(real),), "fake_kwargs": {"condition": make_condition(fake)}}
    assert pyccr.BCR(pair=pair)(score_alignment, real, fake, **arguments).penalty == 0
    terms = pyccr.BCR(pair=pair, spatial_conditions=False)(score_alignment, real, fake, **arguments).terms
    assert min(terms.values()) > 1


def test_a_spatial_condition_gets_no_color_change_and_other_arguments_stay():
    augment, received = pyccr.Augment(flip=1, shift=0, cutout=4, brightness=1, noise=1), []
    spatial, others = torch.rand(4, 2, 8, 8), (torch.rand(4, 8), torch.rand(4, 2, 4, 8), torch.rand(1, 2, 8, 8))
    cr = pyccr.CR(augment=augment, pair=False)
    cr(lambda x, *args: received.append(args) or x.mean((1, 2, 3)), batches()[0], None, real_args=(spatial, *others))
    torch.testing.assert_close(received, [(spatial, *others), (spatial.flip(3), *others)], rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4, 6), (1, 4, 6)])
@pytest.mark.parametrize("patch_scores", [False, True])
def test_patch_scores_chooses_between_the_mean_and_every_element(shape, patch_scores):
    real = torch.randn(5, *shape)
    actual = pyccr.CR(1, augment=torch.neg, patch_scores=patch_scores)(hosts.Lambda(torch.clone), real, None).penalty
    torch.testing.assert_close(actual, (2 * (real.flatten(1).mean(1) if patch_scores else real)).square().mean())


def test_the_stylegan2_preset_has_its_own_transform():
    augment = pyccr.BCR.preset("stylegan2").augment
    assert repr(augment) == repr(pyccr.Augment(flip=0, shift=1 / 32, round_shift=True))
    assert pyccr.ICR.preset("stylegan2", augment=torch.neg).augment is torch.neg
    assert repr(pyccr.ICR.preset("resnet").augment) == repr(pyccr.Augment())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda D, x: pyccr.BCR(pair="stack"), "pair must be one of False, True, 'concat', 'interleave'"),
        (lambda D, x: pyccr.BCR()(D, None, None), "fake is None, so real must be given"),
        (lambda D, x: pyccr.ICR()(D, x, None, x), "fake is None, so neighbor must be None"),
        (lambda D, x: pyccr.BCR()(D, None, x, real_output=D(x)), "real_output needs real"),
        (lambda D, x: pyccr.BCR()(lambda x: x[:, 0], x, x), r"\[N, 8, 8\].*patch_scores=True"),
        (lambda D, x: pyccr.CR(augment=torch.neg)(D, x, None, real_args=(x,)), "spatial_conditions=False"),
        (lambda D, x: pyccr.BCR.preset("stylegan2")(D, x, x), "only transform is shift=0.03125, which is 0 pixels"),
        (lambda D, x: pyccr.BCR(augment=pyccr.Augment(0, 0, cutout=0.01))(D, x, x), "only transform is cutout"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(critic(), batches()[0])

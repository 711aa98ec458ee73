"""The terms, the signatures that hosts have, and bad input."""

import collections
import random

import numpy as np
import pytest
import torch
from torch import nn

import pyccr
from tests.gan import hosts
from tests.gan.hosts import critic
from tests.gan.separate import assert_equals_separate_calls, batches, by_hand, calls_made, twins

ONLY = dict.fromkeys(("lambda_real", "lambda_fake", "lambda_dis", "lambda_gen"), 0)


def test_hand_worked_terms():
    icr = pyccr.ICR(2, 3, 0.1, 5, augment=lambda x: 2 * x)
    real, fake, neighbor = torch.tensor([[[1.0], [3.0]], [[2.0], [0.0]], [[1.0], [3.0]]])
    out = icr(lambda x: x[:, 0] + 1, real, fake, neighbor)
    assert {name: term.item() for name, term in out.terms.items()} == {"real": 5, "fake": 2, "dis": 5}
    assert (out.real.tolist(), out.fake.tolist(), out.penalty.item()) == ([2, 4], [3, 1], 41)


def test_the_generators_term_and_the_noise():
    gen = pyccr.ZCR(sigma=0.1, lambda_gen=2).generate(lambda z: 3 * z, torch.ones(400, 100))
    assert gen.fake.eq(3).all() and (gen.neighbor - 3).std().item() == pytest.approx(0.3, rel=0.02)
    torch.testing.assert_close(gen.terms["gen"], -(gen.neighbor - 3).square().mean())
    torch.testing.assert_close(gen.penalty, 2 * gen.terms["gen"])


@pytest.mark.parametrize("weight", ONLY)
def test_each_term_alone_trains_only_its_network(weight):
    icr, G, D, z = pyccr.ICR(**ONLY | {weight: 1}), hosts.dcgan_generator(), critic(), torch.randn(4, 4, 1, 1)
    with torch.no_grad():
        gen = icr.generate(G, z)
    out = icr(D, batches()[0], gen.fake, gen.neighbor)
    (out.penalty + icr.generate(G, z).penalty).backward()
    trained, other = (G, D) if weight == "lambda_gen" else (D, G)
    assert trained[0].weight.grad.abs().sum() > 0 and other[0].weight.grad is None
    assert not any(term.requires_grad for term in out.terms.values())


def test_the_four_names_and_presets():
    images = batches()
    for regularizer, terms in [
        (pyccr.CR, "real"),
        (pyccr.BCR, "real fake"),
        (pyccr.ZCR, "dis"),
        (pyccr.ICR, "real fake dis"),
    ]:
        assert list(regularizer()(critic(), *images).terms) == terms.split()
    assert "lambda_real=10.0, lambda_fake=5.0, sigma=0.07, lambda_dis=20.0" in repr(pyccr.ICR.preset("resnet"))
    bcr = pyccr.BCR.preset("resnet", lambda_real=3)
    assert (bcr.lambda_real, bcr.lambda_fake, bcr.lambda_dis) == (3, 5, 0)
    assert bcr.generate(lambda z: z, torch.ones(2, 3)).neighbor is None


@pytest.mark.parametrize(("flag", "calls"), [(False, 1), (True, 2)])
def test_labels_flags_and_dicts(flag, calls):
    icr = pyccr.ICR(select=["adv", "classes"])
    arguments = {
        "real_args": (torch.tensor([0, 1, 2, 3]),),
        "fake_args": (torch.tensor([4, 4, 0, 1]),),
        "real_kwargs": {"is_fake": False},
        "fake_kwargs": {"is_fake": flag},
    }
    assert_equals_separate_calls(icr, *twins(hosts.Studio), batches(), lambda o: [o["adv"], o["classes"]], **arguments)
    assert calls_made(icr) == calls


@pytest.mark.parametrize("width", [0, 2])
def test_a_float_condition(width):
    icr, conditions = pyccr.ICR(), {"real_args": (torch.rand(8, width),), "fake_args": (torch.rand(8, width),)}
    assert_equals_separate_calls(icr, *twins(hosts.Conditioned), batches(8, 8), **conditions)
    assert calls_made(icr) == 1 and "interleaved" in icr.explain()


@pytest.mark.parametrize(("constant", "calls"), [(True, 1), (False, 5)])
def test_a_member_with_no_batch_axis(constant, calls):
    icr = pyccr.ICR()
    assert_equals_separate_calls(icr, *twins(lambda: hosts.WithLoss(constant)), batches(), lambda out: out[:1])
    assert calls_made(icr) == calls


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = critic()

    def forward(self, x, weights):
        return self.body(x * (weights["columns"] if isinstance(weights, dict) else weights.columns))


@pytest.mark.parametrize(("batch", "kind", "calls"), [(4, dict, 1), (8, dict, 5), (4, collections.UserDict, 5)])
def test_an_argument_that_samples_share_even_if_it_is_as_long_as_the_batch(batch, kind, calls):
    weights = kind(columns=torch.rand(8))
    if kind is not dict:
        weights.columns = weights["columns"]
    icr = pyccr.ICR()
    assert_equals_separate_calls(
        icr, *twins(Weighted), batches(batch, batch), real_args=(weights,), fake_args=(weights,)
    )
    assert calls_made(icr) == calls


def test_a_batch_of_one_with_squeezed_logits():
    assert_equals_separate_calls(
        pyccr.ICR(), *twins(lambda: critic().append(hosts.Lambda(torch.squeeze))), batches(1, 1)
    )


def test_an_ambiguous_output_shows_its_structure_and_the_select_to_write():
    labels = (torch.zeros(4, dtype=torch.int64),)
    with pytest.raises(ValueError, match=r"'classes': <float32 \[4, 5\]>.*select=lambda out: out\['adv'\] or"):
        pyccr.ICR()(hosts.Studio(), *batches(), real_args=labels, fake_args=labels)


@pytest.mark.parametrize("grad", [True, False])
def test_a_final_sigmoid_module_is_compared_on_its_logits_even_when_saturated(grad):
    (D, twin), icr, images = twins(hosts.DCGAN), pyccr.ICR(), batches()
    for net in (D, twin):
        net.main[3].bias.data.fill_(30)
    del twin.main[4]
    torch.manual_seed(3)
    with torch.set_grad_enabled(grad):
        out = icr(D, *images)
    torch.manual_seed(3)
    real, _, penalty = by_hand(icr, twin, *images)
    torch.testing.assert_close((out.real, out.penalty), (real.sigmoid(), penalty), rtol=1e-4, atol=0)
    assert penalty > 1 and calls_made(icr) == 1


GRAD_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
# Each takes the logits [N, 1] and an nn.Sigmoid of the network.
REFUSED_SIGMOIDS = {
    "function": lambda x, module: torch.sigmoid(x),
    "method and view": lambda x, module: x.sigmoid().view(-1),
    "in place": lambda x, module: x.clone().sigmoid_(),
    "expit": lambda x, module: torch.special.expit(x),
    "hard": lambda x, module: nn.functional.hardsigmoid(x),
    "unregistered module": lambda x, module: nn.Sigmoid()(x).mean(1),
    "clamp": lambda x, module: module(x).clamp(1e-6, 1 - 1e-6),
    "rescaled": lambda x, module: 0.01 + 0.98 * module(x),
    "complement": lambda x, module: 1 - module(x),
    "mean of several": lambda x, module: module(x.repeat(1, 3)).mean(1),
    "average of two": lambda x, module: (module(x) + module(2 * x)) / 2,
    "concatenated": lambda x, module: torch.cat([x, module(x)], 1),
    "reciprocal": lambda x, module: 1 / (1 + torch.exp(-x)),
    "quotient": lambda x, module: x.exp() / (x.exp() + 1),
    "logsigmoid": lambda x, module: nn.functional.logsigmoid(x).exp(),
    "tanh": lambda x, module: (1 + torch.tanh(x / 2)) / 2,
}
HANDLED_SIGMOIDS = {
    "view": lambda x, module: module(x).view(-1),
    "copy": lambda x, module: module(x).clone().double().float(),
    "mean of one": lambda x, module: module(x).mean(1),
}
INNER_SIGMOIDS = {"swish": lambda x, module: x * module(x), "logit": lambda x, module: module(x).logit()}


class SigmoidHead(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.body, self.sigmoid, self.function = critic(), nn.Sigmoid(), function

    def forward(self, x):
        return self.function(self.body(x), self.sigmoid)


@pytest.mark.parametrize("pair", [True, False, "concat"])
@pytest.mark.parametrize("name", REFUSED_SIGMOIDS)
def test_any_other_final_sigmoid_gets_the_fix(name, pair):
    D = SigmoidHead(REFUSED_SIGMOIDS[name])
    for mode, is_trainable in [*[(mode, True) for mode in GRAD_MODES], (torch.enable_grad, False)]:
        D.requires_grad_(is_trainable)
        with mode(), pytest.raises(ValueError, match=r"sigmoid.*Return the logits"):
            pyccr.ICR(pair=pair)(D, *batches())


@pytest.mark.parametrize("pair", [True, False])
@pytest.mark.parametrize("name", HANDLED_SIGMOIDS | INNER_SIGMOIDS)
def test_the_penalty_is_on_logits_in_every_grad_mode(name, pair):
    D, images = SigmoidHead((HANDLED_SIGMOIDS | INNER_SIGMOIDS)[name]), batches()
    icr = pyccr.ICR(augment=pyccr.Augment(flip=1, shift=0), pair=pair)
    expected = by_hand(icr, D.body if name in HANDLED_SIGMOIDS else D, *images)[2]
    for mode in GRAD_MODES:
        with mode():
            torch.testing.assert_close(icr(D, *images).penalty, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("name", "pair", "mode"),
    [
        ("function", False, torch.enable_grad),
        ("method and view", "concat", torch.no_grad),
        ("clamp", False, torch.no_grad),
        ("reciprocal", "concat", torch.enable_grad),
    ],
)
def test_a_final_sigmoid_in_compiled_code_needs_no_verification(compiler, name, pair, mode):
    D = compiler(SigmoidHead(REFUSED_SIGMOIDS[name]), backend="aot_eager")
    for network in D, lambda x: D(x).flatten():
        with mode(), pytest.raises(ValueError, match="Return the logits"):
            pyccr.ICR(pair=pair)(network, *batches())


def test_only_the_selected_output_of_compiled_code_must_be_logits(compiler):
    D = compiler(SigmoidHead(lambda x, module: (x * x.sigmoid(), x.sigmoid())), backend="aot_eager")
    images = batches()
    torch.testing.assert_close(pyccr.ICR(pair=False, select=0)(D, *images).real, D(images[0]))
    with pytest.raises(ValueError, match="Return the logits"):
        pyccr.ICR(pair=False, select=1)(D, *images)


@pytest.mark.parametrize("pair", [True, False])
@pytest.mark.parametrize("function", [REFUSED_SIGMOIDS["function"], HANDLED_SIGMOIDS["view"]])
def test_probabilities_without_a_graph_are_no_real_output(function, pair):
    D, real = SigmoidHead(function), batches()[0]
    with pytest.raises(ValueError, match="without real_output"):
        pyccr.CR(pair=pair)(D, real, None, real_output=D(real).detach())


def test_a_sigmoid_inside_is_left_alone():
    assert_equals_separate_calls(
        pyccr.ICR(), *twins(lambda: critic().extend([nn.Sigmoid(), nn.Linear(1, 1)])), batches()
    )


@pytest.mark.parametrize("squeezed", [False, True])
def test_patch_maps_are_compared_by_their_spatial_mean(squeezed):
    def make():
        return nn.Sequential(
            nn.Conv2d(6, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 1, 3), *[nn.Flatten(1, 2)] * squeezed
        )

    icr, images = pyccr.ICR(patch_scores=squeezed or None), batches(shape=(6, 8, 8))
    assert_equals_separate_calls(icr, *twins(make), images, lambda out: [out.flatten(1).mean(1)])
    assert calls_made(icr) == 1


def test_outputs_that_the_host_has_are_not_computed_again():
    icr, D, images, sizes = pyccr.ICR(), critic(), batches(), []
    torch.manual_seed(3)
    expected = icr(D, *images)
    outputs = {"real_output": D(images[0]), "fake_output": D(images[1])}
    D.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    torch.manual_seed(3)
    out = icr(D, *images, **outputs)
    torch.testing.assert_close(out, expected)
    assert out.real is outputs["real_output"] and sizes == [12]


def test_outputs_can_be_changed_in_place():
    out = pyccr.BCR()(
        hosts.Conditioned(), *batches(8, 8)[:2], real_args=(torch.ones(8, 1),), fake_args=(torch.ones(8, 1),)
    )
    (out.real.view(2, 4).mul_(2).sum() + out.fake.neg_().sum() + out.penalty).backward()
    assert out.real.is_contiguous()


def test_settings_can_change_between_steps():
    cr, (real, fake, _), D = pyccr.CR(), batches(), hosts.Lambda(lambda x: x.mean((1, 2, 3)))
    cr(D, real, fake)
    cr.augment, cr.lambda_real = torch.neg, 2
    out = cr(D, real, fake)
    torch.testing.assert_close(out.penalty, 8 * out.real.square().mean())
    with pytest.raises(ValueError, match="lambda_real must be finite"):
        cr.lambda_real = float("nan")


def test_a_subclass_of_augment_keeps_its_forward():
    class Negating(pyccr.Augment):
        def forward(self, x):
            return -x

    real, fake, _ = batches()
    out = pyccr.CR(augment=Negating())(lambda x: x.mean((1, 2, 3)), real, fake)
    torch.testing.assert_close(out.terms["real"], 4 * out.real.square().mean())


def test_a_generator_that_draws_nothing_is_paired(device):
    icr, (G, twin), z = pyccr.ICR(), twins(hosts.dcgan_generator, device), torch.randn(4, 4, 1, 1, device=device)
    torch.manual_seed(3)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        gen = icr.generate(G, z)
        torch.manual_seed(3)
        fake, neighbor = twin(z), twin(z + 0.03 * torch.randn_like(z))
        for loss in gen.penalty + gen.fake.sin().mean(), -0.5 * (fake - neighbor).square().mean() + fake.sin().mean():
            loss.backward()
    torch.testing.assert_close((gen.fake, gen.neighbor, G.state_dict()), (fake, neighbor, twin.state_dict()))
    torch.testing.assert_close([p.grad for p in G.parameters()], [p.grad for p in twin.parameters()])
    assert calls_made(icr, "G") == 1


@pytest.mark.parametrize("shared", [True, False])
def test_with_sigma_zero_shared_noise_leaves_exactly_nothing(shared):
    zcr, G, z = pyccr.ZCR(sigma=0, shared_noise=shared), hosts.StyleGenerator(), [torch.randn(4, 4), torch.randn(4, 4)]
    first, second = zcr.generate(G, z), zcr.generate(G, z)
    out = zcr(critic(nn.BatchNorm2d(6)), batches()[0], first.fake, first.neighbor)
    assert (first.terms["gen"] == 0) == (out.terms["dis"] == 0) == shared
    assert first.output[1] is None and not torch.equal(first.fake, second.fake)


OWN_GENERATOR = np.random.default_rng(0)
NOISES = {
    "torch": lambda: torch.rand(4, 1),
    "python": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "a global generator": lambda: OWN_GENERATOR.random(),
    "a torch generator": lambda generator=torch.Generator(): torch.rand(4, 1, generator=generator),  # noqa: B008
}


@pytest.mark.parametrize("source", NOISES)
def test_every_generator_is_rewound_and_then_moves_on(source):
    zcr, G, z = pyccr.ZCR(sigma=1e-4), hosts.Lambda(lambda z, noise=NOISES[source]: z + noise()), torch.zeros(4, 3)
    first, second = zcr.generate(G, z), zcr.generate(G, z)
    for gen in first, second:
        torch.testing.assert_close(gen.fake, gen.neighbor, rtol=0, atol=1e-3)
    assert not torch.equal(first.fake, second.fake)


def test_a_generator_with_several_images_needs_select_images():
    with pytest.raises(ValueError, match=r"select_images=lambda out: out\[0\] or"):
        pyccr.ZCR().generate(lambda z: (z, 2 * z), torch.ones(2, 3))
    assert pyccr.ZCR(select_images=1).generate(lambda z: (z, 2 * z), torch.ones(2, 3)).fake.eq(2).all()


def test_penalties_are_fp32_or_float64():
    for dtype, expected in (torch.bfloat16, torch.float32), (torch.float64, torch.float64):
        assert pyccr.ICR()(critic().to(dtype), *(x.to(dtype) for x in batches())).penalty.dtype == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda D, x: pyccr.ICR()(D, x, x), ValueError, "lambda_dis is 5.0, so neighbor is needed"),
        (
            lambda D, x: pyccr.ICR()(D, x, x, x[:2]),
            ValueError,
            r"neighbor and fake .* \[2, 3, 8, 8\] and \[4, 3, 8, 8\]",
        ),
        (lambda D, x: pyccr.BCR()(D, x, [x]), TypeError, "fake must be a tensor, got list"),
        (lambda D, x: pyccr.BCR()(x, x, D), TypeError, "D must be callable"),
        (lambda D, x: pyccr.BCR()(D, x, x, real_args=x), TypeError, r"real_args must be a tuple .* got Tensor"),
        (lambda D, x: pyccr.BCR()(D, x[0], x[0]), ValueError, r"must be images \[N, C, H, W\] .* got \[3, 8, 8\]"),
        (lambda D, x: pyccr.BCR()(D, x, x.to("meta")), ValueError, "is on meta but .* on cpu"),
        (lambda D, x: pyccr.BCR()(D, x, x, real_output=D(x)[:, 0]), ValueError, r"same shape, got \[4\] and \[4, 1\]"),
        (lambda D, x: pyccr.BCR()(lambda x: x.mean(), x, x), ValueError, r"D returned <float32 \[\]> for 4 samples"),
        (lambda D, x: pyccr.BCR(select="adv")(D, x, x), ValueError, "select names 'adv', but D returned"),
        (lambda D, x: pyccr.BCR(select=torch.sum)(D, x, x), ValueError, "select must give .* each of 4 samples"),
        (lambda D, x: pyccr.BCR(augment=lambda x: x[0])(D, x, x), ValueError, "augment must return one image for each"),
        (lambda D, x: pyccr.BCR(augment="flip"), TypeError, "augment must be callable, got 'flip'"),
        (lambda D, x: pyccr.BCR(-1), ValueError, "lambda_real must be finite and at least 0, got -1"),
        (lambda D, x: pyccr.BCR(slice_size=0), ValueError, "slice_size must be at least 1, got 0"),
        (lambda D, x: pyccr.ICR.preset("big"), ValueError, "preset must be one of 'sndcgan', .* got 'big'"),
        (lambda D, x: pyccr.ZCR().generate(D, x.long()), TypeError, r"z must be .* got int64 \[4, 3, 8, 8\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(critic(), batches()[0])

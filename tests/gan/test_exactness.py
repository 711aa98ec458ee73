"""Outputs, gradients, buffers and random state equal those of separate calls, for any discriminator."""

import copy
import functools

import pytest
import torch
from torch import nn

import pyccr
from pyccr import models
from tests.gan import hosts
from tests.gan.hosts import DISCRIMINATORS, critic
from tests.gan.separate import assert_equals_separate_calls, batches, calls_made, twins


@pytest.mark.parametrize("name", DISCRIMINATORS)
def test_each_kind_over_two_steps(name):
    make, calls = DISCRIMINATORS[name]
    icr, (D, twin) = pyccr.ICR(), twins(make)
    for _ in range(1 if name == "lazy" else 2):
        assert_equals_separate_calls(icr, D, twin, batches())
        assert calls_made(icr) == calls, icr.explain()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, (_, calls) in DISCRIMINATORS.items() if calls == 1])
def test_pairs_on_a_gpu(name):
    icr, (D, twin) = pyccr.ICR(), twins(DISCRIMINATORS[name][0], "cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_equals_separate_calls(icr, D, twin, batches(device="cuda"))
    assert calls_made(icr) == 1, icr.explain()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name", ["batch deviation", "gated batch mean", "gated batch size", "batch size as a tensor", "dormant mask"]
)
def test_coupling_is_found_on_a_gpu_in_any_precision(name, dtype):
    icr, D = pyccr.ICR(), DISCRIMINATORS[name][0]().cuda()
    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
        icr(D, *batches(device="cuda"))
    assert calls_made(icr) == 5 and "raised" not in icr.explain()


@pytest.mark.parametrize("name", ["batch size as a tensor", "gated batch size", "gated batch mean"])
def test_weak_coupling_is_found_in_half_precision(name):
    icr = pyccr.ICR()
    with torch.autocast("cpu", torch.bfloat16):
        icr(DISCRIMINATORS[name][0](), *batches())
    assert calls_made(icr) == 5


def test_attention_with_dropout_is_paired(device):
    encoder, bcr = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), pyccr.BCR()
    bcr(nn.Sequential(nn.Flatten(2), encoder, nn.Flatten(), nn.Linear(192, 1)).to(device), *batches(device=device)[:2])
    assert calls_made(bcr) == 1, bcr.explain()


@torch.library.custom_op("tests::fused_attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def run_fused_attention(query: torch.Tensor, key: torch.Tensor, dropout_p: float) -> torch.Tensor:
    """Like the attention operators of a GPU, it draws its dropout mask internally."""
    return nn.functional.dropout((query @ key.mT).softmax(-1), dropout_p) @ key


def test_an_operator_with_internal_dropout_is_paired_unless_draws_are_shared():
    network, icr = hosts.Lambda(lambda x: run_fused_attention(x, x, 0.3)), pyccr.ICR(sigma=1e-6)
    icr(network, *batches())
    generated = icr.generate(network, batches()[0])
    assert (calls_made(icr), calls_made(icr, "G")) == (1, 2)
    torch.testing.assert_close(generated.fake, generated.neighbor, rtol=0, atol=1e-3)


def get_class_mean(features, labels):
    sums = features.new_zeros(5, 6).index_add(0, labels, features)
    return sums[labels].sum(1)


# name: (a function of the features [N, 6] and the labels, the expected number of calls)
LABEL_USES = {
    "gather": (lambda features, labels: features.gather(1, labels[:, None]), 1),
    "index": (lambda features, labels: features[torch.arange(len(labels), device=labels.device), labels], 1),
    "one-hot": (lambda features, labels: (features * nn.functional.one_hot(labels, 6)).sum(1), 1),
    "mask": (lambda features, labels: features.masked_fill((labels == 4)[:, None], 0), 1),
    "predicted class": (lambda features, labels: features.gather(1, features.argmax(1, keepdim=True)), 1),
    "class mean": (get_class_mean, 5),
    "equal labels": (lambda features, labels: (labels[:, None] == labels).float() @ features, 5),
    "rare label": (lambda features, labels: features * (1 + (labels == 4).any()), 5),
    "largest label": (lambda features, labels: features * (1 + labels.max() // 4), 5),
    "sample index": (lambda features, labels: features[torch.arange(len(labels)).to(labels) - labels // 4], 5),
    "branch": (lambda features, labels: features - features.mean(0) if 4 in labels.tolist() else features, 5),
}


class Labeled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(192, 6), function

    def forward(self, x, labels):
        return self.function(self.linear(x.flatten(1)), labels) / 10


@pytest.mark.parametrize("name", LABEL_USES)
def test_labels_that_change_between_steps(name, device):
    function, call_count = LABEL_USES[name]
    icr, networks = pyccr.ICR(), twins(lambda: Labeled(function), device)
    for real_labels, fake_labels in ([0, 0, 0, 0], [1, 1, 1, 1]), ([0, 1, 2, 4], [1, 1, 0, 3]):
        real_args, fake_args = ((torch.tensor(labels, device=device),) for labels in (real_labels, fake_labels))
        assert_equals_separate_calls(icr, *networks, batches(device=device), real_args=real_args, fake_args=fake_args)
        assert calls_made(icr) == call_count, icr.explain()


@pytest.mark.parametrize("name", ["batch norm", "minibatch deviation"])
def test_batch_size_and_mode_change_mid_run(name):
    icr, (D, twin) = pyccr.ICR(), twins(DISCRIMINATORS[name][0])
    for training, real, fake in [
        (0, 4, 4),
        (1, 4, 4),
        (1, 8, 8),
        (1, 2, 2),
        (1, 3, 3),
        (1, 8, 4),
        (0, 1, 1),
        (1, 4, 4),
    ]:
        assert_equals_separate_calls(icr, D.train(bool(training)), twin.train(bool(training)), batches(real, fake))
        assert calls_made(icr) <= 2 or (name == "minibatch deviation" and real < 4), icr.explain()


def test_resolution_changes_mid_run_and_differs_between_real_and_fake():
    def make():
        return nn.Sequential(
            hosts.Lambda(lambda x: x - x.mean(0) if x.shape[-1] > 8 else x), nn.AdaptiveAvgPool2d(8), critic()
        )

    icr, (D, twin) = pyccr.ICR(), twins(make)
    small, large = batches(), batches(shape=(3, 16, 16))
    for images, calls in (small, 1), (large, 5), (small, 1), ((small[0], *batches(shape=(3, 6, 6))[1:]), 2):
        assert_equals_separate_calls(icr, D, twin, images)
        assert calls_made(icr) == calls


@pytest.mark.parametrize("name", ["batch norm", "minibatch deviation", "batch deviation"])
def test_changing_only_the_fakes_leaves_the_real_logits(name):
    (real, fake, neighbor), nets = batches(), twins(DISCRIMINATORS[name][0])
    first, second = (pyccr.ICR()(D, real, scale * fake, neighbor) for D, scale in zip(nets, (1, 50)))
    assert torch.equal(first.real, second.real)


def test_dropout_and_noise_stay_paired_and_differ_between_views(device):
    D = critic(nn.Dropout(0.3), nn.Dropout2d(0.3), lambda x: x + torch.randn_like(x)).to(device)
    bcr, x = pyccr.BCR(), batches(device=device)[0]
    out = bcr(D, x, x)
    assert calls_made(bcr) == 1 and not torch.isclose(out.real, out.fake).any()


def test_hooks_see_only_real_calls_and_those_that_keep_tensors_see_separate_ones():
    icr, D, sizes, features = pyccr.ICR(), critic(), [], []
    D.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    icr(D, *batches())
    icr(D, *batches())
    assert sizes == [20, 20]
    D[0].register_forward_hook(lambda module, args, output: features.append(output))
    icr(D, *batches())
    assert [len(x) for x in features] == [4] * 5


def test_a_discriminator_that_overwrites_its_input():
    icr, (D, twin), images = pyccr.ICR(), twins(lambda: nn.Sequential(nn.ReLU(inplace=True), critic())), batches()
    torch.manual_seed(3)
    expected = pyccr.ICR()(nn.Sequential(nn.ReLU(), twin[1]), *images)
    torch.manual_seed(3)
    torch.testing.assert_close(icr(D, *images), expected)


class Trainer:
    def __init__(self, D):
        self.D = D

    def discriminate(self, x):
        return self.run(x)

    def run(self, x):
        return self.D(x)


WRAPPERS = {
    "lambda": lambda D: lambda x: D(x),
    "partial": lambda D: functools.partial(lambda net, x: net(x), D),
    "forward": lambda D: D.forward,
    "method": lambda D: Trainer(D).discriminate,
    "attribute": lambda D: (lambda trainer: lambda x: trainer.D(x))(Trainer(D)),
    "dict": lambda D: (lambda nets: lambda x: nets["D"](x))({"D": D}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_plain_callables_pair_as_their_module_does(wrapper):
    icr, (D, twin), images = pyccr.ICR(), twins(DISCRIMINATORS["batch norm"][0]), batches()
    for training in (False, True):
        torch.manual_seed(3)
        expected = pyccr.ICR()(twin.train(training), *images)
        torch.manual_seed(3)
        torch.testing.assert_close(icr(WRAPPERS[wrapper](D.train(training)), *images), expected)
        torch.testing.assert_close(D.state_dict(), twin.state_dict())
        assert calls_made(icr) == 1


def test_a_module_out_of_sight_gets_separate_calls_and_no_trial_touches_it():
    D, icr = critic(nn.BatchNorm2d(6)), pyccr.ICR()
    hidden = {"D": D}.get
    icr(lambda x: hidden("D")(x), *batches())
    assert calls_made(icr) == D[1].num_batches_tracked == 5


@pytest.mark.parametrize("slice_size", [1, 2, 5, 7, 14])
@pytest.mark.parametrize("real", [7, 3])
def test_slice_size_bounds_each_call(slice_size, real):
    icr, (D, twin), sizes = pyccr.ICR(slice_size=slice_size, select="adv"), twins(hosts.Studio), []
    D.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    labels = {"real_args": (torch.arange(real) % 5,), "fake_args": (torch.arange(7) % 3,)}
    assert_equals_separate_calls(icr, D, twin, batches(real, 7), lambda out: [out["adv"]], **labels)
    assert max(sizes) <= slice_size and sum(sizes) == 2 * real + 21


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("batch norm", "cannot be sliced"),
        ("minibatch deviation", "cannot be sliced"),
        ("own spectral norm", "own state"),
    ],
)
def test_slicing_never_changes_the_result(name, reason):
    icr = pyccr.ICR(slice_size=4)
    assert_equals_separate_calls(icr, *twins(DISCRIMINATORS[name][0]), batches(8, 8))
    assert calls_made(icr) == 5 and reason in icr.explain()


@pytest.mark.parametrize(
    ("name", "calls"),
    [("spectral norm hook", 15), ("groups of consecutive samples", 15), ("minibatch deviation", 5), ("batch norm", 5)],
)
def test_a_large_cpu_batch_is_sliced_by_itself(name, calls, monkeypatch):
    monkeypatch.setattr("pyccr.pairing.planner.CPU_CACHE_BYTES", 24 * 768)  # 24 samples of [3, 8, 8]
    icr = pyccr.ICR()
    assert_equals_separate_calls(icr, *twins(DISCRIMINATORS[name][0]), batches(72, 72))
    assert calls_made(icr) == calls and "slower on the CPU" in icr.explain()


@pytest.mark.parametrize(("spare_weights", "slices"), [(0, 6), (18 * 192, 4), (100 * 192, 3)])
def test_heavy_weights_get_larger_slices(spare_weights, slices, monkeypatch):
    monkeypatch.setattr("pyccr.pairing.planner.CPU_CACHE_BYTES", 12 * 768)
    D, bcr = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Flatten(), nn.Linear(192, 1)), pyccr.BCR()
    D.register_buffer("spare", torch.zeros(spare_weights))
    bcr(D, *batches(72, 72)[:2])
    assert calls_made(bcr) == 4 * slices


def test_the_dropout_operator_that_gpus_use_is_paired():
    bcr = pyccr.BCR()
    bcr(critic(lambda x: torch.native_dropout(x, 0.3, True)[0]), *batches()[:2])
    assert calls_made(bcr) == 1, bcr.explain()


@pytest.mark.parametrize("family", ["SNDCGAN", "ResNet", "BigGAN"])
def test_the_papers_networks(family):
    labels = (torch.tensor([1, 7]),) if family == "BigGAN" else ()
    G, icr = getattr(models, f"{family}Generator")(width=8), pyccr.ICR()
    with torch.no_grad():
        gen = icr.generate(G, torch.randn(2, 128), *labels)
    nets = twins(lambda: getattr(models, f"{family}Discriminator")(width=8))
    images = torch.randn(2, 3, 32, 32), gen.fake, gen.neighbor
    assert_equals_separate_calls(icr, *nets, images, real_args=labels, fake_args=labels, tolerance=1e-3)
    assert calls_made(icr) == calls_made(icr, "G") == 1


def test_sndcgan_has_the_published_size():
    assert sum(p.numel() for p in models.SNDCGANDiscriminator().parameters()) == 5_860_865


def test_pair_false_and_an_error_inside_the_network():
    icr, D = pyccr.ICR(pair=False), critic(nn.BatchNorm2d(6))
    assert_equals_separate_calls(icr, D, copy.deepcopy(D), batches())
    assert calls_made(icr) == 5
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        pyccr.ICR()(D, *batches(shape=(2, 8, 8)))
    assert "forward" not in vars(D[1])

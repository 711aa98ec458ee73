"""Gradient penalties, mixed precision, checkpointing, torch.compile, CUDA graphs and resuming."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pyccr
from tests.gan import hosts
from tests.gan.hosts import DISCRIMINATORS, critic
from tests.gan.separate import (
    assert_equals_separate_calls,
    assert_same_step,
    batches,
    by_hand,
    calls_made,
    train_once,
    twins,
)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.__name__.partition(".")[0], args))
        return func(*args, **(kwargs or {}))


def squared_gradient(output, x):
    return torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().sum()


@pytest.mark.parametrize("name", ["spectral norm hook", "batch norm", "minibatch deviation"])
@pytest.mark.parametrize("penalized", [[0], [0, 1]], ids=["R1", "R1 and R2"])
def test_gradient_penalties_cross_only_their_own_view(name, penalized):
    icr, (D, twin), images, rows = pyccr.ICR(), twins(DISCRIMINATORS[name][0]), batches(), []
    for k in penalized:
        images[k].requires_grad_()

    def penalize(out):
        with Operators() as operators:
            extra = sum(squared_gradient(out[k], images[k]) for k in penalized)
        rows.append([len(args[0]) for op, args in operators.calls if op == "convolution_backward"])
        return out[0], out[1], out[2] + extra

    expected = train_once(twin, lambda net: penalize(by_hand(icr, net, *images)))
    assert_same_step(train_once(D, lambda net: penalize(icr(net, *images))), expected)
    assert rows[1] == [4] * len(penalized) and calls_made(icr) == 1 + len(penalized)


def test_wgan_gp_and_r1_through_the_hosts_own_augmentation():
    icr, (D, twin), (real, fake, neighbor) = pyccr.ICR(), twins(critic), batches()
    own = pyccr.Augment.from_policy("color,translation,cutout")
    draw, mixed = own.draw(real), real.lerp(fake, 0.3).requires_grad_()
    real.requires_grad_()

    def step(net, call, dtype):
        out = call(net, own(real.to(dtype), draw).float(), fake, neighbor)
        return out[0], out[1], out[2] + squared_gradient(out[0], real) + squared_gradient(net(mixed), mixed)

    expected = train_once(twin, lambda net: step(net, lambda *a: by_hand(icr, *a), torch.float64))
    assert_same_step(train_once(D, lambda net: step(net, icr, torch.float32)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["spectral norm hook", "batch norm", "minibatch deviation"])
def test_autocast_with_fp32_reals_and_half_fakes(device, dtype, name):
    icr, (real, fake, neighbor) = pyccr.ICR(), batches(device=device)
    with torch.autocast(device.type, dtype):
        images = real, fake.to(dtype), neighbor.to(dtype)
        nets = twins(DISCRIMINATORS[name][0], device)
        assert_equals_separate_calls(icr, *nets, images, tolerance=4 * torch.finfo(dtype).eps)
    assert calls_made(icr) == 1, icr.explain()


@pytest.mark.parametrize("value", [None, float("inf"), float("nan")])
def test_inf_and_nan_reach_the_scaler(device, value):
    D, images = critic().to(device), batches(device=device)
    scaler, optimizer = torch.amp.GradScaler(device.type, init_scale=4), torch.optim.SGD(D.parameters(), 0.1)
    before = D[0].weight.clone()
    if value:
        images[2][1, 0, 4, 4] = value
    with torch.autocast(device.type, torch.float16):
        penalty = pyccr.ICR()(D, *images).penalty
    scaler.scale(penalty).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), torch.equal(D[0].weight, before)) == ((2, True) if value else (4, False))


def test_accumulation_survives_a_verification_between_two_backwards():
    icr, nets, steps = pyccr.ICR(), twins(DISCRIMINATORS["batch norm"][0]), [batches(), batches(3, 3)]
    for D, call in zip(nets, (icr, lambda *arguments: by_hand(icr, *arguments))):
        torch.manual_seed(3)
        for images in steps:
            call(D, *images)[2].backward()
    assert_same_step(*[[[p.grad for p in D.parameters()]] for D in nets])


def test_the_whole_call_under_activation_checkpointing():
    icr, (D, twin), images = pyccr.ICR(), twins(critic), batches()
    actual = train_once(D, lambda net: checkpoint(lambda: icr(net, *images)[:3], use_reentrant=False))
    assert_same_step(actual, train_once(twin, lambda net: by_hand(icr, net, *images)))


def test_inference_mode():
    icr, D, images = pyccr.ICR(), critic(nn.BatchNorm2d(6)).eval(), batches()
    with torch.inference_mode():
        torch.testing.assert_close(icr(D, *images).real, D(images[0]))
    assert calls_made(icr) == 1, icr.explain()


def test_no_host_sync_after_warm_up():
    icr, G, D = pyccr.ICR(), hosts.dcgan_generator(), DISCRIMINATORS["batch norm"][0]()
    for _ in range(2):
        with Operators() as operators:
            gen = icr.generate(G, torch.randn(4, 4, 1, 1))
            (icr(D, batches()[0], gen.fake.detach(), gen.neighbor.detach()).penalty + gen.penalty).backward()
    assert not {name for name, _ in operators.calls} & {"_local_scalar_dense", "equal", "nonzero", "lift_fresh"}


@pytest.mark.parametrize(("name", "calls"), [("spectral norm hook", 1), ("batch deviation", 5), ("batch norm", 1)])
def test_a_compiled_discriminator(compiler, name, calls):
    icr, (D, twin) = pyccr.ICR(), twins(DISCRIMINATORS[name][0])
    compiled = compiler(D, backend="aot_eager")
    for images in batches(), batches():
        expected = train_once(twin, lambda net: by_hand(icr, net, *images))  # noqa: B023
        assert_same_step(train_once(D, lambda net: icr(compiled, *images)), expected)  # noqa: B023
    assert calls_made(icr) == calls, icr.explain()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_discriminator_compiled_by_inductor(compiler, mode):
    icr, (D, twin) = pyccr.ICR(), twins(critic, "cuda")
    compiled = compiler(D, mode=mode)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        images = batches(device="cuda")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = train_once(twin, lambda net: by_hand(icr, net, *images))  # noqa: B023
            assert_same_step(train_once(D, lambda net: icr(compiled, *images)), expected)  # noqa: B023
        assert calls_made(icr) == 1, icr.explain()


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", ["spectral norm hook", "spectral norm parametrization", "batch norm"])
def test_a_compiled_step_is_one_graph(compiler, name, warm):
    icr, (D, twin) = pyccr.ICR(), twins(DISCRIMINATORS[name][0])
    step = compiler(lambda net, images: icr(net, *images), fullgraph=True, backend="aot_eager")
    if warm:
        assert_equals_separate_calls(icr, D, twin, batches())
    for images in batches(), batches(3, 3):
        expected = train_once(twin, lambda net: by_hand(icr, net, *images))  # noqa: B023
        assert_same_step(train_once(D, lambda net: step(net, images)), expected)  # noqa: B023
        assert calls_made(icr) == 1


def test_a_compiled_step_with_labels_through_a_plain_callable(compiler):
    icr, D, labels, images = pyccr.ICR(select="adv"), hosts.Studio().eval(), torch.arange(4), batches()

    def step():
        return icr(lambda x, y: D(x, y), *images, real_args=(labels,), fake_args=(labels,))

    twin = copy.deepcopy(D)
    torch.manual_seed(3)
    expected = icr(twin, *images, real_args=(labels,), fake_args=(labels,))
    torch.manual_seed(3)
    torch.testing.assert_close(compiler(step, fullgraph=True, backend="aot_eager")(), expected, rtol=1e-4, atol=1e-4)


def test_compiled_sigmoids(compiler):
    icr, (D, twin), images = pyccr.ICR(), twins(hosts.DCGAN), batches()
    step = compiler(lambda net: icr(net, *images), fullgraph=torch.__version__ >= "2.14", backend="aot_eager")
    expected = train_once(twin, lambda net: icr(net, *images))
    assert_same_step(train_once(D, step), expected)
    assert_same_step(train_once(twin, lambda net: icr(compiler(net, backend="aot_eager"), *images))[:4], expected[:4])
    wrong = critic().append(hosts.Lambda(torch.sigmoid))
    for call in step, lambda net: icr(compiler(net, backend="aot_eager"), *images):
        with pytest.raises(Exception, match="Return the logits"):
            call(wrong)


def test_compiled_generation_breaks_only_to_rewind(compiler):
    icr, G, z = pyccr.ZCR(1e-4), hosts.dcgan_generator(), torch.randn(4, 4, 1, 1)
    expected = icr.generate(G, z).fake
    gen = compiler(lambda: icr.generate(G, z), fullgraph=True, backend="aot_eager")()
    torch.testing.assert_close(gen.fake, expected)
    noisy = hosts.Lambda(lambda z: z + torch.randn_like(z))
    step = compiler(lambda: icr.generate(noisy, z), backend="aot_eager")
    for _ in range(2):
        gen = step()
        torch.testing.assert_close(gen.fake, gen.neighbor, rtol=0, atol=1e-3)


def test_under_capture_noise_cannot_be_shared(monkeypatch):
    zcr, quiet, noisy, z = pyccr.ZCR(pair=False), nn.Linear(3, 3), nn.Dropout(), torch.ones(4, 3)
    for G in quiet, noisy:
        zcr.generate(G, z)
    monkeypatch.setattr("pyccr.randomness.is_capturing", lambda device: True)
    torch.testing.assert_close(zcr.generate(quiet, z).fake, quiet(z))
    with pytest.raises(RuntimeError, match="shared_noise=False"):
        zcr.generate(noisy, z)


@pytest.mark.gpu
def test_a_step_captures_and_each_replay_draws_afresh():
    icr, G, D = pyccr.ICR(), hosts.dcgan_generator().cuda(), critic(nn.BatchNorm2d(6)).cuda()
    real, z, graph = batches(device="cuda")[0], torch.randn(4, 4, 1, 1, device="cuda"), torch.cuda.CUDAGraph()

    def step():
        with torch.no_grad():
            gen = icr.generate(G, z)
        out = icr(D, real, gen.fake, gen.neighbor)
        torch.autograd.grad(out.penalty, list(D.parameters()))
        return torch.stack(list(out.terms.values()))

    step()
    with torch.cuda.graph(graph):
        terms = step()
    graph.replay()
    first = terms.clone()
    graph.replay()
    assert (first != terms).all() and calls_made(icr) == 1


@pytest.mark.parametrize("way", ["state_dict", "pickle", "deepcopy"])
def test_a_resumed_run_continues_bit_for_bit(way):
    def start():
        G, D = hosts.dcgan_generator(), critic(nn.BatchNorm2d(6), nn.Dropout(0.1))
        return nn.ModuleList([G, D, pyccr.ICR(augment=pyccr.Augment(cutout=0.3, noise=0.1))])

    def train(run, steps):
        G, D, icr = run
        optimizer = torch.optim.SGD(run.parameters(), 0.01)
        for _ in range(steps):
            gen = icr.generate(G, torch.randn(4, 4, 1, 1))
            out = icr(D, batches()[0], gen.fake.detach(), gen.neighbor.detach())
            (out.fake.mean() - out.real.mean() + out.penalty + gen.penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
        return run.state_dict()

    run, file = start(), io.BytesIO()
    torch.save(train(run, 2), file)
    resumed = {
        "state_dict": start,
        "pickle": lambda: pickle.loads(pickle.dumps(run)),
        "deepcopy": lambda: copy.deepcopy(run),
    }[way]()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    generator_state = torch.get_rng_state()
    expected = train(run, 3)
    torch.set_rng_state(generator_state)
    torch.testing.assert_close(train(resumed, 3), expected, rtol=0, atol=0)

"""Whatever changes between two steps, each gives the results of separate calls, from the plan of a fresh run."""

import os
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import spectral_norm

import pyccr
from pyccr.pairing.verifier import Verifier
from tests.gan.hosts import ClipGradient, Lambda, critic
from tests.gan.separate import assert_equals_separate_calls, batches, by_hand, calls_made, twins

SETTINGS = {"enabled": False}
STATISTICS = torch.zeros(())
NUMPY_GENERATOR = np.random.default_rng(0)
TORCH_GENERATOR = torch.Generator()


@pytest.fixture(autouse=True)
def reset_settings():
    SETTINGS["enabled"] = False


@pytest.fixture
def verified_sizes(monkeypatch):
    """The total batch size of each full verification."""
    sizes, verify = [], Verifier.verify

    def record_size(verifier, views, *args, **kwargs):
        sizes.append(sum(view.batch_size for view in views))
        return verify(verifier, views, *args, **kwargs)

    monkeypatch.setattr(Verifier, "verify", record_size)
    return sizes


class Switchable(nn.Module):
    """Applies `function` while `is_enabled(self)`."""

    is_enabled_for_class = False

    def __init__(self, function, is_enabled=lambda module: SETTINGS["enabled"]):
        super().__init__()
        self.function, self.is_enabled = function, is_enabled
        self.flag, self.config, self.array = False, types.SimpleNamespace(options={"flag": False}), np.zeros(1)

    def forward(self, x):
        return self.function(x) if self.is_enabled(self) else x


def subtract_batch_mean(x):
    return x - x.mean(0) / 2


def make_network(layer):
    """The layers before and after `layer` have state, which a discarded call must not advance."""
    return critic(nn.BatchNorm2d(6), layer, nn.BatchNorm2d(6), wrap=spectral_norm)


SWITCHES = {
    "attribute": lambda module: module.flag,
    "nested config": lambda module: module.config.options["flag"],
    "array": lambda module: module.array[0] > 0,
    "class attribute": lambda module: module.is_enabled_for_class,
    "global dict": lambda module: SETTINGS["enabled"],
    "environment variable": lambda module: os.environ["PYCCR_TEST_SWITCH"] == "True",
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_coupling_is_switched_on_and_off(switch, monkeypatch):
    icr, networks = pyccr.ICR(), twins(lambda: make_network(Switchable(subtract_batch_mean, SWITCHES[switch])))
    for is_enabled in False, True, True, False, True:
        SETTINGS["enabled"] = is_enabled
        monkeypatch.setenv("PYCCR_TEST_SWITCH", str(is_enabled))
        monkeypatch.setattr(Switchable, "is_enabled_for_class", is_enabled)
        for network in networks:
            network[2].flag = network[2].config.options["flag"] = network[2].array[0] = is_enabled
        assert_equals_separate_calls(icr, *networks, batches())
        assert calls_made(icr) == (5 if is_enabled else 1)


def select_mean(x):
    """Runs the same functions on both settings, so that only the data flow differs."""
    means = x.mean(1, keepdim=True), x.mean(0, keepdim=True)
    return x - means[SETTINGS["enabled"]] / 2


def require_one_view(x):
    assert len(x) == 4
    return x


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        return x


class Accumulator(Counter):
    def forward(self, x):
        self.total += x.detach().mean()
        return x


LAYERS = {
    "data flow": lambda: Lambda(select_mean),
    "dimension": lambda: Lambda(lambda x: x - x.mean(0 if SETTINGS["enabled"] else 1, keepdim=True) / 2),
    "coefficient": lambda: Lambda(lambda x: x * (2.0 + SETTINGS["enabled"] / len(x))),
    "backward": lambda: Switchable(ClipGradient.apply),
    "exception": lambda: Switchable(require_one_view),
    "attribute": lambda: Switchable(Counter()),
    "buffer": lambda: Switchable(Accumulator()),
    "torch draw": lambda: Switchable(lambda x: x * torch.rand(())),
    "Python draw": lambda: Switchable(lambda x: x * (1 + random.random())),
    "Python draw without effect": lambda: Switchable(lambda x: x if random.random() < 2 else -x),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_change_is_noticed(name):
    icr, networks = pyccr.ICR(), twins(lambda: make_network(LAYERS[name]()))
    for SETTINGS["enabled"], call_count in (False, 1), (True, 5), (True, 5):
        assert_equals_separate_calls(icr, *networks, batches())
        assert calls_made(icr) == call_count, icr.explain()
    assert len({sum(getattr(module, "count", 0) for module in network.modules()) for network in networks}) == 1


def test_a_discarded_call_writes_to_no_global_tensor():
    icr, D = pyccr.ICR(), critic(Switchable(lambda x: x + 0 * STATISTICS.add_(1)))
    STATISTICS.zero_()
    for SETTINGS["enabled"] in False, True:
        icr(D, *batches())
    assert STATISTICS == 5


def test_an_index_array_may_select_other_samples_later():
    order = np.arange(20)
    icr, networks = pyccr.ICR(), twins(lambda: critic(lambda x: x[torch.as_tensor(order[: len(x)])]))
    for _ in range(2):
        assert_equals_separate_calls(icr, *networks, batches())
        order[:4] = 1, 0, 3, 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_is_noticed_without_gradients(mode):
    icr, D, images = pyccr.ICR(), critic(Switchable(subtract_batch_mean)), batches()
    for SETTINGS["enabled"], call_count in (False, 1), (True, 5):
        with mode():
            torch.testing.assert_close(icr(D, *images).real, D(images[0]))
        assert calls_made(icr) == call_count


def test_a_hook_added_later_gets_separate_calls():
    icr, networks = pyccr.ICR(), twins(critic)
    assert_equals_separate_calls(icr, *networks, batches())
    for network in networks:
        network.register_forward_pre_hook(lambda module, args: subtract_batch_mean(args[0]))
    for _ in range(2):
        assert_equals_separate_calls(icr, *networks, batches())
        assert "pre-hook" in icr.explain()


def test_a_fade_in_stays_paired_without_further_verifications(verified_sizes):
    icr, networks = pyccr.ICR(), twins(lambda: critic(lambda x: torch.lerp(x, x.tanh(), SETTINGS["alpha"])))
    for SETTINGS["alpha"] in 0.1, 0.2, 0.3, 0.4:
        assert_equals_separate_calls(icr, *networks, batches())
        assert calls_made(icr) == 1
    assert verified_sizes == [20]


def test_alternating_settings_are_each_verified_once(verified_sizes):
    icr, D = pyccr.ICR(), critic(Switchable(torch.tanh))
    for SETTINGS["enabled"] in [False, True] * 3:
        icr(D, *batches())
    assert verified_sizes == [20, 20] and calls_made(icr) == 1


def test_a_run_resumed_at_any_step_continues_bit_for_bit():
    def fade_and_couple(x):
        return (subtract_batch_mean(x) if SETTINGS["step"] in (2, 3) else x) * (1 + SETTINGS["step"] / 10)

    def train(resumed_steps):
        torch.manual_seed(0)
        D, bcr = critic(nn.Dropout(0.1), nn.BatchNorm2d(6), fade_and_couple, wrap=spectral_norm), pyccr.BCR()
        optimizer = torch.optim.SGD(D.parameters(), 0.01)
        for SETTINGS["step"] in range(6):
            bcr = pyccr.BCR() if SETTINGS["step"] in resumed_steps else bcr
            optimizer.zero_grad()
            bcr(D, *batches()[:2]).penalty.backward()
            optimizer.step()
        return D.state_dict()

    torch.testing.assert_close(train(range(6)), train(()), rtol=0, atol=0)


NOISES = {
    "torch": torch.randn_like,
    "Python": lambda x: random.random(),
    "NumPy": lambda x: torch.from_numpy(np.random.randn(3)).float(),
    "global NumPy generator": lambda x: torch.from_numpy(NUMPY_GENERATOR.random(3)).float(),
    "global torch generator": lambda x: torch.rand(x.shape, generator=TORCH_GENERATOR),
}


@pytest.mark.parametrize("drew_before", [False, True])
@pytest.mark.parametrize("source", NOISES)
def test_noise_that_is_switched_on_later_is_shared(source, drew_before):
    G = nn.Sequential(nn.Dropout(0.5 * drew_before), Switchable(lambda x: x + NOISES[source](x)))
    zcr = pyccr.ZCR(sigma=1e-5)
    for SETTINGS["enabled"] in False, True, True:
        generated = zcr.generate(G, torch.ones(4, 3))
        torch.testing.assert_close(generated.fake, generated.neighbor, rtol=0, atol=1e-3)


@pytest.mark.parametrize("pair", [True, False])
def test_a_normal_deviate_that_numpy_kept_in_reserve_is_shared(pair):
    np.random.seed(0)
    np.random.randn()  # draws two deviates, so that the next call leaves the bit generator as it is
    generated = pyccr.ZCR(sigma=1e-5, pair=pair).generate(Lambda(lambda z: z + np.random.randn()), torch.ones(4, 3))
    torch.testing.assert_close(generated.fake, generated.neighbor, rtol=0, atol=1e-3)


@pytest.mark.parametrize("compiled_part", ["network", "helper", "step"])
def test_a_change_is_noticed_in_compiled_code(compiler, compiled_part):
    def couple_if_enabled(x):
        return subtract_batch_mean(x) if SETTINGS["enabled"] else 2 * x

    icr = pyccr.ICR(augment=pyccr.Augment(flip=1, shift=0))
    D, twin = twins(lambda: critic(couple_if_enabled, wrap=spectral_norm))
    if compiled_part == "helper":
        helpers = types.ModuleType("helpers")  # find_network does not search Python modules
        helpers.function = compiler(couple_if_enabled, backend="aot_eager")
        D[1].function = lambda x: helpers.function(x)
    network = compiler(D, backend="aot_eager") if compiled_part == "network" else D
    step = compiler(icr, backend="aot_eager", fullgraph=True) if compiled_part == "step" else icr
    for SETTINGS["enabled"] in False, False, True, False, True:
        images = batches()
        torch.testing.assert_close(step(network, *images)[:3], by_hand(icr, twin, *images), rtol=1e-4, atol=1e-4)
        assert calls_made(icr) == (5 if SETTINGS["enabled"] else 1), icr.explain()


def test_a_change_is_noticed_behind_a_graph_break(compiler):
    icr, images = pyccr.ICR(), batches()
    D = critic(lambda x: torch._dynamo.graph_break() or x, Switchable(subtract_batch_mean))
    step = compiler(icr, backend="eager")
    for SETTINGS["enabled"] in False, True:
        torch.testing.assert_close(step(D, *images).real, D(images[0]))
        assert "graph break" in icr.explain()


def test_a_compiled_step_that_sets_the_switch_itself(compiler):
    icr, D, images = pyccr.ICR(), critic(Switchable(subtract_batch_mean, SWITCHES["attribute"])), batches()

    def run_step():
        D[1].flag = True
        return icr(D, *images).real

    torch.testing.assert_close(compiler(run_step, backend="eager", fullgraph=True)(), D(images[0]))


def test_compiled_steps_do_not_invalidate_each_other(compiler):
    graphs, D, images = [], critic(wrap=spectral_norm), batches()
    cr, bcr = pyccr.CR(), pyccr.BCR()
    steps = [
        compiler(function, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
        for function in (lambda: cr(lambda x: D(x), *images[:2]), lambda: bcr(lambda x: D(x), *images[:2]))
    ]
    for step in steps * 3:
        step()
    assert len(graphs) == 2


def test_a_compiled_discriminator_is_not_inspected_in_every_step(compiler, monkeypatch):
    icr, D = pyccr.ICR(), compiler(critic(wrap=spectral_norm), backend="aot_eager")
    for _ in range(2):
        icr(D, *batches())
    monkeypatch.setattr(Verifier, "inspect", lambda verifier: pytest.fail("inspected again"))
    icr(D, *batches())
    assert calls_made(icr) == 1


@pytest.mark.parametrize("ends_in_sigmoid", [False, True])
def test_a_compiled_step_applies_a_callable_select_to_each_view(compiler, ends_in_sigmoid):
    def select(scores):
        return scores if len(scores) == 4 else scores.exp()

    D, (real, fake, _) = critic(), batches()
    D = nn.Sequential(D, nn.Sigmoid()) if ends_in_sigmoid else D
    bcr, separate = (pyccr.BCR(augment=lambda x: x.flip(3), select=select, pair=pair) for pair in (True, False))
    penalty = compiler(lambda: bcr(D, real, fake).penalty, backend="eager")()
    torch.testing.assert_close(penalty, separate(D, real, fake).penalty)
    assert calls_made(bcr) == (4 if ends_in_sigmoid else 1)

"""Verification leaves hooks, other threads and memory alone."""

import concurrent.futures
import gc
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import spectral_norm
from torch.utils._python_dispatch import TorchDispatchMode

import pyccr
from benchmarks.conftest import peak_bytes
from pyccr import randomness
from tests.gan import hosts
from tests.gan.hosts import Doubling, Lambda, critic
from tests.gan.separate import assert_equals_separate_calls, batches, by_hand, calls_made, twins

GLOBAL_STATE = {}


@pytest.fixture
def run_on_thread():
    """Run a function on another thread and wait for it, so that the interleaving is deterministic."""
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        yield lambda function: executor.submit(function).result(timeout=60)


HOOK_REGISTRATIONS = {
    "forward": lambda layer, hook: layer.register_forward_hook(hook),
    "forward pre": lambda layer, hook: layer.register_forward_pre_hook(hook),
    "backward": lambda layer, hook: layer.register_full_backward_hook(hook),
    "backward pre": lambda layer, hook: layer.register_full_backward_pre_hook(hook),
    "global": lambda layer, hook: nn.modules.module.register_module_forward_hook(
        lambda module, *args: hook(module, *args) if module is layer else None
    ),
}


@pytest.mark.parametrize("kind", HOOK_REGISTRATIONS)
def test_module_hooks_see_exactly_the_separate_calls(kind):
    icr, D, sizes = pyccr.ICR(), critic(Doubling.apply), []
    with HOOK_REGISTRATIONS[kind](D[-1], lambda module, tensors, *args: sizes.append(len(tensors[0]))):
        icr(D, *batches()).penalty.backward()
    assert sizes == [4] * 5 and 'pair="concat"' in icr.explain()


def test_parameter_hooks_and_gradients_see_no_verification():
    icr, D, gradients = pyccr.ICR(), critic(Doubling.apply), []
    D[0].weight.register_hook(gradients.append)
    penalty = icr(D, *batches()).penalty
    assert calls_made(icr) == 1 and not gradients and D[0].weight.grad is None
    penalty.backward()
    assert len(gradients) == 1


@pytest.mark.parametrize("function", [torch.tanh, Doubling.apply])
def test_anomaly_mode_reports_nothing(function):
    icr = pyccr.ICR()
    with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        icr(critic(function), *batches())
        assert torch.is_anomaly_enabled()
    assert calls_made(icr) == 1 and not [warning for warning in caught if "Error detected" in str(warning.message)]


class BatchSizeLimit(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default and len(args[0]) > 4:
            raise torch.OutOfMemoryError("out of memory")
        return func(*args, **(kwargs or {}))


def test_running_out_of_memory_affects_only_that_step():
    icr, networks = pyccr.ICR(), twins(hosts.DISCRIMINATORS["batch norm"][0])
    with BatchSizeLimit():
        assert_equals_separate_calls(icr, *networks, batches())
    assert "out of memory" in icr.explain()
    assert_equals_separate_calls(icr, *networks, batches())
    assert calls_made(icr) == 1


@pytest.mark.parametrize("name", ["batch norm", "custom function", "batch deviation", "own spectral norm", "counter"])
def test_no_network_or_input_is_kept_alive(name):
    icr, D, images = pyccr.ICR(), hosts.DISCRIMINATORS[name][0](), batches()
    references = [weakref.ref(value) for value in (*D.modules(), *D.parameters(), *images)]
    icr(D, *images)
    icr(D, *images)
    del D, images
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_activations_are_freed_without_garbage_collection():
    references = []
    D = critic(lambda x: references.append(weakref.ref(x.untyped_storage())) or x, Doubling.apply, nn.BatchNorm2d(6))
    gc.disable()
    try:
        pyccr.ICR()(D, *batches())
        assert len(references) > 1 and not any(reference() is not None for reference in references)
    finally:
        gc.enable()


class Sine(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.sin())
    backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0].cos())


def measure_first_and_later_peak_bytes(layers, width, side):
    D, bcr, images = nn.Sequential(nn.Conv2d(3, width, 1), *layers), pyccr.BCR(), batches(shape=(3, side, side))[:2]

    def run_step():
        torch.autograd.grad(bcr(D, *images).penalty, list(D.parameters()))
        assert calls_made(bcr) == 1

    return [peak_bytes(run_step, torch.device("cpu")) for _ in range(2)]


def test_the_first_step_needs_no_more_memory_than_later_ones(monkeypatch):
    monkeypatch.setattr("pyccr.pairing.planner.CPU_FREE_BYTES", 1 << 30)
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(8, 8, 1), nn.GELU())]
    first, later = measure_first_and_later_peak_bytes(layers, 8, 32)
    assert first <= later


@pytest.mark.parametrize(("width", "side"), [(8, 32), (256, 2)], ids=["large activations", "large weights"])
def test_verifying_a_custom_backward_adds_only_its_summaries(width, side, monkeypatch):
    monkeypatch.setattr("pyccr.pairing.planner.CPU_FREE_BYTES", 1 << 30)
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(width, width, 1), Lambda(Sine.apply))]
    first, later = measure_first_and_later_peak_bytes([*layers, nn.AdaptiveAvgPool2d(1)], width, side)
    assert first <= later + (16 << 10)


def test_a_network_that_keeps_activations_in_a_global_gets_separate_calls():
    icr = pyccr.ICR()
    icr(critic(lambda x: GLOBAL_STATE.update(features=x) or x), *batches())
    assert len(GLOBAL_STATE.pop("features")) == 4 and "keeps tensors" in icr.explain()


class GlobalBackbone(nn.Module):
    def forward(self, x):
        return GLOBAL_STATE["backbone"](x)


@pytest.mark.parametrize(("make_layer", "call_count"), [(nn.Tanh, 1), (hosts.Counting, 5), (nn.LazyBatchNorm2d, 5)])
def test_a_module_that_is_reached_as_a_global(make_layer, call_count):
    icr, images, results = pyccr.ICR(), batches(), []
    for call in icr, lambda *args: by_hand(icr, *args):
        torch.manual_seed(0)
        GLOBAL_STATE["backbone"] = critic(make_layer())
        results.append((call(GlobalBackbone(), *images)[:3], GLOBAL_STATE.pop("backbone").state_dict()))
    torch.testing.assert_close(*results)
    assert calls_made(icr) == call_count


def test_another_thread_keeps_its_writes_and_may_call_modules(run_on_thread):
    log, encoder, results = [], spectral_norm(nn.Linear(2, 2)), []
    GLOBAL_STATE["work"] = lambda: log.append(encoder(torch.ones(1, 2)).sum().item())

    class Logging(nn.Module):
        def forward(self, x):
            results.append(run_on_thread(GLOBAL_STATE["work"]))
            return x

    icr = pyccr.ICR()
    icr(critic(Logging()), *batches())
    assert calls_made(icr) == 1 and len(log) == len(results) > 1


class SharedState(nn.Module):
    """Reads containers that another thread writes to during each of its calls."""

    def __init__(self, is_counting):
        super().__init__()
        self.is_counting, self.history, self.progress = is_counting, [], 0
        self.config = types.SimpleNamespace(totals={"gain": 2, "calls": 0})

    def forward(self, x):
        GLOBAL_STATE["work"]()
        self.config.totals["calls"] += self.is_counting
        return x * self.config.totals["gain"]


@pytest.mark.parametrize("is_counting", [False, True])
def test_another_thread_keeps_its_writes_to_the_modules_own_attributes(run_on_thread, is_counting):
    icr, D, writes = pyccr.ICR(), critic(SharedState(is_counting)), []

    def write_attributes():
        writes.append(len(writes))
        D[1].history.append(writes[-1])
        D[1].progress += 1
        D[1].config.totals[writes[-1]] = True

    GLOBAL_STATE["work"] = lambda: run_on_thread(write_attributes)
    for _ in range(2):
        icr(D, *batches())
        assert calls_made(icr) == (5 if is_counting else 1), icr.explain()
    assert D[1].history == writes and D[1].progress == len(writes)
    assert D[1].config.totals == {"gain": 2, "calls": 10 * is_counting} | dict.fromkeys(writes, True)
    assert "__getattribute__" not in vars(nn.Module)


def test_another_thread_keeps_its_compiled_code_and_anomaly_mode(run_on_thread, compiler):
    is_compiled, states = compiler(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager"), set()
    is_compiled(torch.zeros(()))
    GLOBAL_STATE["work"] = lambda: states.add(
        run_on_thread(lambda: (is_compiled(torch.zeros(())).item(), torch.is_anomaly_enabled()))
    )

    class Reporting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: GLOBAL_STATE["work"]() or grad)

    icr, head = pyccr.ICR(), compiler(nn.Tanh(), backend="eager")
    with torch.autograd.set_detect_anomaly(True):
        icr(critic(Reporting.apply, head), *batches())
    assert calls_made(icr) == 1 and states == {(1, True)}


@pytest.mark.parametrize("name", ["dormant gradient clipping", "gradient of another sample"])
def test_anomaly_mode_hides_no_coupling(name):
    icr = pyccr.ICR()
    with torch.autograd.set_detect_anomaly(True):
        icr(hosts.DISCRIMINATORS[name][0](), *batches())
    assert "in the backward pass" in icr.explain()


GLOBAL_DRAWS = {"torch": lambda: torch.rand(()).item(), "Python": random.random, "NumPy": np.random.rand}


@pytest.mark.parametrize("pair", [True, False])
@pytest.mark.parametrize("network_source", [None, *GLOBAL_DRAWS])
def test_another_threads_draws_are_not_rewound(run_on_thread, network_source, pair):
    other_sources, draws = [source for source in GLOBAL_DRAWS if source != network_source], []

    def add_noise(z):
        draws.extend(run_on_thread(lambda: [GLOBAL_DRAWS[source]() for source in other_sources]))
        return z + (GLOBAL_DRAWS[network_source]() if network_source else 0)

    zcr, G = pyccr.ZCR(sigma=1e-5, pair=pair), Lambda(add_noise)
    for _ in range(3):
        generated = zcr.generate(G, torch.ones(4, 3))
        torch.testing.assert_close(generated.fake, generated.neighbor, rtol=0, atol=1e-3)
    assert len(set(draws)) == len(draws)


class FakeDeviceGenerator:
    """Like cuDNN's RNNs, its user keeps a state of its own, which is seeded again only after `set_state`."""

    def __init__(self):
        self.offset, self.stream = 0, random.Random(-1)

    def get_state(self):
        return torch.tensor(self.offset)

    def set_state(self, state):
        self.offset, self.stream = int(state), None

    def draw(self):
        if self.stream is None:
            self.stream, self.offset = random.Random(self.offset), self.offset + 1
        return self.stream.random()


@pytest.mark.parametrize("method", ["zCR", "VAT"])
def test_a_device_generator_is_shared_although_the_input_is_on_the_cpu(method, monkeypatch):
    generator, draws = FakeDeviceGenerator(), []
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setitem(GLOBAL_STATE, "draw", generator.draw)

    class Noisy(nn.Module):
        def forward(self, x):
            draws.append(GLOBAL_STATE["draw"]())
            return x * draws[-1]

    call, network = pyccr.ZCR(pair=False).generate if method == "zCR" else pyccr.VAT(1), Noisy()
    for step_count in 1, 2, 3:
        call(network, torch.ones(4, 3))
        assert len(set(draws)) == step_count
    assert generator in randomness._used_generators[network]


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [True, False])
def test_cudnn_dropout_is_shared(pair):
    G = nn.GRU(16, 64, num_layers=2, dropout=0.5, batch_first=True, device="cuda")
    zcr, z = pyccr.ZCR(sigma=1e-6, select_images=0, pair=pair), torch.randn(8, 5, 16, device="cuda")
    results = [zcr.generate(G, z) for _ in range(3)]
    assert all(abs(result.terms["gen"]) < 1e-7 for result in results)
    assert not torch.equal(results[1].fake, results[2].fake)


@pytest.mark.gpu
def test_noise_is_shared_for_cpu_latents_and_a_cuda_generator():
    G = nn.DataParallel(nn.Sequential(nn.Linear(16, 256), nn.Dropout()).cuda(), device_ids=[0])
    zcr = pyccr.ZCR(sigma=1e-6)
    assert all(abs(zcr.generate(G, torch.randn(8, 16)).terms["gen"]) < 1e-7 for _ in range(2))

"""One batch norm serves all views, with the results of separate calls, in eager and in compiled code."""

import copy

import pytest
import torch
from torch import nn

import pyccr
from pyccr import grouped_batch_norm
from pyccr._utils.network import find_network
from pyccr.batch_layout import Layout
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
from tests.gan.test_training_stack import Operators

NORM_OPTIONS = [{}, {"momentum": None}, {"momentum": 1.0}, {"affine": False}, {"track_running_stats": False}]
# (module type, shape of a sample, memory format)
INPUTS = [
    (nn.BatchNorm1d, (3,), torch.contiguous_format),
    (nn.BatchNorm1d, (3, 5), torch.contiguous_format),
    (nn.BatchNorm2d, (3, 2, 5), torch.contiguous_format),
    (nn.BatchNorm2d, (3, 2, 5), torch.channels_last),
    (nn.BatchNorm3d, (3, 2, 2, 2), torch.channels_last_3d),
]


def compute_derivatives(output, inputs):
    gradients = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return gradients, torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)


@pytest.mark.parametrize("layout", [Layout((4, 4, 4), True), Layout((4, 4, 4)), Layout((4, 5, 3))], ids=str)
@pytest.mark.parametrize(("norm_type", "shape", "memory_format"), INPUTS)
@pytest.mark.parametrize("options", NORM_OPTIONS, ids=str)
def test_outputs_derivatives_and_statistics(options, norm_type, shape, memory_format, layout, device, monkeypatch):
    monkeypatch.setattr(grouped_batch_norm, "is_launch_bound", lambda batch: True)
    norm = norm_type(3, **options).to(device, torch.float64)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    twin = copy.deepcopy(norm)
    for _ in range(2):
        batch = torch.randn(12, *shape, dtype=torch.float64, device=device) + 2
        batch = batch.contiguous(memory_format=memory_format).requires_grad_()
        with grouped_batch_norm.normalize_per_view(find_network(norm), layout):
            actual = norm(batch).relu_()
        expected = layout.join([twin(view) for view in layout.split(batch)]).relu()
        assert actual.is_contiguous(memory_format=memory_format)
        results = [
            (output, compute_derivatives(output, [batch, *module.parameters()]), module.state_dict())
            for output, module in ((actual, norm), (expected, twin))
        ]
        torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def count_operators(call, name):
    with Operators() as operators:
        call()
    return sum(
        name in each and args and torch.is_tensor(args[0]) and args[0].ndim > 3 for each, args in operators.calls
    )


def test_a_contiguous_batch_takes_one_operation_and_no_copy(device):
    norm, batch = nn.BatchNorm2d(3).to(device), torch.randn(12, 3, 4, 4, device=device, requires_grad=True)

    def run_step():
        with grouped_batch_norm.normalize_per_view(find_network(norm), Layout((4, 4, 4), True)):
            torch.autograd.grad(norm(batch).relu_(), batch, batch.detach())

    assert [count_operators(run_step, name) for name in ("batch_norm", "clone", "copy")] == [2, 0, 0]


@pytest.mark.parametrize(
    ("memory_format", "is_interleaved"), [(torch.contiguous_format, True), (torch.channels_last, False)]
)
def test_the_layout_follows_the_memory_format(memory_format, is_interleaved):
    icr, networks = pyccr.ICR(), twins(lambda: critic(nn.BatchNorm2d(6)))
    assert_equals_separate_calls(icr, *networks, batches())
    assert_equals_separate_calls(icr, *[network.to(memory_format=memory_format) for network in networks], batches())
    assert calls_made(icr) == 1 and ("interleaved" in icr.explain()) == is_interleaved


def test_a_network_that_needs_consecutive_samples_keeps_them():
    icr = pyccr.ICR()
    networks = twins(lambda: critic(nn.BatchNorm2d(6), lambda x: hosts.normalize_groups(x, 4)))
    assert_equals_separate_calls(icr, *networks, batches())
    assert calls_made(icr) == 1 and "interleaved" not in icr.explain()


def test_a_cumulative_average_reads_nothing_on_the_host():
    icr, D = pyccr.ICR(), DISCRIMINATORS["cumulative batch norm"][0]()
    icr(D, *batches())
    with Operators() as operators:
        icr(D, *batches())
    assert "_local_scalar_dense" not in dict(operators.calls) and D[1].num_batches_tracked == 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_autocast_keeps_the_statistics_in_fp32(memory_format, dtype, device, monkeypatch):
    monkeypatch.setattr(grouped_batch_norm, "is_launch_bound", lambda batch: True)
    (norm, twin), layout = twins(lambda: nn.BatchNorm2d(3), device), Layout((4, 4, 4), True)
    batch = (torch.randn(12, 3, 4, 4, device=device) + 2).to(dtype, memory_format=memory_format)
    with torch.autocast(device.type, dtype):
        with grouped_batch_norm.normalize_per_view(find_network(norm), layout):
            actual = norm(batch)
        expected = layout.join([twin(view) for view in layout.split(batch)])
    torch.testing.assert_close((actual, norm.state_dict()), (expected, twin.state_dict()))


class GraphCounter:
    """A back end that keeps its graphs."""

    def __init__(self, backend):
        self.backend, self.graphs = torch._dynamo.lookup_backend(backend), []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return self.backend(graph, inputs)

    def count_batch_norms(self):
        return [sum("batch_norm" in str(node.target) for node in each.graph.nodes) for each in self.graphs]


def create_discriminator():
    return critic(
        nn.BatchNorm2d(6), nn.ReLU(True), nn.BatchNorm2d(6, track_running_stats=False), nn.BatchNorm2d(6).eval()
    )


@pytest.mark.parametrize(
    ("backend", "pair"),
    [("eager", True), ("aot_eager", True), ("eager", "concat"), pytest.param("inductor", True, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("compiled_part", ["network", "step"])
def test_a_compiled_discriminator_is_one_call_and_one_graph(compiler, compiled_part, backend, pair, device):
    icr, (D, twin), counter = pyccr.ICR(pair=pair), twins(create_discriminator, device), GraphCounter(backend)
    compiled = compiler(D if compiled_part == "network" else icr, backend=counter, fullgraph=True)
    regularizer, network = (icr, compiled) if compiled_part == "network" else (compiled, D)
    icr.augment = pyccr.Augment(flip=1, shift=0)  # Inductor has its own random numbers
    for _ in range(3):
        images = batches(device=device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = train_once(twin, lambda net: by_hand(icr, net, *images))  # noqa: B023
            actual = train_once(D, lambda net: regularizer(network, *images))  # noqa: B023
        assert_same_step(actual[:5], expected[:5])
        assert calls_made(icr) == 1, icr.explain()
    assert counter.count_batch_norms() == [3]
    torch.testing.assert_close(network(images[0]), twin(images[0]), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("compiled_part", ["network", "step"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_compiled_generator_is_one_call_and_one_graph(compiler, compiled_part, memory_format):
    (G, twin), counter = (
        twins(lambda: hosts.dcgan_generator().to(memory_format=memory_format)),
        GraphCounter("aot_eager"),
    )
    zcr, z = pyccr.ZCR(), torch.randn(4, 4, 1, 1)
    compiled = compiler(G if compiled_part == "network" else zcr.generate, backend=counter, fullgraph=True)
    generate, network = (zcr.generate, compiled) if compiled_part == "network" else (compiled, G)
    for _ in range(2):
        expected = train_once(twin, lambda net: pyccr.ZCR(pair=False).generate(net, z))
        assert_same_step(train_once(G, lambda net: generate(network, z)), expected)
    assert calls_made(zcr, "G") == 1 and counter.count_batch_norms() == [1]


@pytest.mark.parametrize(
    ("name", "sizes", "call_count"),
    [
        ("cumulative batch norm", (4, 4), 5),
        ("batch norm", (4, 3), 1),
        ("batch norm used twice", (4, 4), 5),
        ("minibatch deviation and contiguous batch norm", (4, 4), 5),
    ],
)
def test_other_compiled_batch_norms(compiler, name, sizes, call_count):
    icr, (D, twin) = pyccr.ICR(), twins(DISCRIMINATORS[name][0])
    compiled = compiler(D, backend="eager")
    for images in batches(*sizes), batches(*sizes):
        expected = train_once(twin, lambda net: by_hand(icr, net, *images))  # noqa: B023
        assert_same_step(train_once(D, lambda net: icr(compiled, *images)), expected)  # noqa: B023
        assert calls_made(icr) == call_count, icr.explain()


def test_a_compiled_call_does_not_overwrite_the_outputs_of_an_earlier_one(compiler):
    static_output = torch.empty(4, 3)

    def reuse_output(graph, inputs):
        """Like mode="reduce-overhead" under no_grad."""
        return lambda *args: [static_output.copy_(graph(*args)[0])]

    G, z = nn.Linear(3, 3), torch.randn(4, 3)
    with torch.no_grad():
        generated = pyccr.ZCR(pair=False).generate(compiler(G, backend=reuse_output), z)
        torch.testing.assert_close(generated.fake, G(z))


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [True, False])
def test_a_generator_compiled_to_cuda_graphs(compiler, pair):
    G = nn.Sequential(nn.Linear(16, 48), nn.BatchNorm1d(48)).cuda()
    compiled, zcr = compiler(G, mode="reduce-overhead"), pyccr.ZCR(pair=pair)
    for z in torch.randn(4, 8, 16, device="cuda"):
        with torch.no_grad():
            torch.testing.assert_close(zcr.generate(compiled, z).fake, G(z), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_replays_of_a_cuda_graph_update_the_statistics(momentum, memory_format):
    norm, twin = twins(lambda: nn.BatchNorm2d(8, momentum=momentum), "cuda")
    layout, graph = Layout((4, 4, 4), True), torch.cuda.CUDAGraph()
    batch = torch.randn(12, 8, 4, 4, device="cuda").contiguous(memory_format=memory_format)

    def run_step():
        with torch.no_grad(), grouped_batch_norm.normalize_per_view(find_network(norm), layout):
            return norm(batch)

    run_step()
    with torch.cuda.graph(graph):
        actual = run_step()
    graph.replay()
    graph.replay()
    expected = [layout.join([twin(view) for view in layout.split(batch)]) for _ in range(3)][-1]
    torch.testing.assert_close((actual, norm.state_dict()), (expected, twin.state_dict()), rtol=1e-4, atol=1e-4)

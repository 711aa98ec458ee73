"""The back ends by name, with Inductor, and with the rest of the library."""

import copy
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode

import pyccr
from pyccr import models
from pyccr.compiler import convolutions, fold_resampling
from tests.commands import ROOT
from tests.compiler.comparison import assert_matches_eager, create_tensors
from tests.distributed import run_on_two_ranks
from tests.gan.separate import assert_same_step, batches, by_hand, calls_made, train_once

# Inductor's first compilation on the CPU builds C++ headers for about a minute.
SLOW_ON_CPU = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
BACKENDS = ["pyccr_eager", pytest.param("pyccr", marks=pytest.mark.slow)]


class ResidualBlocks(nn.Module):
    """One block that upsamples and one that pools, with the 1x1 shortcuts on the large side."""

    def __init__(self, wrap=lambda layer: layer):
        super().__init__()
        self.layers = nn.ModuleList(wrap(nn.Conv2d(3, 3, size, padding="same")) for size in (3, 1, 3, 1))

    def forward(self, x):
        large = F.interpolate(x, scale_factor=2)
        x = self.layers[0](F.leaky_relu(large, 0.2)) + self.layers[1](large)
        output = self.layers[2](x.tanh())
        output += self.layers[3](x)
        return F.avg_pool2d(output, 2)


def create_discriminator(wrap=nn.utils.spectral_norm):
    torch.manual_seed(0)
    return nn.Sequential(ResidualBlocks(wrap), nn.Tanh(), nn.Flatten(), nn.Linear(192, 1))


def count_strided_convolutions(network, inputs):
    def fold_and_record(graph_module, example_inputs):
        nodes.extend(fold_resampling(graph_module).graph.nodes)
        return graph_module

    nodes = []
    torch.compile(network, backend=fold_and_record)(*inputs)
    return sum(node.target in (torch.conv2d, torch.conv_transpose2d) and node.args[3] == [2, 2] for node in nodes)


@pytest.mark.slow
def test_backend_is_found_without_importing_pyccr():
    code = "import torch; torch.compile(torch.sin, backend='pyccr'); torch.compile(torch.sin, backend='pyccr_eager')"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_pyccr_loads_no_compiler():
    code = "import sys, pyccr; assert not {'pyccr.compiler', 'torch._inductor'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("backend", ["pyccr", "pyccr_eager"])
@pytest.mark.parametrize("arguments", [{"mode": "quickest"}, {"options": {"quickest": True}}], ids=["mode", "options"])
def test_unknown_mode_or_option_is_named_in_the_error(backend, arguments):
    with pytest.raises(Exception, match="quickest"):
        torch.compile(lambda x: x + 1, backend=backend, **arguments)(torch.ones(1))


@pytest.mark.parametrize("device", SLOW_ON_CPU)
@pytest.mark.parametrize("arguments", [{"mode": "reduce-overhead"}, {"dynamic": True}], ids=["mode", "dynamic"])
def test_inductor_matches_eager(filtered_operand, device, arguments):
    network, x = ResidualBlocks().double().to(device), create_tensors((2, 3, 5, 6))[0].to(device)
    assert_matches_eager(network, [x], backend="pyccr", order=1, **arguments)


@pytest.mark.slow
def test_inductor_cache_distinguishes_rewrites(monkeypatch):
    def compile_and_count_hits(backend):
        torch.compiler.reset()
        counters.clear()
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(network, backend=backend)(x), network(x))
        assert not counters["aot_autograd"]["autograd_cache_bypass"]
        return counters["aot_autograd"]["autograd_cache_hit"]

    network, x = ResidualBlocks(), torch.randn(2, 3, 4, 4)
    monkeypatch.setattr(convolutions, "should_filter_weight", lambda *arguments: False)
    with torch._inductor.utils.fresh_cache():
        assert [compile_and_count_hits(backend) for backend in ("inductor", "pyccr", "pyccr")] == [0, 0, 1]
        monkeypatch.setattr(convolutions, "should_filter_weight", lambda *arguments: True)
        assert compile_and_count_hits("pyccr") == 0


@pytest.mark.slow
def test_inductor_receives_options_and_an_unchanged_graph_if_nothing_folds():
    graphs, network, x = [], nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(True), nn.AvgPool2d(2)), torch.randn(2, 3, 6, 6)
    options = {"fx_graph_cache": False, "post_grad_custom_post_pass": lambda graph: graphs.append(str(graph))}
    for backend in "inductor", "pyccr":
        torch.compiler.reset()
        with torch.no_grad():
            torch.compile(network, backend=backend, options=dict(options))(x)
    assert len(graphs) == 2 and graphs[0] == graphs[1]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_keeps_dtype_and_memory_format(filtered_operand, device, backend, memory_format):
    network = ResidualBlocks().to(device, memory_format=memory_format)
    x = torch.randn(2, 3, 4, 4, device=device).contiguous(memory_format=memory_format)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches_eager(network, [x], backend=backend, order=1, tolerance=0.04)


def test_weights_are_filtered_before_autocast_casts_them(monkeypatch):
    class FilterRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.avg_pool2d.default and args[0].shape == (3, 3, 3, 3):
                dtypes.append(args[0].dtype)
            return function(*args, **kwargs or {})

    def run_recorded(graph_module, example_inputs):
        def run_graph(*inputs):
            with FilterRecorder():
                return graph_module(*inputs)

        fold_resampling(graph_module)
        return run_graph

    def run_network(x):
        with torch.autocast("cpu"):
            return network(x)

    monkeypatch.setattr(convolutions, "should_filter_weight", lambda *arguments: True)
    dtypes, network = [], ResidualBlocks()
    assert torch.compile(run_network, backend=run_recorded)(torch.randn(2, 3, 4, 4)).dtype == torch.bfloat16
    assert dtypes == [torch.float32] * 2


def test_upsampling_outside_autocast_is_not_mixed_with_it():
    def function(x, weight):
        with torch.autocast("cpu"):
            large = F.conv2d(F.interpolate(x, scale_factor=2), weight, padding=1)
        return F.avg_pool2d(F.conv2d(large.float(), weight, padding=1), 2), F.avg_pool2d(large, 2)

    inputs = create_tensors((2, 3, 4, 4), (3, 3, 3, 3), dtype=torch.float32)
    assert_matches_eager(function, inputs, order=1, tolerance=0.04)


@pytest.mark.parametrize(
    ("create_network", "input_shape", "resampling_count"),
    [
        (lambda: models.ResNetDiscriminator(4), (2, 3, 32, 32), 2),
        (lambda: models.ResNetGenerator(4, 4), (2, 4), 3),
        (lambda: models.GPGANGenerator(4, 16, 2), (2, 4), 2),
    ],
    ids=["ResNet D", "ResNet G", "GP-GAN G"],
)
def test_models_fold(create_network, input_shape, resampling_count):
    network, inputs = create_network().double(), create_tensors(input_shape)
    assert_matches_eager(network, inputs, backend="pyccr_eager")
    assert count_strided_convolutions(network, inputs) == resampling_count


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_step_compiled", [False, True], ids=["network", "step"])
@pytest.mark.parametrize("spectral_norm", ["hook", "parametrization", "fused"])
@inductor_config.patch(fallback_random=True)  # the draws of eager execution
def test_regularizer_makes_one_call(backend, is_step_compiled, spectral_norm):
    wrap = parametrizations.spectral_norm if spectral_norm == "parametrization" else nn.utils.spectral_norm
    icr, D, reference = pyccr.ICR(), create_discriminator(wrap), create_discriminator(wrap)
    if spectral_norm == "fused":
        pyccr.fuse_spectral_norm(D)
    network = D if is_step_compiled else torch.compile(D, backend=backend)
    step = torch.compile(lambda *images: icr(network, *images), backend=backend, disable=not is_step_compiled)
    for images in batches(), batches():
        expected = train_once(reference, lambda net: by_hand(icr, net, *images))  # noqa: B023
        assert_same_step(train_once(D, lambda net: step(*images)), expected)  # noqa: B023
    assert calls_made(icr) == 1, icr.explain()


@pytest.mark.parametrize(
    "wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm], ids=["hook", "parametrization"]
)
@pytest.mark.parametrize("device_type", SLOW_ON_CPU)
def test_backward_does_not_repeat_the_power_iteration(wrap, device_type):
    def compute_gradient(compile_network):
        torch.manual_seed(0)
        layer = wrap(nn.Linear(27, 3, bias=False, device=device_type, dtype=torch.float64))
        (weight,) = layer.parameters()
        nn.init.normal_(weight)  # u is now far from converged
        return torch.autograd.grad(compile_network(nn.Sequential(layer))(weight.detach()).sin().sum(), weight)

    actual = compute_gradient(lambda network: torch.compile(network, backend="pyccr"))
    torch.testing.assert_close(actual, compute_gradient(lambda network: network), rtol=0, atol=1e-10)


def test_r1_with_regularizer_matches_eager(device):
    def compute_gradients(D):
        torch.manual_seed(1)
        real, fake = (images.double() for images in batches(device=device)[:2])
        result = pyccr.BCR()(D, real.requires_grad_(), fake)
        (gradient,) = torch.autograd.grad(result.real.sum(), real, create_graph=True)
        return torch.autograd.grad(gradient.square().sum() + result.penalty, list(D.parameters()))

    reference, D = (create_discriminator().to(device, torch.float64) for _ in range(2))
    actual = compute_gradients(torch.compile(pyccr.fuse_spectral_norm(D), backend="pyccr_eager"))
    torch.testing.assert_close(actual, compute_gradients(reference), rtol=0, atol=1e-10)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gan_memory_folds_for_each_task(backend):
    memory, z = pyccr.GANMemory(models.GPGANGenerator(4, 8, 4).double()), create_tensors((2, 4))
    for name in "first", "second":
        memory.add_task(name)
        for parameter in memory.net.parameters():
            if parameter.requires_grad:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        assert_matches_eager(memory.net, z, backend=backend, order=1)
    assert count_strided_convolutions(memory.net, z) == 1


def check_ddp_gradients(rank):
    reference = create_discriminator()
    torch.manual_seed(1)
    images = torch.randn(2, 4, 3, 8, 8)
    reference(images.flatten(0, 1)).mean().backward()
    # Small buckets make Dynamo split the graph before it calls the back end.
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 100  # Dynamo rejects smaller buckets; this is a child process
    for wrap in (
        lambda D: torch.compile(DistributedDataParallel(D, bucket_cap_mb=1e-4), backend="pyccr_eager"),
        lambda D: DistributedDataParallel(torch.compile(D, backend="pyccr_eager")),
    ):
        torch.compiler.reset()
        D = create_discriminator()
        wrapper = wrap(D)  # DDP averages only while it is alive
        wrapper(images[rank]).mean().backward()
        torch.testing.assert_close(*([parameter.grad for parameter in net.parameters()] for net in (D, reference)))


@pytest.mark.slow
def test_ddp_averages_gradients(tmp_path):
    run_on_two_ranks(check_ddp_gradients, tmp_path)


def test_manual_example_trains_both_networks():
    G, D = models.ResNetGenerator(width=4), models.ResNetDiscriminator(4)
    initial = copy.deepcopy([next(network.parameters()) for network in (G, D)])
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "fast-step.md").read_text(), re.DOTALL)[0]
    names = {"pyccr": pyccr, "torch": torch, "F": F, "G": G, "D": D, "loader": [torch.randn(2, 3, 32, 32)] * 2}
    for gpu_text, cpu_text in ('"pyccr"', '"pyccr_eager"'), ('"cuda"', '"cpu"'), ("capturable=True", ""):
        code = code.replace(gpu_text, cpu_text)
    exec(code, names)
    assert not any(map(torch.equal, initial, [next(network.parameters()) for network in (G, D)]))
    assert calls_made(names["icr"]) == 1

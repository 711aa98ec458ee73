import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pyccr import GANMemory
from pyccr.computed_weights import (
    ComputedWeight,
    register_computed_weight,
    remove_computed_weight,
    set_batched_computation,
)
from tests.memory.networks import Z, create_memory
from tests.ops.compare import KernelCalls


class Squared(ComputedWeight):
    def __init__(self, batch_sizes):
        self.batch_sizes = batch_sizes

    @staticmethod
    def compute(layers):
        layers[0][1].batch_sizes.append(len(layers))
        return [module._parameters["weight"].square() for module, _ in layers]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, between=lambda: None, run=lambda layer, x: layer(x)):
        x = self.first(x)
        between()
        return run(self.second, x)


@pytest.fixture
def net_and_batch_sizes():
    net, batch_sizes = Net(), []
    for layer in net.children():
        register_computed_weight(layer, "weight", Squared(batch_sizes))
    set_batched_computation(net)
    return net, batch_sizes


def test_a_forward_computes_all_at_once_and_keeps_nothing(net_and_batch_sizes):
    net, batch_sizes = net_and_batch_sizes
    observed = []
    with torch.no_grad():
        net(Z, lambda: observed.append(weakref.ref(net.first.weight)))
    assert batch_sizes == [2] and observed[0]() is None
    assert torch.equal(net.first.weight, net.state_dict()["first.weight"].square())
    assert batch_sizes == [2, 1]
    remove_computed_weight(net.first, "weight")
    assert type(net.first) is nn.Linear and isinstance(net.first.weight, nn.Parameter)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_interrupted_forward_leaves_no_stale_weight(net_and_batch_sizes, error):
    def raise_error():
        raise error

    net, _ = net_and_batch_sizes
    with pytest.raises(error):
        net(Z, raise_error)
    net.state_dict()["first.weight"].zero_()
    assert not net.first.weight.any()


def test_a_thread_does_not_get_the_weights_of_another(net_and_batch_sizes):
    net, _ = net_and_batch_sizes
    observed = []

    def read_in_a_thread():
        thread = threading.Thread(target=lambda: observed.append(net.first.weight))
        thread.start()
        thread.join()
        observed.append(net.first.weight)

    net(Z, read_in_a_thread)
    assert observed[0] is not observed[1] and torch.equal(*observed)


def test_attribute_error_in_compute_is_not_swallowed(net_and_batch_sizes):
    net, _ = net_and_batch_sizes
    register_computed_weight(net.first, "weight", Squared(None))
    with pytest.raises(RuntimeError, match="could not compute weight"):
        net.first(Z)


def test_functional_call_inside_a_forward_uses_the_substitute(net_and_batch_sizes):
    net, batch_sizes = net_and_batch_sizes
    weight = torch.randn(8, 8)
    actual = net(Z, run=lambda layer, x: torch.func.functional_call(layer, {"weight": weight}, x))
    assert batch_sizes == [2, 1]
    assert_close(actual, nn.functional.linear(net.first(Z), weight.square(), net.second.bias))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant, whole):
    def run(module, x):
        return checkpoint(module, x, use_reentrant=reentrant)

    net, z = create_memory(Net, "a").net, Z.clone().requires_grad_()
    expected = torch.autograd.grad(net(z).square().sum(), list(net.parameters()))
    net.zero_grad()
    (run(net, z) if whole else net(z, run=run)).square().sum().backward()
    assert_close([parameter.grad for parameter in net.parameters()], list(expected))


def test_one_launch_modulates_a_network_and_one_differentiates_it():
    net = create_memory().net
    with KernelCalls() as kernels:
        net(Z).sum().backward()
    assert kernels.names == ["modulate", "modulate_backward"]


def test_sampling_on_the_cpu_modulates_large_weights_one_at_a_time():
    net, z = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3))), torch.randn(2, 512)
    GANMemory(net).add_task("a")
    with KernelCalls() as training:
        expected = net(z)
    with KernelCalls() as sampling, torch.no_grad():
        assert torch.equal(net(z), expected)
    assert (len(training.names), len(sampling.names)) == (1, 3)


def test_a_gradient_penalty_matches_the_exported_network():
    def compute_penalty(net):
        z = Z.clone().requires_grad_()
        return torch.autograd.grad(net(z).tanh().sum(), z, create_graph=True)[0].square().sum()

    memory = GANMemory(Net())
    memory.add_task("a")
    plain = memory.export("a")
    compute_penalty(memory.net).backward()
    compute_penalty(plain).backward()
    assert_close(memory.net.first.weight_task_shift.grad, plain.first.weight.grad.sum(1))

"""Changes between steps that the torch functions of a joint call do not show."""

import ctypes
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import pyccr
from pyccr.pairing.verifier import Verifier
from tests.gan.hosts import Checkpointed, Doubling, Lambda, critic
from tests.gan.separate import assert_equals_separate_calls, batches, by_hand, calls_made, twins

SETTINGS = types.ModuleType("settings")  # find_network does not search Python modules


@pytest.fixture(autouse=True)
def reset_settings():
    SETTINGS.enabled = False


def assert_follows_the_switch(create_layer, settings=(False, False, True, True, False)):
    icr, networks = pyccr.ICR(), twins(lambda: critic(nn.BatchNorm2d(6), create_layer()))
    for SETTINGS.enabled in settings:
        assert_equals_separate_calls(icr, *networks, batches())
        assert calls_made(icr) == (5 if SETTINGS.enabled else 1), icr.explain()


# Each takes the batch size, which is 4 in a separate call.
CONDITIONS = {
    "switch first": lambda size: SETTINGS.enabled and size == 4,
    "size first": lambda size: size == 4 and SETTINGS.enabled,
    "no short circuit": lambda size: SETTINGS.enabled & (size < 8),
    "threshold": lambda size: size <= (4 if SETTINGS.enabled else 2),
    "arithmetic": lambda size: (size - 1) // (4 if SETTINGS.enabled else 3) == 0,
    "fraction": lambda size: size * 0.25 == SETTINGS.enabled,
    "set": lambda size: size in {4 * SETTINGS.enabled},
    "conversion": lambda size: int(size) == 4 * SETTINGS.enabled,
}
SIZE_READS = {
    "len": lambda x: len(x),
    "len by another name": len,
    "shape": lambda x: x.shape[0],
    "size": lambda x: x.size(0),
    "numel": lambda x: x.numel() // 96,
}


def create_conditional_layer(condition, read="shape"):
    return Lambda(lambda x: 2 * x if CONDITIONS[condition](SIZE_READS[read](x)) else x)


@pytest.mark.parametrize(
    ("condition", "read"), [*[(name, "shape") for name in CONDITIONS], *[("threshold", name) for name in SIZE_READS]]
)
def test_a_branch_that_only_a_separate_call_takes(condition, read):
    icr, networks = pyccr.ICR(), twins(lambda: critic(nn.BatchNorm2d(6), create_conditional_layer(condition, read)))
    for SETTINGS.enabled in False, False, True, True:
        assert_equals_separate_calls(icr, *networks, batches())
        assert calls_made(icr) == (5 if SETTINGS.enabled else 1), icr.explain()


def test_a_size_that_is_first_read_in_a_later_step():
    assert_follows_the_switch(lambda: lambda x: 2 * x if SETTINGS.enabled and 0.5 * x.shape[0] == 2 else x)


@pytest.mark.parametrize("compiled_part", ["network", "step"])
@pytest.mark.parametrize(("condition", "call_count"), [("switch first", 1), ("size first", 5)])
def test_such_a_branch_in_compiled_code(compiler, condition, call_count, compiled_part):
    icr, D = pyccr.ICR(augment=pyccr.Augment(flip=1, shift=0)), critic(create_conditional_layer(condition, "len"))
    network = compiler(D, backend="eager") if compiled_part == "network" else D
    step = compiler(icr, backend="eager", fullgraph=True) if compiled_part == "step" else icr
    for SETTINGS.enabled in False, True:
        images = batches()
        torch.testing.assert_close(step(network, *images)[:3], by_hand(icr, D, *images), rtol=1e-4, atol=1e-4)
        assert calls_made(icr) == (5 if SETTINGS.enabled else call_count), icr.explain()


def compute_group_deviation(x):
    batch_size, *shape = x.shape
    assert batch_size % 4 == 0
    groups = x.view(min(4, batch_size), -1, *shape)
    return (groups + groups.std(0)).view(x.size(0), *shape)


@pytest.mark.parametrize("layer", [compute_group_deviation, lambda x: x.view(len(x), -1), Doubling.apply])
def test_sizes_and_functions_alone_cost_no_further_call(layer, monkeypatch):
    icr, D = pyccr.ICR(), critic(layer)
    icr(D, *batches())
    monkeypatch.setattr(Verifier, "__init__", lambda *args: pytest.fail("the sandbox ran again"))
    icr(D, *batches())
    assert calls_made(icr) == 1 and "len" not in globals()


def test_a_size_that_the_network_keeps_is_saved_as_an_integer():
    sizes = []
    pyccr.ICR()(critic(lambda x: sizes.append(x.shape[1]) or x), *batches())
    assert type(pickle.loads(pickle.dumps(sizes[-1] + 1))) is int and f"{sizes[-1]:02}" == "06"


def center_gradient(grad, is_enabled):
    return grad - grad.mean(0) / 2 if is_enabled else grad


class ReadsGlobal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: center_gradient(grad, SETTINGS.enabled))


class ReadsContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_enabled):
        ctx.is_enabled = is_enabled
        return x.clone()

    backward = staticmethod(lambda ctx, grad: (center_gradient(grad, ctx.is_enabled), None))


class DividesByBatchSize(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * (2.0 + SETTINGS.enabled / grad.shape[0]))


class OverwritesSavedTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return center_gradient(ctx.saved_tensors[0].mul_(grad), SETTINGS.enabled)


@torch.library.custom_op("tests::copy_with_switched_backward", mutates_args=())
def copy_with_switched_backward(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


copy_with_switched_backward.register_autograd(lambda ctx, grad: center_gradient(grad, SETTINGS.enabled))

BACKWARD_LAYERS = {
    "global": lambda: ReadsGlobal.apply,
    "context of the first of two": lambda: lambda x: ReadsContext.apply(ReadsContext.apply(x, SETTINGS.enabled), False),
    "same forward": lambda: lambda x: ReadsContext.apply(x, True) if SETTINGS.enabled else x.clone(),
    "saved tensor": lambda: OverwritesSavedTensor.apply,
    "registered operator": lambda: lambda x: copy_with_switched_backward(x),
}


@pytest.mark.parametrize("name", BACKWARD_LAYERS)
def test_a_change_in_a_custom_backward(name):
    assert_follows_the_switch(BACKWARD_LAYERS[name])


@pytest.mark.parametrize("layer", [DividesByBatchSize.apply, Checkpointed(Lambda(OverwritesSavedTensor.apply))])
def test_a_change_in_a_coefficient_or_in_a_checkpointed_backward(layer):
    assert_follows_the_switch(lambda: layer, (False, False, True, True))


def run_external_kernel(x, shift):
    """Copies `x` by address, rotated by `shift` samples."""
    x = x.contiguous()
    result, offset = torch.empty_like(x), shift * x.stride(0) * x.element_size()
    ctypes.memmove(result.data_ptr() + offset, x.data_ptr(), x.nbytes - offset)
    ctypes.memmove(result.data_ptr(), x.data_ptr() + x.nbytes - offset, offset)
    return result


class ExternalKernel(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, shift: run_external_kernel(x, shift))
    backward = staticmethod(lambda ctx, grad: (grad, None))


def test_a_change_in_the_scalars_of_an_external_kernel():
    assert_follows_the_switch(lambda: lambda x: ExternalKernel.apply(x, int(SETTINGS.enabled)))


def test_an_external_kernel_outside_a_function_gets_separate_calls():
    icr = pyccr.ICR()
    icr(critic(lambda x: x + run_external_kernel(x, 0)), *batches())
    assert calls_made(icr) == 5 and "outside an autograd Function" in icr.explain()


DRAWS = {
    "torch": lambda: torch.rand(3, generator=SETTINGS.torch_generator),
    "NumPy": lambda: torch.from_numpy(SETTINGS.numpy_generator.random(3)).float(),
    "Python": lambda: torch.tensor(SETTINGS.python_generator.random()),
}


@pytest.mark.parametrize(("pair", "is_compiled"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("source", DRAWS)
def test_a_generator_that_is_first_used_in_a_later_step_is_rewound(compiler, source, pair, is_compiled):
    draw = DRAWS[source]
    G = nn.Sequential(nn.Dropout(), Lambda(lambda x: x + draw() if SETTINGS.enabled else x))
    zcr, G = pyccr.ZCR(sigma=1e-5, pair=pair), compiler(G, backend="eager") if is_compiled else G
    for SETTINGS.enabled in False, False, True, True:
        SETTINGS.torch_generator, SETTINGS.numpy_generator = torch.Generator(), np.random.default_rng(0)
        SETTINGS.python_generator = random.Random(0)
        generated = zcr.generate(G, torch.ones(4, 3))
        torch.testing.assert_close(generated.fake, generated.neighbor, rtol=0, atol=1e-3)

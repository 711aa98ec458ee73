"""Which selection a forward sees: under checkpointing, on several threads, when compiled and in a CUDA graph."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pyccr import EMA, GANMemory, Rehearsal
from tests.memory.networks import (
    StyleNet,
    Z,
    add_trained_task,
    assert_identical,
    compute_outputs,
    create_dcgan,
    create_hooked_network,
    create_memory,
    create_memory_with_every_task_kind,
    create_parametrized_network,
    create_source,
    generate_samples,
    train_network,
)
from tests.memory.tensor_transfers import average_by_copy, average_parameters_and_copy_buffers, copy_named_tensors


class CustomCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(context, function, z):
        context.function = function
        context.save_for_backward(z)
        return function(z)

    @staticmethod
    def backward(context, grad_output):
        z = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            context.function(z).backward(grad_output)
        return None, z.grad


def run_nested(outer, inner, function, z):
    return outer(lambda z: inner(function, z * 1).sin().asin() * 1, z)


def run_with_offload(function, z):
    with torch.autograd.graph.save_on_cpu():
        return function(z)


REENTRANT, NON_REENTRANT = (functools.partial(checkpoint, use_reentrant=value) for value in (True, False))
CHECKPOINTS = {
    "reentrant": REENTRANT,
    "non-reentrant": NON_REENTRANT,
    "custom": CustomCheckpoint.apply,
    "nested reentrant": functools.partial(run_nested, REENTRANT, REENTRANT),
    "nested non-reentrant": functools.partial(run_nested, NON_REENTRANT, NON_REENTRANT),
    "offloaded": functools.partial(run_nested, NON_REENTRANT, run_with_offload),
}


def compute_gradients(memory, run_network):
    """Run several selections, and then one backward under yet another."""
    z, loss = Z.to(next(memory.net.buffers())).clone().requires_grad_(), 0
    labels = torch.arange(6, device=z.device) % 3
    memory.net.eval().zero_grad()
    for choice, options in [
        ("a", {}),
        ("b", {"labels": labels}),
        ("b", {"labels": 1}),
        ({"a": 0.4, "b": 0.3}, {"labels": labels.flip(0), "off": "shift"}),
    ]:
        with memory.use(choice, **options):
            loss = loss + run_network(z).square().sum()
    with memory.use(None):
        loss.backward()
        assert memory.active is None
    return [z.grad, *(parameter.grad for parameter in memory.net.parameters())]


def create_conditional_memory(create_network, device="cpu"):
    memory = GANMemory(create_source(create_network).to(device))
    add_trained_task(memory, "a")
    add_trained_task(memory, "b", num_classes=3)
    return memory


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("create_network", [create_dcgan, create_hooked_network])
def test_a_checkpoint_replays_the_selection_of_its_forward(create_network, kind, device):
    memory = create_conditional_memory(create_network, device)

    def run_network(z):
        return (0.1 * memory.net(z)).tanh()

    expected = compute_gradients(memory, run_network)
    assert_close(compute_gradients(memory, lambda z: CHECKPOINTS[kind](run_network, z)), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_checkpoint_may_change_the_selection_itself(kind):
    memory = create_conditional_memory(create_dcgan)

    def run_network(z):
        with memory.use("a"):
            output = memory.net(z)
        return output * memory.net(z)

    expected = compute_gradients(memory, run_network)
    assert_close(compute_gradients(memory, lambda z: CHECKPOINTS[kind](run_network, z)), expected)


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("form", ["wrapper", "function", "in place"])
def test_a_checkpoint_around_compiled_code_replays_its_selection(compiler, form, kind):
    memory = create_memory(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)), "abc")
    net, z, options = memory.net, Z.clone().requires_grad_(), {"backend": "aot_eager", "fullgraph": True}
    with memory.use("a"):
        (expected,) = torch.autograd.grad(net(z).sum(), z)
    if form == "in place":
        net.compile(**options)
    compiled = net if form == "in place" else compiler(net if form == "wrapper" else lambda z: net(z), **options)
    for _ in range(2):  # the second call only checks the guards
        z.grad = None
        with memory.use("a"):
            loss = CHECKPOINTS[kind](compiled, z).sum()
        with memory.use("b"):
            loss.backward()
        assert_close(z.grad, expected)


def test_a_checkpoint_refuses_a_task_that_was_finished_since_its_forward():
    memory = create_memory()
    loss = NON_REENTRANT(memory.net, Z).sum()
    memory.finish()
    with pytest.raises(RuntimeError, match="'b' was finished between"):
        loss.backward()


@pytest.mark.parametrize("create_network", [create_dcgan, create_hooked_network, create_parametrized_network])
def test_threads_in_the_same_layer_each_run_their_own_task(create_network):
    memory = create_memory(create_network, "abc")
    expected, barrier = compute_outputs(memory), threading.Barrier(4, timeout=30)

    def wait_for_all_threads(layer, inputs):
        barrier.wait()

    for layer in memory.net:
        layer.register_forward_pre_hook(wait_for_all_threads)

    def run_task(name):
        if name == "c":  # the default
            return generate_samples(memory.net)
        with memory.use(name):
            return generate_samples(memory.net)

    with ThreadPoolExecutor(4) as pool:
        assert_identical(dict(zip(expected, pool.map(run_task, expected))), expected)


def test_use_outside_a_block_selects_for_all_threads_outside_a_block():
    def select_task():
        memory.use("a")

    memory = create_memory()
    with ThreadPoolExecutor(1) as pool:
        with memory.use(None):
            assert pool.submit(lambda: memory.active).result() == "b"
            pool.submit(select_task).result()
            assert memory.active is None
        assert memory.active == "a"
        memory.use("b")
        assert pool.submit(lambda: memory.active).result() == "b"


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "add_hook",
    [nn.utils.spectral_norm, nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)],
)
def test_a_weight_under_a_hook_is_that_of_the_selected_task(add_hook):
    memory = create_memory(lambda: nn.Sequential(add_hook(nn.Linear(8, 4))), full="0")
    layer = memory.net.eval()[0]
    for name in "a", "b", None:
        with memory.use(name):
            weight = layer.weight
            assert_close(nn.functional.linear(Z, weight, layer.bias), memory.net(Z))
            assert_identical(memory.export(name)[0].weight, weight)


def test_calls_of_one_layer_in_training_mode_do_not_change_a_finished_task():
    memory = create_memory()
    norm, inputs = memory.net[2], torch.randn(6, 12, 2, 2)
    memory.use("a")
    expected = norm.eval()(inputs)
    norm.train()(inputs + 3)
    assert_identical(norm.eval()(inputs), expected)


class HostReadDetector(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
        return operator(*args, **(kwargs or {}))


def test_a_training_step_reads_no_value_on_the_host(monkeypatch):
    memory = create_memory_with_every_task_kind()
    add_trained_task(memory, "labeled", num_classes=3)
    ema, optimizer = EMA(memory.net), torch.optim.SGD(memory.parameters(), 1e-3)
    averages = [EMA(memory.net).average for _ in range(2)]
    rehearsal = Rehearsal(memory, lambda count: memory.net(Z[:count]))
    for name in "tolist", "numpy":
        monkeypatch.setattr(torch.Tensor, name, lambda *arguments: pytest.fail("a tensor was read on the host"))
    with HostReadDetector():
        rehearsal.sample(2)
        for name in "conditional", "labeled":
            with memory.use(name, labels=torch.arange(6) % 3):
                output = memory.net(Z)
        output.sum().backward()
        optimizer.step()
        ema.update()
        with torch.no_grad():
            average_by_copy(averages[0], memory.net)
            average_parameters_and_copy_buffers(averages[1], memory.net)
        for average in averages:
            with GANMemory.of(average).use("labeled", labels=0):
                assert average(Z).shape == output.shape


@pytest.mark.parametrize("create_network", [create_dcgan, StyleNet])
def test_a_conditional_task_compiles_to_one_graph_for_all_labels(create_network, compiler):
    memory = create_conditional_memory(create_network)
    compiled = compiler(memory.net.eval(), backend="aot_eager", fullgraph=True)
    for index, labels in enumerate([torch.arange(6) % 3, torch.zeros(6).long()]):
        with memory.use("b", labels=labels), torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(compiled(Z), memory.net(Z))


def test_a_compiled_network_is_not_recompiled_for_each_new_task(compiler):
    memory = GANMemory(create_dcgan())
    compiled = compiler(memory.net, backend="eager", fullgraph=True)
    for name in "abc":
        memory.add_task(name)
        with torch.compiler.set_stance("default" if name == "a" else "fail_on_recompile"):
            train_network(compiled, 1)
        assert memory.net[2].num_batches_tracked == 1


def test_a_compiled_function_may_select_and_sees_a_copied_source(compiler):
    memory, source = GANMemory(create_dcgan().eval()), create_source(create_dcgan).eval()
    memory.add_task("a", num_classes=3)

    @functools.partial(compiler, backend="eager")
    def generate(z, labels):
        with memory.use("a", labels=labels):
            return memory.net(z)

    generate(Z, torch.arange(6) % 3)
    copy_named_tensors(memory.net, source)
    assert_close(generate(Z, torch.arange(6) % 3), source(Z))
    with pytest.raises(ValueError, match="has classes"):
        memory.net(Z)


def test_the_selection_key_changes_with_the_selection_and_the_tasks():
    memory = create_memory()
    get_key = memory.net._conversion.get_selection_key
    key = get_key()
    for choice, options in ("a", {}), ({"b": 0.5}, {}), ("b", {"off": "bias"}), ("b", {"blocks": {"0": "a"}}):
        with memory.use(choice, **options):
            assert get_key() != key
    assert get_key() == key
    memory.finish()
    assert get_key() != key


@pytest.mark.gpu
@pytest.mark.parametrize("choice", ["dense", "compressed", {"dense": 0.5, "shared": 0.5}])
def test_a_cuda_graph_outlives_its_selection(choice):
    memory, z, graph = create_memory_with_every_task_kind(), Z.cuda(), torch.cuda.CUDAGraph()
    net = memory.net.cuda().eval()
    with torch.no_grad():
        with memory.use(choice):
            expected = net(z)
            with torch.cuda.graph(graph):
                output = net(z)
        memory.add_task("later")
        net(z)
        filler_tensors = [torch.full((size,), 7.0, device="cuda") for size in (16, 64, 256, 1024) for _ in range(100)]
        graph.replay()
    assert_close(output, expected, atol=1e-3, rtol=1e-3)
    assert all(tensor[0] == 7 for tensor in filler_tensors)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_training_step_does_not_synchronize_with_the_gpu():
    memory, z = create_conditional_memory(create_dcgan, "cuda"), Z.cuda()
    all_labels = torch.arange(6, device="cuda") % 3, torch.arange(6) % 3, 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        for labels in all_labels:
            with memory.use("b", labels=labels):
                memory.net(z).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert memory.net[0].bias_task_classes.grad.any(1).all()

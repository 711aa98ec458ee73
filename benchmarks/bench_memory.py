import pytest
import torch

import pyccr
from benchmarks import peers
from benchmarks.bench_modulate import least_bytes, normalized, styles_for
from pyccr.computed_weights import precompute_weights
from pyccr.models import GPGANGenerator


def create_memory(net, task_count=1, include=("linear", "*.conv?")):
    memory = pyccr.GANMemory(net, include)
    for index in range(task_count):
        memory.add_task(f"task {index}")
    return memory


@pytest.mark.parametrize("case", ["GP-GAN, 47M weights"])
def test_network_modulation(compare, device, case):
    net = GPGANGenerator().to(device)
    layers = [layer for name, layer in net.named_modules() if ".conv" in name]
    weights = [layer.weight.detach() for layer in layers]
    grad_outputs = [torch.randn_like(weight) for weight in weights]
    create_memory(net, include="*.conv?")
    trained = [part for layer in layers for part in (layer.weight_task_scale, layer.weight_task_shift)]

    def modulate_with_pyccr():
        with precompute_weights(net):
            torch.autograd.grad([layer.weight for layer in layers], trained, grad_outputs)

    operands = [(normalized(weight), *styles_for(weight)) for weight in weights]
    styles = [style for layer in operands for style in layer[1:]]

    def modulate_all():
        return [peers.best_modulate(*layer) for layer in operands]

    def add_backward(function):
        return lambda: torch.autograd.grad(function(), styles, grad_outputs)

    compare(
        "GANMemory modulation, with backward",
        modulate_with_pyccr,
        {"best eager": add_backward(modulate_all), "compile": add_backward(torch.compile(modulate_all))},
        target=2,
        moved_bytes=sum(map(least_bytes, weights)),
    )


@pytest.mark.parametrize("batch", [4], ids=lambda batch: f"GP-GAN, batch {batch}")
def test_sampling_a_finished_task(compare, device, batch):
    memory = create_memory(GPGANGenerator().to(device).eval())
    memory.finish()
    exported, z = memory.export(memory.active), torch.randn(batch, 256, device=device)
    with torch.no_grad():
        compare(
            "GANMemory sampling",
            lambda: memory.net(z),
            {"plain network": lambda: exported(z)},
            target=0.97,
            samples=batch,
        )


@pytest.mark.parametrize("tasks", [100], ids=lambda tasks: f"narrow GP-GAN at 32 px, {tasks} tasks")
def test_step_after_many_tasks(compare, device, tasks):
    """A small network, so that any cost for each task would show."""
    z = torch.randn(16, 256, device=device)

    def create_step(task_count):
        net = create_memory(GPGANGenerator(size=32, width=16).to(device), task_count).net
        optimizer = torch.optim.AdamW(net.parameters())

        def step():
            optimizer.zero_grad()
            net(z).square().mean().backward()
            optimizer.step()

        return step

    compare(
        "GANMemory training step", create_step(tasks), {"1 task": create_step(1)}, target=1, samples=16, memory=True
    )


@pytest.mark.parametrize("finished_count", [50], ids=lambda count: f"tiny GP-GAN, {count} finished tasks")
def test_host_time_after_many_tasks(compare, device, finished_count):
    """The network is so small that the step is all host time. It includes `use(labels=)` and an EMA."""
    z, labels = torch.randn(2, 8, device=device), torch.tensor([0, 2], device=device)

    def create_step(finished_count):
        memory = create_memory(GPGANGenerator(z_dim=8, size=16, width=1).to(device), finished_count)
        memory.add_task("newest", num_classes=3)
        net = memory.net
        optimizer, ema = torch.optim.SGD(net.parameters(), 1e-6), pyccr.EMA(net)

        def step():
            net.train().requires_grad_(True).zero_grad()
            with memory.use("newest", labels=labels):
                net(z).square().mean().backward()
            optimizer.step()
            ema.update()

        return step

    compare("GANMemory host time", create_step(finished_count), {"1 finished task": create_step(1)}, target=0.97)

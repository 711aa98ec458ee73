import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyccr import GANMemory
from pyccr.models import GPGANDiscriminator, GPGANGenerator
from tests.memory.networks import (
    NETWORK_FACTORIES,
    StyleNet,
    Z,
    assert_identical,
    compute_outputs,
    create_dcgan,
    create_memory,
    create_source,
    generate_samples,
    train_network,
)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("create_network", NETWORK_FACTORIES)
def test_a_task_starts_at_the_source_and_every_style_gets_a_gradient(create_network, normalize, device):
    net = create_source(create_network).to(device).eval()
    expected = net(Z.to(device))
    memory = GANMemory(net, normalize=normalize)
    assert_identical(generate_samples(net), expected)
    memory.add_task("a")
    assert_close(generate_samples(net), expected)
    assert set(memory.parameters()) == set(net.parameters())
    net(Z.to(device)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in memory.parameters())


def test_styles_have_the_shapes_of_the_leading_axes():
    shapes = {name: list(p.shape) for name, p in create_memory(names="a").net.named_parameters() if "scale" in name}
    assert list(shapes.values()) == [[48], [12, 16], [16, 8], [3]]
    assert create_memory(StyleNet, "a").net.conv.weight_task_shift.shape == (5, 4)


def test_the_network_keeps_its_class_and_signature():
    net = create_memory(StyleNet).net
    assert isinstance(net, StyleNet) and type(net.mapping).__name__ == "Linear"
    assert list(inspect.signature(net.forward).parameters) == ["z"]


def test_layers_are_chosen_by_name_and_printed():
    net = GPGANDiscriminator(size=16, width=2)
    memory = GANMemory(net, ["blocks", "from_image"], ["*.shortcut", "blocks.0"], full="head", normalize=False)
    memory.add_task("birds")
    layers = {name.rpartition(".")[0] for name, _ in net.named_parameters()}
    assert layers == {"from_image", "head", *(f"blocks.{block}.conv{conv}" for block in (1, 2) for conv in (1, 2))}
    assert net.head.weight is net.head.weight_task_full
    lines = {" ".join(line.split()) for line in str(memory).splitlines()}
    assert {
        "blocks.1.conv1 (Conv2d) AdaFM",
        "head (Linear) trained in full",
        "blocks.0.conv1 (Conv2d) excluded",
    } < lines
    assert f"'birds': {sum(p.numel() for p in net.parameters()):,} parameters" in str(memory)
    assert "(BatchNorm2d)  its weight holds no filters" in str(create_memory())


def test_a_single_parameter_is_listed_as_skipped_or_trained_in_full(tmp_path):
    def create_network():
        net = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 4))
        for layer in net:
            layer.noise_strength = nn.Parameter(torch.zeros(()))
        return net

    memory = create_memory(create_network, full=["0.noise_strength", "1.bias"])
    lines = [" ".join(line.split()) for line in str(memory).splitlines()]
    assert "0.noise_strength (Parameter) trained in full" in lines
    assert any(line.startswith("1.noise_strength (Parameter) it is not the layer's weight") for line in lines)
    assert {"0.noise_strength_task_full", "1.bias_task_full", "1.weight_task_scale"} < {*memory.net.state_dict()}
    memory.save(tmp_path / "tasks")
    loaded = GANMemory.load(create_source(create_network), tmp_path / "tasks")
    assert_identical(compute_outputs(loaded), compute_outputs(memory))


def test_gpgan_has_the_published_size():
    with torch.device("meta"):
        net = GPGANGenerator()
    assert sum(p.numel() for p in net.parameters()) == 52_161_732
    assert sum(p.numel() for p in net.parameters() if p.shape[2:] == (3, 3)) == 47_222_784
    images = GPGANGenerator(z_dim=8, size=16, width=2)(Z)
    assert images.shape == (6, 3, 16, 16) and GPGANDiscriminator(size=16, width=2)(images).shape == (6,)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"include": "conv*"}, ValueError, "'conv\\*' matches none"),
        ({"include": ["0", "nope"]}, ValueError, "'nope' matches none"),
        ({"full": "head"}, ValueError, "full: 'head'"),
        ({"include": "2"}, ValueError, "no layer .* holds no filters"),
        ({"exclude": "*"}, ValueError, "no layer"),
        ({"include": [0]}, TypeError, "layer names"),
        ({"normalize": "no"}, ValueError, "normalize"),
    ],
)
def test_a_refused_conversion_changes_nothing(settings, error, message):
    net = create_dcgan()
    parameters = list(net.parameters())
    with pytest.raises(error, match=message):
        GANMemory(net, **settings)
    assert type(net) is nn.Sequential and set(net.parameters()) == set(parameters)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: GANMemory(m.net), ValueError, "already modulated"),
        (lambda m: GANMemory.of(create_dcgan()), ValueError, "holds 0"),
        (lambda m: m.add_task("a"), ValueError, "already a task 'a'"),
        (lambda m: m.add_task(3), TypeError, "string"),
        (lambda m: m.add_task("c", num_classes=0), ValueError, "num_classes"),
        (lambda m: m.add_task("c", num_classes=2, class_layer="2"), ValueError, "class_layer"),
        (lambda m: m.use("c"), ValueError, r"no task 'c'; the tasks are \['a', 'b'\]"),
        (lambda m: m.use({"a": float("nan")}), ValueError, "share of 'a'"),
        (lambda m: m.use("a", blocks={"x": "b"}), ValueError, "'x' matches none"),
        (lambda m: m.use("a", off="gain"), ValueError, "off must be one of"),
        (lambda m: m.use("a", labels=1), ValueError, "no task in use has classes"),
        (lambda m: m.compress(1.5), ValueError, "energy"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, message):
    memory = create_memory()
    before = compute_outputs(memory)
    with pytest.raises(error, match=message):
        call(memory)
    assert memory.active == "b" and list(memory.parameters())
    assert_identical(compute_outputs(memory), before)


@pytest.mark.parametrize("create_network", NETWORK_FACTORIES)
def test_the_source_checkpoint_loads_and_is_saved_under_its_own_keys(create_network):
    source = create_source(create_network)
    memory = create_memory(create_network)
    before, saved = compute_outputs(memory), memory.net.state_dict()
    assert_identical({key: saved[key] for key in source.state_dict()}, dict(source.state_dict()))
    memory.net.load_state_dict(source.state_dict())
    assert_identical(compute_outputs(memory), before)
    with pytest.raises(ValueError, match="changes the source"):
        memory.net.load_state_dict(
            create_network().state_dict() | {key: value + 1 for key, value in source.state_dict().items()}
        )
    assert_identical(compute_outputs(memory), before)


def test_a_source_loaded_after_add_task_restarts_the_task():
    source, net = create_source(create_dcgan), create_dcgan()
    memory = GANMemory(net)
    memory.add_task("a")
    net.load_state_dict(source.state_dict())
    assert_close(generate_samples(net), generate_samples(source))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("create_network", NETWORK_FACTORIES)
def test_a_state_dict_restores_all_tasks_inside_a_parent(create_network, assign):
    memory = create_memory(create_network, "a", shared=True)
    memory.compress(0.3)
    memory.add_task("b", shared=True)
    train_network(memory.net)
    restored = GANMemory(create_network())
    nn.ModuleDict({"G": restored.net}).load_state_dict(nn.ModuleDict({"G": memory.net}).state_dict(), assign=assign)
    assert restored.active == "b"
    assert_identical(compute_outputs(restored), compute_outputs(memory))


def test_resuming_keeps_the_optimizer_attached_and_drops_no_task():
    saved, memory = create_memory().net.state_dict(), create_memory()
    parameters = list(memory.net.parameters())
    memory.net.load_state_dict(saved)
    assert all(a is b for a, b in zip(parameters, memory.net.parameters(), strict=True))
    assert_identical(dict(memory.net.state_dict()), dict(saved))
    memory.add_task("c")
    with pytest.raises(ValueError, match=r"lacks the tasks \['c'\]"):
        memory.net.load_state_dict(saved)


def test_resuming_by_name_finds_the_source():
    source, net = create_source(create_dcgan), create_dcgan()
    GANMemory(net)
    found = dict([*source.named_parameters(), *source.named_buffers()])
    for name, tensor in [*net.named_parameters(), *net.named_buffers()]:
        tensor.copy_(found[name].detach()).requires_grad_(tensor.requires_grad)
    assert_identical(generate_samples(net), generate_samples(source))

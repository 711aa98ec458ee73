import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyccr import ZCR, GANMemory, Rehearsal
from tests.memory.networks import (
    NETWORK_FACTORIES,
    StyleNet,
    Z,
    assert_identical,
    compute_outputs,
    create_dcgan,
    create_hooked_network,
    create_memory,
    create_parametrized_network,
    create_source,
    generate_samples,
    train_network,
)


def get_weight(memory, choice, layer=3, **options):
    with memory.use(choice, **options):
        return memory.net[layer].weight.detach()


def test_blends_are_linear_and_the_remainder_goes_to_the_source():
    memory = create_memory()
    a, b, source = (get_weight(memory, name) for name in ("a", "b", None))
    assert_close(get_weight(memory, {"a": 0.25, "b": 0.75}), 0.25 * a + 0.75 * b)
    assert_close(get_weight(memory, {"a": 1.5}), 1.5 * a - 0.5 * source)
    with memory.use({"a": 1, "b": 0}):
        assert_identical(generate_samples(memory.net), compute_outputs(memory)["a"])
    means = []
    for choice in "a", "b", {"a": 0.25, "b": 0.75}:
        memory.use(choice)
        means.append(memory.net[2].running_mean)
    assert_close(means[2], 0.25 * means[0] + 0.75 * means[1])


def test_blocks_select_separate_tasks():
    memory = create_memory()
    blocks = {"3": {"a": 0.5, "b": 0.5}, "7": None}
    for layer, choice in (0, "a"), (3, blocks["3"]), (7, None):
        assert_identical(get_weight(memory, "a", layer, blocks=blocks), get_weight(memory, choice, layer))


@pytest.mark.parametrize("create_network", [create_hooked_network, create_parametrized_network])
def test_a_blend_keeps_unit_spectral_norm(create_network):
    memory = create_memory(create_network, "a")
    memory.net.get_parameter(next(name for name, _ in memory.net.named_parameters() if "shift" in name)).data.normal_()
    train_network(memory.net, 10)
    memory.use({"a": 0.5})
    generate_samples(memory.net)
    assert torch.linalg.matrix_norm(memory.net[0].weight, 2).item() == pytest.approx(1, abs=1e-3)


def test_a_disabled_part_has_its_initial_value():
    memory, source = create_memory(names="a"), create_source(create_dcgan)[6]
    layer, mean = memory.net[6], source.weight.mean((2, 3), keepdim=True)
    assert_close(
        get_weight(memory, "a", 6, off="scale"), source.weight - mean + layer.weight_task_shift[..., None, None]
    )
    assert_close(get_weight(memory, "a", 6, off="shift").mean((2, 3), keepdim=True), mean)
    assert_identical(get_weight(memory, "a", 6, off=["scale", "shift"]), source.weight)
    with memory.use("a", off="bias"):
        assert_identical(layer.bias, source.bias)
    assert not torch.equal(layer.bias, source.bias)


@pytest.mark.parametrize("choice", ["b", {"a": 0.5, "b": 0.5}])
def test_no_weight_is_stale(choice):
    memory = create_memory()
    memory.use(choice)
    before = generate_samples(memory.net)
    memory.net[6].weight_task_scale.data.mul_(2)
    assert not torch.equal(generate_samples(memory.net), before)
    assert_identical(generate_samples(memory.net), generate_samples(memory.export(choice)))


def test_a_with_block_is_undone_after_an_error():
    memory = create_memory()
    with pytest.raises(RuntimeError), memory.use("a"):
        memory.net(torch.ones(2, 3))
    assert memory.active == "b"


@pytest.mark.parametrize("layer", [0, 3])
def test_each_class_has_its_own_bias(layer):
    memory, labels = GANMemory(create_source(create_dcgan)), torch.tensor([0, 2, 2, 0, 2, 0])
    memory.add_task("a", num_classes=3, class_layer="3" if layer else None)
    with memory.use("a", labels=labels):
        assert_close(generate_samples(memory.net), generate_samples(create_source(create_dcgan)))
        train_network(memory.net)
        mixed = generate_samples(memory.net)
    assert memory.net[layer].bias_task_classes.any(1).tolist() == [True, False, True]
    memory.add_task("b")
    for label in 0, 2:
        assert_close(generate_samples(memory.export("a", labels=label))[labels == label], mixed[labels == label])


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "has classes"), (3, "between 0 and 2, got 3"), (torch.zeros(4).long(), "4 labels for a batch of 6")],
)
def test_invalid_labels_are_refused(labels, message):
    memory = GANMemory(create_dcgan())
    memory.add_task("a", num_classes=3)
    with pytest.raises(ValueError, match=message), memory.use("a", labels=labels):
        memory.net(Z)


def test_a_class_layer_that_is_never_called_raises():
    memory = GANMemory(StyleNet())
    memory.add_task("a", num_classes=2, class_layer="conv")
    with pytest.raises(ValueError, match="never calls 'conv'"), memory.use("a", labels=0):
        memory.net(Z)


def create_conv_memory():
    memory = GANMemory(nn.Conv2d(20, 30, 3, bias=False).double())
    return memory, memory.net


def create_matrix(*values):
    left, right = (torch.linalg.qr(torch.randn(side, len(values)).double())[0] for side in (30, 20))
    return left * torch.tensor(values).double() @ right.T


def compute_statistics(net):
    return net.weight.std((2, 3)).detach(), net.weight.mean((2, 3)).detach()


def test_compression_keeps_the_fewest_values_that_reach_the_energy():
    memory, net = create_conv_memory()
    memory.add_task("a")
    start, change = compute_statistics(net)[1], create_matrix(5, 3, 1.5, 0.5)
    net.weight_task_shift.data += change
    assert memory.penalty().item() == pytest.approx(10)
    memory.compress({31: 0.1, 30: 0.79, 8: 0.99})
    assert memory.size("a") == 2 * (30 + 20 + 1)
    assert_close(torch.linalg.svdvals(compute_statistics(net)[1] - start)[:3], torch.tensor([5.0, 3, 0]).double())


def test_a_matrix_stays_dense_and_exact_where_factors_save_nothing():
    memory = create_memory()
    before, size = compute_outputs(memory), memory.size("a")
    memory.compress(0.999, "a")
    assert memory.size("a") == size and list(memory.parameters())
    assert_identical(compute_outputs(memory), before)


def test_shared_tasks_build_on_the_knowledge_base():
    memory, net = create_conv_memory()
    memory.add_task("a", shared=True)
    net.weight_task_scale.data, net.weight_task_shift.data = (
        torch.ones(30, 20).double(),
        create_matrix(4, 2, 0.1),
    )
    memory.compress(0.9)
    first = net.weight
    assert memory.size("a") == (1 + 2) * 51

    memory.add_task("b", shared=True)
    assert_identical(net.weight, first)
    assert_close(net.weight_task_shift_coefficients.data, torch.tensor([4.0, 2]).double())
    memory.penalty().backward()
    assert memory.penalty() == 0 and not net.weight_task_shift.grad.any()
    net.weight_task_shift.data = create_matrix(3, 0.75, 0.25)
    assert memory.penalty().item() == pytest.approx(4)
    weights = 0.01 * (0.1 + torch.sigmoid(10 * torch.arange(3) / 20))
    assert memory.penalty(weighted=True).item() == pytest.approx(float(weights @ torch.tensor([3, 0.75, 0.25])))
    assert torch.linalg.matrix_rank(torch.autograd.grad(memory.penalty(), net.weight_task_shift)[0]) == 3
    memory.compress(0.85)  # (6 + 3) / (6 + 4) reaches it, which 3 / 4 would not
    assert memory.size("b") == 1 + (2 + 51)
    memory.use("a")
    assert_identical(net.weight, first)


def test_a_diverged_task_is_not_compressed():
    memory = create_memory()
    memory.net[3].weight_task_scale.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="weight_task_scale is not finite"):
        memory.compress(0.5)
    assert list(memory.parameters())


@pytest.mark.parametrize("create_network", NETWORK_FACTORIES)
def test_an_export_is_the_plain_network(create_network):
    memory, source = create_memory(create_network), create_source(create_network)
    expected = compute_outputs(memory)
    for name, output in expected.items():
        exported = memory.export(name)
        assert_identical(generate_samples(exported), output)
        assert [type(m).__module__ for m in exported.modules()] == [type(m).__module__ for m in source.modules()]
        assert [key for key, _ in exported.named_parameters()] == [key for key, _ in source.named_parameters()]
        source.load_state_dict(exported.state_dict())
        for tensor in exported.state_dict().values():
            tensor.zero_()
    assert_identical(compute_outputs(memory), expected)


def test_an_export_runs_without_pyccr(tmp_path):
    memory = create_memory()
    memory.add_task("c", num_classes=2)
    torch.save((memory.export("a").eval(), Z, compute_outputs(memory)["a"]), tmp_path / "plain.pt")
    script = (
        "import sys, torch; sys.modules['pyccr'] = None\n"
        "net, z, expected = torch.load(sys.argv[1], weights_only=False)\n"
        "torch.testing.assert_close(net(z), expected)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "plain.pt"], check=True)


def test_rehearsal_labels_samples_of_earlier_tasks_without_side_effects():
    memory = create_memory(names="a")
    memory.add_task("b", num_classes=3)
    memory.net[0].bias_task_classes.data.normal_()
    memory.add_task("c")
    before, net = compute_outputs(memory), memory.net.train()
    rehearsal = Rehearsal(memory, lambda count: net(Z[:count]))
    assert (rehearsal.offsets, rehearsal.num_classes) == ({"a": 0, "b": 1}, 4)
    real = torch.randn(6, 3, 4, 4)
    images, labels = rehearsal.join(real, torch.arange(6) % 2)
    assert net.training and memory.active == "c" and not images.requires_grad
    assert labels[:12].tolist() == [4, 5] * 3 + [0] * 6 and len(set(labels[12:].tolist())) > 1
    with memory.use("b", labels=labels[12:] - 1):
        assert_identical(images, torch.cat([real, before["a"], generate_samples(net)]))
    assert_identical(compute_outputs(memory), before)


def test_an_export_has_no_weight_of_the_previous_selection():
    exported = create_memory(create_hooked_network).export("a")
    before = exported[0].weight
    generate_samples(exported)
    assert_identical(exported[0].weight, before)


def test_a_class_is_exported_only_where_its_bias_can_be_folded():
    class Equalized(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight, 0.01 * self.bias)

    memory = GANMemory(Equalized(8, 4))
    memory.add_task("a", num_classes=2)
    memory.net.bias_task_classes.data.fill_(1)
    with pytest.raises(ValueError, match="pass labels"):
        memory.export("a")
    with pytest.raises(ValueError, match="cannot be folded"):
        memory.export("a", labels=0)


def test_views_are_not_joined_once_each_sample_has_a_label():
    memory, zcr = GANMemory(create_source(create_dcgan).eval()), ZCR()
    memory.add_task("a", num_classes=3)
    memory.net[0].bias_task_classes.data.normal_()
    for labels in 1, 1, torch.arange(6) % 3:
        with memory.use("a", labels=labels):
            assert_close(zcr.generate(memory.net, Z).fake, memory.net(Z))

"""Resumes, averages, edits and casts of the source and the finished tasks."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from safetensors.torch import load_file, save_file
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from pyccr import EMA, GANMemory, MeanTeacher
from tests.memory.networks import (
    AttributeStatistics,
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
    get_frozen_tensors,
    get_named_tensors,
    train_network,
)
from tests.memory.tensor_transfers import (
    AVERAGES,
    IN_PLACE_COPIES,
    LOADS,
    average_clones_by_loading,
    copy_cloned_tensors,
    copy_named_tensors,
    load_saved_state_dict,
)

STATEFUL_NETWORKS = [create_dcgan, StyleNet, create_parametrized_network, AttributeStatistics]


def create_untrained_memory(create_network=create_dcgan, names="ab"):
    """Its source has other random weights than that of `create_memory`."""
    memory = GANMemory(create_network())
    for name in names:
        memory.add_task(name)
    return memory


@pytest.mark.parametrize("create_network", STATEFUL_NETWORKS)
def test_every_traversal_has_the_same_tensors_under_any_selection(create_network):
    memory = create_memory_with_every_task_kind(create_network)
    expected = {name: tensor.clone() for name, tensor in get_named_tensors(memory.net).items()}
    for choice in "dense", None, {"compressed": 0.5, "newest": 0.5}:
        memory.use(choice)
        assert_identical(get_named_tensors(memory.net), expected)
        state_dict = memory.net.state_dict()
        assert_identical(dict(state_dict), expected)


@pytest.mark.parametrize("transfer", IN_PLACE_COPIES + LOADS)
@pytest.mark.parametrize(
    ("create_network", "is_trained"), [*zip(STATEFUL_NETWORKS, [False, True, False, True]), (create_dcgan, True)]
)
def test_a_copy_by_name_restores_every_task(create_network, transfer, is_trained):
    memory = create_memory(create_network, "abc")
    memory.compress(0.3, "a")
    restored = create_untrained_memory(create_network, "" if is_trained else "abc")
    for name in "abc" if is_trained else "":
        add_trained_task(restored, name)
    memory.use("a")
    transfer(restored.net, memory.net)
    assert_identical(generate_samples(restored.net), compute_outputs(memory)["c"])
    assert_identical(compute_outputs(restored), compute_outputs(memory))
    assert restored.size("a") == memory.size("a")


@pytest.mark.parametrize("transfer", [copy_named_tensors, *LOADS])
def test_a_copy_by_name_brings_the_tasks_that_the_target_lacks(transfer):
    memory, restored = create_memory_with_every_task_kind(), create_untrained_memory(names=["dense"])
    transfer(restored.net, memory.net)
    assert str(restored) == str(memory)
    assert_identical(compute_outputs(restored), compute_outputs(memory))


def test_a_copy_that_omits_a_tensor_of_a_new_task_raises():
    memory, restored = create_memory(names="abc"), create_untrained_memory()
    before = compute_outputs(restored, [None, "a"])
    with pytest.raises(ValueError, match=r"0\.weight_task_scale_1, which is missing"):
        copy_cloned_tensors(restored.net, memory.net)
        restored.use("a")
    assert_identical(compute_outputs(restored, before), before)


def test_a_copy_by_name_before_the_first_task_brings_an_edited_source():
    net = GANMemory(create_dcgan()).net
    target = copy.deepcopy(net)
    nn.init.normal_(net[0].weight)
    copy_named_tensors(target, net)
    assert_identical(generate_samples(target), generate_samples(net))


def test_a_copy_of_one_finished_task_over_another_is_refused():
    memory = create_memory(names="abc")
    tensors = get_named_tensors(memory.net)
    tensors["0.bias_task_bias_0"].copy_(tensors["0.bias_task_bias_1"])
    with pytest.raises(ValueError, match=r"finished task 'a' in 0\.bias_task_bias_0"):
        memory.use("a")


def test_a_source_that_is_copied_by_name_restarts_a_new_task():
    source, memory = create_source(create_dcgan), create_untrained_memory(names="a")
    parameters = list(memory.parameters())
    copy_named_tensors(memory.net, source)
    assert_identical(memory.net.state_dict()["3.weight"], source[3].weight.detach())
    assert_close(generate_samples(memory.net), generate_samples(source))
    assert all(old is new for old, new in zip(parameters, memory.parameters(), strict=True))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("create_network", [create_dcgan, AttributeStatistics])
def test_distributed_checkpoints_and_safetensors_restore_every_task(create_network, tmp_path):
    memory = create_memory(create_network, "abc")
    distributed_checkpoint.save(memory.net.state_dict(), checkpoint_id=tmp_path / "checkpoint")
    save_file(memory.net.state_dict(), tmp_path / "state.safetensors")
    restored = [create_untrained_memory(create_network, "abc") for _ in range(2)]
    distributed_checkpoint.load(restored[0].net.state_dict(), checkpoint_id=tmp_path / "checkpoint")
    restored[1].net.load_state_dict(load_file(tmp_path / "state.safetensors"))
    for instance in restored:
        assert_identical(compute_outputs(instance), compute_outputs(memory))


@pytest.mark.parametrize("names", [[], ["dense"], ["dense", "compressed"]])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("create_network", [create_dcgan, create_hooked_network])
def test_a_network_on_the_meta_device_loads_every_task(create_network, assign, names, tmp_path):
    memory = create_memory_with_every_task_kind(create_network)
    with torch.device("meta"):
        restored = create_untrained_memory(create_network, names)
    load_saved_state_dict(restored.net if assign else restored.net.to_empty(device="cpu"), memory.net, assign)
    assert_identical(compute_outputs(restored), compute_outputs(memory))
    restored.save(tmp_path / "tasks")
    train_network(restored.net)


@pytest.mark.parametrize(
    ("options", "message"), [({"normalize": False}, "normalize=False"), ({"exclude": "3"}, "another conversion")]
)
def test_a_state_dict_of_another_conversion_is_refused(options, message):
    memory = GANMemory(create_source(create_dcgan))
    with pytest.raises(ValueError, match=message):
        memory.net.load_state_dict(create_memory(**options).net.state_dict())
    assert memory.tasks == []


def test_functional_call_substitutes_every_task():
    memory, other = create_memory(), create_memory()
    for name, expected in compute_outputs(other).items():
        with memory.use(name):
            assert_identical(functional_call(memory.net.eval(), get_named_tensors(other.net), Z), expected)


@pytest.mark.parametrize("update", AVERAGES)
@pytest.mark.parametrize("create_network", [create_dcgan, pytest.param(AttributeStatistics, marks=pytest.mark.slow)])
def test_an_average_moves_only_the_newest_task(create_network, update, tmp_path):
    memory = create_memory(create_network, "a")
    average = GANMemory.of(copy.deepcopy(memory.net))
    train_network(memory.net)
    if update is not average_clones_by_loading:  # for which plain tensors of different shapes cannot be added
        memory.compress(0.3)
    before = compute_outputs(average)
    for instance in memory, average:
        instance.add_task("b")
    frozen_tensors = get_frozen_tensors(average.net)
    for is_trained in False, True:
        if is_trained:
            train_network(memory.net)
        with torch.no_grad():
            for _ in range(30 if is_trained else 1):
                update(average.net, memory.net)
        assert_identical(get_frozen_tensors(average.net), frozen_tensors)
    assert_identical(compute_outputs(average, before), before)
    assert_close(generate_samples(average.net), generate_samples(memory.net), atol=2e-3, rtol=0)
    average.save(tmp_path / "tasks")
    GANMemory.load(create_source(create_network), tmp_path / "tasks")


def test_a_tensor_attribute_that_is_an_output_stays_readable():
    class Network(nn.Linear):
        def forward(self, z):
            self.features = super().forward(z).detach()
            return super().forward(z).tanh()

    memory = create_memory(lambda: Network(8, 3))
    for name in "a", "b", None:
        with memory.use(name):
            output = memory.net(-Z)
            assert_identical(memory.net.features.tanh(), output)


def test_a_long_average_in_a_dict_loads_without_moving_frozen_tensors():
    memory = create_memory()
    frozen_tensors = get_frozen_tensors(memory.net)
    current = {key: value.clone() for key, value in memory.net.state_dict().items()}
    shadow = copy.deepcopy(current)
    for key in [key for key, value in shadow.items() if value.is_floating_point()]:
        for _ in range(300):
            shadow[key].mul_(0.999).add_(current[key], alpha=0.001)
    memory.net.load_state_dict(shadow)
    assert_identical(get_frozen_tensors(memory.net), frozen_tensors)


def load_edited_state_dict(net, name):
    state_dict = copy.deepcopy(net.state_dict())
    state_dict[name] += 0.01
    net.load_state_dict(state_dict)


def get_buffer(net, name):
    return dict(net.named_buffers())[name]


def assign_attribute(net, name):
    path, _, attribute = name.rpartition(".")
    setattr(net.get_submodule(path), attribute, get_buffer(net, name).clone() + 1)


@pytest.mark.parametrize("name", ["3.weight", "0.weight_task_shift_0", "2.running_mean_task_state_0"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda net, name: get_buffer(net, name).add_(1),
        lambda net, name: get_buffer(net, name).data.mul_(0.5),
        lambda net, name: get_buffer(net, name).copy_(get_buffer(net, name) * 2 + 1),
        lambda net, name: get_buffer(net, name).view(-1)[:1].zero_(),
        lambda net, name: get_buffer(net, name).__setitem__(0, 7),
        lambda net, name: nn.init.normal_(get_buffer(net, name)),
        lambda net, name: torch._foreach_clamp_min_([get_buffer(net, name)], 5),
        lambda net, name: torch.add(get_buffer(net, name), 1, out=get_buffer(net, name)),
        lambda net, name: net.state_dict()[name].add_(torch.rand_like(get_buffer(net, name))),
        load_edited_state_dict,
        assign_attribute,
    ],
)
def test_an_edit_is_refused_by_name_and_changes_nothing(edit, name):
    memory = create_memory()
    before = compute_outputs(memory)
    with pytest.raises(ValueError, match=name):
        edit(memory.net, name)
        memory.use("a")
    assert_identical(compute_outputs(memory), before)


@pytest.mark.parametrize("name", ["2.weight", "0.weight_task_shift_0"])
@pytest.mark.parametrize("action", ["save", "use", "add_task", "export"])
def test_an_edit_through_an_attribute_is_detected_and_can_be_undone(action, name, tmp_path):
    memory, path = create_memory(), tmp_path / "tasks"
    memory.save(path)
    before, contents, state_dict = compute_outputs(memory), path.read_bytes(), copy.deepcopy(memory.net.state_dict())
    memory.net.get_buffer(name).data.neg_()
    with pytest.raises(ValueError, match=f"{name} is frozen but was modified"):
        getattr(memory, action)({"save": path, "add_task": "c"}.get(action, "a"))
    assert path.read_bytes() == contents
    memory.net.load_state_dict(create_source(create_dcgan).state_dict() if name == "2.weight" else state_dict)
    assert_identical(compute_outputs(memory), before)


@pytest.mark.parametrize("edit", [torch.Tensor.neg_, lambda w: w.copy_(w.flip(0)), lambda w: w[-1, -1:].add_(1e-6)])
def test_an_edit_of_a_large_tensor_is_detected(edit):
    memory = GANMemory(nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256)), exclude="1")
    memory.add_task("a")
    edit(memory.net[1].weight.data)
    with pytest.raises(ValueError, match=r"1\.weight is frozen but was modified"):
        memory.finish()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("create_network", [create_dcgan, AttributeStatistics])
def test_a_cast_and_back_keeps_frozen_tensors_and_files_exact(create_network, dtype, tmp_path):
    memory, path = create_memory_with_every_task_kind(create_network), tmp_path / "tasks"
    memory.finish()
    before, frozen_tensors = compute_outputs(memory), get_frozen_tensors(memory.net)
    memory.net.to(dtype)
    cast_outputs = compute_outputs(memory)
    memory.save(path)
    if dtype != torch.float64:
        assert_identical(compute_outputs(GANMemory.load(create_source(create_network), path)), before)
        loaded = GANMemory.load(create_source(create_network).to(dtype), path)
        assert_close(compute_outputs(loaded), cast_outputs, atol=0 if create_network is create_dcgan else 0.05, rtol=0)
    memory.net.float()
    assert_identical(get_frozen_tensors(memory.net), frozen_tensors)
    memory.save(path)
    assert_identical(compute_outputs(GANMemory.load(create_source(create_network), path)), before)


def test_a_cast_of_one_layer_is_no_edit_and_a_cast_hides_none():
    memory = create_memory()
    before = compute_outputs(memory, [None, "a"])
    memory.net[3].half().float()
    assert_identical(compute_outputs(memory, before), before)
    memory.net[2].weight.add_(1)
    with pytest.raises(ValueError, match=r"2\.weight is frozen but was modified"):
        GANMemory.of(memory.net.half()).finish()


@pytest.mark.parametrize("buffers", ["copy", "average", "own"])
@pytest.mark.parametrize("create_network", [create_dcgan, create_hooked_network])
def test_ema_follows_new_tasks_and_keeps_its_finished_ones(create_network, buffers):
    memory = GANMemory(create_source(create_network))
    ema, expected = EMA(memory.net, 0.5, buffers=buffers), {}
    average = GANMemory.of(ema.average)
    for name in "abc":
        memory.add_task(name, shared=True)
        for _ in range(2):
            ema.update()
            train_network(memory.net, 1)
        ema.update()
        assert average.tasks == memory.tasks and not any(p.requires_grad for p in ema.parameters())
        expected |= compute_outputs(average, [name])
        assert not torch.equal(expected[name], generate_samples(memory.net))
        if name != "c":
            memory.compress(0.4)
    assert_identical(compute_outputs(average, expected), expected)
    ema.decay = 0
    ema.update()
    assert_close(list(average.parameters()), list(memory.parameters()))
    if buffers != "own":
        assert_close(generate_samples(average.net), generate_samples(memory.net))


def test_a_teacher_runs_the_task_and_labels_of_its_student():
    memory = GANMemory(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)))
    teacher = MeanTeacher(memory.net, decay=0.0)
    add_trained_task(memory, "a")
    teacher.update()
    add_trained_task(memory, "b", num_classes=3)
    teacher.update()
    for name, labels in ("a", None), ("b", torch.arange(6) % 3):
        with memory.use(name, labels=labels):
            assert teacher(Z).penalty.abs() < 1e-10

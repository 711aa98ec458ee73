"""Converted networks inside optimizers, DDP, FSDP2 and other wrappers, and in ONNX."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from pyccr import GANMemory, fuse_spectral_norm
from tests.distributed import run_on_two_ranks
from tests.memory.networks import (
    StyleNet,
    Z,
    assert_identical,
    compute_outputs,
    create_dcgan,
    create_hooked_network,
    create_memory,
    create_memory_with_every_task_kind,
    create_source,
    generate_samples,
    train_network,
)


@pytest.mark.parametrize("is_from_source", [False, True])
def test_an_optimizer_from_before_add_task_raises(is_from_source):
    net, other_net = create_source(create_dcgan), nn.Linear(8, 1)
    optimizer = train_network(net)
    memory = GANMemory(net)
    memory.add_task("a")
    if not is_from_source:
        optimizer = train_network(net)
        memory.add_task("b")
    with pytest.raises(RuntimeError, match=f"AdamW was created before the parameters of task '{memory.active}'"):
        train_network(net, optimizer=optimizer)
    torch.optim.SGD(other_net.parameters(), 0.1).step()
    train_network(net)


def test_replacing_a_layer_raises_and_the_tasks_can_still_be_saved(tmp_path):
    def create_network():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, affine=False))

    memory = create_memory(create_network)
    before = compute_outputs(memory)
    net = nn.SyncBatchNorm.convert_sync_batchnorm(memory.net)
    for call in lambda: net(Z), lambda: memory.use("a"), lambda: memory.add_task("c"):
        with pytest.raises(ValueError, match="the layer '1' was replaced"):
            call()
    memory.save(tmp_path / "tasks")
    source = nn.SyncBatchNorm.convert_sync_batchnorm(create_source(create_network))
    assert_identical(compute_outputs(GANMemory.load(source, tmp_path / "tasks")), before)


def test_a_layer_may_be_wrapped_after_the_conversion():
    memory, other = create_memory(), create_memory()
    memory.net[3] = checkpoint_wrapper(memory.net[3])
    memory.net.load_state_dict(other.net.state_dict())
    assert_identical(compute_outputs(memory), compute_outputs(other))


def create_network_without_statistics():
    return nn.Sequential(*(layer for layer in create_dcgan() if not isinstance(layer, nn.BatchNorm2d)))


def compute_loss(net, z):
    return net(z).square().mean() + net(-z).mean()


def check_ddp(rank):
    memories = []
    for seed in rank, 0:  # so that DDP must broadcast the source and the finished task
        torch.manual_seed(seed)
        memories.append(GANMemory(create_network_without_statistics(), exclude="5"))
        memories[-1].add_task("first")
        train_network(memories[-1].net)
        memories[-1].add_task("a")
    memory, single_process = memories
    wrapper = DistributedDataParallel(memory.net)
    compute_loss(wrapper, Z.chunk(2)[rank]).backward()
    compute_loss(single_process.net, Z).backward()
    assert_close([p.grad for p in memory.parameters()], [p.grad for p in single_process.parameters()])
    assert_identical(compute_outputs(memory), compute_outputs(single_process))
    train_network(wrapper)
    before = compute_outputs(memory)
    memory.add_task("b")
    with pytest.raises(RuntimeError, match="DistributedDataParallel was created before the parameters of task 'b'"):
        wrapper(Z)
    train_network(DistributedDataParallel(memory.net))
    assert_identical(compute_outputs(memory, before), before)


def check_ddp_statistics(rank):
    memory = GANMemory(create_source(create_dcgan))
    torch.manual_seed(rank)
    before = {}
    for name in "abc":
        memory.add_task(name)
        wrapper = DistributedDataParallel(memory.net)
        train_network(wrapper)
        before |= compute_outputs(memory, [name])
    assert_identical(compute_outputs(memory, before), before)
    assert len(wrapper.modules_buffers) == len(list(create_dcgan().buffers()))


def check_broadcast_checkpoint(rank):
    torch.manual_seed(0)
    memory, restored = create_memory(), GANMemory(create_dcgan())
    for name in memory.tasks:
        restored.add_task(name)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(restored.net, {} if rank else get_model_state_dict(memory.net), options=options)
    assert_identical(compute_outputs(restored), compute_outputs(memory))


def check_fsdp(rank):
    torch.manual_seed(0)
    memory = create_memory(create_network_without_statistics)
    unsharded = GANMemory.of(copy.deepcopy(memory.net))
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(memory.net[2], mesh=mesh)
    fully_shard(memory.net, mesh=mesh)
    for instance, z in (memory, Z.chunk(2)[rank]), (unsharded, Z):
        instance.net.zero_grad()
        instance.net(z).square().mean().backward()
    assert_close([p.grad.full_tensor() for p in memory.net.parameters()], [p.grad for p in unsharded.parameters()])
    assert_identical(compute_outputs(memory, "a"), compute_outputs(unsharded, "a"))
    with pytest.raises(ValueError, match="FSDP"):
        memory.add_task("c")


def run_distributed_checks(rank):
    check_ddp(rank)
    check_ddp_statistics(rank)
    check_broadcast_checkpoint(rank)
    check_fsdp(rank)


def test_two_processes_give_the_results_of_one(tmp_path):
    run_on_two_ranks(run_distributed_checks, tmp_path)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("create_network", "choice", "labels"),
    [
        (create_dcgan, "newest", None),
        (create_dcgan, {"compressed": 0.5, "conditional": 0.5}, 2),
        (StyleNet, "dense", None),
        (create_hooked_network, "dense", None),
        (lambda: fuse_spectral_norm(create_hooked_network()), "newest", None),
    ],
)
def test_an_onnx_export_matches_the_selected_task(create_network, choice, labels):
    reference = pytest.importorskip("onnx.reference")
    pytest.importorskip("onnxscript")
    memory = create_memory_with_every_task_kind(create_network)
    before = compute_outputs(memory)
    with memory.use(choice, labels=labels):
        model = torch.onnx.export(memory.net.eval(), (Z,), input_names=["z"], verbose=False).model_proto
        (output,) = reference.ReferenceEvaluator(model).run(None, {"z": Z.numpy()})
        assert_close(torch.from_numpy(output), generate_samples(memory.net), atol=1e-4, rtol=1e-4)
    assert_identical(compute_outputs(memory), before)
